"""Each .tflite file of a folder on the device, beside LiteRT called directly. One thread, in turns."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from nnhal.hal import HalError
from nnhal.hal.tflite.importer import import_tflite
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run
from tests.data import DATA
from tests.tflite_files import assert_same, random_inputs

ROUNDS, TURN_SECONDS = 21, 0.01
TARGET_RATIO, TARGET_MICROSECONDS = 1.1, 15


def microseconds(*contestants: Callable[[], object]) -> list[float]:
    """The median time of a call of each."""
    samples: list[list[float]] = [[] for _ in contestants]
    for _ in range(ROUNDS):
        for contestant, times in zip(contestants, samples, strict=True):
            contestant()
            start, calls = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < TURN_SECONDS or not calls:
                contestant()
                calls += 1
            times.append(elapsed / calls * 1e6)
    return [statistics.median(times) for times in samples]


def row(data: bytes) -> list[str]:
    program = compile_model(import_tflite(data), CompileOptions())
    instance, run = program.instantiate(), Run()
    run.state = []  # as in a stateful burst, since LiteRT keeps its state too
    inputs = random_inputs(program.inputs, np.random.default_rng(0))
    litert = Interpreter(model_content=data, num_threads=1)
    litert.allocate_tensors()
    feeds = [(each["index"], array) for each, array in zip(litert.get_input_details(), inputs, strict=True)]
    results = [each["index"] for each in litert.get_output_details()]

    def direct() -> list[np.ndarray]:
        for index, array in feeds:
            litert.set_tensor(index, array)
        litert.invoke()
        return [litert.get_tensor(index) for index in results]

    assert_same(instance(inputs, run), direct())
    ours, theirs, invoke = microseconds(
        lambda: instance(inputs, run), direct, lambda: litert._interpreter.Invoke()
    )
    [importing] = microseconds(lambda: import_tflite(data))
    met = ours <= TARGET_RATIO * theirs + TARGET_MICROSECONDS
    times = [f"{each:,.1f}" for each in (invoke, theirs, ours)]
    return [*times, f"{ours / theirs:.2f}", "yes" if met else "no", f"{importing / 1e3:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DATA / "models")
    target = f"Within {TARGET_RATIO}x + {TARGET_MICROSECONDS} µs"
    header = ["Model", "Native invoke, µs", "LiteRT, µs", "nnhal, µs", "Ratio", target, "Import, ms"]
    paths = sorted(parser.parse_args().folder.glob("*.tflite"))
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for path in paths:
        try:
            cells = row(path.read_bytes())
        except HalError:
            cells = ["nnhal refuses it"]
        except ValueError:
            cells = ["LiteRT refuses it"]
        print(f"| {' | '.join([path.stem, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
