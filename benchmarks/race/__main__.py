"""Races nnhal and Triton on the same files and engines, beside the engines with no server.

Both are real processes on loopback, each driven by its own Python client, and the last output of every lap is
checked. nnhal has its default flags. Triton is tried in several configurations (instances x threads, with and
without dynamic batching) and with every kind of client, and its best is reported.
"""

import argparse
import contextlib
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import grpc
from tritonclient.utils import InferenceServerException

from benchmarks import triton
from benchmarks.race import plot, report
from benchmarks.race.events import EVENTS
from benchmarks.race.laps import Entry, Pace
from benchmarks.race.results import Results
from benchmarks.race.track import Track
from benchmarks.race.workloads import MODELS

_QUICK = Pace(seconds=0.01, fewest_rounds=1, most_rounds=1)
_ATTEMPTS = 3
_TRITONCLIENT_ERRORS = (InferenceServerException, grpc.RpcError)
_EVENT_SECONDS = 90


class Overdue(KeyboardInterrupt):
    """An event loop lets only this kind of exception out of a signal handler."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """It strikes again and again, since tidying up may hang too."""

    def strike(*_: object) -> None:
        raise Overdue(f"it took over {seconds} s")

    signal.signal(signal.SIGALRM, strike)
    signal.setitimer(signal.ITIMER_REAL, seconds, 3)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def race(names: list[str], pace: Pace) -> Iterator[tuple[str, list[Entry]]]:
    """Yields each event that finishes. One in which Triton may have crashed, as it can, is tried again."""
    with contextlib.ExitStack() as servers:
        started_for = None
        for name in names:
            event = EVENTS[name]
            for _ in range(_ATTEMPTS):
                try:
                    with time_limit(_EVENT_SECONDS):
                        if started_for != (wanted := (event.workload, event.tls)):
                            servers.close()
                            track, started_for = Track(servers, *wanted), wanted
                        entries = event.run(track, pace)
                except (Exception, Overdue) as error:
                    print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
                    started_for = None
                    if not isinstance(error, _TRITONCLIENT_ERRORS):
                        break
                else:
                    yield name, entries
                    break


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    parser.add_argument(
        "--only", metavar="REGEX", help=f"runs these again, and keeps the saved rest: {', '.join(EVENTS)}"
    )
    parser.add_argument("--report", action="store_true", help="runs nothing, and reports what is saved")
    parser.add_argument("--seconds", type=float, default=0.1, help="of a lap with one request at a time")
    parser.add_argument("--quick", action="store_true", help="one very short lap each, to see that it works")
    parser.add_argument("--output", type=Path, default=Path("build"), help="folder for race.json, .md, .svg")
    arguments = parser.parse_args()
    saved = arguments.output / "race.json"
    if not (chosen := [name for name in EVENTS if re.search(arguments.only or "", name)]):
        parser.error(f"--only matches none of: {', '.join(EVENTS)}")
    if arguments.report and not saved.exists():
        parser.error(f"there is no {saved} to report")
    if not (arguments.report or MODELS.is_dir()):
        parser.error(f"there is no {MODELS}: set NNHAL_TEST_DATA to the folder that holds models/")
    results = Results.load(saved) if (arguments.only or arguments.report) and saved.exists() else Results()

    unfinished = [] if arguments.report else chosen.copy()
    if unfinished:
        triton.install()
        arguments.output.mkdir(parents=True, exist_ok=True)
        began = time.monotonic()
        for name, entries in race(chosen, _QUICK if arguments.quick else Pace(arguments.seconds)):
            results.events[name] = entries
            results.save(saved)
            unfinished.remove(name)
            print(f"{time.monotonic() - began:4.0f} s  {name}", file=sys.stderr)

    table = report.markdown(results.events)
    saved.with_suffix(".md").write_text(table)
    saved.with_suffix(".svg").write_text(plot.svg(results.events))
    print(f"{table}\n{results.machine}.")
    if unfinished:
        sys.exit(f"These failed, and can be run again with --only '^({'|'.join(unfinished)})$'")


if __name__ == "__main__":
    main()
