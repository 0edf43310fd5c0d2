"""Follows the rows through a HAL graph."""

from collections.abc import Sequence

from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.ops.litert import GENERIC
from nnhal.hal.ops.onnx import ONNX_MODEL, split_inputs
from nnhal.hal.tflite.calls import Call
from nnhal.server.kernels.batching.hal_rules import RULES
from nnhal.server.kernels.batching.movement import with_shape
from nnhal.server.kernels.batching.rule import blaming
from nnhal.server.kernels.batching.sizes import Obstacle
from nnhal.server.kernels.batching.tensors import Extent, Rows, Tensor, opaque


def follow_rows(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    tensors = dict(zip(graph.inputs, inputs, strict=True))

    def tensor_of(value: Value) -> Tensor:
        if value not in tensors:
            tensors[value] = _as_declared(Tensor.constant(value.array), value)
        return tensors[value]

    for node in graph.nodes:
        if all(value.data is not None for value in node.outputs):  # it was folded
            continue
        call = Call.from_generic(node) if node.operator is GENERIC else None
        name = call.builtin.name if call else node.operator.name
        with blaming(
            "the ONNX model's" if node.operator is ONNX_MODEL else f"operation {node.index} ({name})"
        ):
            if node.operator is ONNX_MODEL:
                from nnhal.server.kernels.batching import onnx_graph  # onnx is slow to import

                arguments, [file, *_] = split_inputs(node)
                results = onnx_graph.follow_rows(file.array.data, list(map(tensor_of, arguments)))
            else:
                rule = RULES.find(name)
                operands = [None if value.omitted else tensor_of(value) for value in node.inputs]
                attributes = (call.options if call else {}) | {"node": node, "operator": name}
                names = None if call else [parameter.name for parameter in node.binding.inputs]
                results = rule.apply(operands, attributes, len(node.outputs), names)
            tensors.update(zip(node.outputs, map(_as_declared, results, node.outputs), strict=True))
    return [tensors.get(value) or Tensor(()) for value in graph.outputs]  # a constant has no rows


def _as_declared(tensor: Tensor, value: Value) -> Tensor:
    """Executions are held to the shapes that a model declares, so those fill in what a rule left open."""
    if value.quantization:  # its stored numbers do not add and multiply as integers do
        tensor = opaque(tensor.shape, tensor)
    if value.shape is None:
        return tensor
    shape: list[Extent] = []
    for extent, declared in zip(tensor.shape, value.shape, strict=True):
        if declared is not None and isinstance(extent, Rows):
            raise Obstacle(f"output is declared {value.info}, which fixes the size of the batch")
        shape.append(extent if declared is None else declared)
    return tensor if tuple(shape) == tensor.shape else with_shape(tensor, shape)
