"""Decides whether requests to a model may be stacked along the first axis and run as one.

The graph is walked once, with a description of each tensor in place of its contents. Every input starts
with its rows on the first axis. Each operator's rule says where the rows go, or raises `Obstacle` if it
cannot show that they stay apart. An operator without a rule is an obstacle too.

    sizes -> tensors -> movement, computation, rule -> hal_rules  -> hal_graph
                                                    -> onnx_rules -> onnx_graph
"""

from nnhal.hal.graph.ir import Graph
from nnhal.hal.tensor import Shape
from nnhal.server.kernels.batching.hal_graph import follow_rows
from nnhal.server.kernels.batching.sizes import Obstacle, unknown_size
from nnhal.server.kernels.batching.tensors import Rows, Tensor


def batching_obstacle(graph: Graph) -> str:
    """Why stacking could change a request's result, or "" if it cannot."""
    if graph.states:
        return "the model has state"
    for number, value in enumerate(graph.inputs):
        if not value.shape or value.shape[0] is not None:
            return f"input {value.name or number!r} is {value.info}, with no open first axis"
    try:
        outputs = follow_rows(graph, [_batched(value.shape or ()) for value in graph.inputs])
    except Obstacle as obstacle:
        return str(obstacle)
    for number, (value, tensor) in enumerate(zip(graph.outputs, outputs, strict=True)):
        if tensor.shape[:1] != (Rows(),):
            return f"the first axis of output {value.name or number!r} is not the batch"
    return ""


def _batched(shape: Shape) -> Tensor:
    return Tensor([Rows(), *[unknown_size() if extent is None else extent for extent in shape[1:]]])
