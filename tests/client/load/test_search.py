"""How long a trial runs and which rates are tried, against simulated servers."""

import collections
import dataclasses

import numpy as np
import pytest

from nnhal.client.load import Bounds, Load, run_trial, search_rate
from nnhal.client.load.trials import without_superseded
from nnhal.hal import HalError
from tests.client.load.simulation import queueing, result_of

P99 = Bounds(p99_ms=10)


class Recorded(list):
    """A `run` that keeps its results."""

    def __init__(self, run):
        self._run = run

    def __call__(self, load):
        self.append(self._run(load))
        return self[-1]


def quick_if(is_quick):
    """`is_quick` takes the rate, and how many times it has been run before."""
    runs = collections.Counter()

    def run(load):
        quick = is_quick(load.rate, runs[load.rate])
        runs[load.rate] += 1
        return result_of(np.full(round(load.rate * load.duration), 0.001 if quick else 0.1), load)

    return Recorded(run)


def at(rate):
    return Load(rate=rate, warmup=0, duration=1)


@pytest.mark.parametrize(("load", "runs"), [(at(20), 1), (Load(in_flight=1, duration=0.1), 2)])
def test_a_trial_lasts_until_its_sample_supports_p99(load, runs):
    result = run_trial(run := Recorded(queueing(0.002)), load, P99)
    assert (P99.missed_by(result), len(run)) == ([], runs)
    assert 459 <= result.requests < 1000


def test_a_trial_that_is_mostly_silence_is_prolonged_to_take_in_more_traffic():
    result = run_trial(queueing(0.002), Load(rate=100, on_off=(1.2, 8.8), warmup=1, duration=5), P99)
    assert P99.missed_by(result) == []


def test_a_load_that_is_all_silence_is_refused_and_not_blamed_on_the_server():
    with pytest.raises(HalError, match="off for all of the measured time"):
        Load(rate=100, on_off=(1, 9), warmup=1, duration=5)


@pytest.mark.parametrize(("load", "bounds"), [(at(2), P99), (at(1000), P99), (at(20), Bounds(error_share=0))])
def test_a_trial_is_not_prolonged_in_vain(load, bounds):
    run_trial(run := Recorded(queueing(0.0005)), load, bounds)
    assert [result.load for result in run] == [load]


@pytest.mark.parametrize(("every", "outcome"), [(130, "pass"), (101, "unproven")])
def test_a_close_call_gets_a_larger_sample_within_the_longest_duration(every, outcome):
    def run(load):
        numbers = np.arange(1, round(load.rate * load.duration) + 1)
        return result_of(np.where(numbers % every, 0.001, 0.1), load)

    result = run_trial(run, at(1000), P99, max_duration=30)
    assert P99.judge(result).outcome == outcome
    assert 1 < result.load.duration <= 30


@pytest.mark.parametrize("first", [1, 40, 1000, 9000])
def test_the_search_finds_the_knee_from_either_side_and_repeats_both_ends(first):
    best = search_rate(run := quick_if(lambda rate, _: rate <= 700), at(first), P99)
    assert 700 / 1.05 <= best.load.rate <= 700
    assert best.requests >= 459
    rates = [result.load.rate for result in run]
    assert rates.count(best.load.rate) == rates.count(min(rate for rate in rates if rate > 700)) == 2


def test_a_lucky_pass_is_not_the_answer():
    run = quick_if(lambda rate, before: rate <= 700 or (rate == 1000 and not before))
    assert 700 / 1.05 <= search_rate(run, at(1000), P99).load.rate <= 700


def test_an_unlucky_failure_does_not_cap_the_search():
    run = quick_if(lambda rate, before: rate <= 3000 and (rate != 1000 or before))
    assert 3000 / 1.05 <= search_rate(run, at(1000), P99).load.rate <= 3000


@pytest.mark.parametrize("seed", range(10))
def test_on_an_erratic_server_the_search_ends_and_promises_no_rate_that_failed(seed):
    rng = np.random.default_rng(seed)
    run = quick_if(lambda rate, _: rate <= 500 or (rate <= 2000 and rng.random() < 0.5))
    best = search_rate(run, at(1000), P99)
    assert len(run) <= 24
    assert [P99.missed_by(result) for result in run if result.load.rate == best.load.rate] == [[], []]


def test_a_longer_repeat_does_not_supersede_a_failure():
    run = quick_if(lambda _, before: before)
    for duration in (1, 7, 14):
        run(dataclasses.replace(at(100), duration=duration))
    assert without_superseded(run, P99) == run


def test_a_server_too_slow_to_give_a_sample_has_no_answer():
    assert search_rate(run := Recorded(queueing(0.5)), at(2), Bounds(p99_ms=1000)) is None
    assert len(run) <= 3


def test_a_generous_bound_does_not_promise_more_than_the_server_can_do():
    best = search_rate(queueing(0.002), Load(rate=515), Bounds(p99_ms=60_000))
    assert 500 / 1.05 <= best.load.rate <= 500 * 1.015


def test_an_interrupted_search_stops_without_an_answer():
    run = Recorded(lambda load: dataclasses.replace(queueing(0.0005)(load), interrupted=True))
    assert (search_rate(run, at(1000), P99), len(run)) == (None, 1)
