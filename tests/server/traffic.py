"""Clients that keep a server busy in every stateless way, and check each answer."""

import collections
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nnhal.client import connect
from tests.networks import adder
from tests.server.specimens import X
from tests.servers import eventually


def _singly(model, inputs):
    return map(model.run, inputs)


def _through_a_burst(model, inputs):
    with model.burst() as burst:
        yield from map(burst.run, inputs)


def _pipelined(model, inputs):
    return model.map(inputs)


class Traffic:
    """Leaving the block raises the first failure of any client."""

    def __init__(self, target, copies=1, **access):
        self.answers = collections.Counter()
        self._stopping = threading.Event()
        ways = [_singly, _through_a_burst, _pipelined] * copies
        self._pool = ThreadPoolExecutor(len(ways))
        self.devices = [connect(target, **access) for _ in ways]
        self._clients = [
            self._pool.submit(self._work, number, way, self.devices[number])
            for number, way in enumerate(ways)
        ]

    def _work(self, number, way, device):
        with device:
            counts = itertools.takewhile(lambda _: not self._stopping.is_set(), range(2**23))
            for count, [output] in enumerate(way(device.prepare(adder(number)), (X + n for n in counts))):
                assert np.array_equal(output, X + count + number), "a wrong answer"
                self.answers[number] += 1

    def progress(self, answers=20):
        """Waits until every client has had that many more."""
        before = self.answers.copy()
        for number, client in enumerate(self._clients):
            eventually(lambda: client.done() or self.answers[number] >= before[number] + answers)  # noqa: B023
            if client.done():
                client.result()

    def __enter__(self):
        try:
            self.progress()
        except BaseException:
            self._stopping.set()
            raise
        return self

    def __exit__(self, *failure):
        self._stopping.set()
        self._pool.shutdown(wait=False)
        for client in self._clients:
            client.result(30)
