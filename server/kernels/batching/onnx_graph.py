"""Follows the rows through an ONNX graph. No rule relies on its shape annotations, which may be wrong."""

from collections.abc import Sequence
from typing import Any

import onnx

from nnhal.hal.model import Bytes
from nnhal.hal.onnx.reader import interface, read_onnx
from nnhal.server.kernels.batching.onnx_rules import RULES
from nnhal.server.kernels.batching.rule import blaming
from nnhal.server.kernels.batching.sizes import Obstacle
from nnhal.server.kernels.batching.tensors import Tensor, is_small

_STANDARD = ("", "ai.onnx")
_OLDEST_OPSET = 7  # before it, operators broadcast by other rules
_LONGEST_NAME = 100


def follow_rows(file: Bytes, inputs: Sequence[Tensor]) -> list[Tensor]:
    model = read_onnx(file).model
    graph = model.graph
    opsets = {each.version for each in model.opset_import if each.domain in _STANDARD}
    if len(opsets) > 1 or min(opsets, default=_OLDEST_OPSET) < _OLDEST_OPSET:
        raise Obstacle(f"opset is not a single one of {_OLDEST_OPSET} or later")
    opset = min(opsets, default=_OLDEST_OPSET)
    functions = {_operator(each.domain, each.name) for each in model.functions}
    initializers = {each.name: each for each in graph.initializer}
    tensors = {info.name: tensor for info, tensor in zip(interface(graph)[0], inputs, strict=True)}

    def tensor_of(name: str) -> Tensor:
        if name not in tensors:
            tensors[name] = _constant(initializers[name])
        return tensors[name]

    for index, node in enumerate(graph.node):
        operator = _operator(node.domain, node.op_type)
        with blaming(f"node {node.name[:_LONGEST_NAME] or index!r} ({operator[:_LONGEST_NAME]})"):
            if operator in functions:
                raise Obstacle("is a function of the model's own, which is not followed")
            rule = RULES.find(operator)
            attributes = {each.name: _attribute(each) for each in node.attribute} | {"opset": opset}
            operands = [tensor_of(name) if name else None for name in node.input]
            tensors.update(zip(node.output, rule.apply(operands, attributes, len(node.output)), strict=True))
    return [tensors.get(each.name) or Tensor(()) for each in graph.output]  # an initializer has no rows


def _operator(domain: str, name: str) -> str:
    return f"{name}" if domain in _STANDARD else f"{domain}.{name}"


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return _constant(value) if isinstance(value, onnx.TensorProto) else value


def _constant(tensor: onnx.TensorProto) -> Tensor:
    shape = list(tensor.dims)
    if is_small(shape) and tensor.data_location != onnx.TensorProto.EXTERNAL:
        return Tensor.constant(onnx.numpy_helper.to_array(tensor))
    return Tensor(shape)
