"""IPreparedModel, and `run`, `map`, `submit` and `burst` over it."""

import functools
import math
from collections.abc import Awaitable, Mapping, Sequence
from typing import Self

from nnhal.client._arguments import ArgumentEncoder
from nnhal.client._burst.read_ahead import Items
from nnhal.client._encoding.requests import (
    EncodedRequest,
    PoolTracker,
    encode_request,
    execution_config,
    target_field,
)
from nnhal.client._encoding.tensors import arrays_of
from nnhal.client._runtime.base import Coro
from nnhal.client._runtime.deadlines import deadline_in, deadline_in_ns, time_left
from nnhal.client._runtime.flavours import F, Resource, api_method
from nnhal.client._session.connection import Connection
from nnhal.client._session.executions import execute_by_grpc, execute_on
from nnhal.client._session.model_handle import ModelHandle
from nnhal.client._session.objects import Handle
from nnhal.client._session.sources import ModelSource
from nnhal.client.burst import Burst
from nnhal.client.execution import Execution
from nnhal.client.fence import Fence, handles_of
from nnhal.client.pipeline import IN_FLIGHT, Pipeline
from nnhal.client.storage import Buffer
from nnhal.hal import ExecutionConfig, ExecutionResult, ModelSignature, Partition, Request, TensorInfo, Timing
from nnhal.hal.errors import invalid
from nnhal.hal.ev.frontend import FrameMapper, FrameMapping
from nnhal.hal.model import Bytes, TensorSpec
from nnhal.hal.serde import from_proto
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
        self._encoder = ArgumentEncoder(handle.connection, self.inputs, self.outputs, self.signatures)
        self._frame_mapper: FrameMapper | None = None

    @classmethod
    async def _prepare(cls, connection: Connection, source: ModelSource, deadline: float = math.inf) -> Self:
        first = await connection.use(
            lambda session: source.prepare(session, deadline), deadline, resendable=source.renewable
        )
        return cls(ModelHandle(connection, source, first), first.reply, from_cache=first.from_cache)

    @property
    def handle(self) -> str:
        """What the wire protocol calls this model, until the next reconnection."""
        return self._handle.latest.name

    def frame_mapping(self, frame: Array | Bytes) -> FrameMapping:
        """Takes positions in the results for `frame` back to its own pixels."""
        if self._frame_mapper is None:
            raise invalid("the model was not prepared with preprocess=")
        return self._frame_mapper(frame)

    @api_method
    def run(
        self,
        /,
        *inputs: object,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        outputs: Sequence[Buffer[F] | None] | None = None,
        **named: object,
    ) -> Coro[list[Array]]:
        """One execution in one call. Inputs go by position, by name or in a dict; None omits one.

        An output for which `outputs` has a buffer stays there, and the buffer takes its place in the result.
        """
        deadline, encoder = deadline_in(timeout), self._encoder
        if outputs is None and loop_timeout is None:
            encoded = self._encode(inputs, named)
        else:
            encoded = encoder.encode_whole(
                encoder.arrange(inputs, named), outputs, execution_config(loop_timeout)
            )
        return self._run(encoded, deadline, outputs)

    @api_method
    def submit(
        self,
        /,
        *inputs: object,
        outputs: Sequence[Buffer[F] | None] | None = None,
        wait_for: Sequence[Fence[F]] = (),
        timeout: float | None = None,
        loop_timeout: float | None = None,
        measure_timing: bool = False,
        **named: object,
    ) -> Coro[Fence[F]]:
        """Queues an execution behind `wait_for` with no round trip. The fence's `wait` gives the outputs."""
        deadline, encoder = deadline_in(timeout), self._encoder
        config = execution_config(loop_timeout, measure_timing)
        encoded = encoder.encode_whole(encoder.arrange(inputs, named), outputs, config)
        return self._submit(encoded, deadline, wait_for, outputs)

    @api_method
    async def burst(self, *, stateful: bool = False, measure_timing: bool = False) -> Burst[F]:
        """Opens the fast path. With `stateful`, the model's state carries from each execution to the next."""
        return await self._burst(stateful=stateful, measure_timing=measure_timing)._open()

    def map(
        self,
        items: Items,
        *,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        return_errors: bool = False,
        in_flight: int = IN_FLIGHT,
    ) -> Pipeline:
        """`Burst.map`, on a burst of its own."""
        burst = self._burst(stateful=False, measure_timing=False)
        read_ahead = burst._read_ahead(items, timeout, loop_timeout, in_flight)
        return Pipeline(
            self._runtime, read_ahead, return_errors=return_errors, on_close=burst._dispatcher.close
        )

    @api_method
    async def release(self) -> None:
        await self._close()

    @api_method
    def execute_synchronously(
        self,
        request: Request,
        measure_timing: bool = False,
        deadline_ns: int = -1,
        loop_timeout_duration_ns: int = -1,
    ) -> Coro[ExecutionResult]:
        config = ExecutionConfig(
            measure_timing=measure_timing, loop_timeout_duration_ns=loop_timeout_duration_ns
        )
        return self._execute_request(encode_request(request, config), deadline_in_ns(deadline_ns))

    @api_method
    def execute_synchronously_with_config(
        self, request: Request, config: ExecutionConfig, deadline_ns: int = -1
    ) -> Coro[ExecutionResult]:
        return self._execute_request(encode_request(request, config), deadline_in_ns(deadline_ns))

    @api_method
    def execute_fenced(
        self,
        request: Request,
        wait_for: Sequence[Fence[F]] = (),
        measure_timing: bool = False,
        deadline_ns: int = -1,
        loop_timeout_duration_ns: int = -1,
        duration_ns: int = -1,
    ) -> Coro[Fence[F]]:
        config = ExecutionConfig(
            measure_timing=measure_timing, loop_timeout_duration_ns=loop_timeout_duration_ns
        )
        return self._execute_fenced(encode_request(request, config), wait_for, deadline_ns, duration_ns)

    @api_method
    def execute_fenced_with_config(
        self,
        request: Request,
        wait_for: Sequence[Fence[F]],
        config: ExecutionConfig,
        deadline_ns: int = -1,
        duration_ns: int = -1,
    ) -> Coro[Fence[F]]:
        return self._execute_fenced(encode_request(request, config), wait_for, deadline_ns, duration_ns)

    @api_method
    async def configure_execution_burst(self) -> Burst[F]:
        return await self._burst(stateful=False, measure_timing=False)._open()

    @api_method
    def create_reusable_execution(
        self, request: Request, config: ExecutionConfig | None = None
    ) -> Coro[Execution[F]]:
        encoded, pools = encode_request(request, config or ExecutionConfig()), PoolTracker(request)

        async def create(model: Handle) -> Execution[F]:
            data = (
                pb.CreateReusableExecutionRequest(prepared_model=model.name).SerializeToString()
                + encoded.fields
            )
            method = "IPreparedModel/createReusableExecution"
            reply = await model.session.call(method, data, pb.CreateReusableExecutionReply, creates=True)
            return Execution(model.session, reply.execution, pools)

        return self._handle.use(create, math.inf, resendable=encoded.resendable)

    # The HAL's own spelling.
    executeSynchronously = execute_synchronously
    executeSynchronouslyWithConfig = execute_synchronously_with_config
    executeFenced = execute_fenced
    executeFencedWithConfig = execute_fenced_with_config
    configureExecutionBurst = configure_execution_burst
    createReusableExecution = create_reusable_execution

    async def _close(self) -> None:
        await self._handle.release()

    def _burst(self, *, stateful: bool, measure_timing: bool) -> Burst[F]:
        return Burst(self._handle, self._encoder, stateful=stateful, measure_timing=measure_timing)

    def _encode(self, inputs: Sequence[object], named: Mapping[str, object]) -> EncodedRequest:
        return self._encoder.encode(inputs, named, target_field(self._handle.latest.name))

    async def _run(
        self, encoded: EncodedRequest, deadline: float, kept: Sequence[Buffer[F] | None] | None
    ) -> list[Array]:
        if encoded.shapes is None:
            return arrays_of(await self._execute_request(encoded, deadline), self.outputs, kept)
        return (await self._execute_short(encoded, deadline))[0]

    def _execute_short(
        self, encoded: EncodedRequest, deadline: float, *, timed: bool = False
    ) -> Awaitable[tuple[list[Array], Timing]]:
        async def send(model: Handle) -> tuple[list[Array], Timing]:
            if not (link := await model.session.links.acquire(deadline)):
                return await execute_by_grpc(model, encoded, self.outputs, deadline, timed)
            outputs, timing = await execute_on(link, model, encoded, self.outputs, deadline, timed)
            if model.session.links.region:
                self._encoder.output_bytes = sum([array.nbytes for array in outputs])
            return outputs, timing

        return self._handle.use(send, deadline, resendable=True)

    async def _execute_request(self, encoded: EncodedRequest, deadline: float) -> ExecutionResult:
        def send(model: Handle) -> Awaitable[request_pb2.ExecutionResult]:
            method = "IPreparedModel/executeSynchronouslyWithConfig"
            return model.session.call(
                method, encoded.fields + target_field(model.name), request_pb2.ExecutionResult, deadline
            )

        return from_proto(
            ExecutionResult, await self._handle.use(send, deadline, resendable=encoded.resendable)
        )

    async def _execute_fenced(
        self, encoded: EncodedRequest, wait_for: Sequence[Fence[F]], deadline_ns: int, duration_ns: int
    ) -> Fence[F]:
        head = pb.ExecuteFencedWithConfigRequest(
            wait_for=await handles_of(wait_for), deadline_ns=deadline_ns, duration_ns=duration_ns
        )
        model = await self._handle.current(math.inf)
        head.prepared_model = model.name
        method, data = "IPreparedModel/executeFencedWithConfig", head.SerializeToString() + encoded.fields
        reply = await model.session.call(method, data, request_pb2.FencedExecutionResult, creates=True)
        return Fence(model.session, reply.sync_fence)

    async def _submit(
        self,
        encoded: EncodedRequest,
        deadline: float,
        wait_for: Sequence[Fence[F]],
        kept: Sequence[Buffer[F] | None] | None,
    ) -> Fence[F]:
        model = await self._handle.current(deadline)
        left = time_left(deadline)
        head = pb.ExecuteFencedWithConfigRequest(
            prepared_model=model.name,
            wait_for=[fence.handle for fence in wait_for],
            deadline_ns=None if left is None else int(left * 1e9),
        )
        submission = model.session.submit(head.SerializeToString() + encoded.fields, deadline)
        decode = functools.partial(arrays_of, infos=self.outputs, kept=kept)
        return Fence(model.session, submission.fence, submission, decode)
