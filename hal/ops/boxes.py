"""Geometry and non-maximum suppression of boxes, which are x1, y1, x2, y2 along the last axis."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Node
from nnhal.hal.ops.signature import F16, F32, FLOAT16, FLOAT32, Q8, Q8_SIGNED, Q16, Q16_SYMM
from nnhal.hal.tensor import Array, Quantization

# The signature columns of data, boxes and real parameters.
BOX_TYPES = {
    "T": (F32, F16, Q8, Q8_SIGNED),
    "B": (F32, F16, Q16, Q16),
    "S": (FLOAT32, FLOAT16, FLOAT32, FLOAT32),
}
PIXEL_QUANTIZATION = Quantization(0.125)

# Scores and indexes of the boxes that survive, best first. It is lazy: only those taken are paid for.
Survivors: TypeAlias = Iterator[tuple[float, int]]


def check_pixel_quantization(node: Node) -> None:
    parameters = node.binding.inputs + node.binding.outputs
    for parameter, value in zip(parameters, node.inputs + node.outputs, strict=True):
        if value.type in (Q16, Q16_SYMM) and value.quantization != PIXEL_QUANTIZATION:
            raise invalid(f"{parameter.name} must have {PIXEL_QUANTIZATION}, got {value.quantization}")


def check_corners(name: str, boxes: Array) -> None:
    ordered = (boxes[..., :2] <= boxes[..., 2:]).all(axis=-1)
    if not ordered.all():
        raise invalid(f"{name} must have x1 <= x2 and y1 <= y2, got {boxes[~ordered][0].tolist()}")


def check_batch_indexes(indexes: Array, batches: int) -> None:
    outside = indexes[(indexes < 0) | (indexes >= batches)]
    require(not outside.size, f"batch_indexes must be 0 to {batches - 1}, got {outside[:1].tolist()}")


def decode(centers: Array, sizes: Array, deltas: Array) -> Array:
    """Boxes moved by two deltas, in units of their size, and scaled by the exponentials of two more."""
    boxes = np.empty(deltas.shape, np.float32)
    for axis in (0, 1):  # numpy is slow along an axis of two
        center = centers[..., axis] + deltas[..., axis] * sizes[..., axis]
        half = np.exp(deltas[..., axis + 2]) * sizes[..., axis] / 2
        boxes[..., axis], boxes[..., axis + 2] = center - half, center + half
    return boxes


def refine(boxes: Array, deltas: Array, image_sizes: Array) -> Array:
    """`decode` from corners, clipped to images of that height and width."""
    low, high = boxes[..., :2], boxes[..., 2:]
    boxes = decode((low + high) / 2, high - low, deltas)
    for corner in range(4):
        boxes[..., corner] = np.minimum(np.maximum(boxes[..., corner], 0), image_sizes[..., 1 - corner % 2])
    return boxes


def ranked(scores: Array, candidates: Array) -> Array:
    """Best first, and equals in order. Sorting score and index as one integer beats a stable argsort."""
    bits: Array = (0 - scores[candidates]).view(np.int32).astype(np.int64)
    keys: Array = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | candidates
    return np.asarray(np.sort(keys) & 0xFFFFFFFF)


def hard_survivors(boxes: Array, scores: Array, candidates: Array, iou_threshold: float) -> Survivors:
    """The candidates that overlap no better survivor by the threshold or more."""
    waiting = ranked(scores, candidates)
    kept = np.empty((4, 0), boxes.dtype)
    block_size = 16
    while waiting.size:
        block, waiting = waiting[:block_size], waiting[block_size:]
        block = block[~(_iou(boxes[block].T[..., None], kept) >= iou_threshold).any(axis=1)]
        corners = np.ascontiguousarray(boxes[block].T)
        apart = ~np.triu(_iou(corners[..., None], corners) >= iou_threshold, 1)
        alive = np.ones(block.size, bool)
        for position, index in enumerate(block.tolist()):
            if alive[position]:
                yield scores.item(index), index
                alive &= apart[position]
        kept = np.concatenate([kept, corners[:, alive]], axis=1)
        block_size = min(2 * block_size, 128)


def soft_survivors(
    boxes: Array, scores: Array, candidates: Array, decay: Callable[[Array], Array], floor: float
) -> Survivors:
    """Each survivor multiplies the remaining scores by `decay(iou)`, and those below `floor` leave."""
    corners, scores = boxes[candidates].T, scores[candidates]
    while candidates.size:
        best = scores.argmax()
        yield scores.item(best), candidates.item(best)
        scores = scores * decay(_iou(corners[:, best], corners))
        stay = scores >= floor
        stay[best] = False
        corners, scores, candidates = corners.compress(stay, axis=1), scores[stay], candidates[stay]


def best_of(classes: Iterable[Survivors], limit: int | None) -> tuple[Array, Array, Array]:
    """The scores, indexes and class numbers of the `limit` best survivors of all classes, best first."""
    labelled = (zip(survivors, itertools.repeat(label)) for label, survivors in enumerate(classes))
    merged = heapq.merge(*labelled, key=lambda item: -item[0][0])
    best = [(*survivor, label) for survivor, label in itertools.islice(merged, limit)]
    scores, indexes, labels = np.array(best).reshape(-1, 3).T
    return scores.astype(np.float32), indexes.astype(np.intp), labels.astype(np.intp)


def _iou(a: Array, b: Array) -> Array:
    """Intersection over union, of corners along the first axis. Empty boxes overlap nothing."""
    width = np.maximum(np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]), 0)
    height = np.maximum(np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]), 0)
    shared = width * height
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return np.asarray(shared / np.maximum(union, 1e-30))
