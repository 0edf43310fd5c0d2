"""IPreparedModel, and `run`, `map`, `submit` and `burst` over it."""

import functools
import math
from collections.abc import AsyncIterable, Awaitable, Coroutine, Iterable, Mapping, Sequence
from typing import Any

from nnhal.client._arguments import EncodedRequest, Interface, capture_hal, execution_config
from nnhal.client._encoding.tensors import arrays_of, parse_outputs, to_array
from nnhal.client._runtime.base import F, Resource, hal_method, operation
from nnhal.client._runtime.promise import deadline_in, deadline_in_ns, time_left
from nnhal.client._session.model_handle import ModelHandle
from nnhal.client._session.remote import Handle
from nnhal.client.burst import Burst
from nnhal.client.execution import Execution
from nnhal.client.fence import Fence, handles_of
from nnhal.client.pipeline import IN_FLIGHT, Pipeline
from nnhal.client.storage import Buffer
from nnhal.hal import ExecutionConfig, ExecutionResult, ModelSignature, Partition, Request, TensorInfo
from nnhal.hal.errors import invalid
from nnhal.hal.ev.frontend import FrameMapper, FrameMapping
from nnhal.hal.model import Bytes, TensorSpec
from nnhal.hal.serde import from_bytes, from_proto
from nnhal.hal.tensor import Array
from nnhal.protos.v1 import prepared_model_pb2 as pb
from nnhal.protos.v1 import request_pb2
from nnhal.protos.v1.prepared_model_callback_pb2 import PrepareModelReply


