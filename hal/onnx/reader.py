"""An .onnx file, read without copying its weights. The importer and the engine both start here."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from nnhal.hal.errors import HalError, invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import TensorInfo, dtype_named
from nnhal.hal.wire.framing import field_header, split_fields

# Smaller tensors stay in the graph, where ONNX's shape inference can read them.
SMALLEST_WEIGHT = 4096


class OnnxFile(NamedTuple):
    model: onnx.ModelProto  # without `weights`
    weights: dict[int, memoryview]  # the raw data of large initializers, by their place in the main graph


def read_onnx(data: Bytes) -> OnnxFile:
    initializers: list[memoryview | None] = []
    outline = bytearray()
    try:
        for number, whole, contents in split_fields(data):
            if number == onnx.ModelProto.GRAPH_FIELD_NUMBER and contents is not None:
                graph = _without_weights(contents, initializers)
                outline += field_header(number, len(graph)) + graph
            else:
                outline += whole
        model = onnx.ModelProto.FromString(bytes(outline))
    except (DecodeError, HalError) as error:
        reason = error.message if isinstance(error, HalError) else error
        raise invalid(f"not an ONNX model: {reason}") from error
    require(model.graph.output and model.opset_import, "truncated, or not an ONNX model: no outputs or opset")
    return OnnxFile(model, {index: raw for index, raw in enumerate(initializers) if raw is not None})


def _without_weights(graph: memoryview, initializers: list[memoryview | None]) -> bytearray:
    outline = bytearray()
    for number, whole, contents in split_fields(graph):
        if number != onnx.GraphProto.INITIALIZER_FIELD_NUMBER or contents is None:
            outline += whole
        elif len(contents) < SMALLEST_WEIGHT:
            outline += whole
            initializers.append(None)
        else:
            tensor, raw = bytearray(), None
            for field in split_fields(contents):
                if field.number == onnx.TensorProto.RAW_DATA_FIELD_NUMBER and field.contents is not None:
                    raw = field.contents
                else:
                    tensor += field.whole
            outline += field_header(number, len(tensor)) + tensor
            initializers.append(raw)
    return outline


def interface(graph: onnx.GraphProto) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """The inputs that a caller must give, and the outputs."""
    constants = {each.name for each in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    return [_info(each) for each in graph.input if each.name not in constants], list(map(_info, graph.output))


def _info(value: onnx.ValueInfoProto) -> TensorInfo:
    require(isinstance(value.name, str), f"the name {value.name!r} is not UTF-8")
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    require(kind == "tensor_type", f"{value.name!r} must be a tensor, got {kind or 'no type'}")
    try:
        dtype = dtype_named(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)
    except (KeyError, HalError):
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        name = names.get(tensor.elem_type, f"type {tensor.elem_type}")
        raise invalid(f"{value.name!r} must hold numbers of a byte or more, got {name}") from None
    shape = tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else None for x in tensor.shape.dim
    )
    return TensorInfo(name=value.name, shape=shape if tensor.HasField("shape") else None, dtype=dtype)


def parts(model: onnx.ModelProto) -> Iterator[onnx.NodeProto | onnx.TensorProto]:
    """Every node and every tensor, wherever it is nested."""
    yield from _graph_parts(model.graph)
    for function in model.functions:
        yield from _node_parts(function.node)
        yield from _attribute_parts(function.attribute_proto)
    for training in model.training_info:
        yield from _graph_parts(training.initialization)
        yield from _graph_parts(training.algorithm)


def _graph_parts(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto | onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_parts(graph.node)


def _node_parts(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto | onnx.TensorProto]:
    for node in nodes:
        yield node
        yield from _attribute_parts(node.attribute)


def _attribute_parts(
    attributes: Iterable[onnx.AttributeProto],
) -> Iterator[onnx.NodeProto | onnx.TensorProto]:
    # By the fields that are set: an attribute's `type` need not tell the truth.
    for attribute in attributes:
        for field, contents in attribute.ListFields():
            for item in () if field.message_type is None else contents if field.is_repeated else [contents]:
                if isinstance(item, onnx.TensorProto):
                    yield item
                elif isinstance(item, onnx.SparseTensorProto):
                    yield from (item.values, item.indices)
                elif isinstance(item, onnx.GraphProto):
                    yield from _graph_parts(item)


def external_data(tensor: onnx.TensorProto) -> dict[str, str] | None:
    """The `location`, `offset` and `length` of a tensor whose data is in another file."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    entries = {"location": ""} | {entry.key: entry.value for entry in tensor.external_data}
    require(isinstance(entries["location"], str), f"the location of tensor {tensor.name!r} is not UTF-8")
    return entries
