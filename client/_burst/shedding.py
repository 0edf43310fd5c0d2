"""Refuses at once the calls of an overloaded burst that would only be answered late.

A server cannot see a backlog in the client or on the wire, and what it refuses has already been sent.
"""

import math
import time

from nnhal.client._burst.call import BurstCall

_FEWEST_CALLS = 16
# A call may queue for this share of the time that its deadline leaves over the quickest round trip. The share
# grows while nothing is late, so that one bad moment does not limit a burst for good.
_QUEUEING_SHARE, _GROWTH_A_SECOND = 0.5, 0.1
_NO_QUEUE_SHARE = 0.1


class LoadShedder:
    """Times one call at a time. After a miss it refuses hopeless calls, until the queue is gone."""

    def __init__(self) -> None:
        self._missed_at = -math.inf
        self._quickest = math.inf
        self._seconds_each = 0.0  # what each call ahead adds to the wait; 0 unless the burst is overloaded
        self._probe: tuple[float, int] | None = None  # when it was submitted, and behind how many

    def note_miss(self) -> None:
        self._missed_at = time.monotonic()

    def admits(self, call: BurstCall, ahead: int) -> bool:
        if self._seconds_each and ahead >= _FEWEST_CALLS:
            now = time.monotonic()
            share = _QUEUEING_SHARE + _GROWTH_A_SECOND * (now - self._missed_at)
            if share < 1 and ahead * self._seconds_each > share * (call.deadline - now - self._quickest):
                return False
        if self._probe is None:
            self._probe = time.monotonic(), ahead
            call.when_done(self._learn)
        return True

    def _learn(self, call: BurstCall) -> None:
        if self._probe:
            (submitted, ahead), self._probe, now = self._probe, None, time.monotonic()
            self._quickest = min(self._quickest, now - submitted)
            waited = now - submitted - self._quickest
            if now >= call.deadline:
                self.note_miss()
            if waited < _NO_QUEUE_SHARE * (call.deadline - submitted - self._quickest):
                self._missed_at = -math.inf
            self._seconds_each = waited / max(ahead, _FEWEST_CALLS) if self._missed_at > -math.inf else 0.0
