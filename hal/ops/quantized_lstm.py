"""The two integer LSTM cells. Gates go into their activations as Q3 and come out as Q0."""

import math
from typing import Any

import numpy as np

from nnhal.hal.enums import OperationType
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.fixed_point import (
    ONE,
    divide_by_root,
    multiply,
    rescale,
    saturate,
    shift_right,
    sigmoid,
    tanh,
)
from nnhal.hal.ops.lstm import GATES, cell_signature, for_gates, state_shapes
from nnhal.hal.ops.recurrent import Operands, recurrent_rule
from nnhal.hal.ops.signature import I32, Q8, Q8_SIGNED, Q8_SYMM, Q16_SYMM, Signature
from nnhal.hal.tensor import Array, Quantization, Shape

_Q3_SCALE = 2.0**-12
_UNIT_RANGE = Quantization(1 / 128, 128)
_Q4 = Quantization(2.0**-11)
_EXACT_TERMS = 256  # float32 adds this many products of two 9-bit numbers without rounding


def _scale(value: Value) -> float:
    return float(np.asarray(value.quantization.scale)) if value.quantization else 0.0


def _zero_point(value: Value) -> int:
    return int(np.asarray(value.quantization.zero_point)) if value.quantization else 0


def _product(x: Array, x_zero_point: int, weights: Array, weights_zero_point: int = 0) -> Array:
    """The exact integer x @ weights.T. It goes through float32, for which numpy has BLAS."""
    x = np.subtract(x, x_zero_point, dtype=np.float32)
    total = np.zeros((len(x), len(weights)), np.int64)
    for start in range(0, x.shape[1], _EXACT_TERMS):
        terms = slice(start, start + _EXACT_TERMS)
        total += (x[:, terms] @ weights[:, terms].astype(np.float32).T).astype(np.int64)
    if weights_zero_point:
        total -= weights_zero_point * x.sum(axis=1, keepdims=True, dtype=np.float64).astype(np.int64)
    return total


def _require_quantization(name: str, value: Value, expected: Quantization | None) -> None:
    require(value.quantization == expected, f"{name} must have {expected}, got {value.quantization}")


def _check_new_states(node: Node) -> None:
    for parameter, value in zip(node.binding.outputs, node.outputs, strict=True):
        state = node["cell_state" if parameter.name == "cell_state" else "output_state"]
        _require_quantization(f"the new {parameter.name}", value, state.quantization)


def _check_16bit(node: Node) -> None:
    weights = node["input_to_input"]
    for name, expected in {"x": _UNIT_RANGE, "output_state": _UNIT_RANGE, "cell_state": _Q4}.items():
        _require_quantization(name, node[name], expected)
    _check_new_states(node)
    for gate in GATES:
        for name in (f"input_to_{gate}", f"recurrent_to_{gate}"):
            _require_quantization(name, node[name], weights.quantization)
        scale = _scale(node[f"{gate}_bias"])
        require(
            not scale or math.isclose(scale, _scale(weights) / 128, rel_tol=1e-6),
            f"the scale of {gate}_bias must be the weights' over 128, got {scale}",
        )


@recurrent_rule
def _16bit_shapes(node: Node, operands: Operands) -> list[Shape]:
    return state_shapes(operands, "", operands["x"].dims[1])[::-1]


@operator(
    OperationType.QUANTIZED_16BIT_LSTM,
    Signature(
        f"""x: T[2], {for_gates("input_to_{}: T[2]")}, {for_gates("recurrent_to_{}: T[2]")},
        {for_gates("{}_bias: B[1]")}, cell_state: C[2], output_state: T[2] -> cell_state: C, output: T""",
        T=[Q8],
        B=[I32],
        C=[Q16_SYMM],
    ),
    shape=_16bit_shapes,
    check=_check_16bit,
)
def quantized_16bit_lstm(
    node: Node, x: Array, cell_state: Array, output_state: Array, **cell: Any
) -> list[Array]:
    weights = node["input_to_input"]
    # The reference driver, and so the vendor suite, applies each gate's [recurrent, input] weights to
    # [input, output state], not the other way round.
    sources = np.concatenate([x, output_state], axis=1)

    def level(gate: str) -> Array:
        joined = np.concatenate([cell[f"recurrent_to_{gate}"], cell[f"input_to_{gate}"]], axis=1)
        total = _product(sources, 128, joined, _zero_point(weights)) + cell[f"{gate}_bias"]
        return saturate(rescale(total, _scale(weights) / 128 / _Q3_SCALE))

    admitted = shift_right(multiply(sigmoid(level("input")), tanh(level("cell"))), 4)
    state = saturate(admitted + multiply(sigmoid(level("forget")), cell_state))
    output = multiply(sigmoid(level("output")), tanh(saturate(state << 1)))
    return [state, saturate(shift_right(output, 8), 8) + 128]


