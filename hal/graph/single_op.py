"""A model of one operation, for running an operator on arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnhal.hal.errors import concerning
from nnhal.hal.graph.arguments import infer_shapes, make_node
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.model import Model
from nnhal.hal.ops import find_operator
from nnhal.hal.tensor import Array, Quantization


def single_op_model(
    name: str, inputs: Sequence[Array | None], /, **attributes: Any
) -> tuple[Model, list[Array | None]]:
    """The model, which suits all inputs of these dtypes and shapes, and `inputs` in the dtypes that it takes.

    `attributes` are the keywords of `ModelBuilder.op`. HAL operations read 8-bit arrays with scale 1.
    """
    operator = find_operator(name)
    operands = [
        Value.constant(each, Quantization(1.0))
        if operator.extension is None
        and isinstance(each, np.ndarray)
        and each.dtype.name in ("uint8", "int8")
        else each
        for each in inputs
    ]
    with concerning(name):
        node, fed = make_node(operator, operands, attributes)
        arrays = [value.data for value in fed]
        for value in fed:
            value.data = None
        infer_shapes(node)
    for value in fed:
        value.omitted = False  # in the model: each request omits it
    return to_model(Graph(nodes=[node], inputs=fed, outputs=node.outputs)), arrays
