"""Open Inference requests as inputs, and finished jobs as responses."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from nnhal.hal import ErrorStatus, HalError, Priority, TensorInfo
from nnhal.hal.errors import concerning, invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array
from nnhal.hal.wire.framing import bytes_fields, field_header
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.protos.kserve.datatypes import DATATYPES
from nnhal.server.device.caller import Origin
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.device.scheduling.job import Job
from nnhal.server.rpc.kserve.shared_memory import Placement, Region, Regions

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("INT64", "UINT64", "FP32", "FP64")},
}
# Classes are ranked and formatted on the event loop.
_MOST_SCORES = 2**20
_MOST_CLASSES = 2**14
_PLACEMENT = ("shared_memory_region", "shared_memory_offset", "shared_memory_byte_size")
_NO_REGIONS: Mapping[str, Region] = MappingProxyType({})
_ID, _RAW_OUTPUTS = (
    pb.ModelInferResponse.ID_FIELD_NUMBER,
    pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER,
)


def datatype_of(info: TensorInfo) -> str:
    if info.dtype.name not in DATATYPES:
        raise invalid(f"{info.name!r} is {info}, which the Open Inference protocol has no datatype for")
    return DATATYPES[info.dtype.name]


def names_of(infos: Sequence[TensorInfo], side: str) -> list[str]:
    """The protocol knows tensors only by name, so those without one of their own go by position."""
    names = [info.name for info in infos]
    return [name if name and names.count(name) == 1 else f"{side}_{i}" for i, name in enumerate(names)]


def is_batched(infos: Sequence[TensorInfo]) -> bool:
    return all(info.shape and len(info.shape) > 1 and info.shape[0] is None for info in infos)


def parameter(holder: Any, name: str) -> Any:
    """None if it is absent."""
    value = holder.parameters.get(name)
    kind = value and value.WhichOneof("parameter_choice")
    return getattr(value, kind) if kind else None


def priority_of(request: pb.ModelInferRequest) -> Priority:
    level = _whole_number(request, "priority")
    return Priority.HIGH if level == 1 else Priority.LOW if level > 2 else Priority.MEDIUM


class KServeRequest:
    """What a request asks for, apart from its id and data. Requests that agree in the rest share one."""

    def __init__(
        self, request: pb.ModelInferRequest, model: PreparedModel, version: str, regions: Regions
    ) -> None:
        ports = model.info
        self.model = model
        self._regions = regions
        self._heading = pb.ModelInferResponse(model_name=request.model_name, model_version=version)
        self._timeout = _whole_number(request, "timeout") / 1e6 or math.inf

        names = names_of(ports.inputs, "input")
        given = _positions(request.inputs, names, "input")
        if missing := [name for i, name in enumerate(names) if i not in given]:
            raise invalid(f"the request lacks the input {missing[0]!r}")
        tensors = [request.inputs[given.index(i)] for i in range(len(names))]
        for tensor, info in zip(tensors, ports.inputs, strict=True):
            if tensor.datatype != (wanted := datatype_of(info)):
                raise invalid(f"input {tensor.name!r}: expected {wanted}, got {tensor.datatype[:20]!r}")
        self.profile = model.loaded.profile(tuple(tuple(tensor.shape[:65]) for tensor in tensors))
        sources = [_source(tensor, info) for tensor, info in zip(tensors, ports.inputs, strict=True)]
        self._inline = [i for i in given if not sources[i]]  # the input that each item of data is
        self.has_inline_inputs = bool(self._inline)
        self._sources = [source or self._inline.index(i) for i, source in enumerate(sources)]
        self._sound_sizes: list[int] | None = None  # those of data that is the inputs just as it comes

        names = names_of(ports.outputs, "output")
        chosen = _positions(request.outputs, names, "output") or range(len(names))
        classes = [_whole_number(output, "classification") for output in request.outputs] or [0] * len(names)
        sinks = [_placement(output, "output") for output in request.outputs] or [None] * len(names)
        self._outputs = list(zip(chosen, classes, sinks, strict=True))
        for i, count, sink in self._outputs:
            require(not (count and sink), f"output {names[i]!r}: classes cannot go to shared memory")
            datatype = "BYTES" if count else datatype_of(ports.outputs[i])
            self._heading.outputs.add(name=names[i], datatype=datatype)
        self._wants_outputs_as_they_are = self._outputs == [(i, 0, None) for i in range(len(names))]
        self._places = [place for place in (*sources, *sinks) if place]
        self._shapes: Sequence[tuple[int, ...]] | None = None  # those that the heading now gives
        self._serialized_heading = b""

    def typed_data(self, request: pb.ModelInferRequest) -> list[Bytes]:
        """What `raw_input_contents` would have been."""
        tensors = [tensor for tensor in request.inputs if not _placement(tensor, "input")]
        return [
            _from_contents(x, self.model.info.inputs[i]) for x, i in zip(tensors, self._inline, strict=True)
        ]

    def job(
        self,
        data: Sequence[Bytes],
        request_id: str,
        origin: Origin,
        on_done: Callable[[Job], None] = lambda _: None,
    ) -> Job:
        """Its tag is this request, its id, and the regions that it uses."""
        regions = self._regions.holding(origin, self._places) if self._places else _NO_REGIONS
        if list(map(len, data)) != self._sound_sizes:
            data = self._inputs(data, regions, origin)
        now = time.monotonic()
        deadline, tag = min(origin.deadline, now + self._timeout), (self, request_id, regions)
        return Job(self.model.terms, origin.client, self.profile, data, now, deadline, on_done, tag)

    def respond(self, job: Job) -> list[bytes]:
        """The pieces of a serialized ModelInferResponse. Raises the job's error."""
        if job.error:
            raise job.error.copy()
        _, request_id, regions = job.tag
        if self._wants_outputs_as_they_are:
            shapes, outputs = job.output_shapes, job.outputs
        else:
            shapes, outputs = self._deliver(job, regions)
        if shapes != self._shapes:
            for tensor, shape in zip(self._heading.outputs, shapes, strict=True):
                tensor.shape[:] = shape
            self._shapes, self._serialized_heading = shapes, self._heading.SerializeToString()
        encoded_id = request_id.encode()
        id_header = field_header(_ID, len(encoded_id))
        return [self._serialized_heading, id_header, encoded_id, *bytes_fields(_RAW_OUTPUTS, outputs)]

    def _inputs(
        self, data: Sequence[Bytes], regions: Mapping[str, Region], origin: Origin
    ) -> Sequence[Bytes]:
        """Checked, and in the model's order. Those in shared memory are copied out now."""
        if len(data) != len(self._inline):
            raise invalid(f"expected {len(self._inline)} raw_input_contents, got {len(data)}")
        if len(data) < len(self._sources):
            self.profile.check_limits()
            # The scheduler leases them before anything else can run.
            origin.client.account.require_room(self.profile.input_bytes, "reading the inputs")
        [inputs] = self.profile.split(
            [data[at] if isinstance(at, int) else regions[at.region].read(at) for at in self._sources]
        )
        if self._sources == list(range(len(data))):
            self._sound_sizes = list(map(len, data))
        return inputs

    def _deliver(self, job: Job, regions: Mapping[str, Region]) -> tuple[list[tuple[int, ...]], list[bytes]]:
        """Writes the outputs that go to shared memory, and gives each one's shape and inline data."""
        shapes, outputs = [], []
        for tensor, (i, classes, sink) in zip(self._heading.outputs, self._outputs, strict=True):
            shape, data = job.output_shapes[i], job.outputs[i]
            if classes:
                info = self.model.info.outputs[i]
                shape, data = _classify(np.ndarray(shape, info.dtype, data), classes, info)
            elif sink:
                if len(data) > sink.nbytes:
                    sizes = f"has {len(data)} bytes, and its shared_memory_byte_size is {sink.nbytes}"
                    raise HalError(ErrorStatus.OUTPUT_INSUFFICIENT_SIZE, f"output {tensor.name!r} {sizes}")
                regions[sink.region].write(sink, data)
                data = b""
            shapes.append(shape)
            outputs.append(data)
        return shapes, outputs


