"""ISession."""

import asyncio
import math
import random
import time

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.hal import ErrorStatus, HalError
from nnhal.protos.v1 import session_pb2 as pb
from nnhal.server.device.caller import Origin
from nnhal.server.device.device import Device
from nnhal.server.device.registry import HalObject
from nnhal.server.device.timers import call_at, within
from nnhal.server.rpc.channels.listener import Listener
from nnhal.server.rpc.commands import Event, as_message, obey
from nnhal.server.rpc.routing import Servicer, Stream
from nnhal.server.settings import MB

_Events = asyncio.Queue[Event]
_MOST_UNSENT = 4096


class SessionServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["ISession"]
    on_channels = True

    def __init__(self, device: Device, draining: asyncio.Event, listener: Listener) -> None:
        super().__init__(device, draining)
        self._listener = listener

    async def open(self, stream: Stream) -> None:
        if self.draining.is_set():
            raise HalError(ErrorStatus.DEVICE_UNAVAILABLE, "the server is shutting down")
        if not self.device.ready:  # a client that reconnects must not find a named model missing
            raise HalError(ErrorStatus.DEVICE_UNAVAILABLE, "the server is still loading its models")
        caller, settings = stream.origin.caller, self.device.settings
        origin = self.registry.open_session(stream.origin)
        events: _Events = asyncio.Queue()
        tasks = [asyncio.create_task(_send(stream, events)), asyncio.create_task(self._ask_to_move(events))]
        grace = settings.session_grace
        try:
            with self._listener.session(origin):
                limit, ticket = settings.max_message_mb * MB, self._listener.ticket(origin)
                events.put_nowait(
                    pb.SessionEvent(opened=origin.session, max_message_bytes=limit, ticket=ticket)
                )
                async for command in stream:
                    obey(self.device, command, origin, events.put_nowait)
                    if events.qsize() > _MOST_UNSENT:
                        await events.join()
            grace = 0
        finally:
            for task in tasks:
                task.cancel()
            call_at(time.monotonic() + grace, self.registry.release, origin.session, caller)

    async def release(self, request: pb.ReleaseRequest, origin: Origin) -> Message:
        for handle in request.handles:
            self.registry.get(HalObject, handle, origin.caller)
        for handle in request.handles:
            self.registry.release(handle, origin.caller)
        return Empty()

    async def openChannel(self, _: Empty, origin: Origin) -> Message:
        return self._listener.ticket(origin)

    async def _ask_to_move(self, events: _Events) -> None:
        age = self.device.settings.max_connection_age or math.inf
        while not self.draining.is_set():
            try:
                async with within(time.monotonic() + age * random.uniform(0.9, 1.1), "the session lasted"):
                    await self.draining.wait()
            except HalError:
                events.put_nowait(pb.SessionEvent(move=pb.MOVE_REASON_AGE))
        events.put_nowait(pb.SessionEvent(move=pb.MOVE_REASON_SHUTDOWN))


async def _send(stream: Stream, events: _Events) -> None:
    while await stream.write(as_message(await events.get())):
        events.task_done()
