"""Elementwise operators of one tensor: activations, mathematical functions and changes of type."""

from collections.abc import Callable

import numpy as np

from nnhal.hal.enums import OperationType as Op
from nnhal.hal.graph.ir import Node
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import every_pair, fixed_quantization, same_quantization, same_shape
from nnhal.hal.ops.signature import (
    BOOL8,
    FLOAT16,
    FLOAT32,
    FLOATS,
    I32,
    Q8,
    Q8_PER_CHANNEL,
    Q8_SIGNED,
    Q8_SYMM,
    Q16,
    Q16_SYMM,
    QUANT8,
    Signature,
)
from nnhal.hal.tensor import Array, Quantization

_ACTIVATION = Signature("x: T[1-4] -> T", T=(*FLOATS, *QUANT8))
_REAL = Signature("x: T -> T", T=(*FLOATS, *QUANT8))
_FLOAT = Signature("x: T -> T", T=FLOATS)
_SIGNED = Signature("x: T -> T", T=(*FLOATS, I32))

_TABLE: list[tuple[Op, Signature, Callable[[Array], Array]]] = [
    (Op.RELU, _ACTIVATION, lambda x: x.clip(0, np.inf)),
    (Op.RELU1, _ACTIVATION, lambda x: x.clip(-1, 1)),
    (Op.RELU6, _ACTIVATION, lambda x: x.clip(0, 6)),
    (Op.LOGISTIC, _ACTIVATION, lambda x: 1 / (1 + np.exp(-x))),
    (Op.TANH, _ACTIVATION, lambda x: np.tanh(x)),
    (Op.HARD_SWISH, _REAL, lambda x: (x + 3).clip(0, 6) / 6 * x),
    (Op.RSQRT, _REAL, lambda x: 1 / np.sqrt(x)),
    (Op.SQRT, _FLOAT, lambda x: np.sqrt(x)),
    (Op.EXP, _FLOAT, lambda x: np.exp(x)),
    (Op.LOG, _FLOAT, lambda x: np.log(x)),
    (Op.SIN, _FLOAT, lambda x: np.sin(x)),
    (Op.FLOOR, Signature("x: T[1-4] -> T", T=FLOATS), lambda x: np.floor(x)),
    (Op.ABS, _SIGNED, lambda x: np.abs(x)),
    (Op.NEG, _SIGNED, lambda x: -x),
    (Op.LOGICAL_NOT, Signature("x: T -> T", T=(BOOL8,)), lambda x: ~x),
    # For these two, the conversion to and from real numbers is all the work.
    (Op.QUANTIZE, Signature("x: T -> Q", **every_pair(T=FLOATS, Q=QUANT8)), lambda x: x),
    (
        Op.DEQUANTIZE,
        Signature("x: Q[1-4] -> T", **every_pair(Q=(*QUANT8, Q8_SYMM, Q8_PER_CHANNEL), T=FLOATS)),
        lambda x: x,
    ),
]
_OUTPUT_QUANTIZATION: dict[Op, Callable[[Node], Quantization | None]] = {
    Op.RELU: same_quantization,
    Op.RELU1: same_quantization,
    Op.RELU6: same_quantization,
    Op.LOGISTIC: fixed_quantization(1 / 256, 0),
    Op.TANH: fixed_quantization(1 / 128, 128),
}
for _kind, _signature, _function in _TABLE:
    _rule = _OUTPUT_QUANTIZATION.get(_kind)
    operator(_kind, _signature, shape=same_shape, quantization=_rule, real=True, pointwise=True)(_function)


@operator(
    Op.ELU,
    Signature("x: T, alpha: S = 1.0 -> T", T=FLOATS, S=(FLOAT32, FLOAT16)),
    shape=same_shape,
    real=True,
)
def elu(x: Array, alpha: float) -> Array:
    """`alpha * (exp(x) - 1)` where `x` is negative."""
    result: Array = x.clip(-np.inf, 0)
    np.expm1(result, out=result)
    result *= alpha
    result += x.clip(0, np.inf)
    return result


_CASTABLE = (*FLOATS, I32, Q8)


@operator(
    Op.CAST,
    Signature("x: T -> U", **every_pair(T=_CASTABLE, U=_CASTABLE)),
    Signature("x: T -> T", T=(BOOL8, Q8_SIGNED, Q8_SYMM, Q16, Q16_SYMM)),
    shape=same_shape,
)
def cast(x: Array, node: Node) -> Array:
    """Ignores quantization, truncates toward zero and saturates. What integer NaN becomes is undefined."""
    dtype = node.outputs[0].dtype
    if dtype.kind == "f" or np.can_cast(x.dtype, dtype):
        return x.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    if not limits.min <= x.min(initial=0).item() <= x.max(initial=0).item() <= limits.max:
        x = np.nan_to_num(x.astype(np.float64)).clip(limits.min, limits.max)
    return x.astype(dtype)
