"""How many of `map`'s items may be in flight if each is to be answered within its timeout."""

import math
import time
from collections.abc import Callable

from nnhal.client._burst.call import BurstCall
from nnhal.hal import HalError

# An item may queue for this share of the time that its timeout leaves over the quickest answer.
_QUEUEING_SHARE = 0.5


class Pacer:
    """A congestion window. It starts at one item, follows the measured latency, and halves at each miss."""

    def __init__(self, timeout: float, most: int, network_seconds: Callable[[], float]) -> None:
        self.limit = 1
        self.probing = False  # whether a call is being timed
        self._timeout = timeout
        self._most = most
        self._network_seconds = network_seconds
        self._quickest = math.inf

    def probe(self, call: BurstCall, in_flight: int) -> None:
        """Times the call that has just filled the window, and so has the longest wait ahead of it."""
        self.probing, started = True, time.monotonic()

        def answered(call: BurstCall) -> None:
            if not isinstance(call.outcome, HalError):
                self.observe(in_flight, time.monotonic() - started)
            self.probing = False

        call.when_done(answered)

    def observe(self, in_flight: int, latency: float) -> None:
        self._quickest = min(self._quickest, latency)
        target = self._quickest + _QUEUEING_SHARE * (self._timeout - self._quickest)
        # At worst, latency grows in proportion to the items in flight.
        safe = in_flight * target / max(latency, 1e-6)
        # The network's part of it does not grow. That is only an estimate, so it is trusted step by step.
        network = min(self._network_seconds(), self._quickest)
        likely = in_flight * (target - network) / max(latency - network, 1e-6)
        self.limit = int(min(max(safe, min(likely, 2 * self.limit), 1), self._most))

    def note_miss(self) -> None:
        self.limit = max(self.limit // 2, 1)
