"""The front's handle to a worker process."""

import contextlib
import mmap
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.model import Bytes
from nnhal.server.device.ledger import Account
from nnhal.server.device.pool.process import EngineProcess, in_background
from nnhal.server.engine.messages import Order, Report
from nnhal.server.engine.slots import ALIGNMENT, COMPILING, ORDER, ORDER_STARTED, TURN_STARTED, Slots
from nnhal.server.process import host
from nnhal.server.settings import MB

_ROOM_FOR_MESSAGES = 64 * MB


class Progress(NamedTuple):
    turn_started: float  # 0 until the worker has begun it
    order: int
    order_started: float
    compiling: bool


class Loss(NamedTuple):
    """A turn that ended without a report."""

    error: HalError
    progress: Progress
    may_retry: bool = False  # the execution that was running might succeed in another worker
    crashed: bool = False


class Listener(Protocol):
    def reported(self, report: Report) -> None: ...
    def lost(self, loss: Loss) -> None: ...


class Worker(EngineProcess):
    def __init__(self, account: Account, on_work: Callable[[EngineProcess], None]) -> None:
        with contextlib.ExitStack() as undo:  # each step takes a descriptor, and so may fail
            self.descriptor = host.anonymous_file("nnhal-slots")
            undo.callback(os.close, self.descriptor)
            os.ftruncate(self.descriptor, account.limit + _ROOM_FOR_MESSAGES)
            memory = undo.enter_context(mmap.mmap(self.descriptor, 0))
            super().__init__(account)
            undo.pop_all()
        self.slots = Slots(memory, self.channel)
        self.slots.rewind()
        self.family: set[Worker] = set()  # those with the same loader, or that loaded the same model
        self.idle_among: list[Worker] = []
        self.models: frozenset[int] = frozenset()  # the keys of those that it was forked with
        self.served: set[int] = set()  # and of those that it has run
        self.label = ""  # of the model that it ran last
        self.requester = account  # whose executions it is running
        self.turns = self.failures = 0
        self.compile_seconds = 0.0  # what killing it would throw away
        self.retiring = False
        self._on_work = on_work
        self._listener: Listener | None = None
        self._touched_bytes = 0
        self._last_progress: Progress | None = None  # once the slots have gone

    @property
    def progress(self) -> Progress:
        return self._last_progress or self._read_progress()

    def _read_progress(self) -> Progress:
        cells = self.slots.progress
        return Progress(cells[TURN_STARTED], int(cells[ORDER]), cells[ORDER_STARTED], bool(cells[COMPILING]))

    def join(self, family: set["Worker"], idle: list["Worker"]) -> None:
        self.family, self.idle_among = family, idle
        family.add(self)

    def close_child_ends(self) -> None:
        self.child_channel.close()
        os.close(self.descriptor)

    def retire(self) -> None:
        """Now, or once its turn is over."""
        self.retiring = True
        if self in self.idle_among:
            self.kill()

    def write(self, inputs: Sequence[Bytes]) -> list[int]:
        """Puts an execution's inputs in the slots, and gives their offsets."""
        memory, offsets = self.slots.memory, []
        for data in inputs:
            memory.seek(offset := -(-memory.tell() // ALIGNMENT) * ALIGNMENT)
            memory.write(data)
            offsets.append(offset)
        return offsets

    def run(self, key: int, orders: list[Order], listener: Listener, poll_seconds: float = 0.0) -> None:
        """The listener hears of it exactly once, and later. The outputs last until `reported` returns."""
        self._listener = listener
        self._begin_work()
        self._on_work(self)
        self.served.add(key)
        self.slots.progress[TURN_STARTED] = self.slots.progress[ORDER] = 0
        try:
            self.slots.send((key, orders, poll_seconds))
        except OSError:
            self._hung_up()

    def stop(self, error: HalError, *, may_retry: bool = False, crashed: bool = False) -> None:
        """Kills it, for a reason that the running execution is given."""
        listener, self._listener = self._listener, None
        self.kill()
        if listener:
            listener.lost(Loss(error, self.progress, may_retry, crashed))

    def _readable(self) -> None:
        try:
            report = self.slots.receive()
        except (EOFError, ConnectionError):
            return self._hung_up()
        if isinstance(report, HalError):  # it could not load its model
            return self.stop(report, crashed=True)
        self._touched_bytes = max(self._touched_bytes, self.slots.memory.tell())
        self.slots.rewind()
        self.turns += 1
        self.compile_seconds += report[2]
        self._end_work()
        listener, self._listener = self._listener, None
        assert listener
        return listener.reported(report)

    def _shared_bytes(self) -> int:
        return max(self._touched_bytes, self.slots.memory.tell())

    def _close(self) -> None:
        self._last_progress = self._read_progress()
        self.slots.close()
        listener, self._listener = self._listener, None
        if listener:
            in_background(self._report_death(listener))

    async def _report_death(self, listener: Listener) -> None:
        ending = await self.ending()
        message = f"model {self.label!r} crashed its engine process ({ending})"
        innocent = not (ending.is_crash and self.progress.turn_started)
        listener.lost(
            Loss(HalError(ErrorStatus.GENERAL_FAILURE, message), self.progress, innocent, crashed=True)
        )
