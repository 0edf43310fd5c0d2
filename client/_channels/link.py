"""One direct channel: frames on a socket, under TLS or not."""

import contextlib
import math
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from nnhal.client._runtime.base import Coro, Runtime
from nnhal.client._runtime.deadlines import time_left
from nnhal.client._runtime.errors import CallDroppedError, missed
from nnhal.client._runtime.promise import Promise
from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.model import Bytes
from nnhal.hal.wire.frames import PREFIX, FrameReader
from nnhal.hal.wire.sockets import give_up_unacknowledged

_WORTH_JOINING = 16 * 1024
_MOST_PIECES = 512  # that one system call takes
_TLS_CHUNK = 256 * 1024
_MAY_BE_STALE_SECONDS = 0.05
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Link:
    """One thread or task may send while another receives. A failure closes it, and is a CallDroppedError."""

    def __init__(self, runtime: Runtime, connection: socket.socket) -> None:
        self.is_open = True
        self.idle_since = 0.0
        self.socket = connection
        self.watcher = runtime.watch(connection.fileno())
        self._runtime = runtime
        self._reader = FrameReader()
        # OpenSSL cannot read and write at once.
        self._tls_lock = threading.Lock() if isinstance(connection, ssl.SSLSocket) else None
        # Closed only when nothing can be waiting on it, or its number might come to mean another socket.
        weakref.finalize(self, connection.close)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # an SSLSocket's own would drop its TLS
            self.watcher.close()

    def has_gone_stale(self) -> bool:
        """Whether a proxy has closed it while it lay idle."""
        if time.monotonic() - self.idle_since < _MAY_BE_STALE_SECONDS:
            return False
        try:
            self.socket.recv(1)
        except OSError as error:
            return not isinstance(error, _WOULD_BLOCK)
        return True

    async def send(self, pieces: Sequence[Bytes], deadline: float = math.inf) -> None:
        """A frame that cannot be sent whole closes the link."""
        prefix = PREFIX.pack(length := sum(map(len, pieces)))
        if length < _WORTH_JOINING or len(pieces) > _MOST_PIECES or (self._tls_lock and len(pieces) > 4):
            await self.write([b"".join([prefix, *pieces])], deadline)
        else:
            await self.write([prefix, *pieces], deadline)

    async def write(self, pieces: list[Bytes], deadline: float) -> None:
        try:
            while pieces:
                try:
                    sent = (
                        self._send_tls(pieces[0])
                        if self._tls_lock
                        else self.socket.sendmsg(pieces, (), _QUIET)
                    )
                except _WOULD_BLOCK:
                    if not await self.watcher.writable(time_left(deadline)):
                        raise missed("while the request was being sent") from None
                    continue
                while pieces and sent >= len(pieces[0]):
                    sent -= len(pieces.pop(0))
                if sent:
                    pieces[0] = memoryview(pieces[0])[sent:]
        except OSError as error:
            raise self._dropped(error) from None
        except BaseException:
            self.close()
            raise

    async def receive(self, deadline: float = math.inf) -> Bytes | None:
        """None if the deadline came first."""
        reader, ready = self._reader, self._tls_lock is not None
        while (frame := reader.take()) is None:
            if not ready and not await self.watcher.readable(
                None if deadline == math.inf else time_left(deadline)
            ):
                return None
            try:
                with self._tls_lock or _UNLOCKED:
                    count = self.socket.recv_into(reader.space())
            except _WOULD_BLOCK:
                ready = False
                continue
            except OSError as error:
                raise self._dropped(error) from None
            if not count:
                raise self._dropped("it was closed")
            reader.received(count)
            ready = True
        return frame

    async def exchange(
        self,
        next_frame: Callable[[], Coro[list[Bytes] | None]],
        on_frame: Callable[[Bytes], None],
        wake: Callable[[], None],
    ) -> None:
        """Sends until `next_frame` gives None, and returns when all is answered, fit for further use.

        If the link fails, `wake` is called, and `next_frame` must then look at `is_open`.
        """
        give_up_unacknowledged(self.socket, False)  # the server stops reading while its window is full
        received: Promise[None] = Promise()
        self._runtime.spawn(self._receive_all(on_frame, received))
        received.when_done(lambda _: wake())
        try:
            with contextlib.suppress(CallDroppedError):  # the receiver learns why
                while (pieces := await next_frame()) is not None:
                    await self.send(pieces)
                await self.send([])
            await received.settled(self._runtime)
        except BaseException:
            self.close()
            raise
        received.unwrap()
        give_up_unacknowledged(self.socket, True)

    async def _receive_all(self, on_frame: Callable[[Bytes], None], received: Promise[None]) -> None:
        try:
            while frame := await self.receive():
                on_frame(frame)
            received.settle(None)
        except HalError as error:
            self.close()
            received.settle(error.copy())
        finally:
            if not received.done:
                received.settle(self._dropped("reading it was interrupted"))

    def _send_tls(self, piece: Bytes) -> int:
        with self._tls_lock or _UNLOCKED:
            return self.socket.send(memoryview(piece)[:_TLS_CHUNK]) if piece else 0

    def _dropped(self, cause: object) -> HalError:
        self.close()
        return CallDroppedError(ErrorStatus.DEVICE_UNAVAILABLE, f"the direct channel failed: {cause}")


_UNLOCKED = contextlib.nullcontext()
_QUIET = getattr(socket, "MSG_NOSIGNAL", 0)  # a program may have restored SIGPIPE's default
