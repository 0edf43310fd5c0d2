"""IExecution."""

from collections.abc import Sequence

from nnhal.client._encoding.requests import PoolTracker
from nnhal.client._runtime.base import Coro
from nnhal.client._runtime.flavours import F, api_method
from nnhal.client._session.objects import SessionObject
from nnhal.client._session.session import Session
from nnhal.client.fence import Fence, handles_of
from nnhal.hal import ExecutionResult
from nnhal.hal.serde import from_proto
from nnhal.protos.v1 import execution_pb2 as pb
from nnhal.protos.v1 import request_pb2


class Execution(SessionObject[F]):
    """Runs its request with whatever the pools hold at the time. Pools of `bytes` travel only once."""

    def __init__(self, session: Session, handle: str, pools: PoolTracker) -> None:
        super().__init__(session, handle)
        self._pools = pools

    @api_method
    def execute_synchronously(self, deadline_ns: int = -1) -> Coro[ExecutionResult]:
        request = pb.RunExecutionRequest(
            execution=self.handle, pools=self._pools.changed(), deadline_ns=deadline_ns
        )
        return self._execute(request)

    @api_method
    def execute_fenced(
        self, wait_for: Sequence[Fence[F]] = (), deadline_ns: int = -1, duration_ns: int = -1
    ) -> Coro[Fence[F]]:
        request = pb.RunExecutionFencedRequest(
            execution=self.handle,
            pools=self._pools.changed(),
            deadline_ns=deadline_ns,
            duration_ns=duration_ns,
        )
        return self._execute_fenced(request, wait_for)

    # The HAL's own spelling.
    executeSynchronously = execute_synchronously
    executeFenced = execute_fenced

    async def _execute(self, request: pb.RunExecutionRequest) -> ExecutionResult:
        return from_proto(
            ExecutionResult,
            await self._session.call("IExecution/executeSynchronously", request, request_pb2.ExecutionResult),
        )

    async def _execute_fenced(
        self, request: pb.RunExecutionFencedRequest, wait_for: Sequence[Fence[F]]
    ) -> Fence[F]:
        request.wait_for.extend(await handles_of(wait_for))
        reply = await self._session.call(
            "IExecution/executeFenced", request, request_pb2.FencedExecutionResult, creates=True
        )
        return Fence(self._session, reply.sync_fence)
