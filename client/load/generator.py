"""Sends one process's part of a load. It notes a few numbers for each request, and sums nothing."""

import array
import asyncio
import itertools
import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from nnhal.client.load.arrivals import Arrivals, next_on
from nnhal.client.load.plan import Workload, share
from nnhal.client.load.records import NO_REPLY, NOT_SENT, Finished, Start
from nnhal.client.load.senders import Sender, ServerTimes
from nnhal.hal import HalError

_SENDS_IN_A_TURN = 256  # after which replies are read
# Sleeping saves the generator's core. It may do so for this share of the latency, within these limits.
_SLEEP_SHARE, _SHORTEST_SLEEP, _LONGEST_SLEEP = 0.05, 100e-6, 1e-3
_FLUSH_SECONDS = 0.05
_FLUSH_NUMBERS = 64_000 // 8  # well within a socket's buffer, so that flushing does not wait for the reader
_PATIENCE_WHEN_STOPPED = 0.25


class Generator:
    """It needs the process's SIGALRM, since an event loop's own timers round to a millisecond."""

    def __init__(
        self,
        workload: Workload,
        index: int,
        start: Start,
        senders: Sequence[Sender],
        samples: Sequence[Any],
        most_outstanding: int,
        emit: Callable[[bytes], None],
    ) -> None:
        load = self._load = start.load
        self._begin = start.begin
        self._end = start.begin + load.warmup + load.duration
        self._timeout = workload.timeout
        self._patience = max(load.patience, workload.timeout or 0)
        self._arrivals = Arrivals(load, start.begin, index, workload.processes) if load.rate else None
        self._limit = most_outstanding if load.rate else share(load.in_flight, index, workload.processes)
        self._server_times = senders[0].server_times
        self._senders = senders
        self._sends = itertools.cycle([sender.send for sender in senders])
        self._samples = itertools.cycle(samples)
        self._emit = emit
        self._loop = asyncio.get_running_loop()
        self._outstanding: dict[Any, tuple[float, float]] = {}  # when each was due, and when sent
        self._rows = array.array("d")
        self._messages: dict[int, str] = {}
        self._wake_on_reply = False
        self._held_until = 0.0  # the last time that the server, and not the generator, kept a request back
        self._lateness, self._sent = 0.0, 0

    async def run(self) -> Finished:
        self._loop.add_signal_handler(signal.SIGALRM, self._turn)
        self._sleep_until(self._begin)
        await self._flush_until(lambda now: now >= min(self._begin + self._load.warmup, self._end))
        self._lateness, self._sent = 0.0, 0
        transports = self._transports()
        started, cpu = time.monotonic(), time.thread_time()
        before = asyncio.create_task(self._server_times())
        await self._flush_until(lambda now: now >= self._end)
        busy = (time.thread_time() - cpu) / max(time.monotonic() - started, _FLUSH_SECONDS)
        await self._flush_until(
            lambda now: now >= self._end + self._patience or not (self._outstanding or self._backlog())
        )
        abandoned = self._give_up()
        server_times = None
        if (first := await before) and not abandoned and (last := await self._server_times()):
            server_times = ServerTimes(*(b - a for a, b in zip(first, last, strict=True)))  # type: ignore[arg-type]
        transports |= self._transports()
        lateness = self._lateness / max(self._sent, 1)
        return Finished(busy, lateness, self._messages, server_times, abandoned, transports)

    def stop(self, end: float) -> None:
        self._end = min(self._end, end)
        self._patience = min(self._patience, end - self._end + _PATIENCE_WHEN_STOPPED)

    def _transports(self) -> frozenset[str]:
        return frozenset(sender.transport for sender in self._senders)

    def _turn(self) -> None:
        now = time.monotonic()
        if self._arrivals:
            self._send_arrivals(self._arrivals, now)
        elif now < self._end:
            self._fill_window(now)

    def _fill_window(self, now: float) -> None:
        if (resume := next_on(self._load, self._begin, now)) > now:
            self._sleep_until(resume)
            return
        for _ in range(self._limit - len(self._outstanding)):
            self._send(now, now)
        self._wake_on_reply = True

    def _send_arrivals(self, arrivals: Arrivals, now: float) -> None:
        self._drop_arrivals(now - (self._timeout or self._patience), now)
        room = min(self._limit - len(self._outstanding), _SENDS_IN_A_TURN)
        if taken := arrivals.take(min(now, self._end), room):
            for due in taken:
                self._send(due, now)
            self._sent += len(taken)
            self._lateness += sum([now - due for due in taken if due > self._held_until])
        if len(self._outstanding) >= self._limit:
            self._wake_on_reply, self._held_until = True, math.inf
        elif arrivals.next < self._end:
            self._held_until = min(self._held_until, now)
            oldest, _ = next(iter(self._outstanding.values()), (now, now))
            rest = min(max(_SLEEP_SHARE * (now - oldest), _SHORTEST_SLEEP), _LONGEST_SLEEP)
            self._sleep_until(max(arrivals.next, now + rest))

    def _send(self, due: float, now: float) -> None:
        timeout = self._timeout and due + self._timeout - now
        call = next(self._sends)(next(self._samples), timeout)
        self._outstanding[call] = due, now
        call.when_done(self._note)

    def _note(self, call: Any) -> None:
        if times := self._outstanding.pop(call, None):
            status, timing = 0, call.timing
            if isinstance(outcome := call.outcome, HalError):
                status = outcome.status
                self._messages[status] = outcome.message
            row = (
                *times,
                time.monotonic(),
                status,
                timing.time_on_device_ns,
                timing.time_in_driver_ns,
                call.resent,
            )
            self._rows.extend(row)
            if self._wake_on_reply:
                self._wake_on_reply = False
                self._loop.call_soon(self._turn)
            if len(self._rows) > _FLUSH_NUMBERS:
                self._flush()

    def _backlog(self) -> bool:
        return self._arrivals is not None and self._arrivals.next < self._end

    def _drop_arrivals(self, due_before: float, now: float) -> None:
        while self._arrivals and self._arrivals.next < (until := min(due_before, self._end)):
            for due in self._arrivals.take(until):
                self._rows.extend((due, now, now, NOT_SENT, -1, -1, 0))
            if len(self._rows) > _FLUSH_NUMBERS:
                self._flush()

    def _give_up(self) -> int:
        signal.setitimer(signal.ITIMER_REAL, 0)
        now, abandoned = time.monotonic(), len(self._outstanding)
        self._drop_arrivals(math.inf, now)
        for times in self._outstanding.values():
            self._rows.extend((*times, now, NO_REPLY, -1, -1, 0))
        self._outstanding.clear()
        self._flush()
        return abandoned

    def _sleep_until(self, when: float) -> None:
        if when < self._end:
            signal.setitimer(signal.ITIMER_REAL, max(when - time.monotonic(), 1e-6))
        elif self._backlog():
            self._loop.call_soon(self._turn)

    async def _flush_until(self, done: Callable[[float], bool]) -> None:
        while not done(now := time.monotonic()):
            self._drop_arrivals(now - (self._timeout or self._patience), now)
            self._flush()
            await asyncio.sleep(_FLUSH_SECONDS)

    def _flush(self) -> None:
        if self._rows:
            self._emit(self._rows.tobytes())
            del self._rows[:]
