"""What a load test is required to find, and whether a result shows it."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

from nnhal.client.load.histogram import RISK, binomial_cdf, fewest_for
from nnhal.client.load.results import Result, figure
from nnhal.hal.errors import require

TAIL = 0.01  # the share of requests that p99 leaves
FEWEST_REQUESTS = fewest_for("p99")
_MOST_OVERDUE = 0.1
# A queue is growing if the least latency rises by this share of the measured time, and by more than jitter.
_MOST_GROWTH, _JITTER_MS = 0.01, 10.0


class Outcome(enum.StrEnum):
    """From the worst to the best."""

    FAIL = "fail"
    UNPROVEN = "unproven"
    PASS = "pass"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reasons: list[str]


_Finding = tuple[Outcome, str]


@dataclass(frozen=True, kw_only=True)
class Bounds:
    p99_ms: float | None = None
    throughput: float | None = None
    error_share: float | None = None  # with only other bounds, the 1% that p99 leaves

    def __post_init__(self) -> None:
        for name, bound in vars(self).items():
            require(bound is None or bound >= 0, f"the bound on {name} must be 0 or more, got {bound}")

    @property
    def stated(self) -> bool:
        return any(bound is not None for bound in vars(self).values())

    def judge(self, result: Result) -> Verdict | None:
        """None if there is nothing to hold the result to."""
        if result.failed == result.requests:
            return Verdict(Outcome.FAIL, ["no request succeeded"])
        findings = list(self._findings(result)) if self.stated else []
        for outcome in Outcome:
            if reasons := [reason for found, reason in findings if found is outcome]:
                return Verdict(outcome, reasons)
        return None

    def missed_by(self, result: Result) -> list[str]:
        """Why the result does not pass. A sample that is too small to tell does not."""
        verdict = self.judge(result)
        return verdict.reasons if verdict and verdict.outcome is not Outcome.PASS else []

    def tail_of(self, result: Result) -> tuple[int, int]:
        """How many requests missed the bound on p99, and of how many. A failure misses it, unless allowed."""
        assert self.p99_ms is not None
        failed = result.failed if self.error_share is None else 0
        return result.successes.count_over(self.p99_ms) + failed, len(result.successes) + failed

    def _findings(self, result: Result) -> Iterator[_Finding]:
        if self.p99_ms is not None:
            yield self._p99(result, self.p99_ms)
            yield from _stalls(result, self.p99_ms)
        if self.throughput is not None:
            met = result.throughput >= self.throughput
            answered, relation = figure(result.throughput), "at least" if met else "under"
            yield _outcome(met), f"throughput is {answered}/s, {relation} {self.throughput:,g}/s"
        yield from self._errors(result)
        # With only throughput at stake, more may be offered than the server can answer.
        if self.p99_ms is not None or self.throughput is None:
            yield from _growth(result)
        if result.interrupted:
            yield Outcome.UNPROVEN, "the load did not run to its end"

    def _p99(self, result: Result, bound: float) -> _Finding:
        late, count = self.tail_of(result)
        p99 = result.latency_ms["p99"]
        tally = f"{late:,} of {count:,} requests missed {bound:,g} ms"
        if count < FEWEST_REQUESTS and binomial_cdf(count - late, count, 1 - TAIL) > RISK:
            return Outcome.UNPROVEN, f"{tally}, but p99 needs at least {FEWEST_REQUESTS} requests"
        if p99 > bound:
            return Outcome.FAIL, f"p99 is {figure(p99)} ms, over {bound:,g} ms"
        if late > TAIL * count:
            return Outcome.FAIL, f"{tally} or failed, which is over 1%"
        if binomial_cdf(late, count, TAIL) > RISK:
            return Outcome.UNPROVEN, f"{tally}, too near 1% for a sample of this size"
        return Outcome.PASS, f"p99 is {figure(p99)} ms, within {bound:,g} ms"

    def _errors(self, result: Result) -> Iterator[_Finding]:
        allowed = TAIL if self.error_share is None else self.error_share
        met = result.error_share <= allowed
        share, relation = figure(100 * result.error_share), "within" if met else "over"
        if result.failed or self.error_share is not None:
            yield _outcome(met), f"{share}% of requests failed, {relation} {100 * allowed:g}%"
        # One that hangs keeps its place in flight, so it takes away far more than its share of the load.
        if (hung := result.errors.get("NO_REPLY")) and (result.load.in_flight or self.error_share is None):
            yield Outcome.FAIL, f"{hung.count:,} of the requests were never answered"


def _stalls(result: Result, bound: float) -> Iterator[_Finding]:
    """With a fixed number in flight, a stall holds back the very requests that would have shown it."""
    waits = result.successes + result.failures
    if result.load.in_flight and (overdue := waits.time_over(bound) / waits.time_over(0)) > _MOST_OVERDUE:
        yield Outcome.FAIL, f"{overdue:.0%} of all waiting was for replies already later than {bound:,g} ms"


def _growth(result: Result) -> Iterator[_Finding]:
    """A generous bound can hide a queue that is still growing when a run ends."""
    if result.queue_growth_ms > max(_MOST_GROWTH * 1e3 * result.seconds, _JITTER_MS):
        yield Outcome.FAIL, f"the server fell behind: its queue grew by {figure(result.queue_growth_ms)} ms"


def _outcome(met: bool) -> Outcome:
    return Outcome.PASS if met else Outcome.FAIL
