"""Keeps the event loop awake between requests that follow each other closely, as the HAL's own burst does.

Waking a sleeping processor, above all a virtual one, can take longer than a small model runs.
"""

import asyncio
import os
import time

from nnhal.server.device.scheduling.scheduler import Scheduler


class Poller:
    def __init__(self, scheduler: Scheduler) -> None:
        self._window = scheduler.poll_seconds
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()
        self._until = 0.0
        self._worthwhile = self._polling = False

    def heard(self) -> None:
        """A request has come. Only if that was within the window are its result and the next polled for."""
        self._worthwhile = time.monotonic() < self._until
        if self._worthwhile:
            self.answered()

    def answered(self) -> None:
        self._until = time.monotonic() + self._window
        if self._worthwhile and not self._polling:
            self._polling = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        # With more work than one execution on one thread, the processors have better things to do.
        scheduler = self._scheduler
        is_wide = scheduler.turns and scheduler.turns[0].threads > 1
        if time.monotonic() < self._until and scheduler.is_quiet and not is_wide:
            os.sched_yield()
            self._loop.call_soon(self._poll)
        else:
            self._polling = False
