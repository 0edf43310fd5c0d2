"""What callers cost each other, and what engine processes cost in memory."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from huggingface_hub import hf_hub_download

from benchmarks.race.workloads import MODELS
from nnhal.client import connect, embedded
from nnhal.hal import ExecutionPreference, Model, ModelBuilder

MB = 2**20
ROUNDS, CALLS = 3, 1000


def matrix_products(layers: int, size: int) -> Model:
    b = ModelBuilder()
    h = b.add(b.add(b.input("x", (1, 1)), np.zeros((size, 1))), np.zeros((1, size)))
    weights = b.constant(np.full((size, size), 1 / size, np.float32))
    for _ in range(layers):
        h = b.fully_connected(h, weights, np.zeros(size))
    return b.build(b.mean(h, [0, 1], keep_dims=1))


def milliseconds(run: Callable[[], object], calls: int) -> list[float]:
    times = []
    for _ in range(calls):
        time.sleep(0.002)
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def quick_beside_slow() -> None:
    one, preference = np.ones((1, 1), np.float32), ExecutionPreference.SUSTAINED_SPEED
    with (
        embedded(listen="127.0.0.1:0") as device,
        connect(device.target) as other,
        ThreadPoolExecutor() as pool,
    ):

        def lasting(ms: float, size: int) -> Model:
            trial = device.prepare(matrix_products(4, size), preference=preference).burst(measure_timing=True)
            calls = [trial.submit(one) for _ in range(9)]
            layer_ns = (
                statistics.median((call.result(), call.timing.time_on_device_ns)[1] for call in calls) / 4
            )
            return matrix_products(max(round(ms * 1e6 / layer_ns), 1), size)

        quick, slow = device.prepare(lasting(1, 128)), other.prepare(lasting(500, 1024))
        alone, beside = [], []
        for _ in range(ROUNDS):
            alone.append(np.percentile(milliseconds(lambda: quick.run(one), CALLS), [50, 99]))
            done = threading.Event()
            inputs = itertools.takewhile(lambda _: not done.is_set(), itertools.repeat(one))  # noqa: B023
            saturating = pool.submit(list, slow.map(inputs, in_flight=4))
            time.sleep(1)
            beside.append(np.percentile(milliseconds(lambda: quick.run(one), CALLS), [50, 99]))
            done.set()
            saturating.result()
    (median, p99), (busy_median, busy_p99) = np.median(alone, axis=0), np.median(beside, axis=0)
    print(f"A 1 ms model alone: median {median:.2f} ms, p99 {p99:.2f} ms")
    print(f"Beside a 500 ms one: median {busy_median:.2f} ms, p99 {busy_p99:.2f} ms, {busy_p99 / p99:.1f}x")


def server_megabytes() -> tuple[float, int]:
    """With shared pages counted once, and the number of processes."""
    family = psutil.Process().children(recursive=True)
    return sum(process.memory_full_info().pss for process in family) / MB, len(family)


def copies_of_minilm() -> None:
    path, tokens = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), np.ones((1, 16), np.int64)
    sizes = []
    for copies in (1, 8):
        with embedded(threads=copies) as device:
            time.sleep(2)
            before, _ = server_megabytes()
            model = device.prepare(path, preference=ExecutionPreference.SUSTAINED_SPEED)
            list(model.map([(tokens, tokens, 0 * tokens)] * 400))
            time.sleep(2)
            after, processes = server_megabytes()
            sizes.append(after - before)
            print(f"MiniLM in {processes - 4} workers: {after - before:.0f} MB")
    print(f"Eight take {sizes[1] / sizes[0]:.2f}x the memory of one")


def many_small_models(name: str, count: int = 2000) -> None:
    network = Model.load(MODELS / f"{name}.tflite")
    with embedded() as device:
        models = []
        for number in range(count):
            network.interface.input_names = [f"x{number}"]  # which makes each a model of its own
            models.append(device.prepare(network))
        for model in models:
            model.run(np.zeros([extent or 1 for extent in model.inputs[0].shape], model.inputs[0].dtype))
        megabytes, processes = server_megabytes()
    print(f"{count:,} of {name}, each run once: {megabytes:.0f} MB in {processes} processes")


if __name__ == "__main__":
    quick_beside_slow()
    copies_of_minilm()
    many_small_models("tflm_hello_world_f32")
    many_small_models("tiny_kws_dscnn_int8")
