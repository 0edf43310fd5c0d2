"""Races nnhal, Triton and in-process LiteRT on the same files, checking the last output of every lap.

Both servers are real processes on loopback TCP, each driven by its own Python client. nnhal has its
default flags. Triton is tried in several configurations (instances x threads, with and without dynamic
batching) and client styles, and the best for each figure is reported. A gain above 1 is in nnhal's favour.
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import triton
from benchmarks.race import events, report
from benchmarks.race.laps import LATENCY, THROUGHPUT, Event, Pace
from benchmarks.race.workloads import MODELS, PAYLOADS, WORKLOADS

_KINDS = dict.fromkeys(WORKLOADS, (LATENCY, THROUGHPUT)) | dict.fromkeys(PAYLOADS, (LATENCY,))
_KINDS["kws"] += (events.PERF_ANALYZER,)
_NAMES = [*(f"{name}-{kind}" for name, kinds in _KINDS.items() for kind in kinds), "start-up", "idle"]


def run(chosen: list[str], pace: Pace) -> Iterator[Event]:
    for name, workload in (WORKLOADS | PAYLOADS).items():
        if kinds := [kind for kind in _KINDS[name] if f"{name}-{kind}" in chosen]:
            yield from events.served(name, workload, kinds, pace)
    if "start-up" in chosen:
        yield events.start_up(pace)
    if "idle" in chosen:
        yield from events.idle(pace)


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("ai-edge-litert", "tritonclient")]
    return f"{triton.CORES} cores of {processor}, shared by client and server; {', '.join(versions)}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help=f"chooses among: {', '.join(_NAMES)}")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter laps")
    parser.add_argument("--output", type=Path, default=Path("build"), help="folder for race.md, .json, .svg")
    arguments = parser.parse_args()
    if not (chosen := list(filter(functools.partial(re.search, arguments.only), _NAMES))):
        parser.error(f"--only matches none of: {', '.join(_NAMES)}")
    if not MODELS.is_dir():
        parser.error(f"there is no {MODELS}: set NNHAL_TEST_DATA to the folder that holds models/")
    pace = Pace(rounds=3, seconds=0.1) if arguments.quick else Pace(rounds=5, seconds=0.25)

    triton.install()
    results, began = [], time.monotonic()
    for event in run(chosen, pace):
        print(f"{time.monotonic() - began:4.0f} s  {event.workload}: {event.figure}", file=sys.stderr)
        results.append(event)

    record = {"machine": machine(), "pace": pace, "events": results}
    files = {
        "race.md": f"{report.markdown(results)}\n{machine()}.\n",
        "race.json": json.dumps(record, default=dataclasses.asdict, indent=1),
        "race.svg": report.plot(results),
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        if text:
            (arguments.output / name).write_text(text)
    print(files["race.md"], end="")


if __name__ == "__main__":
    main()
