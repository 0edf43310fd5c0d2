from fractions import Fraction

import numpy as np
import pytest

from nnhal.hal import Quantization
from tests.hal.ops.harness import floats


@pytest.mark.parametrize(
    ("dtype", "zero_point"), [("uint8", 0), ("uint8", 255), ("int8", -128), ("int8", 3), ("int16", 0)]
)
def test_halves_round_away_from_zero_and_their_neighbours_to_the_nearest(dtype, zero_point):
    halves = np.arange(-300, 300, 0.5, dtype=np.float32)
    reals = np.concatenate([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf)])
    rounded = [int(Fraction(real) + Fraction(1 if real > 0 else -1, 2)) for real in reals.tolist()]
    limits = np.iinfo(dtype)
    expected = np.clip(np.add(rounded, zero_point), limits.min, limits.max).tolist()

    stored = Quantization(1.0, zero_point).quantize(
        np.append(reals, floats([np.nan, np.inf, -np.inf])), dtype
    )

    assert stored.tolist() == [*expected, zero_point, limits.max, limits.min]
