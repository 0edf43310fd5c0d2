"""What stacking really does to a model's results."""

import enum

import numpy as np

from nnhal.hal import HalError
from nnhal.server.kernels.contract import Run

# The rows of each request. Stacks are as tall as the axes of random graphs, so that mix-ups run.
STACKS = [(1, 1), (2, 1), (1, 2, 1)]


class Stacking(enum.Enum):
    RIGHT = enum.auto()
    WRONG = enum.auto()  # silently: the outputs have as many rows as the inputs
    FAILS = enum.auto()


def runner(program):
    instance = program.instantiate()

    def run(inputs):
        try:
            return instance([np.ascontiguousarray(array) for array in inputs], Run())
        except HalError:
            return None

    return run


def try_stacking(program, inputs, stacks=STACKS):
    """Runs the leading rows of `inputs` as stacks, and as the requests that they are made of."""
    run, verdict = runner(program), Stacking.RIGHT
    for rows in stacks:
        bounds = np.cumsum([0, *rows])
        stacked = run([array[: bounds[-1]] for array in inputs])
        if stacked is None or any(output.shape[:1] != (bounds[-1],) for output in stacked):
            verdict = Stacking.FAILS
            continue
        for part in map(slice, bounds, bounds[1:]):
            alone = run([array[part] for array in inputs])
            if alone is None or not all(map(_same, alone, [output[part] for output in stacked])):
                return Stacking.WRONG
    return verdict


def _same(a, b):
    return a.shape == b.shape and np.allclose(
        a.astype(complex), b.astype(complex), 1e-4, 1e-4, equal_nan=True
    )
