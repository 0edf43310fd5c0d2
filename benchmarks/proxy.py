"""A TCP proxy on loopback that behaves like a poor network."""

import asyncio
import contextlib
import math
import socket
import struct
import threading
import time
from dataclasses import dataclass
from typing import Self

_ETHERNET_SEGMENT = 1448
_ROUTER_QUEUE_SECONDS = 0.005
_SMALL_BUFFER = 32 * 1024
_MOST_CHUNKS_UNDER_WAY = 4096


@dataclass
class _Direction:
    """One way across the link, which every connection shares."""

    carried: int = 0
    busy_until: float = 0.0


class Proxy:
    """Forwards `proxy.target` to `upstream`, on a thread of its own.

    `delay` is one way, in seconds. `megabits` a second is the capacity of each direction.
    """

    def __init__(self, upstream: str, *, delay: float = 0.0, megabits: float = math.inf) -> None:
        host, _, port = upstream.rpartition(":")
        self._upstream = (host, int(port))
        self._delay = delay
        self._bytes_a_second = megabits * 1e6 / 8
        self._up, self._down = _Direction(), _Direction()
        self._stalled_until = 0.0
        self._writers: set[asyncio.StreamWriter] = set()
        self._listener = self._new_socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen()
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="proxy", daemon=True)

    @property
    def bytes_to_server(self) -> int:
        return self._up.carried

    @property
    def bytes_to_client(self) -> int:
        return self._down.carried

    def stall(self, seconds: float) -> None:
        """Nothing arrives for this long, and nothing is lost. Returns at once; 0 ends a stall."""
        self._stalled_until = time.monotonic() + seconds

    def reset(self) -> None:
        """Breaks every open connection with a TCP reset. New ones are accepted as before."""
        asyncio.run_coroutine_threadsafe(self._reset(), self._loop).result()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._connect, sock=self._listener)
        await self._closed.wait()
        server.close()
        await self._reset()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _reset(self) -> None:
        for writer in self._writers:
            with contextlib.suppress(OSError):  # it is closed already
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            writer.transport.abort()

    def _new_socket(self) -> socket.socket:
        made = socket.socket(proto=socket.IPPROTO_TCP)
        made.setblocking(False)
        if self._bytes_a_second < math.inf:
            # With loopback's huge segments, the kernel would buffer seconds of traffic ahead of the link.
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _ETHERNET_SEGMENT)
            made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SMALL_BUFFER)
        return made

    async def _connect(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.ExitStack() as stack:
            self._own(to_client, stack)
            try:
                upstream = stack.enter_context(self._new_socket())
                await self._loop.sock_connect(upstream, self._upstream)
                from_server, to_server = await asyncio.open_connection(sock=upstream)
                self._own(to_server, stack)
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._carry(from_client, to_server, self._up))
                    tasks.create_task(self._carry(from_server, to_client, self._down))
            except* (OSError, asyncio.CancelledError):
                pass  # one end has gone, and the other now follows

    def _own(self, writer: asyncio.StreamWriter, stack: contextlib.ExitStack) -> None:
        writer.transport.set_write_buffer_limits(0)  # so that `drain` leaves nothing for `abort` to lose
        self._writers.add(writer)
        stack.callback(self._writers.discard, writer)
        stack.callback(writer.transport.abort)

    async def _wait_until(self, when: float) -> None:
        while (wait := max(when, self._stalled_until) - time.monotonic()) > 0:
            await asyncio.sleep(min(wait, 0.05))  # a stall may be cut short

    async def _carry(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, way: _Direction
    ) -> None:
        under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_MOST_CHUNKS_UNDER_WAY)
        chunk_bytes = int(min(max(self._bytes_a_second / 500, _ETHERNET_SEGMENT), 65_536))

        async def depart() -> None:
            while chunk := await reader.read(chunk_bytes):
                way.busy_until = max(time.monotonic(), way.busy_until) + len(chunk) / self._bytes_a_second
                await under_way.put((way.busy_until + self._delay, chunk))
                await self._wait_until(way.busy_until - _ROUTER_QUEUE_SECONDS)
            await under_way.put((time.monotonic() + self._delay, b""))

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(depart())
            while True:
                arrival, chunk = await under_way.get()
                await self._wait_until(arrival)
                if writer.is_closing():
                    raise ConnectionResetError
                if not chunk:
                    return writer.write_eof()
                way.carried += len(chunk)
                writer.write(chunk)
                await writer.drain()
