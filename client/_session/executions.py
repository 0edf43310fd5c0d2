"""One execution in the short form, there and back: on a direct channel of its own, or as a gRPC call."""

from collections.abc import Sequence

from nnhal.client._channels.frames import placed_outputs
from nnhal.client._channels.link import Link
from nnhal.client._encoding.requests import EncodedRequest, target_field
from nnhal.client._encoding.tensors import parse_outputs, to_array
from nnhal.client._session.objects import Handle
from nnhal.hal import TensorInfo, Timing
from nnhal.hal.serde import from_proto
from nnhal.hal.tensor import Array
from nnhal.hal.wire.short_form import split_shapes
from nnhal.protos.v1 import burst_pb2 as pb
from nnhal.protos.v1.prepared_model_pb2 import ExecuteRequest
from nnhal.protos.v1.request_pb2 import ExecutionResult

_TIMED = pb.BurstFrame(measure_timing=True).SerializeToString()
_TIMED_CALL = ExecuteRequest(measure_timing=True).SerializeToString()
_UNTIMED = Timing()


async def execute_by_grpc(
    model: Handle, request: EncodedRequest, infos: Sequence[TensorInfo], deadline: float, timed: bool
) -> tuple[list[Array], Timing]:
    data, target = request.within(None).fields, target_field(model.name)
    if timed or not (request.complete and data.startswith(target)):  # the handle may have been renewed
        data += (
            target + (b"" if request.complete else request.shapes or b"") + (_TIMED_CALL if timed else b"")
        )
    reply = await model.session.call_raw("IPreparedModel/executeSynchronously", data, deadline)
    result, outputs = parse_outputs(ExecutionResult, reply)
    arrays = [
        to_array(output, info.dtype, shape.dimensions[:])
        for output, shape, info in zip(outputs, result.output_shapes, infos, strict=False)
    ]
    return arrays, from_proto(Timing, result.timing) if timed else _UNTIMED


async def execute_on(
    link: Link,
    target: Handle,
    request: EncodedRequest,
    infos: Sequence[TensorInfo],
    deadline: float,
    timed: bool = False,
) -> tuple[list[Array], Timing]:
    """`target` is a prepared model or a burst."""
    session = target.session
    tail = target_field(target.name)  # in protobuf the later of two values counts
    if not request.complete:
        tail += request.shapes or b""
    if timed:
        tail += _TIMED
    if shared := request.shared:
        request = request.within(session.links.region)
        if request.shared:
            tail += pb.BurstFrame(
                input_places=shared.input_places, output_places=shared.output_place
            ).SerializeToString()
    frame, outputs = await session.round_trip(link, request.fields, tail, deadline, request.shared)
    timing = _UNTIMED
    if timed:
        timing = Timing(time_on_device_ns=frame.timings_ns[0], time_in_driver_ns=frame.timings_ns[1])
    if frame.outputs_placed:
        return placed_outputs(frame, shared, infos), timing
    shapes = split_shapes(frame.output_shapes.ranks_and_extents[:])
    return [to_array(data, info.dtype, shape) for data, info, shape in zip(outputs, infos, shapes)], timing  # noqa: B905
