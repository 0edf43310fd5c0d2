"""The race's own logic, and its clients against nnhal. Triton itself is left to `make bench`."""

from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.race import clients, report
from benchmarks.race.laps import LATENCY, THROUGHPUT, Entry, Event, Lap, Pace, compete
from benchmarks.race.workloads import PAYLOADS
from tests.servers import Served

ECHO = PAYLOADS["echo-1kB"]


@pytest.mark.parametrize(("figure", "finalists"), [(LATENCY, [1, 2, 4]), (THROUGHPUT, [3, 4, 5])])
def test_tritons_best_reach_the_final(figure, finalists):
    interfaces = {1: "stream", 2: "stream", 3: "stream", 4: "single", 5: "single"}
    contestants = [(Entry("Triton", way, str(n)), lambda _, n=n: n) for n, way in interfaces.items()]
    event = compete("kws", figure, [*contestants, (Entry("nnhal", "burst"), lambda _: 0)], Pace(3, 1))
    assert sorted(entry.median for entry in event.entries) == [0, *finalists]
    assert {len(entry.samples) for entry in event.entries} == {3}


def test_a_gain_is_over_tritons_best_and_a_missed_target_says_so():
    def event(figure, ours, *theirs):
        entries = [Entry("Triton", clients.KSERVE_STREAM, samples=[each]) for each in theirs]
        entries += [Entry("nnhal", clients.BURST, samples=[ours]), Entry("LiteRT", "", samples=[ours])]
        return Event("kws", figure, entries)

    events = [event(LATENCY, 200e-6, 300e-6, 900e-6), event(THROUGHPUT, 6000, 500, 1000)]
    assert "| 200 µs | 300 µs | 1.50x | 1.70x, MISSED |" in report.markdown(events)
    assert "| 6,000/s | 1,000/s | 6.00x | 5.00x, met |" in report.markdown(events)
    assert {"1.5x", "6.0x"} <= set(ElementTree.fromstring(report.plot(events)).itertext())


def test_a_wrong_output_stops_the_race():
    for wrong in (ECHO.x + 1, ECHO.x[0], None):
        with pytest.raises(AssertionError):
            ECHO.check(wrong, "a server")


def test_every_client_style_answers_each_input_within_its_window(tmp_path):
    class Counted(Lap):
        def __next__(self):
            x = super().__next__()
            self.sent.append(len(self.sent) - len(self.received))
            return x

        def done(self, output):
            self.received.append(output)

    path = ECHO.for_nnhal(tmp_path)
    with Served(model=f"echo={path}") as server, clients.kserve(server.target) as kserve:
        for in_flight in (1, 4):
            with clients.native(server.target, path, None, in_flight) as native:
                for style in (native | kserve("echo", ECHO.x)).values():
                    lap = Counted(ECHO.x, in_flight, seconds=0.02)
                    lap.sent, lap.received = [], []
                    style(lap)
                    assert len(lap.received) == len(lap.sent)
                    assert max(lap.sent) <= in_flight
                    assert np.all(np.array(lap.received) == ECHO.x)
