"""What other work does to a model's p99: LOW-priority executions that fill the server, and preparation.

The measured requests arrive at a gentle Poisson rate. Quiet and busy laps alternate, and medians are shown.
"""

import contextlib
import itertools
import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.loads import run_without_errors
from benchmarks.race.workloads import MODELS, WORKLOADS
from nnhal.client import Blocking, Device, embedded
from nnhal.client.load import Load, LoadTester, Workload
from nnhal.client.load.results import figure
from nnhal.hal import Priority
from nnhal.hal.loading import load_model

ROUNDS = 3
RATES = {"mobilenet": 150, "kws": 500}
OTHERS = ["coral_deeplabv3_dm05_uint8", "coral_movenet_lightning_int8", "tiny_resnet8_cifar_f32"]


@contextlib.contextmanager
def repeating(step: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            step()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        future.result()


def quiet_and_busy(
    target: str, name: str, priority: Priority, disturb: Callable[[], object]
) -> tuple[float, float]:
    """p99 in ms, without and with `disturb` being called over and over."""
    load = Load(rate=RATES[name], poisson=True, duration=3.6, warmup=0.2)
    with LoadTester(target, Workload(WORKLOADS[name].path, priority=priority)) as tester:

        def p99() -> float:
            result = run_without_errors(tester, load)
            assert "p99" not in result.unsupported
            return result.latency_ms["p99"]

        quiet, busy = [], []
        for _ in range(ROUNDS):
            quiet.append(p99())
            with repeating(disturb):
                busy.append(p99())
    return statistics.median(quiet), statistics.median(busy)


def show(name: str, beside: str, quiet: float, busy: float, allowed: float, rule: str) -> None:
    cells = [WORKLOADS[name].title, beside, figure(quiet), figure(busy), f"{figure(allowed)} ({rule})"]
    print("|", " | ".join(cells), "|", flush=True)


def under_low_priority_work(device: Device[Blocking], name: str) -> None:
    saturate, laps = Load(in_flight=32, duration=4.0, warmup=0), []
    with LoadTester(device.target, Workload(WORKLOADS["mobilenet"].path, priority=Priority.LOW)) as low:
        quiet, busy = quiet_and_busy(
            device.target, name, Priority.HIGH, lambda: laps.append(run_without_errors(low, saturate))
        )
    one = statistics.median(lap.split_ms.device for lap in laps)
    show(name, "LOW MobileNet, 32 in flight", quiet, busy, quiet + 2 * one, "plus two LOW executions")


def under_preparation(device: Device[Blocking]) -> None:
    models = itertools.cycle([load_model(MODELS / f"{name}.tflite") for name in OTHERS])

    def prepare() -> None:
        with device.prepare(next(models), cache_token=b"") as model:
            assert not model.from_cache

    quiet, busy = quiet_and_busy(device.target, "mobilenet", Priority.MEDIUM, prepare)
    show("mobilenet", "other models being prepared", quiet, busy, 2 * quiet, "double")
    quiet, busy = quiet_and_busy(device.target, "kws", Priority.MEDIUM, prepare)
    show("kws", "other models being prepared", quiet, busy, quiet + 3, "plus 3 ms")


def main() -> None:
    print("| Model | Beside | Idle p99, ms | Busy p99, ms | Target, ms |\n|---|---|---|---|---|")
    # With no cache of models in memory, every preparation compiles.
    with embedded(listen="127.0.0.1:0", memory_cache_mb=0) as device:
        for name in RATES:
            under_low_priority_work(device, name)
        under_preparation(device)


if __name__ == "__main__":
    main()
