"""MiniLM through a server: its time beside ONNX Runtime's own, batching, and the cache after a restart.

`benchmarks.onnx_models` has the time to prepare it.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.loads import run_without_errors
from benchmarks.proxy import Proxy
from benchmarks.race import workloads
from nnhal.client import connect, embedded
from nnhal.client.load import Load, LoadTester, Workload
from nnhal.client.load.results import figure
from tests.onnx_models import reference_session

ROUNDS = 3
CALLERS = 16


def sentence(tokens: int) -> dict[str, np.ndarray]:
    return dict(
        zip(("input_ids", "attention_mask", "token_type_ids"), workloads.sentence(tokens), strict=True)
    )


def show(title: str, ours: float, beside: float) -> None:
    print(f"| {title} | {figure(ours)} | {figure(beside)} | {ours / beside:.2f} |", flush=True)


def on_device(path: Path) -> None:
    """One thread on each side, in alternating laps."""
    session = reference_session(path)
    with embedded(threads=1) as device, device.prepare(path).burst(measure_timing=True) as burst:
        for tokens in (16, 128):
            inputs, direct, served = sentence(tokens), [], []
            for _ in range(10):
                for _ in range(10):
                    start = time.perf_counter()
                    session.run(None, inputs)
                    direct.append(time.perf_counter() - start)
                for _ in range(10):
                    (call := burst.submit(inputs)).result()
                    served.append(call.timing.time_on_device_ns / 1e9)
            ours, theirs = (1e3 * statistics.median(each) for each in (served, direct))
            show(f"{tokens} tokens on the device, beside a direct call, ms", ours, theirs)


def batching(path: Path) -> None:
    load, inputs = Load(in_flight=CALLERS, duration=1.5, warmup=0.5), list(sentence(16).values())
    with embedded(listen="127.0.0.1:0") as device:
        plain, stacked = (
            LoadTester(device.target, Workload(path, inputs=inputs, max_batch=size, connections=CALLERS))
            for size in (0, CALLERS)
        )
        with plain, stacked:
            laps = [
                [run_without_errors(each, load).throughput for each in (stacked, plain)]
                for _ in range(ROUNDS)
            ]
    ours, base = map(statistics.median, zip(*laps, strict=True))
    show(f"16 tokens, {CALLERS} callers: with max_batch={CALLERS} and without, per second", ours, base)


def after_a_restart(path: Path) -> None:
    sent = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with embedded(listen="127.0.0.1:0", cache_dir=cache) as server, Proxy(server.target) as proxy:
                with connect(proxy.target, transport="grpc") as device:  # so that the proxy counts it all
                    device.prepare(path).run(sentence(16))
                sent.append(proxy.bytes_to_server)
    show("kB sent to prepare and run it: after a restart, and at first", sent[1] / 1e3, sent[0] / 1e3)


def main() -> None:
    path = workloads.WORKLOADS["minilm"].path
    print("| MiniLM | nnhal | Beside | Ratio |\n|---|---|---|---|")
    on_device(path)
    batching(path)
    after_a_restart(path)


if __name__ == "__main__":
    main()
