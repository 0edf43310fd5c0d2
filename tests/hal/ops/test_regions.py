import math

import numpy as np
import pytest

from nnhal.hal import ModelBuilder
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run
from tests.hal.ops.forms import assert_close, check, refused
from tests.hal.ops.harness import floats, image, ints, run

# 10 * row + column, so that an average of linear samples is the value at their centre.
RAMP = image(10 * np.arange(4)[:, None] + np.arange(4))
REGION = {"x": RAMP, "batch_indexes": ints([0]), "output_height": 1, "output_width": 2}


def test_roi_align_has_no_half_pixel_shift_and_a_least_size_of_one():
    check(
        "ROI_ALIGN",
        REGION | {"boxes": floats([[0, 0, 4, 6]]), "height_stride": 2.0, "width_stride": 2.0},
        image([[15.5, 16.5]]),
    )
    check("ROI_ALIGN", REGION | {"boxes": floats([[1, 1, 1, 1]])}, image([[16.25, 16.75]]))


def test_roi_pooling_rounds_corners_and_includes_the_end():
    check("ROI_POOLING", REGION | {"boxes": floats([[0.4, 0, 2.5, 1.4]])}, image([[11, 13]]))
    check("ROI_POOLING", REGION | {"boxes": floats([[3, 3, 4, 4]])}, image([[33, 0]]))


def bin_average(picture, start, size, samples):
    def weights(axis):
        count, cells = samples[axis] or math.ceil(size[axis]), np.arange(picture.shape[axis])
        points = start[axis] + size[axis] * (np.arange(count) + 0.5) / count
        return [np.interp(points, cells, cells == cell).mean() for cell in cells]

    return np.einsum("h,w,hwc->c", weights(0), weights(1), picture)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("nchw", [False, True])
def test_random_regions_against_one_bin_at_a_time(seed, nchw):
    random = np.random.default_rng(seed)
    x, batches = floats(random.normal(size=(2, 9, 9, 2))), ints([0, 0, 1, 1, 1])
    boxes = floats(np.sort(random.uniform(0, 8, (5, 2, 2)), axis=1).reshape(5, 4))
    samples = random.integers(0, 3, 2).tolist()
    averages, maxima = np.empty((2, 5, 2, 3, 2))
    for box, *place in np.ndindex(5, 2, 3):
        first, last, picture = boxes[box, 1::-1], boxes[box, :1:-1], x[batches[box]]
        size = np.maximum(last - first, 1) / [2, 3]
        averages[box, *place] = bin_average(picture, first + size * place, size, samples)
        cells = last.round() - first.round() + 1
        top, left = (first.round() + np.floor(cells * place / [2, 3])).astype(int)
        bottom, right = (first.round() + np.ceil(cells * np.add(place, 1) / [2, 3])).astype(int)
        maxima[box, *place] = picture[top:bottom, left:right].max(axis=(0, 1))

    axes = (0, 3, 1, 2) if nchw else (0, 1, 2, 3)
    arguments = {"x": x.transpose(axes), "boxes": boxes, "batch_indexes": batches, "nchw": nchw}
    arguments |= {"output_height": 2, "output_width": 3}
    assert_close(run("ROI_POOLING", arguments), [maxima.transpose(axes)])
    arguments |= {"height_samples": samples[0], "width_samples": samples[1]}
    assert_close(run("ROI_ALIGN", arguments), [averages.transpose(axes)])


def test_no_boxes_flow_through_every_region_operator():
    b = ModelBuilder()
    scores = b.input("scores", (1, 2))
    _, boxes, _, batches = b.box_with_nms_limit(scores, floats([[0, 0, 2, 2] * 2]), ints([0]))
    aligned = b.roi_align(RAMP, boxes, batches, 2, 2)
    refined = b.axis_aligned_bbox_transform(boxes, boxes, batches, floats([[4, 4]]))
    pooled, (_, keypoints) = b.roi_pooling(RAMP, boxes, batches, 1, 3), b.heatmap_max_keypoint(aligned, boxes)
    program = compile_model(b.build(pooled, refined, keypoints), CompileOptions())
    instance = program.instantiate()
    for count in (0, 1, 0):
        shapes = [array.shape for array in instance([floats([[0, count]])], Run())]
        assert shapes == [(count, 1, 3, 1), (count, 4), (count, 1, 2)]


def test_a_keypoint_is_the_peak_of_a_quadratic():
    row, column = np.indices((4, 4))
    hill = image(5 - (column - 1.25) ** 2 - 2 * (row - 1.75) ** 2 + (column - 1.25) * (row - 1.75))
    corner = image((row == 0) & (column == 3))
    arguments = {"x": np.concatenate([hill, corner, 0 * hill], axis=3), "boxes": floats([[10, 20, 18, 24]])}
    check("HEATMAP_MAX_KEYPOINT", arguments, [[5, 1, 0]], [[[13.5, 22.25], [17, 20.5], [11, 20.5]]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": floats([[0, 0, 1e9, 1]])}, "must lie within 4 x 4"),
        ({"boxes": floats([[-1, 0, 1, 1]])}, "must lie within 4 x 4"),
        ({"boxes": floats([[0, 0, np.nan, 1]])}, "x1 <= x2"),
        ({"batch_indexes": ints([1])}, "batch_indexes must be 0 to 0"),
        ({"width_stride": 0.0}, "width_stride must be positive"),
        ({"width_samples": 2**30}, "width_samples must be 0 to 64"),
    ],
)
def test_refusals(change, message):
    refused("ROI_ALIGN", REGION | {"boxes": floats([[0, 0, 1, 1]])} | change, message)
