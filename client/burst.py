"""IBurst, and `run`, `submit` and `map` over it."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Self

from nnhal.client._arguments import ArgumentEncoder
from nnhal.client._burst.call import BurstCall
from nnhal.client._burst.dispatcher import Dispatcher
from nnhal.client._burst.memories import StoredMemories
from nnhal.client._burst.read_ahead import Items, ReadAhead
from nnhal.client._encoding.requests import EncodedRequest, encode_request, execution_config
from nnhal.client._runtime.base import Coro
from nnhal.client._runtime.deadlines import deadline_in, deadline_in_ns
from nnhal.client._runtime.flavours import F, Resource, api_method
from nnhal.client._session.model_handle import ModelHandle
from nnhal.client.pending import Pending
from nnhal.client.pipeline import IN_FLIGHT, Pipeline
from nnhal.hal import ExecutionConfig, ExecutionResult, HalError, Request
from nnhal.hal.tensor import Array
from nnhal.protos.v1 import burst_pb2 as pb


class Burst(Resource[F]):
    """One stream of executions. Many threads or tasks may use it at once; their calls share frames."""

    def __init__(
        self, model: ModelHandle, encoder: ArgumentEncoder, *, stateful: bool, measure_timing: bool
    ) -> None:
        self._runtime = model.runtime
        self._encoder = encoder
        self._dispatcher = Dispatcher(
            model, encoder.outputs, stateful=stateful, measure_timing=measure_timing
        )
        self._memories = StoredMemories(self._dispatcher)

    @api_method
    def run(
        self,
        /,
        *inputs: object,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        **named: object,
    ) -> Coro[list[Array]]:
        """As `PreparedModel.run`, in its turn among the burst's other executions."""
        if self._runtime.has_event_loop:
            return self._submit(inputs, named, timeout, loop_timeout)._result()
        return self._run_here(self._call(inputs, named, timeout, loop_timeout))

    def submit(
        self,
        /,
        *inputs: object,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        **named: object,
    ) -> Pending[F]:
        """Starts an execution and returns at once, under asyncio too."""
        call = self._submit(inputs, named, timeout, loop_timeout)
        if timeout is not None:
            self._dispatcher.enforce_deadline(call)
        return call

    def map(
        self,
        items: Items,
        *,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        return_errors: bool = False,
        in_flight: int = IN_FLIGHT,
    ) -> Pipeline:
        """Runs each item (an array, or a tuple or dict of them) and yields the results in order.

        At most `in_flight` items are ahead of the reader. A `timeout` counts from when its item is taken, and
        items are taken no faster than they can be answered within it.
        """
        read_ahead = self._read_ahead(items, timeout, loop_timeout, in_flight)
        return Pipeline(self._runtime, read_ahead, return_errors=return_errors)

    @api_method
    async def close(self) -> None:
        """Waits for the executions that have been submitted."""
        await self._close()

    @api_method
    def execute_synchronously(
        self,
        request: Request,
        memory_identifier_tokens: Sequence[int] | None = None,
        measure_timing: bool = False,
        deadline_ns: int = -1,
        loop_timeout_duration_ns: int = -1,
    ) -> Coro[ExecutionResult]:
        """A pool with data is stored under its identifier; an empty `Memory()` stands for it later."""
        config = ExecutionConfig(
            measure_timing=measure_timing, loop_timeout_duration_ns=loop_timeout_duration_ns
        )
        return self._execute(request, memory_identifier_tokens, config, deadline_ns)

    @api_method
    def execute_synchronously_with_config(
        self,
        request: Request,
        memory_identifier_tokens: Sequence[int] | None,
        config: ExecutionConfig,
        deadline_ns: int = -1,
    ) -> Coro[ExecutionResult]:
        return self._execute(request, memory_identifier_tokens, config, deadline_ns)

    @api_method
    async def release_memory_resource(self, memory_identifier_token: int) -> None:
        call = BurstCall(self._dispatcher, EncodedRequest(b""))
        call.raw, call.release = True, memory_identifier_token
        self._memories.forget(memory_identifier_token)
        self._dispatcher.submit(call)
        await call._result()

    # The HAL's own spelling.
    executeSynchronously = execute_synchronously
    executeSynchronouslyWithConfig = execute_synchronously_with_config
    releaseMemoryResource = release_memory_resource

    async def __aexit__(self, *failure: object) -> None:
        if failure[0]:
            for call in self._dispatcher.close():
                call.cancel()
        await self._close()

    async def _open(self) -> Self:
        await self._dispatcher.open()
        weakref.finalize(self, self._runtime.soon, self._dispatcher.close).atexit = False
        return self

    async def _close(self) -> None:
        for call in self._dispatcher.close():
            await call._wait()

    def _read_ahead(
        self, items: Items, timeout: float | None, loop_timeout: float | None, in_flight: int
    ) -> ReadAhead:
        named: dict[str, object] = {}

        def submit(inputs: tuple[object, ...]) -> BurstCall:
            return self._submit(inputs, named, timeout, loop_timeout)

        return ReadAhead(self._dispatcher, submit, items, in_flight, timeout)

    async def _run_here(self, call: BurstCall) -> list[Array]:
        await self._dispatcher.run_here(call)
        outputs: list[Array] = await call._result()
        return outputs

    def _submit(
        self,
        inputs: Sequence[object],
        named: Mapping[str, object],
        timeout: float | None,
        loop_timeout: float | None,
    ) -> Pending[F]:
        self._dispatcher.submit(call := self._call(inputs, named, timeout, loop_timeout))
        return call

    def _call(
        self,
        inputs: Sequence[object],
        named: Mapping[str, object],
        timeout: float | None,
        loop_timeout: float | None,
    ) -> Pending[F]:
        dispatcher, encoder = self._dispatcher, self._encoder
        try:
            deadline = math.inf if timeout is None else deadline_in(timeout)
            if loop_timeout is None:
                encoded = encoder.encode(inputs, named)
            else:
                config = execution_config(loop_timeout, dispatcher.measure_timing)
                encoded = encoder.encode_whole(encoder.arrange(inputs, named), None, config)
        except HalError as error:
            dispatcher.queue.fail(None, error)
            raise
        return Pending(dispatcher, encoded, deadline)

    def _execute(
        self, request: Request, identifiers: Sequence[int] | None, config: ExecutionConfig, deadline_ns: int
    ) -> Coro[ExecutionResult]:
        encoded = encode_request(request, config)
        if identifiers is not None:
            field = pb.BurstExecuteWithConfigRequest(memory_identifier_tokens=identifiers).SerializeToString()
            encoded = EncodedRequest(encoded.fields + field, resendable=encoded.resendable)
        call = BurstCall(self._dispatcher, encoded, deadline_in_ns(deadline_ns))
        call.raw = True
        self._memories.track(call, request, identifiers or ())
        self._dispatcher.submit(call)
        return call._result()
