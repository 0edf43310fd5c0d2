"""Whether `nnhal bench` and perf_analyzer find the same throughput for MobileNet on one Triton."""

import statistics

from benchmarks import triton
from benchmarks.loads import run_without_errors
from benchmarks.race.workloads import WORKLOADS
from nnhal.client.load import Load, LoadTester, Workload

ROUNDS = 3
LOAD = Load(in_flight=16, duration=3.0, warmup=0.3)
PERF_ANALYZER_FLAGS = {"kserve-stream": ["--streaming"], "kserve": []}


def main() -> None:
    print("| Protocol | nnhal bench /s | perf_analyzer /s | Difference |\n|---|---|---|---|")
    model = WORKLOADS["mobilenet"].for_triton(triton.Configuration(triton.CORES))
    with triton.serve({"mobilenet": model}) as peer:
        for protocol, flags in PERF_ANALYZER_FLAGS.items():
            with LoadTester(peer.target, Workload("mobilenet", protocol)) as tester:
                laps = [
                    (
                        run_without_errors(tester, LOAD).throughput,
                        triton.perf_analyzer(
                            peer.target, "mobilenet", *flags, in_flight=LOAD.in_flight, seconds=LOAD.duration
                        ),
                    )
                    for _ in range(ROUNDS)
                ]
            ours, theirs = map(statistics.median, zip(*laps, strict=True))
            print(f"| {protocol} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
