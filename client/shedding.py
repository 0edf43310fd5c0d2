"""Refuses at once the calls of an overloaded burst that would only be answered late.

A server refuses what its own queue makes hopeless, but it cannot see a backlog in the client or on the wire.
"""

import math
import time
from typing import Any

from nnhal.client.pending import Pending

_FEWEST_CALLS = 16
_QUEUEING_SHARE = 0.5  # of the time that a deadline leaves over the quickest round trip


class Shedder:
    """Times one call after another. It refuses nothing until one is late, nor once the queue has gone."""

    def __init__(self) -> None:
        self._quickest = math.inf
        self._seconds_each = 0.0  # what each call ahead adds to the wait; 0 unless the burst is overloaded
        self._probe: tuple[float, int] | None = None  # when it was submitted, and behind how many

    def admits(self, call: Pending[Any], ahead: int) -> bool:
        if (
            self._seconds_each
            and ahead >= _FEWEST_CALLS
            and ahead * self._seconds_each > self._allowed_wait(call, time.monotonic())
        ):
            return False
        if self._probe is None:
            self._probe = time.monotonic(), ahead
            call.when_done(self._learn)
        return True

    def _learn(self, call: Pending[Any]) -> None:
        if self._probe:
            (submitted, ahead), self._probe, now = self._probe, None, time.monotonic()
            self._quickest = min(self._quickest, now - submitted)
            waited = now - submitted - self._quickest
            if waited < self._allowed_wait(call, submitted) / 4:
                self._seconds_each = 0.0
            elif now >= call.deadline or self._seconds_each:
                self._seconds_each = waited / max(ahead, _FEWEST_CALLS)

    def _allowed_wait(self, call: Pending[Any], submitted: float) -> float:
        return _QUEUEING_SHARE * (call.deadline - submitted - self._quickest)
