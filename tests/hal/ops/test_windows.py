"""Convolutions and pools against their definitions written as loops, on random geometry."""

import itertools
import tracemalloc

import numpy as np
import pytest

from nnhal.hal.ops import convolution
from tests.hal.ops.harness import floats, image, run

SEEDS = range(25)


def noise(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)  # whole numbers, so that sums are exact


def geometry(rng, taps, most_pad):
    """Explicit parameters, and the image extents of at least one window."""
    parameters, sizes = {}, []
    for axis, head, tail, span, most in zip(
        "hw", ("top", "left"), ("bottom", "right"), taps, most_pad, strict=True
    ):
        before, after = rng.integers(0, most + 1, 2).tolist()
        parameters |= {f"pad_{head}": before, f"pad_{tail}": after, f"stride_{axis}": int(rng.integers(1, 5))}
        sizes.append(max(1, span - before - after) + int(rng.choice([0, 2, span + 5])))
    return parameters, sizes


def windows(x, spans, parameters, fill):
    """[batch, rows, columns, window rows, window columns, channels]"""
    pads = [
        (parameters[f"pad_{a}"], parameters[f"pad_{b}"]) for a, b in (("top", "bottom"), ("left", "right"))
    ]
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    tops = range(0, padded.shape[1] - spans[0] + 1, parameters["stride_h"])
    lefts = range(0, padded.shape[2] - spans[1] + 1, parameters["stride_w"])
    return np.array(
        [[[one[i : i + spans[0], j : j + spans[1]] for j in lefts] for i in tops] for one in padded]
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D", "GROUPED_CONV_2D"])
def test_convolution(name, seed, monkeypatch):
    monkeypatch.setattr(convolution, "_PATCH_ELEMENTS", 200)
    rng = np.random.default_rng(seed)
    height, width, down, across, groups, depth, multiplier = rng.integers(1, 4, 7).tolist()
    extra = {"dilation_h": down, "dilation_w": across}
    if name == "CONV_2D":
        groups = 1
    elif name == "DEPTHWISE_CONV_2D":
        depth, extra["multiplier"] = 1, multiplier
    else:
        down, across, extra = 1, 1, {"groups": groups}
    spans = ((height - 1) * down + 1, (width - 1) * across + 1)
    parameters, sizes = geometry(rng, spans, (4, 4))
    x = noise(rng, 2, *sizes, groups * depth)
    weights, bias = noise(rng, groups * multiplier, height, width, depth), noise(rng, groups * multiplier)
    stored = weights.transpose(3, 1, 2, 0) if name == "DEPTHWISE_CONV_2D" else weights

    [actual] = run(name, {"x": x, "filter": stored, "bias": bias, **parameters, **extra})

    under = windows(x, spans, parameters, 0)[:, :, :, ::down, ::across]
    for channel, kernel in enumerate(weights):
        first = channel // multiplier * depth
        expected = (under[..., first : first + depth] * kernel).sum((3, 4, 5)) + bias[channel]
        np.testing.assert_array_equal(actual[..., channel], expected, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    height, width, tall, wide, down, across = rng.integers(1, 6, 6).tolist()
    x, weights = noise(rng, 2, height, width, 3), noise(rng, 2, tall, wide, 3)
    full = np.zeros((2, (height - 1) * down + tall, (width - 1) * across + wide, 2), np.float32)
    for row, column, i, j in itertools.product(*map(range, (height, width, tall, wide))):
        full[:, row * down + i, column * across + j] += x[:, row, column] @ weights[:, i, j].T
    top, right = rng.integers(0, full.shape[1:3]).tolist()
    parameters = {"stride_h": down, "stride_w": across, "pad_top": top, "pad_right": right}

    [actual] = run("TRANSPOSE_CONV_2D", {"x": x, "filter": weights, "bias": floats([0, 1]), **parameters})

    np.testing.assert_array_equal(actual, full[:, top:, : full.shape[2] - right] + [0, 1])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "reduce"),
    [
        ("MAX_POOL_2D", np.nanmax),
        ("AVERAGE_POOL_2D", np.nanmean),
        ("L2_POOL_2D", lambda cells, axes: np.sqrt(np.nanmean(cells**2, axes))),
    ],
)
def test_pool(name, reduce, seed):
    rng = np.random.default_rng(seed)
    taps = rng.choice([1, 2, 5, 17, 24], 2)
    parameters, sizes = geometry(rng, taps.tolist(), taps - 1)
    x = noise(rng, 2, *sizes, 2)

    [actual] = run(name, {"x": x, "filter_h": int(taps[0]), "filter_w": int(taps[1]), **parameters})

    np.testing.assert_allclose(
        actual, reduce(windows(x, taps, parameters, np.nan), (3, 4)), rtol=1e-6, strict=True
    )


@pytest.mark.parametrize("radius", [0, 3, 8, 15, 100])
@pytest.mark.parametrize("axis", [0, -1])
def test_local_response_window(radius, axis):
    x = noise(np.random.default_rng(radius), 40, 40)
    near = abs(np.arange(40) - np.arange(40)[:, None]) <= radius
    sums = x**2 @ near if axis else near @ x**2

    [actual] = run("LOCAL_RESPONSE_NORMALIZATION", {"x": x, "radius": radius, "beta": 1, "axis": axis})

    np.testing.assert_allclose(actual, x / (1 + sums), rtol=1e-6)


HUGE = 2**31 - 1
SQUARE = image([[1, 2], [3, 4]])
ONES = {"x": SQUARE, "filter": np.ones((1, 3, 3, 1), np.float32), "bias": floats([0])}


@pytest.mark.parametrize("tuned", [False, True], ids=["numpy", "tuned"])
@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("MAX_POOL_2D", {"x": SQUARE, "padding": 1, "filter_w": HUGE, "filter_h": HUGE}, [4] * 4),
        ("AVERAGE_POOL_2D", {"x": SQUARE, "padding": 1, "filter_w": HUGE, "filter_h": HUGE}, [2.5] * 4),
        ("LOCAL_RESPONSE_NORMALIZATION", {"x": floats([3, 4]), "radius": HUGE, "bias": 0}, [0.6, 0.8]),
        ("CONV_2D", ONES | {"padding": 1, "dilation_w": HUGE, "dilation_h": HUGE}, [1, 2, 3, 4]),
        ("CONV_2D", ONES | {"pad_right": HUGE, "pad_bottom": 1, "stride_w": HUGE}, [10]),
        ("TRANSPOSE_CONV_2D", ONES | {"stride_w": HUGE, "pad_left": HUGE, "pad_top": 3}, [4] * 3),
    ],
)
def test_a_huge_window_over_a_small_image_is_cheap(name, arguments, expected, tuned):
    run(name, arguments, tuned=tuned)  # so that imports are not counted
    tracemalloc.start()
    try:
        [actual] = run(name, arguments, tuned=tuned)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(actual.ravel(), expected, rtol=1e-6)
    assert peak < 2**20
