"""An operator plug-in: the mean of each run of `window` samples, along the last axis."""

from dataclasses import dataclass

import numpy as np

from nnhal.hal import TensorInfo
from nnhal.hal.errors import require
from nnhal.hal.ops.plugins import plugin_operator
from nnhal.hal.ops.signature import Signature


@dataclass(frozen=True)
class Attributes:
    window: int
    gain: float = 1.0


def outputs(inputs, attributes):
    [x], window = inputs, attributes.window
    require(window >= 1, f"window must be at least 1, got {window}")
    shape = x.shape
    if shape and shape[-1] is not None:
        require(window <= shape[-1], f"window must be at most the {shape[-1]} samples, got {window}")
        shape = (*shape[:-1], shape[-1] - window + 1)
    return [TensorInfo(shape=shape, dtype=x.dtype)]


def workspace(inputs, attributes):
    """Running sums, the first of which stays 0."""
    *rows, samples = inputs[0].dims
    return [np.zeros((*rows, samples + 1))]


def kernel(context):
    [sums], window = context.workspace, context.attributes["window"]
    np.cumsum(context.tensor(0), axis=-1, dtype=sums.dtype, out=sums[..., 1:])
    context.outputs = [(sums[..., window:] - sums[..., :-window]) * (context.attributes["gain"] / window)]


OPERATOR = plugin_operator(
    "example.moving_average",
    extension="org.example.signal",
    code=0,
    signature=Signature("x: TENSOR_FLOAT32[1-4] -> TENSOR_FLOAT32"),
    attributes=Attributes,
    outputs=outputs,
    workspace=workspace,
    kernel=kernel,
)
