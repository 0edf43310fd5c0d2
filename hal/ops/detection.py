"""Operators that turn a detector's scores and deltas into boxes."""

from collections.abc import Callable
from itertools import islice, pairwise

import numpy as np

from nnhal.hal.enums import OperationType
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.boxes import (
    BOX_TYPES,
    best_of,
    check_batch_indexes,
    check_corners,
    check_pixel_quantization,
    decode,
    hard_survivors,
    ranked,
    refine,
    soft_survivors,
)
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import quantization_of, require_positive, require_shape
from nnhal.hal.ops.signature import F16, F32, FLOAT16, FLOAT32, FLOATS, Q16_SYMM, Signature
from nnhal.hal.tensor import Array, Shape

_HARD, _LINEAR, _GAUSSIAN = range(3)


def _transform_shape(boxes: Value, deltas: Value, batch_indexes: Value, image_sizes: Value) -> Shape:
    count, columns = deltas.dims
    require(columns % 4 == 0, f"deltas must have four columns for each class, got {deltas.info}")
    require_shape("boxes", boxes, count, 4)
    require_shape("batch_indexes", batch_indexes, count)
    require_shape("image_sizes", image_sizes, image_sizes.dims[0], 2)
    return deltas.dims


@operator(
    OperationType.AXIS_ALIGNED_BBOX_TRANSFORM,
    Signature(
        "boxes: B[2], deltas: T[2], batch_indexes: TENSOR_INT32[1], image_sizes: B[2] -> B",
        T=BOX_TYPES["T"],
        B=BOX_TYPES["B"],
    ),
    shape=_transform_shape,
    check=check_pixel_quantization,
    quantization=quantization_of("boxes"),
    real=True,
)
def axis_aligned_bbox_transform(
    boxes: Array, deltas: Array, batch_indexes: Array, image_sizes: Array
) -> Array:
    check_corners("boxes", boxes)
    check_batch_indexes(batch_indexes, len(image_sizes))
    by_class = deltas.reshape(len(deltas), deltas.shape[1] // 4, 4)
    return refine(boxes[:, None], by_class, image_sizes[batch_indexes, None]).reshape(deltas.shape)


def _nms_shapes(scores: Value, boxes: Value, batch_indexes: Value, kernel: int, sigma: float) -> list[Shape]:
    count, classes = scores.dims
    require(classes > 1, f"scores must have a class besides the background, got {scores.info}")
    require_shape("boxes", boxes, count, 4 * classes)
    require_shape("batch_indexes", batch_indexes, count)
    require(
        _HARD <= kernel <= _GAUSSIAN, f"kernel must be 0 (hard), 1 (linear) or 2 (gaussian), got {kernel}"
    )
    if kernel == _GAUSSIAN:
        require_positive(sigma=sigma)
    return [(None,), (None, 4), (None,), (None,)]


@operator(
    OperationType.BOX_WITH_NMS_LIMIT,
    Signature(
        """scores: T[2], boxes: B[2], batch_indexes: TENSOR_INT32[1], score_threshold: S = 0.05,
        max_detections: int = -1, kernel: int = 0, iou_threshold: S = 0.5, sigma: S = 0.5,
        nms_score_threshold: S = 0.001
        -> scores: T, boxes: B, classes: TENSOR_INT32, batch_indexes: TENSOR_INT32""",
        **BOX_TYPES,
    ),
    shape=_nms_shapes,
    check=check_pixel_quantization,
    quantization=quantization_of("scores"),
    real=True,
)
def box_with_nms_limit(
    scores: Array,
    boxes: Array,
    batch_indexes: Array,
    score_threshold: float,
    max_detections: int,
    kernel: int,
    iou_threshold: float,
    sigma: float,
    nms_score_threshold: float,
) -> list[Array]:
    decays: dict[int, Callable[[Array], Array]] = {
        _HARD: lambda iou: iou < iou_threshold,
        _LINEAR: lambda iou: np.where(iou < iou_threshold, 1, 1 - iou),
        _GAUSSIAN: lambda iou: np.exp(-iou * iou / sigma),
    }
    boxes = boxes.reshape(*scores.shape, 4)[:, 1:]
    scores = scores[:, 1:]
    passes = scores > score_threshold
    check_corners("boxes", boxes[passes])

    def suppress(first: int, end: int) -> tuple[Array, Array, Array]:
        labels = np.flatnonzero(passes[first:end].any(axis=0))
        classes = (
            soft_survivors(
                boxes[:, label],
                scores[:, label],
                first + np.flatnonzero(passes[first:end, label]),
                decays[kernel],
                nms_score_threshold,
            )
            for label in labels
        )
        kept, rows, which = best_of(classes, None if max_detections < 0 else max_detections)
        order = np.lexsort((-kept, which))
        return kept[order], rows[order], labels[which[order]]

    edges = [0, *np.flatnonzero(np.diff(batch_indexes)) + 1, len(scores)]
    images = [suppress(first, end) for first, end in pairwise(edges)]
    kept, rows, labels = map(np.concatenate, zip(*images, strict=True))
    return [kept, boxes[rows, labels], labels + 1, batch_indexes[rows]]


def _proposal_shapes(scores: Value, deltas: Value, anchors: Value, image_sizes: Value) -> list[Shape]:
    batches, height, width, count = scores.dims
    require_shape("deltas", deltas, batches, height, width, 4 * count)
    require_shape("anchors", anchors, count, 4)
    require_shape("image_sizes", image_sizes, batches, 2)
    return [(None,), (None, 4), (None,)]


@operator(
    OperationType.GENERATE_PROPOSALS,
    Signature(
        """scores: T[nhwc], deltas: T[nhwc], anchors: A[2], image_sizes: B[2], height_stride: S,
        width_stride: S, pre_nms_limit: int = -1, post_nms_limit: int = -1, iou_threshold: S = 0.7,
        min_size: S = 0.0, nchw: bool = False -> scores: T, boxes: B, batch_indexes: TENSOR_INT32""",
        A=(F32, F16, Q16_SYMM, Q16_SYMM),
        **BOX_TYPES,
    ),
    shape=_proposal_shapes,
    check=check_pixel_quantization,
    quantization=quantization_of("scores"),
    real=True,
)
def generate_proposals(
    scores: Array,
    deltas: Array,
    anchors: Array,
    image_sizes: Array,
    height_stride: float,
    width_stride: float,
    pre_nms_limit: int,
    post_nms_limit: int,
    iou_threshold: float,
    min_size: float,
) -> list[Array]:
    check_corners("anchors", anchors)
    strides = np.array([width_stride, height_stride] * 2, np.float32)
    found: list[tuple[Array, Array, Array]] = [(np.empty(0), np.empty((0, 4)), np.empty(0))]
    for batch, image_size in enumerate(image_sizes):
        flat = scores[batch].ravel()
        chosen = ranked(flat, np.flatnonzero(~np.isnan(flat)))[: pre_nms_limit if pre_nms_limit > 0 else None]
        y, x, anchor = np.unravel_index(chosen, scores.shape[1:])
        placed = (anchors.T.take(anchor, axis=1) + np.array([x, y, x, y], np.float32) * strides[:, None]).T
        boxes = refine(placed, deltas[batch].reshape(-1, 4).take(chosen, axis=0), image_size)
        low, high = np.ascontiguousarray(boxes.T).reshape(2, 2, -1)  # numpy is slow along an axis of two
        sizes = high - low
        usable = ((sizes > min_size) & (low + sizes / 2 < image_size[::-1, None])).all(axis=0)
        survivors = hard_survivors(boxes, flat[chosen], np.flatnonzero(usable), iou_threshold)
        kept, indexes, _ = best_of([survivors], post_nms_limit if post_nms_limit > 0 else None)
        found.append((kept, boxes[indexes], np.full(len(kept), batch)))
    return [np.concatenate(column) for column in zip(*found, strict=True)]


def _postprocessing_shapes(
    scores: Value,
    deltas: Value,
    anchors: Value,
    scale_y: float,
    scale_x: float,
    scale_h: float,
    scale_w: float,
    regular_nms: bool,
    max_detections: int,
    max_classes_per_detection: int,
    max_detections_per_class: int,
    score_threshold: float,
    iou_threshold: float,
) -> list[Shape]:
    batches, count, classes = scores.dims
    require(classes > 1, f"scores must have a class besides the background, got {scores.info}")
    require_shape("deltas", deltas, batches, count, max(4, deltas.dims[2]))
    require_shape("anchors", anchors, count, 4)
    require_positive(
        scale_y=scale_y, scale_x=scale_x, scale_h=scale_h, scale_w=scale_w, max_detections=max_detections
    )
    require(
        score_threshold >= 0 and iou_threshold >= 0,
        f"the thresholds may not be negative, got {score_threshold} and {iou_threshold}",
    )
    if regular_nms:
        require_positive(max_detections_per_class=max_detections_per_class)
    else:
        require_positive(max_classes_per_detection=max_classes_per_detection)
    slots = max_detections * (1 if regular_nms else max_classes_per_detection)
    return [(batches, slots), (batches, slots, 4), (batches, slots), (batches,)]


@operator(
    OperationType.DETECTION_POSTPROCESSING,
    Signature(
        """scores: T[3], deltas: T[3], anchors: T[2], scale_y: S = 10.0, scale_x: S = 10.0, scale_h: S = 5.0,
        scale_w: S = 5.0, regular_nms: bool = False, max_detections: int = 10,
        max_classes_per_detection: int = 1, max_detections_per_class: int = 100, score_threshold: S = 0.0,
        iou_threshold: S = 0.5, background_label: bool = False
        -> scores: T, boxes: T, classes: TENSOR_INT32, counts: TENSOR_INT32""",
        T=FLOATS,
        S=(FLOAT32, FLOAT16),
    ),
    shape=_postprocessing_shapes,
    real=True,
)
def detection_postprocessing(
    scores: Array,
    deltas: Array,
    anchors: Array,
    scale_y: float,
    scale_x: float,
    scale_h: float,
    scale_w: float,
    regular_nms: bool,
    max_detections: int,
    max_classes_per_detection: int,
    max_detections_per_class: int,
    score_threshold: float,
    iou_threshold: float,
    background_label: bool,
) -> list[Array]:
    """Here y comes before x, in anchors, deltas and boxes alike."""

    def class_by_class(boxes: Array, scores: Array) -> tuple[Array, Array]:
        passes = scores > score_threshold
        labels = np.flatnonzero(passes.any(axis=0))
        classes = (
            hard_survivors(boxes, scores[:, label], np.flatnonzero(passes[:, label]), iou_threshold)
            for label in labels
        )
        _, rows, which = best_of((islice(each, max_detections_per_class) for each in classes), max_detections)
        return rows, labels[which]

    def by_best_class(boxes: Array, scores: Array) -> tuple[Array, Array]:
        best = np.maximum.reduceat(scores, [0], axis=1)[:, 0]  # twice as fast as max on short rows
        survivors = hard_survivors(boxes, best, np.flatnonzero(best > score_threshold), iou_threshold)
        _, rows, _ = best_of([survivors], max_detections)
        labels = np.argsort(-scores[rows], kind="stable")[:, :max_classes_per_detection]
        return rows.repeat(labels.shape[1]), labels.ravel()

    scales = np.array([scale_y, scale_x, scale_h, scale_w], np.float32)
    boxes = decode(anchors[:, :2], anchors[:, 2:], deltas[..., :4] / scales)
    shape = len(scores), max_detections * (1 if regular_nms else max_classes_per_detection)
    top_scores, top_boxes = np.zeros(shape, np.float32), np.zeros((*shape, 4), np.float32)
    top_classes, counts = np.zeros(shape, np.int32), np.zeros(len(scores), np.int32)
    for batch, foreground in enumerate(scores[..., 1:]):
        rows, labels = (class_by_class if regular_nms else by_best_class)(boxes[batch], foreground)
        counts[batch] = count = len(rows)
        top_scores[batch, :count] = foreground[rows, labels]
        top_boxes[batch, :count] = boxes[batch, rows]
        top_classes[batch, :count] = labels + background_label
    return [top_scores, top_boxes, top_classes, counts]
