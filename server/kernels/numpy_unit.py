"""One operation, run by its numpy kernel."""

import math
from collections.abc import Sequence

import numpy as np

from nnhal.hal.graph.ir import Node
from nnhal.hal.ops.context import OpContext
from nnhal.hal.tensor import Array, Shape, format_shape, known
from nnhal.server.kernels.analysis import output_shapes, too_large
from nnhal.server.kernels.contract import Instance, Run
from nnhal.server.kernels.plan import Host, as_hal_error, check_shapes, hold

# A result whose size was not known at preparation is claimed from the budget if it is this large.
_SMALLEST_CLAIM = 2**20


class NumpyUnit:
    def __init__(self, node: Node, *, settled: bool) -> None:
        self.node = node
        # The output shapes, if the rule need not look again. Kernels are spared empty results.
        trusted = settled and any(value.nbytes for value in node.outputs)
        self.shapes = tuple(value.shape for value in node.outputs) if trusted else None
        # It must all the same if a request omits one of these.
        self.fed = tuple(index for index, x in enumerate(node.inputs) if x.data is None and not x.omitted)

    def instantiate(self, host: Host) -> Instance:
        return _NumpyInstance(self, host)


class _NumpyInstance:
    __slots__ = ("context", "host", "kernel", "unit")

    def __init__(self, unit: NumpyUnit, host: Host) -> None:
        self.unit, self.host = unit, host
        self.kernel = unit.node.operator.kernel(unit.node)
        self.context = OpContext(node=unit.node, inputs=[], outputs=[])

    def __call__(self, inputs: Sequence[Array | None], run: Run) -> list[Array]:
        unit = self.unit
        try:
            if unit.shapes and all(inputs[index] is not None for index in unit.fed):
                return self._compute(inputs, unit.shapes)
            return self._check_and_compute(inputs)
        except Exception as error:
            raise as_hal_error(error, unit.node) from error

    def _compute(self, inputs: Sequence[Array | None], shapes: Sequence[Shape | None]) -> list[Array]:
        context = self.context
        context.inputs = list(inputs)
        try:
            self.kernel(context)
            outputs = [np.asarray(array, order="C") for array in context.outputs]
        finally:
            context.inputs, context.outputs = [], []
        check_shapes("output", outputs, shapes)
        return outputs

    def _check_and_compute(self, inputs: Sequence[Array | None]) -> list[Array]:
        node, host = self.unit.node, self.host
        shapes = output_shapes(node, node.operator.infer_from(node, inputs))
        pairs = [(value, known(shape)) for value, shape in zip(node.outputs, shapes, strict=True)]
        empties = [np.empty(dims, value.dtype) for value, dims in pairs if dims and 0 in dims]
        if len(empties) == len(pairs):
            return empties
        claims = {}
        for index, (value, dims) in enumerate(pairs):
            size, limit = math.prod(dims or ()) * value.dtype.itemsize, host.options.max_tensor_bytes
            if size > limit:
                raise too_large(f"a tensor {value.dtype}{format_shape(dims)}", size, limit)
            if size >= _SMALLEST_CLAIM and value.nbytes is None:
                claims[index] = host.reserve(size)
        outputs = self._compute(inputs, shapes)
        for index, claim in claims.items():
            hold(outputs[index], claim)
        return outputs
