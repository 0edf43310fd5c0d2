"""A session's commands and events, on its own stream or on a direct channel."""

from collections.abc import Callable
from typing import TypeAlias

from nnhal.hal import ExecutionInfo, ExecutionResult, HalError
from nnhal.hal.serde import to_proto
from nnhal.protos.status import to_status
from nnhal.protos.v1 import session_pb2 as pb
from nnhal.server.device.caller import Origin
from nnhal.server.device.device import Device
from nnhal.server.device.fence import Fence
from nnhal.server.rpc.executions import launch

# An event to send, or the fence whose outcome it will be made from.
Event: TypeAlias = pb.SessionEvent | tuple[str, Fence]


def obey(device: Device, command: pb.SessionCommand, origin: Origin, emit: Callable[[Event], None]) -> None:
    for handle in command.release.handles:
        device.registry.release(handle, origin.caller)
    if command.HasField("submit"):
        fence, handle = Fence(), command.submit.fence
        try:
            device.registry.add(fence, origin, handle or "?")
            launch(device, command.submit.execute, origin, fence)
        except HalError as error:
            fence.info = ExecutionInfo(status=error.status)
            fence.settle(error.copy())
        emit(pb.SessionEvent(accepted=handle))
        fence.when_settled(lambda fence: emit((handle, fence)))


def as_message(event: Event) -> pb.SessionEvent:
    if not isinstance(event, tuple):
        return event
    handle, fence = event
    if isinstance(fence.outcome, ExecutionResult):
        return pb.SessionEvent(outcome=pb.SubmissionOutcome(fence=handle, result=to_proto(fence.outcome)))
    assert fence.error
    return pb.SessionEvent(outcome=pb.SubmissionOutcome(fence=handle, error=to_status(fence.error)))
