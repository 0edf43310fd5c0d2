"""What can be checked exactly, with no server and no clock."""

import dataclasses
import math

import numpy as np
import pytest

from nnhal.client.load import Bounds, Load, Workload, search_rate
from nnhal.client.load.arrivals import Arrivals, next_on
from nnhal.client.load.records import NO_REPLY, ROW, Finished
from nnhal.client.load.samples import samples_for
from nnhal.client.load.tally import Tally
from nnhal.hal import ErrorStatus, HalError, TensorInfo

IDLE = Finished(busy=0.1, lateness=0, messages={}, server_times=None, abandoned=0)


def all_arrivals(load, until, *part):
    arrivals, times = Arrivals(load, 0.0, *part), []
    while taken := arrivals.take(until, 100):
        times += taken
    return np.array(times)


def result_of(latencies, load=Load(rate=1000, warmup=0), timeout=None, generator=IDLE, **columns):  # noqa: B008
    rows = np.zeros(len(latencies), ROW)
    rows["due"] = rows["sent"] = np.linspace(0, load.duration, len(rows), endpoint=False)
    rows["ended"] = rows["due"] + latencies
    for name, values in columns.items():
        rows[name] = values
    tally = Tally(load, 0.0, timeout)
    for chunk in np.array_split(rows, 7):
        tally.add(chunk.tobytes())
    return tally.result([generator], interrupted=False)


def test_even_arrivals_interleave_across_processes():
    times = np.sort(np.concatenate([all_arrivals(Load(rate=1000), 4.9995, index, 3) for index in range(3)]))
    np.testing.assert_allclose(times, np.arange(5000) / 1000, atol=1e-9)


def test_poisson_gaps_are_exponential():
    gaps = np.diff(all_arrivals(Load(rate=1000, poisson=True), 50))
    assert (gaps.mean(), gaps.std()) == pytest.approx((1e-3, 1e-3), rel=0.03)


def test_nothing_is_due_while_traffic_is_off():
    load = Load(rate=1000, poisson=True, on_off=(1, 3))
    times = all_arrivals(load, 40)
    assert (times % 4).max() < 1
    assert len(times) == pytest.approx(10_000, rel=0.03)
    assert [next_on(load, 10, now) for now in (10.5, 11.5, 14.5)] == [10.5, 14, 14.5]


def test_percentiles_match_the_exact_ones():
    latencies = np.random.default_rng(0).lognormal(-4, 1.5, 20_000)
    exact = np.sort(latencies * 1e3)[np.array([10_000, 18_000, 19_800, 19_980, 20_000]) - 1]
    assert list(result_of(latencies).latency_ms.values()) == pytest.approx(exact, rel=0.002)


def test_the_split_adds_up_to_the_mean():
    split = result_of(np.full(100, 0.01), device_ns=2e6, driver_ns=5e6).split_ms
    assert dataclasses.astuple(split) == pytest.approx((0, 5, 3, 2))


def test_a_late_reply_is_a_missed_deadline_and_warm_up_is_left_out():
    result = result_of(np.tile([0.001, 0.004], 500), Load(rate=200, warmup=1), timeout=0.002)
    assert (result.requests, result.errors["MISSED_DEADLINE_TRANSIENT"].count) == (800, 400)
    assert (result.latency_ms["max"], result.failure_ms["p50"]) == pytest.approx((1, 4), rel=0.01)


def test_a_busy_generator_is_blamed_unless_it_kept_the_rate():
    busy, latencies = IDLE._replace(busy=0.97), np.full(1000, 0.001)
    assert (
        "97% of a core" in result_of(latencies, Load(in_flight=8, warmup=0), generator=busy).generator_limit
    )
    assert result_of(latencies, generator=busy).generator_limit is None


def test_failures_cannot_hide_from_a_bound_on_p99():
    latencies = np.full(100, 0.001)
    refused = result_of(latencies, status=[ErrorStatus.MISSED_DEADLINE_TRANSIENT] * 5 + [0] * 95)
    assert Bounds(p99_ms=2).missed_by(refused) == ["5.00% of requests failed, over 1%"]
    assert Bounds(p99_ms=2, error_share=0.05).missed_by(refused) == []
    assert Bounds().missed_by(result_of(latencies, status=NO_REPLY)) == ["no request succeeded"]


@pytest.mark.parametrize("first", [40, 1000, 9000])
def test_the_search_finds_the_knee_from_either_side(first):
    def run(load):
        return result_of(np.full(200, 0.001 if load.rate <= 700 else 0.1), load)

    best = search_rate(run, Load(rate=first, warmup=0), Bounds(p99_ms=10))
    assert 700 / 1.05 <= best.load.rate <= 700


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
