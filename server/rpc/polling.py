"""Keeps the event loop awake between requests that follow each other closely, as the HAL's own burst does.

Waking a sleeping processor, above all a virtual one, can take longer than a small model runs.
"""

import asyncio
import os
import time

from nnhal.server.device.scheduling.scheduler import Scheduler


class Poller:
    def __init__(self, window: float, scheduler: Scheduler) -> None:
        # With one processor, polling would only spend the quota that the work needs.
        self._window = window if scheduler.cores > 1 else 0.0
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()
        self._until = 0.0
        self._worthwhile = self._polling = False

    def heard(self) -> None:
        """A request has come. Unless it came within the window, the next is not polled for."""
        self._worthwhile = time.monotonic() < self._until

    def answered(self) -> None:
        self._until = time.monotonic() + self._window
        if self._worthwhile and not self._polling:
            self._polling = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        if time.monotonic() < self._until and not self._scheduler.turns:
            os.sched_yield()
            self._loop.call_soon(self._poll)
        else:
            self._polling = False
