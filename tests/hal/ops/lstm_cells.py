"""Random LSTM cells, and the HAL's equations for one step written out plainly."""

import itertools

import numpy as np
import pytest

from nnhal.hal import Quantization
from nnhal.hal.graph.ir import Value

BATCH, SIZE, UNITS = 2, 3, 8
FEATURES = ("coupled", "peepholes", "norm", "projection")
each_variant = pytest.mark.parametrize(
    "variant",
    [chosen for count in range(5) for chosen in itertools.combinations(FEATURES, count)],
    ids="+".join,
)


def uniform(seed, *shape):
    return np.random.default_rng(seed).uniform(-0.9, 0.9, shape).astype(np.float32)


def random_cell(variant, seed=0, batch=BATCH, size=SIZE, units=UNITS, projected=4):
    width = projected if "projection" in variant else units
    shapes = {"output_state": (batch, width), "cell_state": (batch, units)}
    for gate in ("input", "forget", "cell", "output")["coupled" in variant :]:
        shapes |= {f"input_to_{gate}": (units, size), f"recurrent_to_{gate}": (units, width)}
        shapes[f"{gate}_bias"] = (units,)
        if "peepholes" in variant and gate != "cell":
            shapes[f"cell_to_{gate}"] = (units,)
        if "norm" in variant:
            shapes[f"{gate}_norm"] = (units,)
    if "projection" in variant:
        shapes |= {"projection": (width, units), "projection_bias": (width,)}
    return {name: uniform([seed, index], *shape) for index, (name, shape) in enumerate(shapes.items())}


def quantize(real, dtype, scale, zero_point=0):
    quantization = Quantization(scale, zero_point)
    return Value.constant(quantization.quantize(real, dtype), quantization)


def quantized_cell(cell, zero_point=5):
    def convert(name, value):
        if name.endswith("_bias"):
            return quantize(value, np.int32, 2**-22 if "cell_norm" in cell and name[0] != "p" else 2**-14)
        if name in ("x", "output_state"):
            return quantize(value, np.int8, 2**-7, zero_point)
        return (
            quantize(value, np.int16, 2**-12)
            if "state" in name or value.ndim == 1
            else quantize(value, np.int8, 2**-7)
        )

    return {name: convert(name, value) for name, value in cell.items()}


def step(x, cell, clip=np.inf):
    """The next output state and cell state."""

    def gate(name, state):
        level = x @ cell[f"input_to_{name}"].T + cell["output_state"] @ cell[f"recurrent_to_{name}"].T
        level = level + cell.get(f"cell_to_{name}", 0) * state
        if f"{name}_norm" in cell:
            level = (level - level.mean(1)[:, None]) / level.std(1)[:, None] * cell[f"{name}_norm"]
        level = level + cell[f"{name}_bias"]
        return np.tanh(level) if name == "cell" else 1 / (1 + np.exp(-level))

    state = cell["cell_state"]
    forget = gate("forget", state)
    admit = gate("input", state) if "input_bias" in cell else 1 - forget
    state = np.clip(forget * state + admit * gate("cell", state), -clip, clip)
    output = gate("output", state) * np.tanh(state)
    if "projection" in cell:
        output = np.clip(output @ cell["projection"].T + cell["projection_bias"], -clip, clip)
    return output, state
