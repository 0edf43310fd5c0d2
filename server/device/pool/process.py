"""What every engine process is to the front: a child of a parent, with memory on the ledger."""

import asyncio
import collections
import contextlib
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

import psutil

from nnhal.hal import HalError
from nnhal.server.device.ledger import Account
from nnhal.server.engine.messages import LENGTH, Forked, Reap, Request
from nnhal.server.process import host
from nnhal.server.process.launch import Channels, launch_fork_server
from nnhal.server.settings import MB, Settings

T = TypeVar("T")

# Page tables, and the inherited pages that any child copies. Neither shows as growth.
_FORK_BYTES = 4 * MB
_FAULTS_WORTH_A_WALK = 256
_CAUSE_SECONDS = 1.0  # how long to wait for a busy parent to tell how its child ended
_UNREADABLE = (psutil.Error, OSError)  # the process has gone, or the front has no descriptor to spare


class GoneError(Exception):
    """The process ended before it answered."""


class Ending(NamedTuple):
    code: int | None  # negative for a signal

    @property
    def is_crash(self) -> bool:
        """SIGKILL and SIGTERM are not: they are an operator's, or the kernel's when memory is out."""
        return self.code not in (None, -signal.SIGKILL, -signal.SIGTERM)

    def __str__(self) -> str:
        if self.code is None:
            return "cause unknown"
        return (
            signal.Signals(-self.code).name if -signal.SIGSYS <= self.code < 0 else f"exit code {self.code}"
        )


class EngineProcess:
    """It exists here before it is forked, so that work can be queued for it meanwhile."""

    def __init__(self, account: Account, channels: Channels | None = None) -> None:
        self.channel, self.child_channel = channels or socket.socketpair()  # first, since it may fail
        self.channel.setblocking(False)
        self.account = account
        self.lease = account.charge(_FORK_BYTES)
        self.alive = True
        self.busy_since = 0.0  # 0 while it is idle
        self.idle_since = time.monotonic()
        self.parent: Parent | None = None
        self.on_end: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.channel.fileno(), self._readable)
        self._process: psutil.Process | None = None
        self._inherited_bytes = self._faults_counted = 0
        self._bytes_when_idle = 0
        self._exit_code: int | None = None
        self._reaping: asyncio.Task[Ending] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def growth(self) -> int:
        """Since it was last idle."""
        return self.lease.nbytes - self._bytes_when_idle

    async def fork_from(self, parent: "Parent", request: Request, descriptors: Sequence[int] = ()) -> None:
        """Not to be cancelled, or the child would never be reaped."""
        try:
            self.born(parent, await parent.fork(request, [self.child_channel.fileno(), *descriptors]))
        except psutil.NoSuchProcess:
            raise GoneError from None

    def born(self, parent: "Parent | None", forked: Forked) -> None:
        self.parent, self._inherited_bytes = parent, forked.inherited_bytes
        self.child_channel.close()  # first, since psutil needs a descriptor
        self._process = psutil.Process(forked.pid)
        if not self.alive:
            self._reap_soon()

    def measure(self) -> None:
        if self._process and self.alive:
            with contextlib.suppress(*_UNREADABLE):
                own = max(host.private_bytes(self._process) - self._inherited_bytes, 0)
                self.lease.add(own + self._shared_bytes() + _FORK_BYTES - self.lease.nbytes)

    async def count_copied_pages(self) -> None:
        """A write to an inherited page copies it, which only a walk of the page tables shows."""
        process = self._process
        if (
            process
            and (faults := host.page_faults(process.pid)) > self._faults_counted + _FAULTS_WORTH_A_WALK
        ):
            self._faults_counted = faults
            with contextlib.suppress(*_UNREADABLE):
                shared = await asyncio.to_thread(host.still_shared_bytes, process)
                self._inherited_bytes = min(self._inherited_bytes, shared + _FORK_BYTES)

    def resume_if_stopped(self) -> bool:
        with contextlib.suppress(*_UNREADABLE):
            if self._process and self._process.status() == psutil.STATUS_STOPPED:
                self._process.resume()
                return True
        return False

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            self.lease.release()
            self._loop.remove_reader(self.channel.fileno())
            self._close()
            if self._process:
                self._reap_soon()
            on_end, self.on_end = self.on_end, lambda: None
            on_end()

    async def ending(self) -> Ending:
        """How it ended, once it has."""
        if self._exit_code is not None:
            return Ending(self._exit_code)
        if self._reaping and (await asyncio.wait([self._reaping], timeout=_CAUSE_SECONDS))[0]:
            return self._reaping.result()
        return Ending(None)

    def _hung_up(self) -> None:
        """Its parent will tell how it ended, but may be busy with a long compile, so the kernel is asked."""
        if self._process:
            self._exit_code = host.exit_code(self._process.pid)
        self.kill()

    def _begin_work(self) -> None:
        self.busy_since, self._bytes_when_idle = time.monotonic(), self.lease.nbytes

    def _end_work(self) -> None:
        self.busy_since, self.idle_since = 0.0, time.monotonic()

    def _readable(self) -> None:
        raise NotImplementedError

    def _shared_bytes(self) -> int:
        return 0

    def _close(self) -> None:
        self.channel.close()

    def _reap_soon(self) -> None:
        assert self._process
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGKILL)  # until it is reaped, the id is its own
        self._reaping = in_background(self._reap(self._process.pid))

    async def _reap(self, pid: int) -> Ending:
        if parent := self.parent:
            with contextlib.suppress(GoneError):
                return Ending(await parent.ask(Reap(pid)))
            if parent._reaping:
                await asyncio.wait([parent._reaping])  # after which its children are ours
        with contextlib.suppress(ChildProcessError):
            return Ending(os.waitstatus_to_exitcode((await asyncio.to_thread(os.waitpid, pid, 0))[1]))
        return Ending(None)


