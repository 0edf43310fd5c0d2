"""Operators that read a feature map inside boxes."""

from collections.abc import Iterator

import numpy as np

from nnhal.hal.enums import OperationType
from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.boxes import (
    BOX_TYPES,
    check_batch_indexes,
    check_corners,
    check_pixel_quantization,
)
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import require_positive, require_shape, same_quantization
from nnhal.hal.ops.signature import F16, Signature
from nnhal.hal.tensor import Array, Shape, round_half_away

MAX_SAMPLES = 64  # that ROI_ALIGN may be asked to take along each side of a bin
_GATHERED_AT_ONCE = 2**18  # elements, so that they stay in the cache
_REGIONS = """x: T[nhwc], boxes: B[2], batch_indexes: TENSOR_INT32[1], output_height: int, output_width: int,
    height_stride: S = 1.0, width_stride: S = 1.0"""


def _regions_shape(
    x: Value,
    boxes: Value,
    batch_indexes: Value,
    output_height: int,
    output_width: int,
    height_stride: float,
    width_stride: float,
    **rest: int,
) -> Shape:
    require(all(x.dims), f"x may not be empty, got {x.info}")
    (count,) = batch_indexes.dims
    require_shape("boxes", boxes, count, 4)
    require_positive(
        output_height=output_height,
        output_width=output_width,
        height_stride=height_stride,
        width_stride=width_stride,
    )
    for name in ("height_samples", "width_samples"):
        samples = rest.get(name, 0)
        require(0 <= samples <= MAX_SAMPLES, f"{name} must be 0 to {MAX_SAMPLES}, got {samples}")
    return count, output_height, output_width, x.dims[3]


def _in_cells(x: Array, boxes: Array, batch_indexes: Array, *strides: float) -> tuple[Array, Array]:
    """The boxes' first and last corners as (row, column) of the feature map."""
    check_corners("boxes", boxes)
    check_batch_indexes(batch_indexes, len(x))
    first, last = (boxes[:, axes] * (1 / np.array(strides, np.float32)) for axes in ([1, 0], [3, 2]))
    # A box that ends at the image's edge may overshoot by the rounding of a float16 stride.
    inside = ((first >= 0) & (last <= np.array(x.shape[1:3]) * (1 + 2**-9))).all(axis=1)
    if not inside.all():
        width, height = x.shape[2] * strides[1], x.shape[1] * strides[0]
        raise invalid(f"boxes must lie within {width:g} x {height:g}, got {boxes[~inside][0].tolist()}")
    return first, last


