"""Fails a burst's calls at their deadlines when nobody is waiting for them."""

import math
import threading
import time
from collections.abc import Callable

from nnhal.client._burst.call import BurstCall
from nnhal.client._runtime.base import Runtime
from nnhal.client._runtime.deadlines import time_left
from nnhal.client._runtime.promise import AutoResetEvent

_RESOLUTION_SECONDS = 0.001
_MOST_BUSY_SHARE = 0.1  # of the timer's time, however long the queue is


class DeadlineTimer:
    """One timer for all calls. It keeps the earliest deadline, and looks through the calls when that comes.

    So a call that is answered in time costs one comparison, and no timer is set and cancelled for it.
    """

    def __init__(self, runtime: Runtime, unanswered: Callable[[], list[BurstCall]]) -> None:
        self.due = math.inf
        self._runtime = runtime
        self._unanswered = unanswered
        self._lock = threading.Lock()
        self._wakeup = AutoResetEvent(runtime)
        self._started = self._stopped = False

    def advance_to(self, deadline: float) -> None:
        """For a deadline earlier than `due`, once its call is among the unanswered."""
        with self._lock:
            self.due = min(self.due, deadline)
            started, self._started = self._started, True
        if started:
            self._wakeup.set()
        else:
            self._runtime.spawn(self._run())

    def stop(self) -> None:
        self._stopped = True
        self._wakeup.set()

    async def _run(self) -> None:
        while not self._stopped:
            if self.due > time.monotonic():
                await self._wakeup.wait(time_left(self.due))
            else:
                self._expire_overdue()

    def _expire_overdue(self) -> None:
        self.due = earliest = math.inf  # first, so that a call which this pass misses sets it
        now = time.monotonic()
        for call in self._unanswered():
            if call.deadline <= now:
                call._expire()
            elif call.deadline < earliest:
                earliest = call.deadline
        finished = time.monotonic()
        rest = max(_RESOLUTION_SECONDS, (finished - now) / _MOST_BUSY_SHARE)
        with self._lock:
            self.due = max(min(self.due, earliest), finished + rest)
