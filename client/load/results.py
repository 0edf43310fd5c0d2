"""What a load test found. The JSON report has these same fields, without the histograms."""

from dataclasses import dataclass, field

from nnhal.client.load.histogram import Histogram
from nnhal.client.load.plan import Load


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
    offered_rate: float  # requests sent a second
    throughput: float  # successes a second
    latency_ms: dict[str, float]  # p50, p90, p99, p99.9 and max; empty if nothing succeeded
    unsupported: list[str]  # those of them for which there were too few requests
    failure_ms: dict[str, float]  # the same for the time that failures took
    errors: dict[str, Errors]
    warmup_failures: int
    retries: int
    queue_growth_ms: float  # at a rate, how far the least latency rose from the first quarter to the last
    split_ms: Split | None
    generator_limit: str | None  # why the figures may describe the generator, and not the server
    interrupted: bool
    timeline: list[Moment]
    successes: Histogram = field(repr=False)
    failures: Histogram = field(repr=False)

    @property
    def failed(self) -> int:
        return sum(errors.count for errors in self.errors.values())

    @property
    def error_share(self) -> float:
        return self.failed / max(self.requests, 1)

    def latency_text(self, percentile: str) -> str:
        doubt = "?" if percentile in self.unsupported else ""
        return figure(self.latency_ms.get(percentile)) + doubt


def figure(value: float | None) -> str:
    """To three digits, or more for a whole number."""
    if value is None:
        return "-"
    return (
        f"{value:,.{0 if value >= 99.95 or not value else 1 if value >= 9.995 else 2 if value >= 1 else 3}f}"
    )
