"""The threads that run queued jobs."""

import asyncio
import itertools
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from nnhal.hal import ExecutionPreference, HalError
from nnhal.server.device import stacking
from nnhal.server.device.fair_queue import FairQueue
from nnhal.server.device.job import Job

Outcomes: TypeAlias = list[tuple[Job, HalError | None]]

# Short jobs are taken several at a time, to share one wake-up of the event loop.
_TURN_SECONDS = 1e-3
# After jobs last overlapped, each keeps to one thread for this long.
_CROWDED_SECONDS = 0.02
_WIDEST = 8
_NICENESS = 5  # so that urgent work can get in through gRPC while every worker is busy


class Workers:
    def __init__(self, count: int, report: Callable[[Outcomes], None]) -> None:
        self.count = count
        # Whether something else needs a processor, for which the threads of one execution would wait.
        self.has_company: Callable[[], bool] = lambda: False
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._queue = FairQueue()
        self._asleep: list[queue.SimpleQueue[None]] = []
        self._busy_since: dict[int, float] = {}
        self._crowded_until = 0.0
        # A job on the loop cannot see others arrive, so only a wide job on a worker renews this.
        self.uncontended_until = 0.0
        self._closed = False
        for number in range(count):
            threading.Thread(target=self._work, args=(number,), name=f"nnhal-{number}", daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._busy_since or self._queue)

    def is_alone(self, job: Job) -> bool:
        """Whether a heavy job that starts now may take every processor."""
        return (
            job.form.heavy
            and job.model.preference == ExecutionPreference.FAST_SINGLE_ANSWER
            and self.count > 1
            and time.monotonic() >= self._crowded_until
        )

    def push(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            for job in jobs:
                self._queue.push(job)
            self._wake_one()

    def withdraw(self, job: Job) -> None:
        with self._lock:
            self._queue.remove(job)

    def seconds_ahead_of(self, job: Job) -> float:
        return self._queue.seconds_ahead_of(job) / self.count

    def longest_run(self) -> float:
        """For how long the oldest native call has been running."""
        now = time.monotonic()
        return now - min(list(self._busy_since.values()), default=now)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._asleep:
                self._wake_one()

    def _wake_one(self) -> None:
        if self._asleep:
            self._asleep.pop().put(None)  # the last to sleep has the warmest caches

    def _work(self, number: int) -> None:
        if sys.platform == "linux":  # where each thread has its own niceness
            os.nice(_NICENESS)
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        while not self._closed:
            if not self._take_turn(number, bell):
                bell.get()

    def _take_turn(self, number: int, bell: "queue.SimpleQueue[None]") -> bool:
        with self._lock:
            if not self._queue:
                self._asleep.append(bell)
                return self._closed
            jobs = self._take()
            start = time.monotonic()
            if self._queue or self._busy_since or self.has_company():
                self._crowded_until = start + _CROWDED_SECONDS
            if self._queue:
                self._wake_one()
            self._busy_since[number] = start
        outcomes = self._run(jobs)
        with self._lock:
            del self._busy_since[number]
            self._queue.charge(jobs[0].model.caller, time.monotonic() - start - sum(job.cost for job in jobs))
            if not self._closed:
                self._loop.call_soon_threadsafe(self._report, outcomes)
        return True

    def _take(self) -> list[Job]:
        """The next job, and as many behind it for the same model as belong in one turn."""
        lane = self._queue.next_up()
        first = next(iter(lane))
        model = first.model
        if model.max_batch:
            # Other idle workers get their part, and clients that each prepared the model share stacks.
            most = min(model.max_batch, math.ceil(len(lane) / (self.count - len(self._busy_since))))
            alike = itertools.takewhile(
                lambda job: job.model.loaded is model.loaded and job.model.max_batch == model.max_batch, lane
            )
        else:
            most = int(_TURN_SECONDS / max(first.cost, 1e-5)) if first.form.quick else 1
            alike = itertools.takewhile(lambda job: job.model is model and job.form is first.form, lane)
        jobs = list(itertools.islice(alike, max(most, 1)))
        for job in jobs:
            self._queue.remove(job)
        self._queue.charge(model.caller, sum(job.cost for job in jobs))
        return jobs

    def _run(self, jobs: list[Job]) -> Outcomes:
        model = jobs[0].model
        loaded = model.loaded
        wide = self.is_alone(jobs[0])
        if wide:
            try:
                instance = loaded.wide.pop()
            except IndexError:
                loaded.widen(min(self.count, _WIDEST))
                wide = False
        if not wide:
            instance = loaded.take()
        outcomes: Outcomes = []
        for stack in stacking.stacks(jobs) if model.max_batch else ([job] for job in jobs):
            start = time.monotonic()
            for job in stack:
                job.started = start
            errors = stacking.run_stacked(stack, instance)
            end = time.monotonic()
            for job, error in zip(stack, errors, strict=True):
                job.finished = end
                outcomes.append((job, error))
            if not wide and not any(errors) and not stack[0].aborted:
                stack[0].form.observe((end - start) / len(stack), stack[0].outputs)
        (loaded.wide if wide else loaded.idle).append(instance)
        if wide and not self._queue and self.is_alone(jobs[0]):
            self.uncontended_until = end + _CROWDED_SECONDS / 2
        return outcomes
