"""IExecution: a request that is checked once and run many times, one run at a time."""

from collections.abc import Mapping, Sequence

from nnhal.hal import ErrorStatus, ExecutionConfig, ExecutionResult, HalError
from nnhal.hal.errors import require
from nnhal.server.device.caller import Client
from nnhal.server.device.config import check_execution_config
from nnhal.server.device.fence import Fence
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.device.registry import HalObject
from nnhal.server.device.request import BoundRequest


class Execution(HalObject):
    def __init__(self, model: PreparedModel, request: BoundRequest, config: ExecutionConfig) -> None:
        check_execution_config(config)
        self._model = model
        self._request = request
        self._config = config
        model.caller.account.reserve(request.held_bytes, "the execution").release_with(self)
        self._running = False
        self._fence: Fence | None = None

    async def execute(
        self, client: Client, contents: Mapping[int, bytes], deadline: float
    ) -> ExecutionResult:
        self._refill(contents)
        self._running = True
        try:
            return await self._model.execute(client, self._request, self._config, deadline)
        finally:
            self._running = False

    def execute_fenced(
        self,
        client: Client,
        contents: Mapping[int, bytes],
        deadline: float,
        wait_for: Sequence[Fence],
        duration_ns: int,
        fence: Fence,
    ) -> None:
        self._refill(contents)
        self._model.execute_fenced(
            client, self._request, self._config, deadline, wait_for, duration_ns, fence
        )
        self._fence = fence

    def _refill(self, contents: Mapping[int, bytes]) -> None:
        if self._running or (self._fence and self._fence.outcome is None):
            raise HalError(ErrorStatus.GENERAL_FAILURE, "the execution is already running")
        self._fence = None
        pools = self._request.pools
        for index, data in contents.items():
            old = pools[index] if 0 <= index < len(pools) else None
            require(
                isinstance(old, bytes) and len(old) == len(data),
                f"the request has no inline pool {index} of {len(data)} bytes",
            )
            pools[index] = data
