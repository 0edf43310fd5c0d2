"""Times every HAL operation beside its nearest library equivalent, at a realistic size and at ten times that.

python -m benchmarks.operators [--filter REGEX]
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in the server; numpy reads it on import
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import functools
import heapq
import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.operator_peers import peer
from benchmarks.operator_workloads import NAMES, workload
from nnhal.hal.graph.validation import resolve
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run

_TURNS = 7
_TURN_SECONDS = 0.004


class Timing(NamedTuple):
    engine: str
    library: str
    served: float  # seconds, on the engine that the compiler chooses
    numpy: float  # with the tuned engine switched off
    peer: float


def race(contestants: Sequence[Callable[[], object]]) -> list[float]:
    """They take turns, and each scores the median of its best turn, which other programs disturbed least."""
    turns = [[_turn(function) for function in contestants] for _ in range(_TURNS)]
    return [min(medians) for medians in zip(*turns, strict=True)]


def _turn(function: Callable[[], object]) -> float:
    function()  # warms the caches
    times = []
    start = began = time.perf_counter()
    while start - began < _TURN_SECONDS:
        function()
        times.append((end := time.perf_counter()) - start)
        start = end
    return statistics.median(times)


def measure(name: str, n: int) -> Timing:
    model, inputs = workload(name, n)
    programs = [compile_model(model, CompileOptions(tuned=tuned)) for tuned in (True, False)]
    ours = [functools.partial(each.instantiate(), inputs, Run()) for each in programs]
    graph = resolve(model)
    other = peer(graph.nodes[0], dict(zip(graph.inputs, inputs, strict=True)))
    return Timing(programs[0].partitions[0].engine, other.library, *race([*ours, other.run]))


def _worst(ratios: dict[str, float], count: int) -> str:
    return ", ".join(
        f"{name} {ratios[name]:.2f}" for name in heapq.nlargest(count, ratios, ratios.__getitem__)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression that operation names must match")
    pattern = parser.parse_args().filter
    print("| Operation | Engine | µs | At 10x | Growth | Peer | Peer's growth", end=" ")
    print("| ÷ peer | At 10x | numpy ÷ peer | At 10x |")
    print("|---|---|--:|--:|--:|---|--:|--:|--:|--:|--:|")
    served_ratios, numpy_ratios = {}, {}
    for name in NAMES:
        if re.search(pattern, name):
            small, large = measure(name, 1), measure(name, 10)
            times = (
                f"{small.served * 1e6:,.0f} | {large.served * 1e6:,.0f} | {large.served / small.served:.1f}"
            )
            served = f"{small.served / small.peer:.2f} | {large.served / large.peer:.2f}"
            numpy = f"{small.numpy / small.peer:.2f} | {large.numpy / large.peer:.2f}"
            other = f"{small.library} | {large.peer / small.peer:.1f}"
            print(f"| {name} | {small.engine} | {times} | {other} | {served} | {numpy} |", flush=True)
            numpy_ratios[name] = math.sqrt(small.numpy / small.peer * large.numpy / large.peer)
            if small.library == "LiteRT":
                served_ratios[name] = max(small.served / small.peer, large.served / large.peer)
    print(f"\nFurthest behind LiteRT called directly, at either size: {_worst(served_ratios, 5)}.")
    print(f"\nnumpy kernels furthest behind their peers, over both sizes: {_worst(numpy_ratios, 10)}.")


if __name__ == "__main__":
    main()
