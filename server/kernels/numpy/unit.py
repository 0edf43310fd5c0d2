"""One operation, run by its numpy kernel."""

from collections.abc import Sequence

import numpy as np

from nnhal.hal.graph.ir import Node
from nnhal.hal.ops.context import OpContext
from nnhal.hal.tensor import Array, Shape, known
from nnhal.server.kernels.analysis import check_tensor, output_shapes
from nnhal.server.kernels.contract import Host, Instance, Run
from nnhal.server.kernels.plan import as_hal_error, check_shapes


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
    __slots__ = ("context", "kernel", "max_tensor_bytes", "unit")

    def __init__(self, unit: NumpyUnit, host: Host) -> None:
        self.unit, self.max_tensor_bytes = unit, host.options.max_tensor_bytes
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
        node = self.unit.node
        shapes = output_shapes(node, node.operator.infer_from(node, inputs))
        pairs = [(value, known(shape)) for value, shape in zip(node.outputs, shapes, strict=True)]
        empties = [np.empty(dims, value.dtype) for value, dims in pairs if dims and 0 in dims]
        if len(empties) == len(pairs):
            return empties
        for value, shape in zip(node.outputs, shapes, strict=True):
            check_tensor(value.dtype, shape, self.max_tensor_bytes)
        outputs = self._compute(inputs, shapes)
        for array in outputs:  # Only the kernel knows some extents.
            check_tensor(array.dtype, array.shape, self.max_tensor_bytes)
        return outputs
