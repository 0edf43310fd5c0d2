"""Open Inference requests as inputs, and finished jobs as responses."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnhal.hal import Priority, TensorInfo
from nnhal.hal.errors import invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array
from nnhal.hal.wire.framing import bytes_fields
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.protos.kserve.datatypes import DATATYPES
from nnhal.server.device.caller import Origin
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.device.scheduling.job import Job

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("INT64", "UINT64", "FP32", "FP64")},
}
# Classes are ranked and formatted on the event loop.
_MOST_SCORES = 2**20
_MOST_CLASSES = 2**14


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

    def __init__(self, request: pb.ModelInferRequest, model: PreparedModel, version: str) -> None:
        ports = model.info
        self.model = model
        self._heading = pb.ModelInferResponse(model_name=request.model_name, model_version=version)
        self._timeout_ns = _whole_number(request, "timeout") * 1000 or -1

        names = names_of(ports.inputs, "input")
        given = _positions(request.inputs, names, "input")
        if missing := [name for i, name in enumerate(names) if i not in given]:
            raise invalid(f"the request lacks the input {missing[0]!r}")
        self._order = [given.index(i) for i in range(len(names))]
        tensors = [request.inputs[i] for i in self._order]
        for tensor, info in zip(tensors, ports.inputs, strict=True):
            if tensor.datatype != (wanted := datatype_of(info)):
                raise invalid(f"input {tensor.name!r}: expected {wanted}, got {tensor.datatype[:20]!r}")
        self.profile = model.loaded.profile(tuple(tuple(tensor.shape[:65]) for tensor in tensors))

        names = names_of(ports.outputs, "output")
        chosen = _positions(request.outputs, names, "output") or range(len(names))
        classes = [_whole_number(output, "classification") for output in request.outputs] or [0] * len(names)
        self._outputs = list(zip(chosen, classes, strict=True))
        for i, count in self._outputs:
            datatype = "BYTES" if count else datatype_of(ports.outputs[i])
            self._heading.outputs.add(name=names[i], datatype=datatype)
        self._infos = ports.outputs
        self._shapes: list[tuple[int, ...]] | None = None  # those that the heading now gives

    def typed_data(self, request: pb.ModelInferRequest) -> list[Bytes]:
        """What `raw_input_contents` would have been."""
        infos = self.model.info.inputs
        return [_from_contents(x, infos[self._order.index(i)]) for i, x in enumerate(request.inputs)]

    def job(
        self, data: Sequence[Bytes], origin: Origin, on_done: Callable[[Job], None] = lambda _: None
    ) -> Job:
        if len(data) != len(self._order):
            raise invalid(f"expected {len(self._order)} raw_input_contents, got {len(data)}")
        [inputs] = self.profile.split([data[i] for i in self._order])
        deadline = origin.deadline_after(self._timeout_ns)
        return Job(self.model.terms, origin.client, self.profile, inputs, time.monotonic(), deadline, on_done)

    def respond(self, job: Job, request_id: str) -> list[bytes]:
        """The pieces of a serialized ModelInferResponse. Raises the job's error."""
        if job.error:
            raise job.error.copy()
        shapes, outputs = [], []
        for i, classes in self._outputs:
            shape, data = job.output_shapes[i], job.outputs[i]
            if classes:
                info = self._infos[i]
                shape, data = _classify(np.ndarray(shape, info.dtype, data), classes, info)
            shapes.append(shape)
            outputs.append(data)
        heading = self._heading
        if shapes != self._shapes:
            for tensor, shape in zip(heading.outputs, shapes, strict=True):
                tensor.shape[:] = shape
            self._shapes = shapes
        # Apart, because a message keeps every string that was ever assigned to it.
        identified = pb.ModelInferResponse(id=request_id).SerializeToString() if request_id else b""
        return [
            heading.SerializeToString(),
            identified,
            *bytes_fields(heading.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, outputs),
        ]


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
        require("shared_memory_region" not in tensor.parameters, f"{subject}: shared memory is not supported")
        positions.append(position)
    return positions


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