class Parent(EngineProcess):
    """The fork server or a loader. It answers one request at a time."""

    def __init__(
        self, account: Account, on_work: Callable[[EngineProcess], None], channels: Channels | None = None
    ) -> None:
        super().__init__(account, channels)
        self._on_work = on_work
        self._requests: collections.deque[tuple[Request, Sequence[int], asyncio.Future[Any]]] = (
            collections.deque()
        )
        self._reply = bytearray()

    def ask(self, request: Request, descriptors: Sequence[int] = ()) -> "asyncio.Future[Any]":
        """The descriptors must stay open until it is answered. A HalError in reply is raised."""
        future = self._loop.create_future()
        if not self.alive:
            future.set_exception(GoneError())
        else:
            self._requests.append((request, descriptors, future))
            if not self.busy_since:
                self._send_next()
        return future

    async def fork(self, request: Request, descriptors: Sequence[int]) -> Forked:
        """If it dies before it answers, the child may exist all the same, and then speaks for itself."""
        ours, herald = socket.socketpair()
        with ours:
            with herald, contextlib.suppress(GoneError):
                return Forked(*await self.ask(request, [herald.fileno(), *descriptors]))
            ours.setblocking(False)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CAUSE_SECONDS):
                    if announcement := await self._loop.sock_recv(ours, 1024):
                        return Forked(*pickle.loads(announcement))
        raise GoneError

    def _send_next(self) -> None:
        request, descriptors, _ = self._requests[0]
        self._begin_work()
        self._on_work(self)
        try:
            socket.send_fds(self.channel, [pickle.dumps(request)], descriptors)
        except OSError:
            self._hung_up()

    def _readable(self) -> None:
        try:
            data = self.channel.recv(2**18)
        except ConnectionError:
            data = b""
        if not data:
            return self._hung_up()
        self._reply += data
        if (
            len(self._reply) >= LENGTH.size
            and len(self._reply) >= LENGTH.size + LENGTH.unpack_from(self._reply)[0]
        ):
            reply, self._reply = pickle.loads(self._reply[LENGTH.size :]), bytearray()
            _, _, future = self._requests.popleft()
            if not future.done():
                future.set_exception(reply) if isinstance(reply, HalError) else future.set_result(reply)
            self._end_work()
            if self._requests:
                self._send_next()
        return None

    def _close(self) -> None:
        super()._close()
        while self._requests:
            if not (future := self._requests.popleft()[2]).done():
                future.set_exception(GoneError())


class ForkServer(Parent):
    """All engine processes are in its process group, and end when it or the front does."""

    def __init__(self, settings: Settings, on_work: Callable[[EngineProcess], None]) -> None:
        self._child = launch_fork_server(settings)
        # Like the front's own code, it is not on the ledger.
        super().__init__(Account(sys.maxsize), on_work, self._child.channels)
        self.born(None, Forked(self._child.pid, 0))

    def _close(self) -> None:
        super()._close()
        with contextlib.suppress(OSError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def _reap_soon(self) -> None:
        self._exit_code = self._child.reap()
        self._loop.run_in_executor(None, _reap_group, self._child.pid)


def _reap_group(group: int) -> None:
    """A child that was killed with its parent, just after the fork, is known to nobody."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)


_background: set[asyncio.Task[Any]] = set()


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The event loop alone would not keep the task alive."""
    _background.add(task := asyncio.create_task(work))
    task.add_done_callback(_background.discard)
    return task
