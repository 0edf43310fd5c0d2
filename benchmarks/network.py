"""A poor link, of 40 ms round trip and 20 Mbit/s: cameras that send JPEG with deadlines, and payload sizes.

Both servers are driven by nnhal's load generator, through the same proxy. Triton decodes with OpenCV.
"""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2

from benchmarks import triton
from benchmarks.loads import run_without_errors
from benchmarks.proxy import Proxy
from benchmarks.race.workloads import MODELS, WORKLOADS, echo
from nnhal.client import Preprocess, embedded
from nnhal.client.endpoint import Endpoint
from nnhal.client.load import Load, LoadTester, Result, Workload
from nnhal.client.load.results import figure
from nnhal.client.load.tally import Tally

ROUND_TRIP, MEGABITS = 0.04, 20
CAMERAS, FRAMES_A_SECOND, DEADLINE = 20, 3, 0.3
PACE = {"duration": 3.0, "warmup": 0.5, "patience": 1.0}
TROUBLES: dict[str, tuple[int, Callable[[Proxy], None]]] = {  # how many times the usual rate, and a mishap
    "none": (1, lambda proxy: None),
    "a 0.5 s stall": (1, lambda proxy: proxy.stall(0.5)),
    "every connection reset": (1, Proxy.reset),
    "three times the frames": (3, lambda proxy: None),
}
ECHOES = {"small": echo("1 kB", 10**3), "medium": echo("30 kB", 3 * 10**4), "large": echo("1 MB", 10**6)}


@contextlib.contextmanager
def across_the_link(target: str, workload: Workload) -> Iterator[tuple[LoadTester, Proxy]]:
    with (
        Proxy(target, delay=ROUND_TRIP / 2, megabits=MEGABITS) as proxy,
        LoadTester(Endpoint(proxy.target, transport="grpc"), workload) as tester,  # or it would go around
    ):
        yield tester, proxy


def with_mishap(tester: LoadTester, proxy: Proxy, load: Load, mishap: Callable[[Proxy], None]) -> Result:
    due = [mishap]

    def strike(tally: Tally) -> None:
        if due and time.monotonic() > tally.start + 1:
            due.pop()(proxy)

    return tester.run(load, strike)


def cameras(server: str, target: str, workload: Workload) -> None:
    with across_the_link(target, workload) as (tester, proxy):
        for trouble, (factor, mishap) in TROUBLES.items():
            load = Load(rate=factor * CAMERAS * FRAMES_A_SECOND, poisson=True, **PACE)
            result = with_mishap(tester, proxy, load, mishap)
            figures = [figure(result.throughput), *map(result.latency_text, ("p50", "p99"))]
            cells = [trouble, server, f"{1 - result.error_share:.1%}", *figures, str(result.retries)]
            print("|", " | ".join(cells), "|", flush=True)


def echo_ms(target: str, workload: Workload) -> float:
    with across_the_link(target, workload) as (tester, _):
        return run_without_errors(tester, Load(in_flight=1, duration=1.0, warmup=0.2)).latency_ms["p50"]


def main() -> None:
    photo = cv2.resize(
        cv2.imread(str(MODELS / "photo_cat_720p.jpg")), (640, 360), interpolation=cv2.INTER_AREA
    )
    jpeg = cv2.imencode(".jpg", photo, [cv2.IMWRITE_JPEG_QUALITY, 70])[1].ravel()
    mobilenet, configuration = WORKLOADS["mobilenet"], triton.Configuration(triton.CORES)
    models = {name: workload.for_triton(triton.Configuration()) for name, workload in ECHOES.items()}
    models["camera"] = triton.Model(
        mobilenet.path, [jpeg[None]], mobilenet.expected, configuration, jpeg=True
    )
    with embedded(listen="127.0.0.1:0") as device, triton.serve(models) as peer:
        device.prepare(mobilenet.path, preprocess=(preprocess := Preprocess("JPEG"))).run(jpeg)
        used = CAMERAS * FRAMES_A_SECOND * jpeg.size * 8e-6
        print(f"{CAMERAS} cameras send {jpeg.size / 1e3:.0f} kB frames, {used:.1f} Mbit/s in all.", end=" ")
        print(f"The deadline is {DEADLINE * 1e3:.0f} ms.\n")
        print("| Trouble | Server | In time | Per second | p50 ms | p99 ms | Retries |\n" + "|---" * 7 + "|")
        terms = {"timeout": DEADLINE, "connections": CAMERAS}
        cameras(
            "nnhal", device.target, Workload(mobilenet.path, inputs=[jpeg], preprocess=preprocess, **terms)
        )
        cameras("Triton", peer.target, Workload("camera", "kserve", inputs=[jpeg[None]], **terms))

        print("\n| Echoed | The link's limit, ms | nnhal p50 ms | Triton p50 ms |\n|---|---|---|---|")
        for name, workload in ECHOES.items():
            with tempfile.TemporaryDirectory() as scratch:
                ours = echo_ms(device.target, Workload(workload.for_nnhal(Path(scratch))))
            theirs = echo_ms(peer.target, Workload(name, "kserve-stream"))
            limit = 1e3 * (ROUND_TRIP + 2 * workload.expected.nbytes * 8e-6 / MEGABITS)
            print(f"| {workload.title} |", " | ".join(map(figure, (limit, ours, theirs))), "|", flush=True)


if __name__ == "__main__":
    main()