class PreparedModel(Resource[F]):
    """A model on the server. It is safe to share between threads, and survives a restart of the server."""

    def __init__(self, handle: ModelHandle, reply: PrepareModelReply, *, from_cache: bool) -> None:
        self._runtime = handle.runtime
        self._handle = handle
        self.inputs = [TensorInfo.from_spec(from_proto(TensorSpec, spec)) for spec in reply.inputs]
        self.outputs = [TensorInfo.from_spec(from_proto(TensorSpec, spec)) for spec in reply.outputs]
        self.signatures = [from_proto(ModelSignature, signature) for signature in reply.signatures]
        self.partitions = [from_proto(Partition, partition) for partition in reply.partitions]
        self.stateful = reply.stateful
        self.batching_obstacle = reply.batching_obstacle  # why `max_batch` has no effect; empty if it has
        self.from_cache = from_cache  # True if preparing it uploaded nothing
        self._interface = Interface(self.inputs, self.outputs, self.signatures)
        self._frame_mapper: FrameMapper | None = None

    @property
    def handle(self) -> str:
        """What the wire protocol calls this model, until the next reconnection."""
        return self._handle.latest.handle

    def frame_mapping(self, frame: Array | Bytes) -> FrameMapping:
        """Takes positions in the results for `frame` back to its own pixels."""
        if self._frame_mapper is None:
            raise invalid("the model was not prepared with preprocess=")
        return self._frame_mapper(frame)

    @operation
    def run(
        self,
        /,
        *inputs: Any,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        outputs: Sequence[Buffer[F] | None] | None = None,
        **named: Any,
    ) -> Coroutine[Any, Any, list[Array]]:
        """One execution in one call. Inputs go by position, by name or in a dict; None omits one.

        An output for which `outputs` has a buffer stays there, and the buffer takes its place in the result.
        """
        deadline, interface = deadline_in(timeout), self._interface
        if outputs is None and loop_timeout is None:
            encoded = self._capture(inputs, named)
        else:
            encoded = interface.capture_request(
                interface.arrange(inputs, named), outputs, execution_config(loop_timeout)
            )
        return self._run(encoded, deadline, outputs)

    @operation
    def submit(
        self,
        /,
        *inputs: Any,
        outputs: Sequence[Buffer[F] | None] | None = None,
        wait_for: Sequence[Fence[F]] = (),
        timeout: float | None = None,
        loop_timeout: float | None = None,
        measure_timing: bool = False,
        **named: Any,
    ) -> Coroutine[Any, Any, Fence[F]]:
        """Queues an execution behind `wait_for` with no round trip. The fence's `wait` gives the outputs."""
        deadline, interface = deadline_in(timeout), self._interface
        config = execution_config(loop_timeout, measure_timing)
        encoded = interface.capture_request(interface.arrange(inputs, named), outputs, config)
        return self._submit(encoded, deadline, wait_for, outputs)

    @operation
    async def burst(self, *, stateful: bool = False, measure_timing: bool = False) -> Burst[F]:
        """Opens the fast path. With `stateful`, the model's state carries from each execution to the next."""
        return await self._burst(stateful=stateful, measure_timing=measure_timing)._open()

    def map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        return_errors: bool = False,
        in_flight: int = IN_FLIGHT,
    ) -> Pipeline:
        """`Burst.map`, on a burst of its own."""
        burst = self._burst(stateful=False, measure_timing=False)
        return Pipeline(
            burst._dispatcher,
            burst._submitter(timeout, loop_timeout),
            items,
            in_flight,
            return_errors,
            owner=True,
        )

    @operation
    async def release(self) -> None:
        await self._close()

    @hal_method
    def execute_synchronously(
        self,
        request: Request,
        measure_timing: bool = False,
        deadline_ns: int = -1,
        loop_timeout_duration_ns: int = -1,
    ) -> Coroutine[Any, Any, ExecutionResult]:
        config = ExecutionConfig(
            measure_timing=measure_timing, loop_timeout_duration_ns=loop_timeout_duration_ns
        )
        return self._execute_request(capture_hal(request, config), deadline_in_ns(deadline_ns))

    @hal_method
    def execute_synchronously_with_config(
        self, request: Request, config: ExecutionConfig, deadline_ns: int = -1
    ) -> Coroutine[Any, Any, ExecutionResult]:
        return self._execute_request(capture_hal(request, config), deadline_in_ns(deadline_ns))

    @hal_method
    def execute_fenced(
        self,
        request: Request,
        wait_for: Sequence[Fence[F]] = (),
        measure_timing: bool = False,
        deadline_ns: int = -1,
        loop_timeout_duration_ns: int = -1,
        duration_ns: int = -1,
    ) -> Coroutine[Any, Any, Fence[F]]:
        config = ExecutionConfig(
            measure_timing=measure_timing, loop_timeout_duration_ns=loop_timeout_duration_ns
        )
        return self._execute_fenced(capture_hal(request, config), wait_for, deadline_ns, duration_ns)

    @hal_method
    def execute_fenced_with_config(
        self,
        request: Request,
        wait_for: Sequence[Fence[F]],
        config: ExecutionConfig,
        deadline_ns: int = -1,
        duration_ns: int = -1,
    ) -> Coroutine[Any, Any, Fence[F]]:
        return self._execute_fenced(capture_hal(request, config), wait_for, deadline_ns, duration_ns)

    @hal_method
    async def configure_execution_burst(self) -> Burst[F]:
        return await self._burst(stateful=False, measure_timing=False)._open()

    @hal_method
    async def create_reusable_execution(
        self, request: Request, config: ExecutionConfig | None = None
    ) -> Execution[F]:
        encoded = capture_hal(request, config or ExecutionConfig())

        async def create(held: Handle) -> Execution[F]:
            data = (
                pb.CreateReusableExecutionRequest(prepared_model=held.handle).SerializeToString()
                + encoded.fields
            )
            method = "IPreparedModel/createReusableExecution"
            reply = await held.session.call(method, data, pb.CreateReusableExecutionReply, creates=True)
            return Execution(held.session, reply.execution, request)

        return await self._handle.use(create, math.inf, resendable=encoded.resendable)

    async def _close(self) -> None:
        await self._handle.release()

    def _burst(self, *, stateful: bool, measure_timing: bool) -> Burst[F]:
        return Burst(self._handle, self._interface, stateful=stateful, measure_timing=measure_timing)

    def _capture(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> EncodedRequest:
        return self._interface.capture(inputs, named, _naming(self._handle.latest.handle))

    async def _run(self, encoded: EncodedRequest, deadline: float, kept: Sequence[Any] | None) -> list[Array]:
        if encoded.shapes is None:
            return arrays_of(await self._execute_request(encoded, deadline), self.outputs, kept)
        data = await self._execute("IPreparedModel/executeSynchronously", encoded, deadline)
        reply, outputs = parse_outputs(request_pb2.ExecutionResult, data)
        return [
            to_array(output, info.dtype, shape.dimensions[:])
            for output, shape, info in zip(outputs, reply.output_shapes, self.outputs, strict=True)
        ]

    async def _execute_request(self, encoded: EncodedRequest, deadline: float) -> ExecutionResult:
        data = await self._execute("IPreparedModel/executeSynchronouslyWithConfig", encoded, deadline)
        return from_bytes(ExecutionResult, data)

    def _execute(self, method: str, encoded: EncodedRequest, deadline: float) -> Awaitable[bytes]:
        def send(held: Handle) -> Awaitable[bytes]:
            data, naming = encoded.fields, _naming(held.handle)
            # Of a field that comes twice, the later counts.
            return held.session.call_raw(method, data if data.startswith(naming) else data + naming, deadline)

        return self._handle.use(send, deadline, resendable=encoded.resendable)

    async def _execute_fenced(
        self, encoded: EncodedRequest, wait_for: Sequence[Fence[F]], deadline_ns: int, duration_ns: int
    ) -> Fence[F]:
        head = pb.ExecuteFencedWithConfigRequest(
            wait_for=await handles_of(wait_for), deadline_ns=deadline_ns, duration_ns=duration_ns
        )
        held = await self._handle.current(math.inf)
        head.prepared_model = held.handle
        method, data = "IPreparedModel/executeFencedWithConfig", head.SerializeToString() + encoded.fields
        reply = await held.session.call(method, data, request_pb2.FencedExecutionResult, creates=True)
        return Fence(held.session, reply.sync_fence)

    async def _submit(
        self,
        encoded: EncodedRequest,
        deadline: float,
        wait_for: Sequence[Fence[F]],
        kept: Sequence[Any] | None,
    ) -> Fence[F]:
        held = await self._handle.current(deadline)
        left = time_left(deadline)
        head = pb.ExecuteFencedWithConfigRequest(
            prepared_model=held.handle,
            wait_for=[fence.handle for fence in wait_for],
            deadline_ns=None if left is None else int(left * 1e9),
        )
        submission = held.session.submit(head.SerializeToString() + encoded.fields)
        decode = functools.partial(arrays_of, infos=self.outputs, kept=kept)
        return Fence(held.session, submission.fence, submission, decode)


@functools.lru_cache(256)
def _naming(handle: str) -> bytes:
    return pb.ExecuteRequest(prepared_model=handle).SerializeToString()
