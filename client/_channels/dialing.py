"""Opening a direct channel with a ticket. Every failure is an OSError."""

import contextlib
import errno
import hmac
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import TypeVar

from nnhal.client._channels.link import Link
from nnhal.client._runtime.base import Runtime, SocketWatcher
from nnhal.client._runtime.deadlines import time_left
from nnhal.hal import HalError
from nnhal.hal.wire.frames import GREETING, TICKET_BYTES, shm_address
from nnhal.hal.wire.sockets import give_up_unacknowledged, tune_tcp
from nnhal.protos.v1.session_pb2 import ChannelTicket

T = TypeVar("T")


async def dial_shm(runtime: Runtime, ticket: ChannelTicket, deadline: float) -> tuple[Link, int]:
    """Also gives the descriptor of the session's shared memory."""
    link = Link(runtime, connection := socket.socket(socket.AF_UNIX))
    connection.setblocking(False)
    with _closing_on_failure(link):
        connection.connect(shm_address(ticket.shm_name))
        await link.write([GREETING + ticket.ticket], deadline)
        proof, descriptors, _, _ = await _when_ready(
            link.watcher, lambda: socket.recv_fds(connection, TICKET_BYTES, 1), deadline
        )
        _check(proof if descriptors else b"", ticket)
    return link, descriptors[0]


async def dial_tcp(
    runtime: Runtime,
    host: str,
    tls: tuple[ssl.SSLContext, str] | None,
    ticket: ChannelTicket,
    deadline: float,
) -> Link:
    """`tls` has the name that the server's certificate must bear."""
    connection = await _connect(runtime, host, ticket.tcp_port, deadline)
    tune_tcp(connection)
    give_up_unacknowledged(connection, True)
    if tls:
        connection = tls[0].wrap_socket(connection, server_hostname=tls[1], do_handshake_on_connect=False)
    with _closing_on_failure(link := Link(runtime, connection)):
        if isinstance(connection, ssl.SSLSocket):
            await _when_ready(link.watcher, connection.do_handshake, deadline)
        await link.write([GREETING + ticket.ticket], deadline)
        proof = b""
        while len(proof) < TICKET_BYTES and (
            more := await _when_ready(link.watcher, lambda: connection.recv(TICKET_BYTES), deadline)
        ):
            proof += more
        _check(proof, ticket)
    return link


async def _connect(runtime: Runtime, host: str, port: int, deadline: float) -> socket.socket:
    """It waits on no thread of asyncio's, which a filtered port would keep the program's exit waiting for."""
    places = await runtime.offload(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    for number, (family, _, _, _, place) in enumerate(places):
        with contextlib.ExitStack() as unless_connected:
            connection = unless_connected.enter_context(socket.socket(family))
            connection.setblocking(False)
            if (code := connection.connect_ex(place)) == errno.EINPROGRESS:
                left = time_left(deadline)  # of which each address gets its share
                ready = await runtime.watch(connection.fileno()).writable(
                    left and left / (len(places) - number)
                )
                code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if ready else errno.ETIMEDOUT
            if not code:
                unless_connected.pop_all()
                return connection
    raise OSError(code, os.strerror(code))


@contextlib.contextmanager
def _closing_on_failure(link: Link) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        link.close()
        if isinstance(error, HalError):
            raise ConnectionError(error.message) from None
        raise


async def _when_ready(watcher: SocketWatcher, attempt: Callable[[], T], deadline: float) -> T:
    while True:
        try:
            return attempt()
        except ssl.SSLWantWriteError:
            ready = await watcher.writable(time_left(deadline))
        except (BlockingIOError, ssl.SSLWantReadError):
            ready = await watcher.readable(time_left(deadline))
        if not ready:
            raise TimeoutError("it did not answer in time")


def _check(proof: bytes, ticket: ChannelTicket) -> None:
    if not hmac.compare_digest(proof, ticket.proof):
        raise ConnectionRefusedError("the server there is another, or refused the ticket")
