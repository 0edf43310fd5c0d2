"""ISession."""

import asyncio
import math
import random
import time

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.hal import ErrorStatus, ExecutionInfo, ExecutionResult, HalError
from nnhal.hal.serde import to_proto
from nnhal.protos.status import to_status
from nnhal.protos.v1 import session_pb2 as pb
from nnhal.server.device.caller import Origin
from nnhal.server.device.fence import Fence
from nnhal.server.device.registry import HalObject
from nnhal.server.device.timers import call_at, within
from nnhal.server.rpc.executions import launch
from nnhal.server.rpc.routing import Servicer, Stream
from nnhal.server.settings import MB

# Events to send, or the fences whose outcomes they will be made from.
_Events = asyncio.Queue[pb.SessionEvent | tuple[str, Fence]]
_MOST_UNSENT = 4096


class SessionServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["ISession"]

    async def open(self, stream: Stream) -> None:
        if self.draining.is_set():
            raise HalError(ErrorStatus.DEVICE_UNAVAILABLE, "the server is shutting down")
        if not self.device.ready:  # a client that reconnects must not find a named model missing
            raise HalError(ErrorStatus.DEVICE_UNAVAILABLE, "the server is still loading its models")
        caller, settings = stream.origin.caller, self.device.settings
        origin = self.registry.open_session(stream.origin)
        events: _Events = asyncio.Queue()
        events.put_nowait(
            pb.SessionEvent(opened=origin.session, max_message_bytes=settings.max_message_mb * MB)
        )
        tasks = [asyncio.create_task(_send(stream, events)), asyncio.create_task(self._ask_to_move(events))]
        grace = settings.session_grace
        try:
            async for command in stream:
                self._obey(command, origin, events)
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

    def _obey(self, command: pb.SessionCommand, origin: Origin, events: _Events) -> None:
        for handle in command.release.handles:
            self.registry.release(handle, origin.caller)
        if command.HasField("submit"):
            fence, handle = Fence(), command.submit.fence
            try:
                self.registry.add(fence, origin, handle or "?")
                launch(self.device, command.submit.execute, origin, fence)
            except HalError as error:
                fence.info = ExecutionInfo(status=error.status)
                fence.settle(error.copy())
            events.put_nowait(pb.SessionEvent(accepted=handle))
            fence.when_settled(lambda fence: events.put_nowait((handle, fence)))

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
    while await stream.write(_as_event(await events.get())):
        events.task_done()


def _as_event(item: pb.SessionEvent | tuple[str, Fence]) -> pb.SessionEvent:
    if not isinstance(item, tuple):
        return item
    handle, fence = item
    if isinstance(fence.outcome, ExecutionResult):
        return pb.SessionEvent(outcome=pb.SubmissionOutcome(fence=handle, result=to_proto(fence.outcome)))
    assert fence.error
    return pb.SessionEvent(outcome=pb.SubmissionOutcome(fence=handle, error=to_status(fence.error)))
