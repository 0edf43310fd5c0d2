"""Results without a server or a clock: made-up latencies go through the real tally."""

import math

import numpy as np

from nnhal.client.load import Load
from nnhal.client.load.arrivals import Arrivals
from nnhal.client.load.records import ROW, Finished
from nnhal.client.load.tally import Tally
from nnhal.hal import ErrorStatus

IDLE = Finished(
    busy=0.1, lateness=0, messages={ErrorStatus.GENERAL_FAILURE: "it broke"}, server_times=None, abandoned=0
)
LONG_AGO = -1e6  # so that the measured time is over, however lately the machine started


def all_arrivals(load, *part, seed=None):
    arrivals, times = Arrivals(load, 0.0, *part, seed=seed), []
    while taken := arrivals.take(math.inf, 100):
        times += taken
    return np.array(times)


def result_of(latencies, load=Load(rate=1000, warmup=0), timeout=None, generator=IDLE, due=None, **columns):  # noqa: B008
    rows = np.zeros(len(latencies), ROW)
    if due is None:
        due = np.linspace(0, load.duration, len(rows), endpoint=False)
    rows["due"] = rows["sent"] = LONG_AGO + due
    rows["ended"] = rows["due"] + latencies
    for name, values in columns.items():
        rows[name] = values
    tally = Tally(load, LONG_AGO, timeout)
    for chunk in np.array_split(rows, 7):
        tally.add(chunk.tobytes())
    return tally.result([generator], interrupted=False)


def queueing(service, seed=0):
    """Stands in for `LoadTester.run`: a server that answers in order, in `service` seconds each."""
    rng = np.random.default_rng(seed)

    def run(load):
        if load.in_flight:
            due = np.arange(round((load.warmup + load.duration) / service)) * service
            return result_of(np.full(len(due), load.in_flight * service), load, due=due)
        due = all_arrivals(load, seed=rng.integers(2**32))
        work_before = np.arange(len(due)) * service
        ended = np.maximum.accumulate(due - work_before) + work_before + service
        return result_of(ended - due, load, due=due)

    return run
