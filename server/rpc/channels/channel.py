"""One direct connection: its greeting, then frames in and out, with back-pressure both ways."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from typing import NamedTuple, cast

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.model import Bytes
from nnhal.hal.wire.frames import END, GREETING, PREFIX, TICKET_BYTES, FrameReader
from nnhal.protos.status import to_status
from nnhal.protos.v1 import burst_pb2 as pb
from nnhal.server.device.caller import Origin
from nnhal.server.device.device import Device
from nnhal.server.rpc.channels.codec import ChannelCodec
from nnhal.server.rpc.channels.region import Region
from nnhal.server.rpc.decoding import SMALL_BYTES, parse_with_tensors, parsed_size
from nnhal.server.rpc.routing import Router, claim
from nnhal.server.settings import MB

log = logging.getLogger("nnhal")

GREETING_SECONDS = 5.0
_CHANNEL_BYTES = 128 * 1024  # its staging buffer, and what the loop and TLS keep for it
_WORTH_JOINING = 16 * 1024
_FAREWELL_SECONDS = 1.0


class Admission(NamedTuple):
    origin: Origin
    proof: bytes
    region: Region | None
    members: set["Channel"]  # of its session


class Greeting(asyncio.Protocol):
    """Waits for a ticket, and then gives way to a Channel. Until then the peer is a stranger."""

    def __init__(
        self, redeem: Callable[[bytes, asyncio.Transport], None], on_end: Callable[[], None]
    ) -> None:
        self._redeem = redeem
        self._on_end = on_end
        self._heard = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(GREETING_SECONDS, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        self._heard += data[: len(GREETING) + TICKET_BYTES + 1]
        if not GREETING.startswith(self._heard[: len(GREETING)]):
            self._transport.abort()
        elif len(self._heard) >= len(GREETING) + TICKET_BYTES:
            self._end()
            self._redeem(self._heard[len(GREETING) :], self._transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._end()

    def _end(self) -> None:
        self._timer.cancel()
        on_end, self._on_end = self._on_end, lambda: None
        on_end()


class Channel(asyncio.BufferedProtocol):
    def __init__(
        self, device: Device, router: Router, admission: Admission, transport: asyncio.Transport
    ) -> None:
        self._account = admission.origin.client.account
        self._own = self._account.reserve(_CHANNEL_BYTES, "the channel")
        self._arriving, self._unsent = self._account.charge(0), self._account.charge(0)
        self._limit = device.settings.max_message_mb * MB
        self._router = router
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._members = admission.members
        self._reader = FrameReader(self._admit)
        self._codec = ChannelCodec(device, router, admission.origin, admission.region)
        self._stream = self._codec.stream
        self._stream.on_output = self._flush_soon
        self._open = self._reading = self._writing = True
        self._flush_due = self._ending = False
        self._members.add(self)
        transport.set_protocol(self)
        if admission.region:
            with socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno())) as own:
                socket.send_fds(own, [admission.proof], [admission.region.descriptor])
        else:
            transport.write(admission.proof)

    def close(self) -> None:
        self._transport.abort()
        self._stop()

    def connection_lost(self, error: Exception | None) -> None:
        self._stop()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.space()

    def buffer_updated(self, nbytes: int) -> None:
        self._reader.received(nbytes)
        self._read()

    def pause_writing(self) -> None:
        if self._open and self._writing:
            self._writing = False
            self._router.calls_in_flight += 1  # so that draining waits for a slow reader

    def resume_writing(self) -> None:
        if not self._writing:
            self._writing = True
            self._router.calls_in_flight -= 1
            self._unsent.release()
            self._flush_soon()

    def _read(self) -> None:
        """Takes frames until there are no more, or the window is full and the sender has to wait."""
        stream = self._stream
        try:
            while self._open and not (stream.is_full or self._ending):
                if (data := self._reader.take()) is None:
                    if not self._reading:
                        self._reading = True
                        self._transport.resume_reading()
                    return
                self._accept(data)
        except HalError as error:
            self._fail(error)
        if self._open and self._reading:
            self._reading = False
            self._transport.pause_reading()

    def _admit(self, length: int) -> None:
        if length > self._limit:
            message = f"a frame has {length:,} bytes, over the limit of {self._limit:,} (--max-message-mb)"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)
        self._arriving = claim(self._account, length, "the request", overdraft=2 * self._limit)

    def _accept(self, data: Bytes) -> None:
        self._router.poller.heard()
        if not data:
            self._ending = True
            return self._flush_soon()
        if len(data) > SMALL_BYTES:
            parsed_size(pb.BurstFrame.DESCRIPTOR, data)
        if self._arriving.nbytes:
            self._arriving.release()  # its jobs have leases of their own
        return self._codec.decode(parse_with_tensors(pb.BurstFrame, data, "inputs"))

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        stream, self._flush_due = self._stream, False
        while stream.ready and self._writing:
            self._write(stream.next_message(self._codec))
        if self._ending and self._open and self._writing and not stream.unanswered:
            self._ending = False
            self._transport.write(END)
        if not self._reading:
            self._read()
        self._router.poller.answered()

    def _write(self, pieces: list[bytes]) -> None:
        prefix = PREFIX.pack(length := sum(map(len, pieces)))
        if length < _WORTH_JOINING:
            self._transport.write(b"".join([prefix, *pieces]))
        else:
            self._transport.writelines([prefix, *pieces])
        if not self._writing:
            self._unsent.add(length)

    def _fail(self, error: HalError) -> None:
        """A frame that cannot be taken apart has no id to answer, so it ends the channel."""
        log.info("%s", error.message, extra={"fields": {"method": "a direct channel"}})
        self._write([pb.BurstReplyFrame(failure=to_status(error)).SerializeToString()])
        self._transport.close()
        self._loop.call_later(_FAREWELL_SECONDS, self._transport.abort)
        self._stop()

    def _stop(self) -> None:
        if self._open:
            self._open = False
            self._members.discard(self)
            self._codec.close()
            self.resume_writing()
            self._reader = FrameReader()  # which frees a half-received frame now, and ends a cycle
            for lease in (self._own, self._arriving):
                lease.release()
