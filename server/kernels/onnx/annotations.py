"""Keeps ONNX Runtime from believing the extents that a file notes for its inner tensors.

Nothing checks them, and they go stale when a model's inputs are opened or resized after export. The runtime
would fold `Shape` from them, and so give a batch of two the arithmetic of a batch of one.
"""

from collections.abc import Iterator

import onnx

from nnhal.hal.onnx.reader import parts


def forget_inner_extents(model: onnx.ModelProto) -> None:
    """Types, ranks and symbols stay. The runtime infers again each extent that follows from the inputs."""
    for annotation in _inner_annotations(model):
        for dim in annotation.type.tensor_type.shape.dim:
            if dim.HasField("dim_value"):
                dim.ClearField("dim_value")


def _inner_annotations(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    yield from model.graph.value_info
    for function in model.functions:
        yield from function.value_info
    for node in parts(model):
        if isinstance(node, onnx.NodeProto):
            for body in (each.g for each in node.attribute if each.HasField("g")):
                yield from body.value_info
                if node.op_type in ("If", "Loop", "Scan"):
                    yield from body.input
                    # If a loop never runs, only its scan outputs' annotations can give them a shape.
                    yield from body.output[: len(body.input) - 1 if node.op_type == "Loop" else None]
