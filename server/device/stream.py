"""A stream of executions, whatever carries it: a reader that submits jobs, and a writer that sends answers.

A codec gives its messages their meaning. The stream owns the window, the order of answers, the moment to
write, and what becomes of jobs whose client has left.
"""

import asyncio
import collections
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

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


Answer: TypeAlias = Job | Notice


class Transport(Protocol):
    async def read(self) -> Any:
        """The next message, or None once the client has sent its last."""

    async def write(self, message: bytes) -> bool:
        """False if the client has left."""


class Codec(Protocol):
    def decode(self, message: Any) -> None:
        """Calls the stream's `submit`, `notify` and `cancel`."""

    def encode(self, answers: Collection[Answer]) -> tuple[bytes, int]:
        """One message, and how many of the first answers it holds."""


class ExecutionStream:
    def __init__(self, scheduler: Scheduler, *, ordered: bool) -> None:
        """If `ordered`, answers leave in the order of their requests. Otherwise as they are ready."""
        self._scheduler = scheduler
        self._ordered = ordered
        self._running: set[Job] = set()
        self._in_line: collections.deque[Answer] = collections.deque()  # if ordered
        self._ready: collections.deque[Answer] = collections.deque()
        self._unanswered = self._unanswered_bytes = 0
        self._closed = False
        self._gathering: asyncio.TimerHandle | None = None
        self._gather_until = 0.0
        self._has_output = asyncio.Event()
        self._wrote = asyncio.Event()

    async def serve(self, transport: Transport, codec: Codec, first: Any = None) -> None:
        """`first` is a message that has been read already."""
        writer = asyncio.create_task(self._write(transport, codec))
        writer.add_done_callback(lambda _: self._wrote.set())
        try:
            if first is not None:
                codec.decode(first)
            while not writer.done() and (message := await transport.read()) is not None:
                codec.decode(message)
                del message
                while self._is_full() and not writer.done():
                    await self._progress()
            while (self._unanswered or self._has_output.is_set()) and not writer.done():
                await self._progress()
            if writer.done():
                writer.result()
        finally:
            writer.cancel()
            self._close()

    def submit(self, jobs: Sequence[Job], queue: Scheduler | SerialQueue, held_bytes: int = 0) -> None:
        """They share a profile, and their `on_done` calls `finished`."""
        profile = jobs[0].profile
        nbytes = max(held_bytes, profile.input_bytes) + profile.output_bytes
        for job in jobs:
            job.window_bytes = nbytes
        self._unanswered += len(jobs)
        self._unanswered_bytes += len(jobs) * nbytes
        self._running.update(jobs)
        if self._ordered:
            self._in_line.extend(jobs)
        queue.submit(jobs)

    def notify(self, notice: Notice) -> None:
        self._unanswered += 1
        self._unanswered_bytes += notice.window_bytes
        if self._in_line:
            self._in_line.append(notice)
        else:
            self._ready.append(notice)
            self._has_output.set()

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
                self._ready.append(line.popleft())
                self._has_output.set()
        else:
            self._ready.append(job)
            if job.error or len(self._ready) > _GATHER_SHARE * len(self._running):
                self._has_output.set()
            elif (
                self._gathering is None or job.deadline < self._gather_until + _GATHER_SECONDS / _GATHER_SHARE
            ):
                self._gather(min(_GATHER_SECONDS, (job.deadline - job.finished) * _GATHER_SHARE))

    def _is_full(self) -> bool:
        return self._unanswered >= WINDOW_CALLS or (
            self._unanswered > 1 and self._unanswered_bytes > WINDOW_BYTES
        )

    async def _progress(self) -> None:
        self._wrote.clear()
        await self._wrote.wait()

    def _gather(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        if self._gathering is None or until < self._gather_until:
            self._stop_gathering()
            self._gathering, self._gather_until = call_at(until, self._has_output.set), until

    def _stop_gathering(self) -> None:
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None

    async def _write(self, transport: Transport, codec: Codec) -> None:
        while await self._has_output.wait():
            while self._ready:
                if not await transport.write(self._next_message(codec)):
                    return
                self._wrote.set()
            self._has_output.clear()
            self._wrote.set()

    def _next_message(self, codec: Codec) -> bytes:
        self._stop_gathering()
        message, count = codec.encode(self._ready)
        self._unanswered -= count
        for _ in range(count):
            answer = self._ready.popleft()
            self._unanswered_bytes -= answer.window_bytes
            if isinstance(answer, Job):
                answer.release()
        return message

    def _close(self) -> None:
        self._closed = True
        self._stop_gathering()
        for answers in (self._ready, self._in_line):
            while answers:
                if isinstance(answer := answers.pop(), Job) and answer.done:
                    answer.release()
        # The latest first, or each would start the next of a serial queue.
        for job in sorted(self._running, key=lambda job: -job.received):
            self._scheduler.abort(job, cancelled())