def _whole_number(holder: Any, name: str) -> int:
    value = parameter(holder, name)
    if value is not None and (type(value) is not int or value < 0):
        raise invalid(f"the parameter {name!r} takes an integer of 0 or more, got {value!r:.80}")
    return value or 0


def _positions(tensors: Sequence[Any], names: list[str], side: str) -> list[int]:
    """Where the model has each tensor that the request names."""
    positions: list[int] = []
    for tensor in tensors:
        if tensor.name not in names:
            raise invalid(f"the model has no {side} called {tensor.name[:80]!r}; it has: {', '.join(names)}")
        position, subject = names.index(tensor.name), f"{side} {tensor.name!r}"
        require(position not in positions, f"{subject} is named twice")
        positions.append(position)
    return positions


def _placement(tensor: Any, side: str) -> Placement | None:
    if not any(key in tensor.parameters for key in _PLACEMENT):
        return None
    region, offset, size = _PLACEMENT
    with concerning(f"{side} {tensor.name!r}"):
        name = parameter(tensor, region)
        require(
            isinstance(name, str) and size in tensor.parameters,
            f"shared memory takes a string as {region}, and an integer as {size}",
        )
        return Placement(name, _whole_number(tensor, offset), _whole_number(tensor, size))


def _source(tensor: pb.ModelInferRequest.InferInputTensor, info: TensorInfo) -> Placement | None:
    """Where an input lies in shared memory, if it does."""
    if place := _placement(tensor, "input"):
        subject, nbytes = f"input {tensor.name!r}", math.prod(tensor.shape) * info.dtype.itemsize
        require(
            not tensor.contents.ListFields(), f"{subject} takes either contents or shared memory, not both"
        )
        require(
            place.nbytes == nbytes, f"{subject}: expected {nbytes} bytes of shared memory, got {place.nbytes}"
        )
    return place


