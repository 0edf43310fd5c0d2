"""Holds an ONNX graph's inner tensors to the size limit, as far as shape inference can tell their sizes.

ONNX Runtime can limit only its arena as a whole. That alone bounds a tensor that is sized by data, or that
lies in a subgraph or a function.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx

from nnhal.server.kernels.analysis import too_large


class _Size(NamedTuple):
    factor: int  # bytes, when each open extent is 1
    tensor: str


class InnerSizes:
    """Each size is a constant times some of the inputs' open extents. It keeps the largest of each form."""

    def __init__(self, model: onnx.ModelProto, inputs: Sequence[str], max_tensor_bytes: int) -> None:
        """It names the open extents of `model`'s inputs, since inference follows only named ones."""
        self._limit = max_tensor_bytes
        self._axes: dict[str, list[tuple[str, int]]] = {}  # the inputs and axes that have each symbol
        for value in model.graph.input:
            for axis, dim in enumerate(value.type.tensor_type.shape.dim if value.name in inputs else ()):
                if not _is_fixed(dim):
                    if not dim.dim_param:
                        dim.dim_param = f"{value.name}[{axis}]"
                    self._axes.setdefault(dim.dim_param, []).append((value.name, axis))
        graph = _inferred(model)
        made = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
        self._largest: dict[tuple[str, ...], _Size] = {}
        for value in (*graph.value_info, *graph.output):
            if value.name in made:
                self._add(value)
        self._check(dict.fromkeys(self._axes, 1))

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Given the inputs' shapes. The runtime lets inputs disagree on a symbol, so the least counts."""
        self._check(
            {
                symbol: min(shapes[name][axis] if axis < len(shapes[name]) else 0 for name, axis in axes)
                for symbol, axes in self._axes.items()
            }
        )

    def _add(self, value: onnx.ValueInfoProto) -> None:
        tensor = value.type.tensor_type
        if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
            return
        dims = tensor.shape.dim
        symbols = tuple(dim.dim_param for dim in dims if dim.dim_param in self._axes)
        fixed = [dim.dim_value for dim in dims if _is_fixed(dim)]
        size = _Size(tensor_bytes(tensor.elem_type, fixed), repr(value.name))
        self._largest[symbols] = max(size, self._largest.get(symbols, size))

    def _check(self, extents: Mapping[str, int]) -> None:
        for symbols, (factor, tensor) in self._largest.items():
            if (nbytes := math.prod(map(extents.__getitem__, symbols), start=factor)) > self._limit:
                raise too_large(f"the tensor {tensor}", nbytes, self._limit)


def tensor_bytes(element_type: int, dims: Sequence[int]) -> int:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    bits = 4 if dtype.name in ("int4", "uint4", "float4_e2m1fn") else 8 * dtype.itemsize
    return -(-math.prod(dims) * bits // 8)


def _is_fixed(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0


def _inferred(model: onnx.ModelProto) -> onnx.GraphProto:
    """Whether the model is valid is the runtime's to say."""
    try:
        return onnx.shape_inference.infer_shapes(model).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return model.graph
