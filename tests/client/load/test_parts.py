"""What can be checked exactly, with no server and no clock."""

import dataclasses
import math

import numpy as np
import pytest

from nnhal.client.load import Load, Workload
from nnhal.client.load.arrivals import next_on
from nnhal.client.load.histogram import binomial_cdf, fewest_for
from nnhal.client.load.records import NO_REPLY, NOT_SENT
from nnhal.client.load.samples import samples_for
from nnhal.hal import ErrorStatus, HalError, TensorInfo
from tests.client.load.simulation import IDLE, all_arrivals, result_of


def test_even_arrivals_interleave_across_processes():
    times = np.sort(
        np.concatenate([all_arrivals(Load(rate=1000, duration=4), index, 3) for index in range(3)])
    )
    np.testing.assert_allclose(times, np.arange(5000) / 1000, atol=1e-9)


def test_poisson_gaps_are_exponential():
    gaps = np.diff(all_arrivals(Load(rate=1000, poisson=True, duration=50), seed=0))
    assert (gaps.mean(), gaps.std()) == pytest.approx((1e-3, 1e-3), rel=0.03)
    assert gaps.min() >= 0
    assert gaps.max() < 0.02  # no seam where one chunk of times meets the next


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize("rate", [0.4, 50, 3000])
def test_poisson_arrivals_offer_their_rate_at_other_times_in_every_run(rate, processes):
    load = Load(rate=rate, poisson=True, warmup=5)
    runs = [np.concatenate([all_arrivals(load, i, processes) for i in range(processes)]) for _ in range(2)]
    for times in runs:
        assert np.histogram(times, [0, 5, 10, math.inf])[0].tolist() == [5 * rate, 5 * rate, 0]
    assert not np.array_equal(*runs)


def test_nothing_is_due_while_traffic_is_off():
    load = Load(rate=1000, poisson=True, on_off=(1, 3), duration=39)
    times = all_arrivals(load, seed=0)
    assert (times % 4).max() < 1
    assert len(times) == 10_000
    assert [next_on(load, 10, now) for now in (10.5, 11.5, 14.5)] == [10.5, 14, 14.5]


def test_percentiles_match_the_exact_ones():
    latencies = np.random.default_rng(0).lognormal(-4, 1.5, 20_000)
    exact = np.sort(latencies * 1e3)[np.array([10_000, 18_000, 19_800, 19_980, 20_000]) - 1]
    assert list(result_of(latencies).latency_ms.values()) == pytest.approx(exact, rel=0.002)


@pytest.mark.parametrize("count", [2, 99, 100, 151, 1000, 1499])
def test_no_percentile_is_below_the_true_one(count):
    latencies = np.random.default_rng(count).lognormal(-4, 1.5, count)
    ranks = [-(-count * permille // 1000) for permille in (500, 900, 990, 999, 1000)]
    exact = np.sort(latencies * 1e3)[np.array(ranks) - 1]
    found = np.array(list(result_of(latencies).latency_ms.values()))
    assert (exact <= found).all()
    assert (found <= exact * 1.001 + 0.001).all()


def test_percentiles_of_too_few_requests_are_marked():
    assert [fewest_for(name) for name in ("p50", "p90", "p99", "p99.9")] == [7, 44, 459, 4603]
    result = result_of(np.full(458, 0.0009995))
    assert result.unsupported == ["p99", "p99.9"]
    assert (result.latency_text("p90"), result.latency_text("p99")) == ("1.00", "1.00?")


def test_the_binomial_distribution():
    for most, trials in [(0, 1), (0, 459), (7, 900), (20, 20)]:
        exact = sum(math.comb(trials, k) * 0.01**k * 0.99 ** (trials - k) for k in range(most + 1))
        assert binomial_cdf(most, trials, 0.01) == pytest.approx(exact)
    assert binomial_cdf(100_000, 10_000_000, 0.01) == pytest.approx(0.5, abs=0.002)


@pytest.mark.parametrize("status", [0, NO_REPLY, ErrorStatus.GENERAL_FAILURE])
def test_a_request_of_the_warm_up_counts_if_it_outlasts_it(status):
    result = result_of([3.0] + [0.001] * 99, Load(rate=20, warmup=1), status=[status] + [0] * 99)
    assert (result.requests, result.failed, result.offered_rate) == (81, bool(status), 16)
    assert (result.latency_ms | result.failure_ms)["max"] == pytest.approx(3000, rel=0.001)


def test_failures_within_the_warm_up_are_told_apart():
    status = [ErrorStatus.GENERAL_FAILURE] * 5 + [0] * 95
    result = result_of([0.001] * 100, Load(rate=20, warmup=1), status=status)
    assert (result.warmup_failures, result.failed) == (5, 0)


def test_what_was_never_sent_was_not_offered():
    result = result_of([0.001] * 100, Load(rate=20, warmup=0), status=[NOT_SENT, 0] * 50)
    assert (result.requests, result.offered_rate) == (100, 10)


def test_the_split_adds_up_to_the_mean():
    split = result_of(np.full(100, 0.01), device_ns=2e6, driver_ns=5e6).split_ms
    assert dataclasses.astuple(split) == pytest.approx((0, 5, 3, 2))


def test_a_late_reply_is_a_missed_deadline_and_warm_up_is_left_out():
    result = result_of(np.tile([0.001, 0.004], 500), Load(rate=200, warmup=1), timeout=0.002)
    assert (result.requests, result.errors["MISSED_DEADLINE_TRANSIENT"].count) == (800, 400)
    assert (result.latency_ms["max"], result.failure_ms["p50"]) == pytest.approx((1, 4), rel=0.01)


def test_a_busy_generator_is_blamed_unless_it_kept_the_rate():
    busy, latencies = IDLE._replace(busy=0.97), np.full(5000, 0.001)
    assert (
        "97% of a core" in result_of(latencies, Load(in_flight=8, warmup=0), generator=busy).generator_limit
    )
    assert result_of(latencies, generator=busy).generator_limit is None


def test_random_inputs_take_their_shapes_from_the_model_or_the_user():
    infos = [
        TensorInfo(name="image", shape=(None, 3), dtype=np.dtype("int8")),
        TensorInfo(name="ids", shape=(None, None), dtype=np.dtype("int64")),
    ]
    samples = samples_for(Workload("m", shapes={"ids": (2, 5)}), infos)
    assert [(array.shape, array.dtype) for array in samples[0]] == [((1, 3), np.int8), ((2, 5), np.int64)]
    assert not np.array_equal(samples[0][0], samples[1][0])
    for shapes, complaint in [
        ({}, "give its shape"),
        ({"": (2, 5)}, "'image' is int8.* cannot have shape"),
        ({"mask": (1,)}, "no input called 'mask'"),
        ({"ids": (2**20, 2**20)}, "under 2 GiB"),
    ]:
        with pytest.raises(HalError, match=complaint):
            samples_for(Workload("m", shapes=shapes), infos)


@pytest.mark.parametrize(
    "terms", [{}, {"rate": 1, "in_flight": 1}, {"rate": math.nan}, {"rate": 1, "duration": math.inf}]
)
def test_loads_that_could_not_end_or_mean_nothing(terms):
    with pytest.raises(HalError):
        Load(**terms)
