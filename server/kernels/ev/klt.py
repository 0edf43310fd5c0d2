"""Pyramidal Lucas-Kanade tracking, in float32. docs/ev.md says when a point is lost."""

import numpy as np
from numba import types

from nnhal.hal.tensor import Array
from nnhal.server.kernels.ev.jit import inline, kernel, reads, writes

_f32 = np.float32
_REACH = 4  # how far the window may move within one level, in pixels


def level_shapes(height: int, width: int, levels: int) -> list[tuple[int, int]]:
    return [(-(-height >> level), -(-width >> level)) for level in range(1, levels + 1)]


@kernel(reads("uint8", 2), writes("uint8", 2))
def halve(image: Array, half: Array) -> None:
    """[1 2 1] x [1 2 1] on the even pixels, with the edges replicated."""
    height, width = image.shape
    sums = np.empty(width + 2, np.uint16)
    for y in range(len(half)):
        above, level, below = image[max(2 * y - 1, 0)], image[2 * y], image[min(2 * y + 1, height - 1)]
        for x in range(width):
            sums[x + 1] = above[x] + 2 * level[x] + below[x]
        sums[0], sums[width + 1] = sums[1], sums[width]
        row = half[y]
        for x in range(len(row)):
            row[x] = np.uint16(sums[2 * x] + 2 * sums[2 * x + 1] + sums[2 * x + 2] + 8) >> 4


@inline
def _copy_patch(image: Array, left: int, top: int, size: int, pitch: int, patch: Array) -> None:
    """Unsigned indexes spare numba its test for negative ones."""
    for y in range(size):
        for x in range(size):
            patch[np.uint64(y * pitch + x)] = image[np.uint64(top + y), np.uint64(left + x)]


@inline
def _is_trackable(position: int, flow: float, half: int, size: int) -> bool:
    moved = position + np.floor(flow)
    return bool(half < position <= size - half - 2 and half + _REACH <= moved <= size - half - _REACH - 2)


@kernel(
    *(reads("uint8", 2), reads("uint8", 2), reads("int32", 2)),
    *(types.int64, types.int64, types.int64),
    *(writes("float32", 2), writes("int32")),
    fastmath={"reassoc"},
)
def refine(
    previous: Array,
    current: Array,
    points: Array,
    level: int,
    half: int,
    iterations: int,
    flow: Array,
    alive: Array,
) -> None:
    """Improves the flow of each living point on one level, and scales it for the level below.

    Windows are copied into flat patches with a margin, so that every sum is one long vectorised loop. The
    gradients are zero in the margin's columns.
    """
    height, width = previous.shape
    side = 2 * half + 3
    count = (side - 2) * side - 2
    before, after = np.zeros(side * side, _f32), np.zeros(side * side, _f32)
    along_x, along_y, inside = np.zeros(count, _f32), np.zeros(count, _f32), np.zeros(count, _f32)
    for i in range(count):
        inside[i] = 0.5 if i % side < side - 2 else 0.0
    above, left, window, right = before[1:], before[side:], before[side + 1 :], before[side + 2 :]
    below, next_row = before[2 * side + 1 :], after[side:]
    for point in range(len(points)):
        x, y = points[point, 0] >> level, points[point, 1] >> level
        if not (
            alive[point]
            and _is_trackable(x, flow[point, 0], half, width)
            and _is_trackable(y, flow[point, 1], half, height)
        ):
            alive[point] = 0
            continue
        _copy_patch(previous, x - half - 1, y - half - 1, side, side, before)
        xx = xy = yy = _f32(0)
        for i in range(count):
            dx, dy = (right[i] - left[i]) * inside[i], (below[i] - above[i]) * inside[i]
            along_x[i], along_y[i] = dx, dy
            xx, xy, yy = xx + dx * dx, xy + dx * dy, yy + dy * dy
        determinant = xx * yy - xy * xy
        if determinant < 1e-6:
            alive[point] = 0
            continue

        whole_x, whole_y = np.floor(flow[point, 0]), np.floor(flow[point, 1])
        rest_x, rest_y = flow[point, 0] - whole_x, flow[point, 1] - whole_y
        copied = (-1, -1)
        for _ in range(iterations):
            floor_x, floor_y = np.floor(rest_x), np.floor(rest_y)
            corner = (
                x - half + int(whole_x) + int(min(max(floor_x, -_REACH), _REACH)),
                y - half + int(whole_y) + int(min(max(floor_y, -_REACH), _REACH)),
            )
            if corner != copied:
                _copy_patch(current, corner[0], corner[1], side - 1, side, after)
                copied = corner
            across, down = rest_x - floor_x, rest_y - floor_y
            error_x = error_y = _f32(0)
            for i in range(count):
                upper = after[i] + across * (after[i + 1] - after[i])
                lower = next_row[i] + across * (next_row[i + 1] - next_row[i])
                error = window[i] - (upper + down * (lower - upper))
                error_x, error_y = error_x + error * along_x[i], error_y + error * along_y[i]
            step_x = (yy * error_x - xy * error_y) / determinant
            step_y = (xx * error_y - xy * error_x) / determinant
            rest_x, rest_y = rest_x + step_x, rest_y + step_y
            if not 0.0009 <= step_x * step_x + step_y * step_y < np.inf:
                break
        flow[point, 0], flow[point, 1] = whole_x + rest_x, whole_y + rest_y
        for axis in range(2 if level else 0):
            flow[point, axis] = 2 * flow[point, axis] - (points[point, axis] >> (level - 1) & 1)
