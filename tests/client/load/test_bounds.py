import dataclasses

import numpy as np
import pytest

from nnhal.client.load import Bounds, Load
from nnhal.client.load.records import NO_REPLY
from nnhal.hal import ErrorStatus
from tests.client.load.simulation import queueing, result_of

P99 = Bounds(p99_ms=10)
CLOSED = Load(in_flight=8, warmup=0)


def sample(count, late=0, failed=0, slow=0.011, status=ErrorStatus.GENERAL_FAILURE, **terms):
    latencies, statuses = np.full(count, 0.001), np.zeros(count)
    latencies[:late], statuses[count - failed :] = slow, status
    return result_of(latencies, status=statuses, **terms)


@pytest.mark.parametrize(
    ("count", "late", "outcome"),
    [
        (2, 0, "unproven"),
        (2, 2, "fail"),
        (50, 1, "unproven"),
        (50, 4, "fail"),
        (458, 0, "unproven"),
        (459, 0, "pass"),
        (661, 1, "unproven"),
        (662, 1, "pass"),
        (10_000, 70, "pass"),
        (10_000, 100, "unproven"),
        (10_000, 101, "fail"),
    ],
)
def test_a_bound_on_p99_passes_only_on_a_sample_that_shows_it(count, late, outcome):
    result = sample(count, late)
    assert P99.judge(result).outcome == outcome
    assert bool(P99.missed_by(result)) == (outcome != "pass")


def test_late_replies_and_failures_share_the_one_percent():
    result = sample(10_000, late=60, failed=60)
    assert P99.missed_by(result) == ["120 of 10,000 requests missed 10 ms or failed, which is over 1%"]
    assert Bounds(p99_ms=10, error_share=0.01).missed_by(result) == []


def test_a_deadline_does_not_hide_slow_replies_from_the_bound():
    assert P99.missed_by(sample(10_000, late=95, timeout=0.005))


@pytest.mark.parametrize("bounds", [P99, Bounds(throughput=1)])
def test_any_bound_limits_failures(bounds):
    result = sample(1000, failed=50)
    assert "5.00% of requests failed, over 1%" in bounds.missed_by(result)
    assert dataclasses.replace(bounds, error_share=0.05).missed_by(result) == []


def test_without_bounds_there_is_a_verdict_only_if_nothing_succeeded():
    assert Bounds().judge(sample(100, failed=50)) is None
    assert Bounds().missed_by(sample(100, failed=100, status=NO_REPLY)) == ["no request succeeded"]


def test_only_a_rate_may_be_allowed_requests_that_hang():
    paced, closed = (sample(10_000, failed=7, status=NO_REPLY, **terms) for terms in ({}, {"load": CLOSED}))
    lenient, hung = Bounds(error_share=0.01), ["7 of the requests were never answered"]
    assert (P99.missed_by(paced), lenient.missed_by(paced)) == (hung, [])
    assert (P99.missed_by(closed), lenient.missed_by(closed)) == (hung, hung)


def test_a_stall_cannot_hide_behind_a_fixed_number_in_flight():
    stalled = sample(8000, late=8, slow=4.0, load=CLOSED)
    assert stalled.latency_ms["p99"] < 10
    assert P99.missed_by(stalled) == ["80% of all waiting was for replies already later than 10 ms"]
    assert P99.missed_by(sample(8000, late=8, slow=0.05, load=CLOSED)) == []


@pytest.mark.parametrize("bounds", [Bounds(p99_ms=60_000), Bounds(error_share=0)])
def test_a_growing_queue_fails_however_generous_the_bound(bounds):
    run = queueing(0.001)
    assert bounds.missed_by(run(Load(rate=950, poisson=True))) == []
    assert bounds.missed_by(run(Load(rate=3000, on_off=(0.5, 1.5)))) == []
    for load in (Load(rate=1020), Load(rate=6000, on_off=(0.5, 1.5))):
        [miss] = bounds.missed_by(run(load))
        assert miss.startswith("the server fell behind")
    assert Bounds(throughput=900).missed_by(run(Load(rate=2000))) == []


def test_an_interrupted_load_does_not_pass():
    assert P99.judge(dataclasses.replace(sample(1000), interrupted=True)).outcome == "unproven"