def _cell_integer_bits(node: Node) -> int:
    bits = 15 + math.log2(_scale(node["cell_state"]))
    require(
        abs(bits - round(bits)) < 1e-3 and 0 <= round(bits) <= 6,
        f"the scale of cell_state must be a power of two from 2**-15 to 2**-9, got {2 ** (bits - 15)}",
    )
    return round(bits)


@recurrent_rule
def _quantized_shapes(node: Node, operands: Operands) -> list[Shape]:
    _cell_integer_bits(node)
    output, state = state_shapes(operands, "", operands["x"].dims[1])
    scales = ["hidden_scale", *(f"{gate}_scale" for gate in GATES if operands[f"{gate}_norm"])]
    for name in scales:
        require(0 < operands[name] < math.inf, f"{name} must be above 0, got {operands[name]}")
    zero_point = operands["hidden_zero_point"]
    require(-128 <= zero_point <= 127, f"hidden_zero_point must be -128 to 127, got {zero_point}")
    return [output, state, output]


def _normalize(level: Array, weights: Array, weights_scale: float, bias: Array) -> Array:
    """Layer normalisation to Q3, with ten fractional bits along the way."""
    mean = (level.mean(axis=1, keepdims=True) * 1024).astype(np.int64)
    # As in LiteRT's kernel, the mean square is taken with a reciprocal of twenty bits.
    variance = (np.square(level).sum(axis=1, keepdims=True) * (2**20 // level.shape[1]) - mean * mean) >> 20
    normal = divide_by_root(1024 * level - mean, np.maximum(variance, 1))
    return saturate(rescale(shift_right(normal * weights + bias, 10), weights_scale / _Q3_SCALE))


def _clip(codes: Array, limit: float, like: Value) -> Array:
    """Clamps the real numbers that `codes` stand for to [-limit, limit]."""
    steps = int(min(limit / _scale(like), 2**16))
    return codes.clip(_zero_point(like) - steps, _zero_point(like) + steps) if steps else codes


@operator(
    OperationType.QUANTIZED_LSTM,
    Signature(
        f"""x: T[2], {cell_signature(weights="W", peepholes="N", biases="B")}, output_state: H[2],
        cell_state: C[2], {for_gates("{}_norm?: N")}, cell_clip?: float = 0.0, projection_clip?: float = 0.0,
        {for_gates(f"{{}}_scale: float = {_Q3_SCALE}")}, hidden_zero_point: int = 0,
        hidden_scale: float = {1 / 128} -> output_state: H, cell_state: C, output: H""",
        T=[Q8_SIGNED],
        H=[Q8_SIGNED],
        N=[Q16_SYMM],
        W=[Q8_SYMM],
        B=[I32],
        C=[Q16_SYMM],
    ),
    shape=_quantized_shapes,
    check=_check_new_states,
)
def quantized_lstm(
    node: Node, cell_state: Array, hidden_zero_point: int, hidden_scale: float, **cell: Any
) -> list[Array]:
    def level(gate: str, state: Array) -> Array:
        """With layer normalisation the bias comes after it, and the sum before it has a scale of its own."""
        norm, bias = cell[f"{gate}_norm"], cell[f"{gate}_bias"]
        scale = _Q3_SCALE if norm is None else cell[f"{gate}_scale"]
        total = np.zeros(state.shape, np.int64)
        for source, weights in ("x", f"input_to_{gate}"), ("output_state", f"recurrent_to_{gate}"):
            term = _product(cell[source], _zero_point(node[source]), cell[weights])
            if source == "x" and norm is None:
                term += bias
            total = saturate(total + rescale(term, _scale(node[source]) * _scale(node[weights]) / scale))
        if (peephole := cell.get(f"cell_to_{gate}")) is not None:
            factor = _scale(node["cell_state"]) * _scale(node[f"cell_to_{gate}"]) / scale
            total = saturate(total + rescale(state * peephole, factor))
        return total if norm is None else _normalize(total, norm, _scale(node[f"{gate}_norm"]), bias)

    bits, state = _cell_integer_bits(node), cell_state.astype(np.int64)
    forget = sigmoid(level("forget", state))
    admit = ONE - forget if cell["input_to_input"] is None else sigmoid(level("input", state))
    state = shift_right(forget * state, 15) + shift_right(admit * tanh(level("cell", state)), 15 + bits)
    state = _clip(saturate(state), cell["cell_clip"], node["cell_state"])
    hidden = sigmoid(level("output", state)) * tanh(state, bits)
    output = saturate(rescale(hidden, 2**-30 / hidden_scale) + hidden_zero_point, 8)
    if cell["projection"] is not None:
        total = _product(output, hidden_zero_point, cell["projection"])
        if cell["projection_bias"] is not None:
            total += cell["projection_bias"]
        result = node["output_state"]
        output = rescale(total, hidden_scale * _scale(node["projection"]) / _scale(result))
        output = _clip(saturate(output + _zero_point(result), 8), cell["projection_clip"], result)
    return [output, state, output]
