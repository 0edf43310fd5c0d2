"""Twice the sustainable rate, with deadlines: how much is answered in time, and how soon the rest fails.

Each server gets Poisson arrivals at twice its own peak, from a generator that shares its cores. Triton has a
queue that is bounded to suit the deadline, and the better of its two protocols is shown.
"""

import dataclasses
import statistics

from benchmarks import triton
from benchmarks.race.workloads import WORKLOADS
from nnhal.client import embedded
from nnhal.client.endpoint import Endpoint
from nnhal.client.load import Load, LoadTester, Result, Workload
from nnhal.client.load.results import figure

ROUNDS = 3
PACE = {"duration": 1.5, "warmup": 0.5, "patience": 1.0}
DEADLINE = 0.1
TRITON_QUEUES = {"mobilenet": 16, "kws": 64}


def overloaded(target: Endpoint | str, name: str, protocol: str, rounds: int) -> tuple[float, Result]:
    """The peak throughput, and the overload that followed it, in the median round."""
    workload = Workload(name, protocol, inputs=WORKLOADS[name].inputs)
    saturate = Load(in_flight=64 if protocol == "burst" else TRITON_QUEUES[name], **PACE)
    laps = []
    with (
        LoadTester(target, workload) as free,
        LoadTester(target, dataclasses.replace(workload, timeout=DEADLINE)) as hurried,
    ):
        for _ in range(rounds):
            peak = max(free.run(saturate).throughput, 1.0)  # a server may have crashed
            laps.append((peak, hurried.run(Load(rate=2 * peak, poisson=True, **PACE))))
    shares = [result.throughput / peak for peak, result in laps]
    return laps[shares.index(statistics.median_low(shares))]


def show(name: str, server: str, peak: float, result: Result) -> None:
    if "Connection refused" in str(result.errors):
        server += " (it crashed)"
    elif result.generator_limit:
        server += " (the generator was the limit)"
    answers = [result.latency_text(name) for name in ("p50", "p99")]
    failures = [figure(result.failure_ms.get(name)) for name in ("p50", "p99")]
    cells = [
        WORKLOADS[name].title,
        server,
        figure(peak),
        figure(result.throughput),
        f"{result.throughput / peak:.0%}",
    ]
    print("|", " | ".join([*cells, *answers, *failures]), "|", flush=True)


def main() -> None:
    print(
        f"| Model, {DEADLINE * 1e3:.0f} ms deadline | Server | Peak /s | In time at 2x /s | Share of peak ",
        end="",
    )
    print("| Answers p50 ms | p99 | Failures p50 ms | p99 |\n" + "|---" * 9 + "|")
    for name, queue in TRITON_QUEUES.items():
        with embedded(listen="127.0.0.1:0", model=[f"{name}={WORKLOADS[name].path}"]) as device:
            show(name, "nnhal", *overloaded(Endpoint(device.target, transport="tcp"), name, "burst", ROUNDS))
        policy = f"max_queue_size: {queue} timeout_action: REJECT allow_timeout_override: true"
        bounded = triton.Configuration(
            triton.CORES, extra=f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}"
        )
        tries = {}
        for protocol in ("kserve", "kserve-stream"):
            with triton.serve({name: WORKLOADS[name].for_triton(bounded)}) as peer:
                tries[protocol] = overloaded(peer.target, name, protocol, 1)
        best = max(tries, key=lambda protocol: tries[protocol][1].throughput)
        show(name, f"Triton, {best}", *tries[best])


if __name__ == "__main__":
    main()
