"""A stream of executions, whatever carries it and whatever its messages look like.

It owns the window, the order of answers, the moment to send them, and what becomes of jobs whose client has
left. A codec turns messages into calls of `submit`, and answers into messages. A transport moves them.
"""

import asyncio
import collections
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from nnhal.server.device.ledger import Lease
from nnhal.server.device.scheduling.job import Job, cancelled
from nnhal.server.device.scheduling.scheduler import Scheduler
from nnhal.server.device.scheduling.serial_queue import SerialQueue
from nnhal.server.device.timers import call_at

# The stream is not read while this much is unanswered, which slows the sender.
WINDOW_CALLS = 1024
WINDOW_BYTES = 64 * 2**20
# Behind a deep queue, results wait to share a message until they are this share of what is queued. None
# waits longer than this share of the time that its deadline leaves, or than these seconds.
_GATHER_SHARE, _GATHER_SECONDS = 1 / 6, 0.008


@dataclass(slots=True)
class Notice:
    """An answer that no job stands behind, such as a refusal."""

    content: Any
    window_bytes: int = 0
    lease: Lease | None = None

    def release(self) -> None:
        if self.lease:
            self.lease.release()


Answer: TypeAlias = Job | Notice


class Codec(Protocol):
    stream: "ExecutionStream"

    def decode(self, message: Any) -> None:
        """Calls the stream's `submit`, `notify` and `cancel`."""

    def encode(self, answers: Collection[Answer]) -> tuple[list[bytes], int]:
        """The pieces of one message, and how many of the first answers it holds."""


class ExecutionStream:
    def __init__(self, scheduler: Scheduler, *, ordered: bool) -> None:
        """If `ordered`, answers leave in the order of their requests. Otherwise as they are ready."""
        self.unanswered = 0
        self.ready: collections.deque[Answer] = collections.deque()
        self.on_output: Callable[[], None] = lambda: None  # tells the transport to take what is ready
        self._scheduler = scheduler
        self._ordered = ordered
        self._running: set[Job] = set()
        self._in_line: collections.deque[Answer] = collections.deque()  # if ordered
        self._unanswered_bytes = 0
        self._closed = False
        self._gathering: asyncio.TimerHandle | None = None
        self._gather_until = 0.0

    @property
    def is_full(self) -> bool:
        count = self.unanswered
        return count >= WINDOW_CALLS or (count > 1 and self._unanswered_bytes > WINDOW_BYTES)

    def submit(self, jobs: Sequence[Job], queue: Scheduler | SerialQueue, held_bytes: int = 0) -> None:
        """They share a profile, and their `on_done` calls `finished`."""
        profile = jobs[0].profile
        nbytes = max(held_bytes, profile.input_bytes) + profile.output_bytes
        for job in jobs:
            job.window_bytes = nbytes
        self.unanswered += len(jobs)
        self._unanswered_bytes += len(jobs) * nbytes
        self._running.update(jobs)
        if self._ordered:
            self._in_line.extend(jobs)
        queue.submit(jobs)

    def expect(self, notice: Notice) -> None:
        """Counts a notice towards the window, until it is passed to `deliver`."""
        self.unanswered += 1
        self._unanswered_bytes += notice.window_bytes

    def deliver(self, notice: Notice) -> None:
        if self._closed:
            notice.release()
        elif self._in_line:
            self._in_line.append(notice)
        else:
            self.ready.append(notice)
            self.on_output()

    def notify(self, notice: Notice) -> None:
        self.expect(notice)
        self.deliver(notice)

    def cancel(self, tags: Collection[object]) -> None:
        for job in [job for job in self._running if job.tag in tags]:
            self._scheduler.abort(job, cancelled())

    def finished(self, job: Job) -> None:
        self._running.remove(job)
        if self._closed:
            job.release()
        elif self._ordered:
            line = self._in_line
            while line and (isinstance(line[0], Notice) or line[0].done):
                self.ready.append(line.popleft())
                self.on_output()
        else:
            self.ready.append(job)
            if job.error or len(self.ready) > _GATHER_SHARE * len(self._running):
                self.on_output()
            elif not self._gathering or job.deadline < self._gather_until + _GATHER_SECONDS / _GATHER_SHARE:
                self._gather(min(_GATHER_SECONDS, (job.deadline - job.finished) * _GATHER_SHARE))

    def next_message(self, codec: Codec) -> list[bytes]:
        """Takes some of what is ready off the window and the ledger."""
        if self._gathering:
            self._stop_gathering()
        pieces, count = codec.encode(self.ready)
        self.unanswered -= count
        for _ in range(count):
            answer = self.ready.popleft()
            self._unanswered_bytes -= answer.window_bytes
            answer.release()
        return pieces

    def close(self) -> None:
        self._closed, self.on_output = True, lambda: None
        self._stop_gathering()
        for answers in (self.ready, self._in_line):
            while answers:
                if isinstance(answer := answers.pop(), Notice) or answer.done:
                    answer.release()
        # The latest first, or each would start the next of a serial queue.
        for job in sorted(self._running, key=lambda job: -job.received):
            self._scheduler.abort(job, cancelled())

    def _gather(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        if self._gathering is None or until < self._gather_until:
            self._stop_gathering()
            self._gathering, self._gather_until = call_at(until, self.on_output), until

    def _stop_gathering(self) -> None:
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
