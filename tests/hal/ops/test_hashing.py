import struct

import farmhash
import numpy as np
import pytest

from tests.hal.ops.forms import refused
from tests.hal.ops.harness import floats, ints, run

SEEDS = floats(np.arange(12).reshape(4, 3) / 4)
X = ints([[1, 0], [0, 0], [-7, 256]])


def bit(seed, weights):
    fingerprints = [farmhash.Fingerprint64(struct.pack("<f2i", seed, *row)) for row in X]
    signed = [each - 2**64 * (each >= 2**63) for each in fingerprints]
    return int(sum(weight * each for weight, each in zip(weights, signed, strict=True)) > 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("weights", [None, [1, -2, 4]])
def test_dense_and_sparse_projections(dtype, weights):
    arguments = {"seeds": SEEDS.astype(dtype), "x": X, "weights": weights and np.array(weights, dtype)}
    bits = np.array([bit(seed, weights or [1, 1, 1]) for seed in SEEDS.flat])
    packed = bits.reshape(4, 3) @ [4, 2, 1]
    assert 0 < bits.sum() < 12
    for kind, expected in {1: packed, 2: bits, 3: packed + np.arange(4) * 8}.items():
        [output] = run("LSH_PROJECTION", arguments | {"kind": kind}, late=True)
        np.testing.assert_array_equal(output, expected)


def test_refusals():
    refused("LSH_PROJECTION", {"seeds": SEEDS, "x": X, "kind": 0}, "kind must be")
    refused("LSH_PROJECTION", {"seeds": SEEDS, "x": X, "weights": floats([1])}, "weights must have shape")
    refused("LSH_PROJECTION", {"seeds": floats(np.ones((3, 31))), "x": X}, "must fit in 32 bits")
