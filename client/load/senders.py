"""One connection that starts executions without waiting for them, in nnhal's own protocol."""

from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

from nnhal.client._runtime.aio import AsyncioRuntime
from nnhal.client._runtime.deadlines import deadline_in
from nnhal.client._runtime.flavours import Asyncio
from nnhal.client._runtime.promise import Promise
from nnhal.client.device import CONNECT_TIMEOUT, Device
from nnhal.client.endpoint import Endpoint
from nnhal.client.load.plan import Workload
from nnhal.client.model import PreparedModel
from nnhal.client.pending import Pending
from nnhal.hal import ErrorStatus, HalError, TensorInfo, Timing
from nnhal.hal.tensor import Array


class PendingRequest(Promise[Any]):
    """An execution outside a burst, with as much of `Pending` as the generator reads."""

    timing = Timing()
    resent = False

    async def follow(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
            self.settle(None)
        except HalError as error:
            self.settle(error.copy())


def incomplete(outputs: int, expected: int) -> HalError:
    """Quick, empty replies must not pass for work."""
    return HalError(ErrorStatus.GENERAL_FAILURE, f"a reply held {outputs} of the model's {expected} outputs")


class ServerTimes(NamedTuple):
    """Sums over the executions that the server has timed."""

    executions: int = 0
    queue: float = 0.0
    device: float = 0.0


class Sender:
    inputs: Sequence[TensorInfo]

    def __init__(self, endpoint: Endpoint, workload: Workload) -> None:
        self._runtime = AsyncioRuntime()
        self._endpoint = endpoint
        self._workload = workload

    @property
    def transport(self) -> str:
        return "grpc"

    async def open(self) -> None:
        raise NotImplementedError

    def encode(self, arrays: Sequence[Array]) -> Any:
        """A sample in the form that `send` takes, made once."""
        return arrays

    def send(self, sample: Any, timeout: float | None) -> PendingRequest | Pending[Asyncio]:
        raise NotImplementedError

    async def server_times(self) -> ServerTimes | None:
        """Running totals, for a protocol whose replies carry no timing."""
        return None


class _NativeSender(Sender):
    _model: PreparedModel[Asyncio]

    @property
    def transport(self) -> str:
        return self._device.transport

    async def open(self) -> None:
        self._device = device = await Device[Asyncio]._connect(self._runtime, self._endpoint, CONNECT_TIMEOUT)
        work = self._workload
        if isinstance(work.model, str):
            self._model = await device.open(work.model, priority=work.priority, max_batch=work.max_batch)
        else:
            self._model = await device.prepare(
                work.model,
                priority=work.priority,
                max_batch=work.max_batch,
                signature=work.signature,
                preprocess=work.preprocess,
            )
        self.inputs = self._model.inputs


class BurstSender(_NativeSender):
    async def open(self) -> None:
        await super().open()
        self._burst = await self._model.burst(measure_timing=True)

    def send(self, sample: Any, timeout: float | None) -> Pending[Asyncio]:
        return self._burst.submit(*sample, timeout=timeout)


class SingleSender(_NativeSender):
    def send(self, sample: Any, timeout: float | None) -> PendingRequest:
        call = PendingRequest()
        self._runtime.spawn(call.follow(self._execute(call, sample, deadline_in(timeout))))
        return call

    async def _execute(self, call: PendingRequest, sample: Any, deadline: float) -> None:
        first = await self._model._handle.current(deadline)
        try:
            outputs, timing = await self._model._execute_short(
                self._model._encode(sample, {}), deadline, timed=True
            )
            if len(outputs) < len(self._model.outputs):
                raise incomplete(len(outputs), len(self._model.outputs))
            call.timing = timing
        finally:
            call.resent = self._model._handle.latest is not first
