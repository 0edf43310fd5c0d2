"""FAST-9 corners, the choice among them when there are too many, and their BRIEF descriptors."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numba import types

from nnhal.hal.ev.payload import CvuStagePayload
from nnhal.hal.tensor import Array
from nnhal.server.kernels.ev.jit import inline, kernel, reads, writes

# Sort keys hold a pixel's index in their low bits; an image has at most 4096 x 4096 pixels.
_INDEX_BITS = 24


def _brief_offsets() -> Array:
    """Rows of ax, ay, bx, by, drawn by xorshift32."""
    state, offsets = 0x9E3779B9, []
    for _ in range(1024):
        state ^= state << 13 & 0xFFFFFFFF
        state ^= state >> 17
        state ^= state << 5 & 0xFFFFFFFF
        offsets.append(state % 31 - 15)
    return np.array(offsets).reshape(256, 4)


BRIEF_OFFSETS = _brief_offsets()
BRIEF_MARGIN = 15


@inline
def _best_arc(ring: Any, worst: Any, best: Any) -> Any:
    """The best, over the 16 arcs of 9 neighbours, of the arc's worst. Two arcs share each run of eight."""
    r0, r1, r2, r3, r4, r5, r6, r7, r8, r9, r10, r11, r12, r13, r14, r15 = ring
    a, b, c, d = worst(r1, r2), worst(r3, r4), worst(r5, r6), worst(r7, r8)
    e, f, g, h = worst(r9, r10), worst(r11, r12), worst(r13, r14), worst(r15, r0)
    return best(
        worst(a, b, c, d, best(r0, r9)),
        worst(b, c, d, e, best(r2, r11)),
        worst(c, d, e, f, best(r4, r13)),
        worst(d, e, f, g, best(r6, r15)),
        worst(e, f, g, h, best(r8, r1)),
        worst(f, g, h, a, best(r10, r3)),
        worst(g, h, a, b, best(r12, r5)),
        worst(h, a, b, c, best(r14, r7)),
    )


@kernel(reads("uint8", 2), types.uint8, writes("uint8", 2))
def score_corners(image: Array, threshold: int, scores: Array) -> None:
    """Scores every pixel without a branch, so that the loop vectorises. The border is left as it is."""
    for y in range(3, len(image) - 3):
        up3, up2, up1, level = image[y - 3], image[y - 2], image[y - 1], image[y]
        down1, down2, down3, row = image[y + 1], image[y + 2], image[y + 3], scores[y]
        for x in range(len(row) - 6):  # the ring's left edge
            right = up3[x + 3], up3[x + 4], up2[x + 5], up1[x + 6], level[x + 6], down1[x + 6], down2[x + 5]
            left = down3[x + 2], down2[x + 1], down1[x], level[x], up1[x], up2[x + 1], up3[x + 2]
            ring, centre = right + (down3[x + 4], down3[x + 3]) + left, level[x + 3]  # noqa: RUF005
            brighter = np.uint8(max(_best_arc(ring, min, max), centre) - centre)
            darker = np.uint8(centre - min(_best_arc(ring, max, min), centre))
            score = max(brighter, darker)
            row[x + 3] = score if score > threshold else 0


@kernel(reads("int64"), types.int64, types.int64, writes("uint8", 2))
def _keep_apart(candidates: Array, most: int, distance: int, covered: Array) -> Array:
    """The first `most` candidates that lie `distance` or more from all those taken before."""
    height, width = covered.shape
    taken, count = np.empty(most, np.int64), 0
    for index in candidates:
        y, x = divmod(index, width)
        if count < most and not covered[y, x]:
            taken[count] = index
            count += 1
            for row in range(max(y - distance + 1, 0), min(y + distance, height)):
                reach = int(np.sqrt(distance**2 - (row - y) ** 2 - 1))
                covered[row, max(x - reach, 0) : x + reach + 1] = 1
    return taken[:count]


@kernel(reads("uint8"), reads("int64"), reads("int64", 2), writes("uint32", 2))
def _compare_pairs(pixels: Array, features: Array, pairs: Array, descriptors: Array) -> None:
    for row, centre in enumerate(features):
        for test in range(len(pairs)):
            is_less = pixels[centre + pairs[test, 0]] < pixels[centre + pairs[test, 1]]
            descriptors[row, test >> 5] |= is_less << (test & 31)


def workspace(height: int, width: int) -> list[Array]:
    return [np.zeros((height, width), np.uint8), np.empty((height, width), np.uint8)]


def detect(
    image: Array,
    threshold: int,
    payload: CvuStagePayload,
    margin: int,
    buffers: Sequence[Array],
    listing: Array,
) -> Array:
    """Fills in a feature list, and gives the features' indexes in the image."""
    (height, width), (scores, scratch) = image.shape, buffers
    score_corners(image, threshold, scores)
    cv2.dilate(scores, np.ones((3, 3), np.uint8), scratch)
    cv2.max(scratch, 1, scratch)
    features = np.flatnonzero(np.equal(scores, scratch, out=scratch.view(bool)))
    if margin:
        y, x = np.divmod(features, width)
        features = features[(np.minimum(x, y) >= margin) & (x < width - margin) & (y < height - margin)]
    if len(features) > payload.max_features:
        scratch.fill(0)
        candidates = _by_rank_in_cell(features, scores, payload)
        distance = min(payload.min_px_dist, width + height)
        features = np.sort(_keep_apart(candidates, payload.max_features, distance, scratch))
    listing[0] = len(features)
    entries = listing[1:].reshape(-1, 3)[: len(features)]
    entries[:, 1], entries[:, 0] = np.divmod(features, width)
    entries[:, 2] = scores.reshape(-1)[features]
    return features


def _by_rank_in_cell(features: Array, scores: Array, payload: CvuStagePayload) -> Array:
    """Each cell's best feature, then each one's second best, and so on; strongest first within a round."""
    height, width = scores.shape
    across, down = min(payload.grid_x, width), min(payload.grid_y, height)
    y, x = np.divmod(features, width)
    cells = (np.arange(height) * down // height * across)[y] + (np.arange(width) * across // width)[x]
    weakness = (255 - scores.reshape(-1)[features]).astype(np.int64)
    keys = np.sort(cells << 32 | weakness << _INDEX_BITS | features)
    positions = np.arange(len(keys))
    starts = np.maximum.accumulate(np.where(np.diff(keys >> 32, prepend=-1), positions, 0))
    return np.asarray(np.sort((positions - starts) << 32 | keys & 0xFFFFFFFF) & (1 << _INDEX_BITS) - 1)


def describe(image: Array, features: Array, descriptors: Array) -> None:
    pairs = BRIEF_OFFSETS[:, 1::2] * image.shape[1] + BRIEF_OFFSETS[:, ::2]
    _compare_pairs(image.reshape(-1), features, pairs, descriptors.view(np.uint32))
