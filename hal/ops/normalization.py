"""Operators that scale each element by a statistic of its neighbours."""

import numpy as np

from nnhal.hal.enums import OperationType as Op
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import (
    checked_axis,
    fixed_quantization,
    require_at_least,
    require_positive,
    same_shape,
)
from nnhal.hal.ops.signature import FLOAT16, FLOAT32, FLOATS, QUANT8, Signature
from nnhal.hal.ops.windows import Slide
from nnhal.hal.tensor import Array, Shape

_SCALARS = (FLOAT32, FLOAT16)


def _shape_with_axis(x: Value, axis: int) -> Shape:
    checked_axis(axis, len(x.dims))
    return x.dims


def _softmax_shape(x: Value, beta: float, axis: int) -> Shape:
    require_positive(beta=beta)
    return _shape_with_axis(x, axis)


def _logits(x: Array, beta: float, axis: int) -> Array:
    """Scaled by beta, with the largest at 0 so that no exponential overflows."""
    logits: Array = x - x.max(axis, keepdims=True, initial=-np.inf)
    if beta != 1:
        logits *= beta
    return logits


@operator(
    Op.SOFTMAX,
    Signature(
        "x: T[1-4], beta: S = 1.0 | axis: int = -1 -> T",
        T=(*FLOATS, *QUANT8),
        S=(*_SCALARS, FLOAT32, FLOAT32),
    ),
    shape=_softmax_shape,
    quantization=fixed_quantization(1 / 256, 0),
    real=True,
)
def softmax(x: Array, beta: float, axis: int) -> Array:
    """Of `beta * x`, along one axis."""
    weights = _logits(x, beta, axis)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis, keepdims=True)
    return weights


@operator(
    Op.LOG_SOFTMAX,
    Signature("x: T, beta: S = 1.0, axis: int = -1 -> T", T=FLOATS, S=_SCALARS),
    shape=_softmax_shape,
    real=True,
)
def log_softmax(x: Array, beta: float, axis: int) -> Array:
    """Of `beta * x`, along one axis."""
    logits = _logits(x, beta, axis)
    logits -= np.log(np.exp(logits).sum(axis, keepdims=True))
    return logits


@operator(
    Op.L2_NORMALIZATION,
    Signature("x: T[1-4] | axis: int = -1 -> T", T=(*FLOATS, *QUANT8)),
    shape=_shape_with_axis,
    quantization=fixed_quantization(1 / 128, 128),
    real=True,
)
def l2_normalization(x: Array, axis: int) -> Array:
    """Divides by the norm along one axis, or by 1e-6 if that is larger."""
    return np.asarray(x / np.maximum(np.linalg.vector_norm(x, axis=axis, keepdims=True), 1e-6))


def _local_response_shape(x: Value, radius: int, axis: int) -> Shape:
    require_at_least(0, radius=radius)
    return _shape_with_axis(x, axis)


@operator(
    Op.LOCAL_RESPONSE_NORMALIZATION,
    Signature(
        "x: T[1-4], radius: int, bias: S = 1.0, alpha: S = 1.0, beta: S = 0.5 | axis: int = -1 -> T",
        T=FLOATS,
        S=_SCALARS,
    ),
    shape=_local_response_shape,
    real=True,
)
def local_response_normalization(
    x: Array, radius: int, bias: float, alpha: float, beta: float, axis: int
) -> Array:
    """`x / (bias + alpha * sum) ** beta`, summing the squares within `radius` along one axis."""
    window = Slide(size=x.shape[axis], taps=2 * radius + 1, before=radius, after=radius)
    return np.asarray(x / (bias + alpha * window.reduce(np.add, 0, x * x, axis)) ** beta)


@operator(
    Op.INSTANCE_NORMALIZATION,
    Signature(
        "x: T[nhwc], gamma: S = 1.0, beta: S = 0.0, epsilon: S = 1e-5, nchw: bool = False -> T[nhwc]",
        T=FLOATS,
        S=_SCALARS,
    ),
    shape=same_shape,
    real=True,
)
def instance_normalization(x: Array, gamma: float, beta: float, epsilon: float) -> Array:
    """Gives each channel of each image the mean `beta` and the standard deviation `gamma`."""
    pixels = x.shape[1] * x.shape[2]
    # Summing rows, then columns, loses far less to rounding than one long sum.
    centred: Array = x - x.sum(1, keepdims=True).sum(2, keepdims=True) / pixels
    variance = np.einsum("nhwc,nhwc->nwc", centred, centred).sum(1) / pixels
    centred *= (gamma / np.sqrt(variance + epsilon))[:, None, None]
    centred += beta
    return centred
