"""What a load test found, and what it was required to find. The JSON report has these same fields."""

from dataclasses import dataclass

from nnhal.client.load.plan import Load

_ERRORS_WITHIN_P99 = 0.01


@dataclass(frozen=True)
class Errors:
    count: int
    message: str  # of the latest


@dataclass(frozen=True)
class Split:
    """The mean latency of successes, in parts."""

    unsent: float  # from when a request was due until the generator sent it
    network: float  # the wire, and gRPC at both ends
    queue: float
    device: float


@dataclass(frozen=True)
class Moment:
    """The requests that ended in one interval."""

    until: float
    throughput: float
    error_rate: float
    p50_ms: float | None
    p99_ms: float | None


@dataclass(frozen=True, kw_only=True)
class Result:
    load: Load
    seconds: float
    requests: int
    throughput: float  # successes a second
    latency_ms: dict[str, float]  # p50, p90, p99, p99.9 and max; empty if nothing succeeded
    failure_ms: dict[str, float]  # the same for the time that failures took
    errors: dict[str, Errors]
    retries: int
    split_ms: Split | None
    generator_limit: str | None  # why the figures may describe the generator, and not the server
    interrupted: bool
    timeline: list[Moment]

    @property
    def failed(self) -> int:
        return sum(errors.count for errors in self.errors.values())

    @property
    def error_share(self) -> float:
        return self.failed / max(self.requests, 1)


@dataclass(frozen=True, kw_only=True)
class Bounds:
    p99_ms: float | None = None
    throughput: float | None = None
    error_share: float | None = None  # with only a bound on p99, the 1% that it leaves

    @property
    def stated(self) -> bool:
        return self != Bounds()

    def missed_by(self, result: Result) -> list[str]:
        if result.failed == result.requests:
            return ["no request succeeded"]
        misses = []
        if self.p99_ms is not None and (p99 := result.latency_ms["p99"]) > self.p99_ms:
            misses.append(f"p99 is {figure(p99)} ms, over {self.p99_ms:g} ms")
        if self.throughput is not None and result.throughput < self.throughput:
            misses.append(f"throughput is {figure(result.throughput)}/s, under {self.throughput:,g}/s")
        allowed = _ERRORS_WITHIN_P99 if self.error_share is None and self.p99_ms else self.error_share
        if allowed is not None and result.error_share > allowed:
            misses.append(f"{figure(100 * result.error_share)}% of requests failed, over {100 * allowed:g}%")
        return misses


def figure(value: float | None) -> str:
    """To three digits, or more for a whole number."""
    if value is None:
        return "-"
    return (
        f"{value:,.{0 if value >= 99.95 or not value else 1 if value >= 9.995 else 2 if value >= 1 else 3}f}"
    )
