"""Fences, by which work is queued behind other work without waiting for a reply."""

from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.empty_pb2 import Empty

from nnhal.client._runtime.deadlines import deadline_in
from nnhal.client._runtime.errors import missed
from nnhal.client._runtime.flavours import F, api_method
from nnhal.client._session.objects import SessionObject
from nnhal.client._session.session import Session, Submission
from nnhal.hal import ExecutionInfo, ExecutionResult
from nnhal.hal.serde import from_proto
from nnhal.protos.v1 import fence_pb2 as pb
from nnhal.protos.v1 import fenced_execution_callback_pb2 as callback_pb2
from nnhal.protos.v1 import request_pb2

# The server enforces an execution's deadline and knows how it ended, so its word is awaited this much longer.
_GRACE_SECONDS = 0.25


class Fence(SessionObject[F]):
    """Pending, then signalled or failed. It is also the HAL's IFencedExecutionCallback.

    To wait for it on the device, pass it in `wait_for`.
    """

    def __init__(
        self,
        session: Session,
        handle: str,
        submission: Submission | None = None,
        decode: Callable[[ExecutionResult], list[Any]] = lambda result: list(result.outputs),
    ) -> None:
        super().__init__(session, handle)
        self._submission = submission
        self._decode = decode

    @api_method
    async def wait(self, timeout: float | None = None) -> list[Any]:
        """Waits on the host. Gives the outputs of the fence's execution, or raises its error."""
        return self._decode(await self._result(timeout))

    @api_method
    async def wait_on_host(self, timeout: float | None = None) -> ExecutionResult:
        """As `wait`, with the result as the HAL has it."""
        return await self._result(timeout)

    @api_method
    async def activate(self, *, after: "Fence[F] | None" = None) -> None:
        """Signals a fence from `create_fence`: now, or when and if `after` is signalled."""
        [other] = await handles_of([after]) if after else [None]
        await self._session.call(
            "IFence/activate", pb.ActivateFenceRequest(fence=self.handle, after=other), Empty
        )

    @api_method
    async def fail(self, reason: str = "no reason given") -> None:
        """Fails a fence from `create_fence`, and with it all that waits for it."""
        await self._session.call(
            "IFence/activate", pb.ActivateFenceRequest(fence=self.handle, failure=reason), Empty
        )

    @api_method
    async def get_execution_info(self) -> ExecutionInfo:
        [handle] = await handles_of([self])
        request = callback_pb2.GetExecutionInfoRequest(callback=handle)
        reply = await self._session.call(
            "IFencedExecutionCallback/getExecutionInfo", request, callback_pb2.ExecutionInfo
        )
        return from_proto(ExecutionInfo, reply)

    # The HAL's own spelling.
    getExecutionInfo = get_execution_info

    async def _result(self, timeout: float | None) -> ExecutionResult:
        deadline = deadline_in(timeout)
        if submission := self._submission:  # the server sends its outcome unasked
            if not await submission.result.settled(
                self._runtime, min(deadline, submission.deadline + _GRACE_SECONDS)
            ):
                raise missed("while waiting for the fence")
            return submission.result.unwrap()
        request = pb.WaitOnHostRequest(fence=self.handle)
        return from_proto(
            ExecutionResult,
            await self._session.call("IFence/waitOnHost", request, request_pb2.ExecutionResult, deadline),
        )

    async def _close(self) -> None:
        if self._submission:
            await self._submission.accepted.settled(self._runtime)
        await super()._close()


async def handles_of(fences: Sequence[Fence[Any]]) -> list[str]:
    """Waits until the server knows each fence, since a single call could overtake the session's stream."""
    for fence in fences:
        if fence._submission:
            await fence._submission.accepted.settled(fence._runtime)
    return [fence.handle for fence in fences]