def _alike(windows: Array, depth: int) -> Iterator[tuple[Array, int, int]]:
    """Runs of bins whose windows have one size, each small enough to gather at once, with that size."""
    keys = windows[:, 0] << 32 | windows[:, 1]
    order = np.argsort(keys, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if order.size else ():
        rows, columns = windows[group[0]].tolist()
        if rows and columns:
            step = max(1, _GATHERED_AT_ONCE // (rows * columns * max(depth, 4)))
            yield from ((group[start : start + step], rows, columns) for start in range(0, group.size, step))


def _gather(x: Array, batches: Array, rows: Array, columns: Array) -> Array:
    """For each bin, the pixels at all its rows and columns, as [bins, pixels, depth]."""
    _, height, width, depth = x.shape
    pixels: Array = (batches[:, None].astype(np.intp) * height + rows)[:, :, None] * width + columns[:, None]
    return x.reshape(-1, depth).take(pixels.reshape(len(batches), -1), axis=0)


def _taps(start: Array, length: Array, samples: int, extent: int) -> tuple[Array, Array]:
    """The cells and weights that average evenly spaced linear samples along one side of each bin."""
    points = start[:, None] + length[:, None] * ((np.arange(samples, dtype=np.float32) + 0.5) / samples)
    fractions, cells = np.modf(points)
    cells = np.concatenate([cells, cells + 1], axis=1).astype(np.intp)
    return np.minimum(cells, extent - 1), np.concatenate([1 - fractions, fractions], axis=1) / samples


def _grid(height: int, width: int) -> Array:
    return np.indices((height, width)).reshape(2, -1).T


@operator(
    OperationType.ROI_ALIGN,
    Signature(
        f"{_REGIONS}, height_samples: int = 0, width_samples: int = 0, nchw: bool = False -> T[nhwc]",
        **BOX_TYPES,
    ),
    shape=_regions_shape,
    check=check_pixel_quantization,
    real=True,
)
def roi_align(
    x: Array,
    boxes: Array,
    batch_indexes: Array,
    output_height: int,
    output_width: int,
    height_stride: float,
    width_stride: float,
    height_samples: int,
    width_samples: int,
) -> Array:
    first, last = _in_cells(x, boxes, batch_indexes, height_stride, width_stride)
    x, grid = np.ascontiguousarray(x), _grid(output_height, output_width).astype(np.float32)
    sizes = np.maximum(last - first, 1) / np.array([output_height, output_width], np.float32)
    starts = (first[:, None] + sizes[:, None] * grid).reshape(-1, 2)
    asked = np.array([height_samples, width_samples])
    samples = np.where(asked, asked, np.ceil(sizes).astype(np.int64))
    result = np.empty((len(starts), x.shape[3]), np.float32)
    for bins, tall, wide in _alike(2 * samples.repeat(len(grid), axis=0), x.shape[3]):
        box = bins // len(grid)
        rows, row_weights = _taps(starts[bins, 0], sizes[box, 0], tall // 2, x.shape[1])
        columns, column_weights = _taps(starts[bins, 1], sizes[box, 1], wide // 2, x.shape[2])
        weights = (row_weights[:, :, None] * column_weights[:, None]).reshape(len(bins), 1, -1)
        result[bins] = (weights @ _gather(x, batch_indexes[box], rows, columns))[:, 0]
    return result.reshape(len(boxes), output_height, output_width, x.shape[3])


@operator(
    OperationType.ROI_POOLING,
    Signature(f"{_REGIONS}, nchw: bool = False -> T[nhwc]", **BOX_TYPES),
    shape=_regions_shape,
    check=check_pixel_quantization,
    quantization=same_quantization,
    real=True,
)
def roi_pooling(
    x: Array,
    boxes: Array,
    batch_indexes: Array,
    output_height: int,
    output_width: int,
    height_stride: float,
    width_stride: float,
) -> Array:
    corners = _in_cells(x, boxes, batch_indexes, height_stride, width_stride)
    first, last = (round_half_away(corner).astype(np.int64)[:, None] for corner in corners)
    x, grid = np.ascontiguousarray(x), _grid(output_height, output_width)
    sizes, counts = last - first + 1, np.array([output_height, output_width])
    starts = np.minimum(first + sizes * grid // counts, x.shape[1:3]).reshape(-1, 2)
    ends = np.minimum(first + (sizes * (grid + 1) + counts - 1) // counts, x.shape[1:3]).reshape(-1, 2)
    result = np.zeros((len(starts), x.shape[3]), np.float32)
    for bins, tall, wide in _alike(ends - starts, x.shape[3]):
        rows, columns = starts[bins, :1] + np.arange(tall), starts[bins, 1:] + np.arange(wide)
        result[bins] = _gather(x, batch_indexes[bins // len(grid)], rows, columns).max(axis=1)
    return result.reshape(len(boxes), output_height, output_width, x.shape[3])


def _keypoint_shapes(x: Value, boxes: Value) -> list[Shape]:
    count, height, width, keypoints = x.dims
    require(height == width >= 2, f"the heatmaps must be square and at least 2 x 2, got {height} x {width}")
    require_shape("boxes", boxes, count, 4)
    return [(count, keypoints), (count, keypoints, 2)]


@operator(
    OperationType.HEATMAP_MAX_KEYPOINT,
    Signature(
        "x: T[nhwc], boxes: B[2], nchw: bool = False -> scores: T, keypoints: B",
        T=BOX_TYPES["T"],
        B=BOX_TYPES["B"],
    ),
    shape=_keypoint_shapes,
    check=check_pixel_quantization,
    real=True,
)
def heatmap_max_keypoint(node: Node, x: Array, boxes: Array) -> list[Array]:
    """The peak of a quadratic through the 3 x 3 cells around each maximum, mirrored at the edges."""
    check_corners("boxes", boxes)
    count, size, _, keypoints = x.shape
    row, column = np.divmod(x.reshape(count, size * size, keypoints).argmax(axis=1), size)
    mirrored = np.pad(np.arange(size), 1, "reflect")
    around = np.arange(3)[:, None, None]
    rows, columns = mirrored[row + around], mirrored[column + around]
    near = x[np.arange(count)[:, None], rows[:, None], columns, np.arange(keypoints)]

    peak = near[1, 1]
    gx, gy = (near[1, 2] - near[1, 0]) / 2, (near[2, 1] - near[0, 1]) / 2
    xx, yy = near[1, 0] - 2 * peak + near[1, 2], near[0, 1] - 2 * peak + near[2, 1]
    xy = (near[2, 2] - near[2, 0] - near[0, 2] + near[0, 0]) / 4
    determinant = xx * yy - xy * xy
    flat = abs(determinant) < (1e-3 if node["x"].type == F16 else 1e-5) * (1 + xx * yy)
    step = np.stack([xy * gy - yy * gx, xy * gx - xx * gy]) / np.where(flat, np.inf, determinant)
    dx, dy = step * (1.5 / np.maximum(abs(step).max(axis=0), 1.5))

    scores = peak + gx * dx + gy * dy + ((xx * dx + xy * dy) * dx + (xy * dx + yy * dy) * dy) / 2
    within = (np.stack([column + dx, row + dy], axis=-1) + 0.5) / size
    first, last = boxes[:, None, :2], boxes[:, None, 2:]
    return [scores, first + within * (last - first)]
