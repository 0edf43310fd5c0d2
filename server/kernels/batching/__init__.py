"""Decides whether requests to a model may be stacked along the first axis and run as one."""

from nnhal.hal.graph.ir import Graph


def batching_obstacle(graph: Graph) -> str:
    """Why stacking could change a request's result, or "" if it cannot. Shapes have been inferred."""
    if graph.states:
        return "the model has state"
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None and value.shape[:1] != (None,):
            return f"the first axis of {value.name!r} is not open"
    return ""
