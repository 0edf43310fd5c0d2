import numpy as np
import pytest

from nnhal.hal import ModelBuilder
from nnhal.hal.ops.sampling import philox
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run
from tests.hal.ops.forms import refused
from tests.hal.ops.harness import floats, run

CHI_SQUARE_6_AT_999 = 22.46  # six degrees of freedom exceed it once in a thousand
EVEN = floats(np.zeros((1, 7)))


def draw(logits, samples, seeds):
    return run("RANDOM_MULTINOMIAL", {"logits": logits, "samples": samples, "seeds": seeds})[0]


def chi_square(counts, probabilities):
    expected = counts.sum() * probabilities / probabilities.sum()
    return ((counts - expected) ** 2 / expected).sum()


def test_philox_gives_its_published_first_block():
    assert philox(0, 0, 1).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]


@pytest.mark.parametrize("seeds", [(1, 2), (-1, 0), (0, -(2**31))])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_each_row_follows_its_softmax(seeds, dtype):
    logits = np.array([[0, 1, 2, 3, -1, -2, 0.5], [1003, 1000, 1000, 1001, 1000, 1002, 1000]], dtype)
    for row, samples in zip(logits.astype(float), draw(logits, 50_001, seeds), strict=True):
        counts = np.bincount(samples, minlength=7)
        assert chi_square(counts, np.exp(row - row.max())) < CHI_SQUARE_6_AT_999
        assert chi_square(counts, np.exp(1.05 * (row - row.max()))) > CHI_SQUARE_6_AT_999


def test_rows_and_neighbours_are_independent():
    first, second = draw(EVEN.repeat(2, axis=0), 20_000, (3, 4))
    for differences in (first - second, np.diff(first)):
        assert chi_square(np.bincount(differences % 7), np.ones(7)) < CHI_SQUARE_6_AT_999


def test_a_logit_that_is_not_finite_is_never_chosen():
    assert set(draw(floats([[-np.inf, 0, np.nan, np.inf, 0, -np.inf]]), 200, (1, 1)).flat) == {1, 4}
    refused("RANDOM_MULTINOMIAL", {"logits": floats([[np.nan]]), "samples": 1, "seeds": (1, 1)}, "finite")


@pytest.mark.parametrize(("seeds", "repeats"), [((5, 0), True), ((0, 0), False)])
def test_only_zero_seeds_draw_afresh_even_from_constants(seeds, repeats):
    b = ModelBuilder()
    model = b.build(b.random_multinomial(EVEN, 64, seeds))
    instance = compile_model(model, CompileOptions()).instantiate()
    assert np.array_equal(instance([], Run()), instance([], Run())) == repeats
