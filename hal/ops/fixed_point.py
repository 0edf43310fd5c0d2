"""The 16-bit arithmetic of the quantized LSTMs, held in int64 arrays.

Their results are judged to one step in 2**15, and the fixed-point sigmoid and tanh that define them are
several steps from the true functions. So the tables here repeat gemmlowp's approximations, bit for bit.
Qn means n integer bits and 15 - n fractional ones.
"""

import functools
import math

import numpy as np

from nnhal.hal.tensor import Array

ONE = 2**15 - 1  # the nearest that Q0 comes


def saturate(x: Array, bits: int = 16) -> Array:
    lowest = np.int64(-1 << bits - 1)
    return np.asarray(x.clip(lowest, ~lowest))


def shift_right(x: Array, bits: Array | int) -> Array:
    """Division by a power of two, with halves rounded away from zero."""
    half = 1 << bits >> 1
    return np.asarray((x + half + (x >> 63) * (half > 0)) >> bits)


def multiply(a: Array | int, b: Array | int) -> Array:
    """Qm times Qn gives Q(m+n)."""
    return saturate(np.asarray(a * b + 2**14) >> 15)


def rescale(x: Array, factor: float) -> Array:
    """Multiplies 32-bit numbers by a real one, as a 31-bit multiplier and a shift."""
    fraction, exponent = math.frexp(factor)
    x = saturate(x, 32)
    if exponent > 0:
        x = saturate(x << min(exponent, 31), 32)
    return shift_right((x * round(fraction * 2**31) + 2**30) >> 31, min(max(-exponent, 0), 62))


def divide_by_root(x: Array, squares: Array) -> Array:
    """x / sqrt(squares), rounded twice as gemmlowp's multiplier and shift would."""
    shift = np.maximum(12 - (31 - np.frexp(squares)[1]) // 2, 0)
    return shift_right(np.floor((x << shift) / np.sqrt(squares) + 0.5).astype(np.int64), shift)


def sigmoid(x: Array) -> Array:
    """Q3 to Q0."""
    return _sigmoid_table().take(x + 2**15).astype(np.int64)


def tanh(x: Array, integer_bits: int = 3) -> Array:
    """To Q0."""
    return _tanh_table(integer_bits).take(x + 2**15).astype(np.int64)


@functools.cache
def _sigmoid_table() -> Array:
    x = np.arange(-(2**15), 2**15)
    above = saturate(_two_over_one_plus(_exp(-abs(x), 3)) << 1)
    return np.select([x > 0, x < 0], [above, ONE - above], 2**14).astype(np.int16)


@functools.cache
def _tanh_table(integer_bits: int) -> Array:
    x = np.arange(-(2**15), 2**15)
    magnitude = saturate((_two_over_one_plus(_exp(-abs(x), integer_bits + 1)) - 2**13) << 2)
    return np.asarray(np.sign(x) * magnitude, np.int16)


def _constant(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 15 - integer_bits))


def _exp(x: Array, integer_bits: int) -> Array:
    """Of negative numbers, to Q0: a Taylor series about -1/8, times a factor for each bit of the rest."""
    quarter = _constant(1 / 4, integer_bits)
    part = (x & quarter - 1) - quarter
    t = (part << integer_bits) + _constant(1 / 8)
    t2 = multiply(t, t)
    t3, t4 = multiply(t2, t), multiply(t2, t2)
    series = t + shift_right(multiply(shift_right(t4, 2) + t3, _constant(1 / 3)) + t2, 1)
    center = _constant(math.exp(-1 / 8))
    result = saturate(center + multiply(center, series))
    for power in range(-2, min(integer_bits, 5)):
        has_bit = (part - x) & quarter << power + 2
        result = np.where(has_bit, multiply(result, _constant(math.exp(-(2.0**power)))), result)
    return np.where(x < _constant(-32, integer_bits), 0, result)


def _two_over_one_plus(x: Array) -> Array:
    """Q0 to Q2, by three Newton-Raphson steps."""
    half_denominator = (x + ONE + 1) >> 1
    estimate = _constant(48 / 17, 2) + multiply(half_denominator, _constant(-32 / 17, 2))
    for _ in range(3):
        error = _constant(1, 2) - multiply(half_denominator, estimate)
        estimate = estimate + (multiply(estimate, error) << 2)
    return estimate
