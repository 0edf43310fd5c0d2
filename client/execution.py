"""IExecution."""

from collections.abc import Coroutine, Sequence
from typing import Any

from nnhal.client._runtime.base import F, hal_method
from nnhal.client._session.remote import SessionObject
from nnhal.client._session.session import Session
from nnhal.client.fence import Fence, handles_of
from nnhal.hal import ExecutionResult, Request
from nnhal.hal.serde import from_proto
from nnhal.protos.v1 import execution_pb2 as pb
from nnhal.protos.v1 import request_pb2


class Execution(SessionObject[F]):
    """Runs its request with whatever the pools hold at the time. Pools of `bytes` travel only once."""

    def __init__(self, session: Session, handle: str, request: Request) -> None:
        super().__init__(session, handle)
        self._memories = [entry.pool for entry in request.pools]
        self._on_server = [memory and memory.data for memory in self._memories]

    @hal_method
    def execute_synchronously(self, deadline_ns: int = -1) -> Coroutine[Any, Any, ExecutionResult]:
        request = pb.RunExecutionRequest(
            execution=self.handle, pools=self._changed_pools(), deadline_ns=deadline_ns
        )
        return self._execute(request)

    @hal_method
    def execute_fenced(
        self, wait_for: Sequence[Fence[F]] = (), deadline_ns: int = -1, duration_ns: int = -1
    ) -> Coroutine[Any, Any, Fence[F]]:
        request = pb.RunExecutionFencedRequest(
            execution=self.handle,
            pools=self._changed_pools(),
            deadline_ns=deadline_ns,
            duration_ns=duration_ns,
        )
        return self._execute_fenced(request, wait_for)

    async def _execute(self, request: pb.RunExecutionRequest) -> ExecutionResult:
        return from_proto(
            ExecutionResult,
            await self._call("IExecution/executeSynchronously", request, request_pb2.ExecutionResult),
        )

    async def _execute_fenced(
        self, request: pb.RunExecutionFencedRequest, wait_for: Sequence[Fence[F]]
    ) -> Fence[F]:
        request.wait_for.extend(await handles_of(wait_for))
        session = self._holding.session
        reply = await session.call(
            "IExecution/executeFenced", request, request_pb2.FencedExecutionResult, creates=True
        )
        return Fence(session, reply.sync_fence)

    def _changed_pools(self) -> dict[int, bytes]:
        changed = {}
        for index, memory in enumerate(self._memories):
            if memory and not (isinstance(memory.data, bytes) and memory.data is self._on_server[index]):
                self._on_server[index] = None  # this call may or may not arrive
                changed[index] = memoryview(memory.data).tobytes()
        return changed
