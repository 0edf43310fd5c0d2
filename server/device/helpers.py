"""The serving process's side of its helper processes."""

import asyncio
import pickle
import socket
import subprocess
import sys
from typing import Any

import numpy as np

from nnhal.hal import ErrorStatus, HalError
from nnhal.server.device import helper_process
from nnhal.server.device.helper_process import LENGTH, Answer, Task
from nnhal.server.device.memory import ModelImage
from nnhal.server.kernels.plan import collector_paused

_MOST_HELPERS = 2  # so that one slow model does not hold up all others
_PATIENCE = 1.0  # seconds to wait for a busy helper before starting another
_IDLE_SECONDS = 60.0


class Helpers:
    """Starts helpers as they are needed, replaces those that die or hang, and retires idle ones."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._all: set[_Helper] = set()
        self._idle: asyncio.LifoQueue[_Helper] = asyncio.LifoQueue()
        self._retirement: asyncio.TimerHandle | None = None
        self._conversations: set[asyncio.Task[Any]] = set()
        self._park(self._start())

    async def perform(self, task: Task, image: ModelImage) -> Any:
        helper = await self._take()
        # Shielded: a helper finishes what it began sooner than a new one would start.
        conversation = asyncio.create_task(self._converse(helper, task, image))
        self._conversations.add(conversation)
        conversation.add_done_callback(self._conversations.discard)
        result = await asyncio.shield(conversation)
        if isinstance(result, HalError):
            raise result.copy()
        return result

    def close(self) -> None:
        for helper in list(self._all):
            self._stop(helper)

    async def _converse(self, helper: "_Helper", task: Task, image: ModelImage) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                result = await helper.ask(task, image)
        except TimeoutError:
            self._stop(helper)
            return HalError(
                ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
                f"compiling the model took over {self._timeout:g} s (--prepare-timeout)",
            )
        except (EOFError, OSError):
            self._stop(helper)
            return HalError(
                ErrorStatus.GENERAL_FAILURE,
                f"the model crashed the compiler's process (exit code {helper.process.returncode})",
            )
        self._park(helper)
        return result

    async def _take(self) -> "_Helper":
        while self._all:
            try:
                async with asyncio.timeout(_PATIENCE):
                    helper = await self._idle.get()
            except TimeoutError:
                if len(self._all) < _MOST_HELPERS:
                    break
            else:
                if helper.process.poll() is None:
                    return helper
                self._stop(helper)
        return self._start()

    def _start(self) -> "_Helper":
        self._all.add(helper := _Helper())
        return helper

    def _stop(self, helper: "_Helper") -> None:
        self._all.discard(helper)
        helper.stop()

    def _park(self, helper: "_Helper") -> None:
        self._idle.put_nowait(helper)
        if self._retirement:
            self._retirement.cancel()
        # A second helper has done its job once both are idle.
        spare = self._idle.qsize() > 1
        self._retirement = asyncio.get_running_loop().call_later(
            _PATIENCE if spare else _IDLE_SECONDS, self._retire
        )

    def _retire(self) -> None:
        if not self._idle.empty():
            self._stop(self._idle.get_nowait())
        if not self._idle.empty():
            self._park(self._idle.get_nowait())


class _Helper:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        with theirs:
            start = f"from {helper_process.__name__} import main; main()"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", start, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    async def ask(self, task: Task, image: ModelImage) -> Any:
        socket.send_fds(self._channel, [pickle.dumps(task)], [image.descriptor])
        [length] = LENGTH.unpack(await self._receive(LENGTH.size))
        answer: Answer = pickle.loads(await self._receive(length))
        model = image.view()
        buffers = [
            await self._receive(size) if offset is None else model[offset : offset + size]
            for size, offset in answer.buffers
        ]
        with collector_paused():
            return pickle.loads(answer.pickled, buffers=buffers)

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._channel.close()

    async def _receive(self, size: int) -> memoryview:
        loop = asyncio.get_running_loop()
        view, received = np.empty(size, np.uint8).data, 0
        while received < size:
            count = await loop.sock_recv_into(self._channel, view[received:])
            if not count:
                raise EOFError
            received += count
        return view