def _from_contents(tensor: pb.ModelInferRequest.InferInputTensor, info: TensorInfo) -> bytes:
    subject, field = f"input {tensor.name!r}", _CONTENTS.get(tensor.datatype)
    if field is None:
        raise invalid(f"{subject}: {tensor.datatype} has no typed contents, so use raw_input_contents")
    values, count = np.asarray(getattr(tensor.contents, field)), math.prod(tensor.shape)
    require(values.size == count, f"{subject}: expected {count} {field}, got {values.size}")
    array = values.astype(info.dtype, copy=False)
    if array.itemsize < values.itemsize and (wrong := array != values).any():
        raise invalid(f"{subject}: {values[wrong.argmax()]} is out of range for {tensor.datatype}")
    return array.tobytes()


def _classify(scores: Array, classes: int, info: TensorInfo) -> tuple[tuple[int, ...], bytes]:
    """Triton's classification extension: length-prefixed "score:index" strings, best first."""
    batched = scores.ndim > 1 and (not info.shape or info.shape[0] is None)
    batch = scores.shape[:1] if batched else ()
    rows = scores.reshape(math.prod(batch), math.prod(scores.shape[len(batch) :]))
    classes = min(classes, rows.shape[1])
    require(
        rows.size <= _MOST_SCORES and len(rows) * classes <= _MOST_CLASSES,
        f"classification ranks up to {_MOST_SCORES:,} scores into {_MOST_CLASSES:,} classes in all, "
        f"got {rows.size:,} and {len(rows) * classes:,}",
    )
    whole = scores.dtype.kind in "biu"
    best = np.argsort(~rows if whole else -rows.astype(np.float64), kind="stable")[:, :classes]
    form = b"%d:%d" if whole else b"%f:%d"
    entries = [form % (rows[row, i], i) for (row, _), i in np.ndenumerate(best)]
    return (*batch, classes), b"".join(len(entry).to_bytes(4, "little") + entry for entry in entries)
