"""IBurst, and `run`, `submit` and `map` over it."""

import math
import weakref
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Self

from nnhal.client._arguments import EncodedRequest, Interface, capture_hal, execution_config
from nnhal.client._burst.dispatcher import Dispatcher
from nnhal.client._runtime.base import F, Resource, hal_method, operation
from nnhal.client._runtime.promise import deadline_in, deadline_in_ns, unavailable
from nnhal.client._session.model_handle import ModelHandle
from nnhal.client.pending import Pending
from nnhal.client.pipeline import IN_FLIGHT, Pipeline
from nnhal.hal import ExecutionConfig, ExecutionResult, HalError, Memory, Request
from nnhal.hal.tensor import Array
from nnhal.protos.v1 import burst_pb2 as pb


class Burst(Resource[F]):
    """One stream of executions. Many threads or tasks may use it at once; their calls share frames."""

    def __init__(
        self, model: ModelHandle, interface: Interface, *, stateful: bool, measure_timing: bool
    ) -> None:
        self._runtime = model.runtime
        self._interface = interface
        self._dispatcher = Dispatcher(
            model, interface.outputs, stateful=stateful, measure_timing=measure_timing
        )
        self._stored_on: dict[int, object] = {}  # the stream that holds each memory identifier

    @operation
    def run(
        self, /, *inputs: Any, timeout: float | None = None, loop_timeout: float | None = None, **named: Any
    ) -> Coroutine[Any, Any, list[Array]]:
        """As `PreparedModel.run`, and quicker."""
        return self._submit(inputs, named, timeout, loop_timeout)._result()

    def submit(
        self, /, *inputs: Any, timeout: float | None = None, loop_timeout: float | None = None, **named: Any
    ) -> Pending[F]:
        """Starts an execution and returns at once, under asyncio too."""
        return self._submit(inputs, named, timeout, loop_timeout)

    def map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        return_errors: bool = False,
        in_flight: int = IN_FLIGHT,
    ) -> Pipeline:
        """Runs each item (an array, or a tuple or dict of them) and yields the results in order.

        An item's `timeout` counts from its submission, which is up to `in_flight` items ahead of the reader.
        """
        return Pipeline(
            self._dispatcher, self._submitter(timeout, loop_timeout), items, in_flight, return_errors
        )

    @operation
    async def close(self) -> None:
        """Waits for the executions that have been submitted."""
        await self._close()

    @hal_method
    def execute_synchronously(
        self,
        request: Request,
        memory_identifier_tokens: Sequence[int] | None = None,
        measure_timing: bool = False,
        deadline_ns: int = -1,
        loop_timeout_duration_ns: int = -1,
    ) -> Coroutine[Any, Any, ExecutionResult]:
        """A pool with data is stored under its identifier; an empty `Memory()` stands for it later."""
        config = ExecutionConfig(
            measure_timing=measure_timing, loop_timeout_duration_ns=loop_timeout_duration_ns
        )
        return self._execute(request, memory_identifier_tokens, config, deadline_ns)

    @hal_method
    def execute_synchronously_with_config(
        self,
        request: Request,
        memory_identifier_tokens: Sequence[int] | None,
        config: ExecutionConfig,
        deadline_ns: int = -1,
    ) -> Coroutine[Any, Any, ExecutionResult]:
        return self._execute(request, memory_identifier_tokens, config, deadline_ns)

    @hal_method
    async def release_memory_resource(self, memory_identifier_token: int) -> None:
        call: Pending[F] = Pending(self._dispatcher, EncodedRequest(b""))
        call.raw, call.release = True, memory_identifier_token
        self._stored_on.pop(memory_identifier_token, None)
        self._dispatcher.submit(call)
        await call._result()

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

    def _submitter(
        self, timeout: float | None, loop_timeout: float | None
    ) -> Callable[[tuple[Any, ...]], Pending[F]]:
        named: dict[str, Any] = {}
        return lambda inputs: self._submit(inputs, named, timeout, loop_timeout)

    def _submit(
        self,
        inputs: Sequence[Any],
        named: Mapping[str, Any],
        timeout: float | None,
        loop_timeout: float | None,
    ) -> Pending[F]:
        dispatcher, interface = self._dispatcher, self._interface
        try:
            deadline = math.inf if timeout is None else deadline_in(timeout)
            if loop_timeout is None:
                encoded = interface.capture(inputs, named)
            else:
                config = execution_config(loop_timeout, dispatcher.measure_timing)
                encoded = interface.capture_request(interface.arrange(inputs, named), None, config)
        except HalError as error:
            dispatcher.fail(None, error)
            raise
        call: Pending[F] = Pending(dispatcher, encoded, deadline)
        dispatcher.submit(call)
        return call

    def _execute(
        self, request: Request, identifiers: Sequence[int] | None, config: ExecutionConfig, deadline_ns: int
    ) -> Coroutine[Any, Any, ExecutionResult]:
        encoded = capture_hal(request, config)
        if identifiers is not None:
            fields = pb.BurstExecuteWithConfigRequest(
                memory_identifier_tokens=identifiers
            ).SerializeToString()
            reuses = self._track_memories(request, identifiers)
            encoded = EncodedRequest(encoded.fields + fields, resendable=encoded.resendable and not reuses)
        call: Pending[F] = Pending(self._dispatcher, encoded, deadline_in_ns(deadline_ns))
        call.raw = True
        self._dispatcher.submit(call)
        return call._result()

    def _track_memories(self, request: Request, identifiers: Sequence[int]) -> bool:
        """Says whether the request counts on memory that was stored earlier."""
        stream, reuses = self._dispatcher.stream, False
        for identifier, entry in zip(identifiers, request.pools, strict=False):
            if identifier >= 0 and entry.pool and len(entry.pool.data):
                self._stored_on[identifier] = stream
                if stream:
                    stream.session.pins.add(stream)
            elif identifier >= 0 and entry.pool == Memory():
                reuses = True
                if self._stored_on.get(identifier) not in (stream, None):
                    raise unavailable(
                        f"memory identifier {identifier} was lost with the connection to its server"
                    )
        return reuses
