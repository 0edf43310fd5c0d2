"""The race's own logic, and its clients against nnhal. Triton itself is left to `make bench`."""

import contextlib
import time
from xml.etree import ElementTree

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from benchmarks.race import __main__ as command
from benchmarks.race import plot, report, track
from benchmarks.race.events import Event
from benchmarks.race.laps import (
    BARE,
    BURST,
    CALLS,
    IN_PROCESS,
    KSERVE,
    NNHAL,
    RUN,
    STREAM,
    TRITON,
    Contestant,
    Entry,
    Lap,
    Pace,
    Sample,
    compete,
)
from benchmarks.race.results import Results
from benchmarks.race.workloads import echo

ECHO = echo("1 kB", 1000)


def steady(server, interface, cost, cpu=1, **terms):
    return Contestant(Entry(server, "", interface, str(cost)), lambda _: Sample(cost, cpu), **terms)


def measured(server, transport, interface, microseconds, cpu=0):
    return Entry(server, transport, interface, samples=[Sample(microseconds / 1e6, cpu / 1e6)])


def test_the_final_has_each_heats_winner_and_tritons_runner_up_and_thriftiest():
    theirs = [steady(TRITON, STREAM, cost) for cost in (3, 1, 2)]
    theirs += [steady(TRITON, CALLS, 5), steady(TRITON, CALLS, 4), steady(TRITON, CALLS, 6, cpu=0)]
    ours = [steady(NNHAL, BURST, cost) for cost in (8, 7)]
    ours += [steady(NNHAL, RUN, cost, apart=True) for cost in (9, 10)]
    finalists = compete(theirs + ours, Pace(1, fewest_rounds=3, most_rounds=5, budget=-1))
    assert sorted(entry.cost for entry in finalists) == [1, 2, 4, 6, 7, 9, 10]
    assert {len(entry.samples) for entry in finalists} == {3}


def test_the_report_sets_nnhals_slowest_latency_against_tritons_best(tmp_path):
    entries = [
        measured(IN_PROCESS, "", "", 100, cpu=200),
        measured(BARE, KSERVE, CALLS, 150, cpu=100),
        measured(TRITON, KSERVE, STREAM, 900),
        measured(TRITON, KSERVE, STREAM, 500),
        measured(TRITON, KSERVE, CALLS, 1000, cpu=250),
        measured(NNHAL, "tcp", BURST, 200),
        measured(NNHAL, "tcp", RUN, 300),
        measured(NNHAL, "grpc", BURST, 400),
        measured(NNHAL, KSERVE, CALLS, 2000, cpu=500),
    ]
    Results(events={"kws-latency": entries, "kws-flight": entries}).save(tmp_path / "race.json")
    events = Results.load(tmp_path / "race.json").events
    assert [line for line in report.markdown(events).splitlines() if "kws" in line] == [
        "| kws int8 | 100 | 400 | 900 | 100\N{EN DASH}200 |  | 300 |  | 1,900 | 2.00x |",
        "| kws int8 | 10,000 | 2,000 (20%) | 1,000 (10%) | 5,000 (50%) |  | 2,500 |  | 500 | 2.50x |",
        "| kws int8 | 300 |  | 250 |  |  |  |  | 500 | 0.50x |",
    ]
    assert {"200", "300", "400", "50%", "25%", "20%"} <= set(
        ElementTree.fromstring(plot.svg(events)).itertext()
    )


@pytest.mark.timeout(method="thread")  # the race has its own use for SIGALRM
def test_a_failed_event_loses_no_other_and_can_be_run_again_alone(tmp_path, monkeypatch):
    def run(*flags, **outcomes):
        def contestants(outcomes):
            if isinstance(outcome := outcomes.pop(0), Exception):
                raise outcome
            return [steady(NNHAL, BURST, outcome() if callable(outcome) else outcome)]

        events = {name: Event(ECHO, lambda _, x=each: contestants(x)) for name, each in outcomes.items()}
        monkeypatch.setattr(command, "EVENTS", events)
        monkeypatch.setattr("sys.argv", ["race", f"--output={tmp_path}", *flags])
        command.main()

    def saved():
        return {name: entry.cost for name, [entry] in Results.load(tmp_path / "race.json").events.items()}

    monkeypatch.setattr(command.triton, "install", lambda: None)
    monkeypatch.setattr(command, "MODELS", tmp_path)
    monkeypatch.setattr(command, "_EVENT_SECONDS", 1)
    crash = InferenceServerException("Triton crashed")
    with pytest.raises(SystemExit, match=r"wrong\|hung"):
        run(first=[1], wrong=[AssertionError(), 2], hung=[lambda: time.sleep(60)], crashed=[crash, 3])
    assert saved() == {"first": 1, "crashed": 3}
    run("--only=wrong|crashed", first=[4], wrong=[5], crashed=[6])
    assert saved() == {"first": 1, "wrong": 5, "crashed": 6}


def test_a_wrong_output_is_noticed():
    for wrong in (ECHO.expected + 1, ECHO.expected[0], None):
        with pytest.raises(AssertionError):
            ECHO.check(wrong, "a server")


@pytest.mark.parametrize("tls", [False, True])
def test_every_client_answers_each_input_within_its_window(tls, monkeypatch):
    class Counted(Lap):
        def __init__(self, *terms):
            super().__init__(*terms)
            self.sent = 0
            laps.append(self)

        def __next__(self):
            inputs = super().__next__()
            assert self.sent - self.answers <= self.in_flight
            self.sent += 1
            return inputs

        def done(self, output):
            assert np.array_equal(output, ECHO.expected)
            super().done(output)

    laps = []
    monkeypatch.setattr(track, "Lap", Counted)
    with contextlib.ExitStack() as servers:
        on = track.Track(servers, ECHO, tls)
        with on.clients:
            contestants = [*on.native("tcp", 3, clients=3)]
            for in_flight in (1, 4):
                contestants += [*on.native("tcp", in_flight), *on.nnhal_kserve(in_flight)]
            if not tls:
                contestants += [*on.native_in_place(1), *on.nnhal_kserve(1, shm=True), *on.bare_handler(4)]
            assert all(min(contestant.run(0.005)) > 0 for contestant in contestants)
    assert len(laps) == 2 * len(contestants)  # each has warmed up
    assert all(lap.answers == lap.sent for lap in laps)
