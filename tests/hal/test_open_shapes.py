"""The builder declares an extent only if it holds whatever the open extents turn out to be."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from nnhal.hal import HalError, ModelBuilder
from nnhal.hal.graph.open_shapes import provable_shapes
from nnhal.hal.tensor import fits
from tests.hal.ops.harness import operation
from tests.hal.ops.random_operations import GENERATORS, random_operation
from tests.programs import fails

EXTENTS = (0, 1, 2, 3, 7, 100, 840, 5000, 10**6)


def with_first_tensor(node, shape):
    place = next(place for place, value in enumerate(node.inputs) if value.shape)
    inputs = list(node.inputs)
    inputs[place] = replace(inputs[place], shape=tuple(shape(inputs[place].shape)))
    return replace(node, inputs=inputs)


def check_random_operation(name, seed):
    draw, arguments, like = random_operation(name, seed)
    node = operation(name, arguments, like)
    axes = {axis for axis in range(8) if draw.flag()}

    def changed(extent):
        return with_first_tensor(
            node, lambda dims: (extent(n) if at in axes else n for at, n in enumerate(dims))
        )

    declared, possible = provable_shapes(changed(lambda n: None)), [node.operator.infer(node)]
    for _ in range(10):
        with contextlib.suppress(HalError):
            possible.append(node.operator.infer(changed(lambda n: draw.choice([n, n * 840, *EXTENTS]))))
    for shapes in possible:
        assert all(map(fits, declared, shapes)), f"seed {seed}: {declared} is declared, and {shapes} possible"
    assert None not in declared or name == "SQUEEZE", f"seed {seed}: the rank is lost"


@pytest.mark.parametrize("name", [name for name in GENERATORS if name != "FILL"])  # which reads no tensor
def test_what_is_declared_holds_for_any_extents(name):
    for seed in range(8):
        check_random_operation(name, seed)


def test_a_slice_of_open_axes_may_be_shorter_than_asked(device):
    b = ModelBuilder()
    row = b.strided_slice(b.input("x", (None, None)), [3, 0], [4, 100], [1, 1], shrink_mask=1)
    assert row.shape == (None,)
    with device.prepare(b.build(row)) as model:
        for width in (7, 100, 130):
            x = np.arange(5 * width, dtype=np.float32).reshape(5, width)
            np.testing.assert_array_equal(model.run(x)[0], x[3, :100], strict=True)


FILTER, BIAS = np.ones((4, 3, 3, 3)), np.zeros(4)


@pytest.mark.parametrize(
    ("shape", "build", "declared"),
    [
        ((None, 4), lambda b, x: b.strided_slice(x, [2000, 0], [4000, 4], [1, 2]), (None, 2)),
        ((None, 4), lambda b, x: b.slice(x, [2000, 1], [5, -1]), (5, 3)),
        ((None, 9, None, 3), lambda b, x: b.conv_2d(x, FILTER, BIAS, stride_w=2000), (None, 7, None, 4)),
        ((None, None, 8, 3), lambda b, x: b.resize_bilinear(x, scale_w=0.5, scale_h=2.0), (None, None, 4, 3)),
        ((None, None, None, 3), lambda b, x: b.resize_bilinear(x, width=5, height=6), (None, 6, 5, 3)),
        ((None, None), lambda b, x: b.add(x, np.ones((1, 11))), (None, 11)),
        ((None, 11), lambda b, x: b.reshape(x, [-1, 121]), (None, 121)),
        ((None, 22), lambda b, x: b.split(x, 0, 11)[0], (None, 22)),
        ((None, 1, 3), lambda b, x: b.squeeze(x, [1]), (None, 3)),
        ((None, 1, 3), lambda b, x: b.squeeze(x), None),
        ((None, None), lambda b, x: b.topk_v2(x, k=2000)[0], (None, 2000)),
    ],
)
def test_what_does_not_depend_on_an_open_extent_is_declared(shape, build, declared):
    b = ModelBuilder()
    assert build(b, b.input("x", shape)).shape == declared


def test_a_mistake_that_no_extent_would_mend_is_reported():
    b = ModelBuilder()
    with fails("INVALID_ARGUMENT", r"shapes \[\?, 2\] and \[3\] do not broadcast"):
        b.add(b.input("x", (None, 2)), np.ones(3))
