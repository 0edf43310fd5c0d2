from math import exp, log

import numpy as np
import pytest

from nnhal.hal import Quantization
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.boxes import hard_survivors, soft_survivors
from tests.hal.ops.forms import assert_close, check, refused
from tests.hal.ops.harness import floats, ints, run, u8

# The first two overlap with an IoU of 0.6, and the third stands alone.
A, B, C = [0, 0, 4, 4], [1, 0, 5, 4], [10, 10, 12, 12]
NMS = {
    "scores": floats([[1, 0.8, 0], [1, 0.9, 0], [1, 0.5, 0.7]]),
    "boxes": floats([A * 3, B * 3, C * 3]),
    "batch_indexes": ints([0, 0, 0]),
}
TRANSFORM = {
    "boxes": floats([[2, 2, 6, 4]]),
    "deltas": floats([[0.5, -1, 0, 0, 0, 0, log(3), log(2)]]),
    "batch_indexes": ints([1]),
    "image_sizes": floats([[1, 1], [20, 9]]),
}
PROPOSALS = {
    "scores": floats([0.1, 0.9, 0.8, 0.2]).reshape(1, 1, 4, 1),
    "deltas": np.zeros((1, 1, 4, 4), np.float32),
    "anchors": floats([A]),
    "image_sizes": floats([[10, 6.5]]),
    "height_stride": 8.0,
    "width_stride": 1.0,
    "iou_threshold": 0.5,
}
DETECTIONS = {
    "scores": NMS["scores"][None],
    "deltas": floats([[[0, 0, 0, 0, 9], [2.5, 0, 0, 0, 9], [0, 0, 5 * log(2), 5 * log(2), 9]]]),
    "anchors": floats([[2, 2, 4, 4], [2, 2, 4, 4], [11, 11, 1, 1]]),
    "max_detections": 4,
}


def test_bbox_transform_moves_scales_and_clips():
    check("AXIS_ALIGNED_BBOX_TRANSFORM", TRANSFORM, [[4, 0, 8, 2, 0, 1, 9, 5]])


@pytest.mark.parametrize(
    ("change", "scores", "boxes", "classes"),
    [
        ({}, [0.9, 0.5, 0.7], [B, C, C], [1, 1, 2]),
        ({"max_detections": 2}, [0.9, 0.7], [B, C], [1, 2]),
        ({"iou_threshold": 0.7, "score_threshold": 0.75}, [0.9, 0.8], [B, A], [1, 1]),
        ({"kernel": 1}, [0.9, 0.5, 0.32, 0.7], [B, C, A, C], [1, 1, 1, 2]),
        ({"kernel": 2, "sigma": 0.36}, [0.9, 0.5, 0.8 * exp(-1), 0.7], [B, C, A, C], [1, 1, 1, 2]),
        ({"score_threshold": 0.95}, [], np.empty((0, 4)), []),
    ],
)
def test_box_with_nms_limit(change, scores, boxes, classes):
    check("BOX_WITH_NMS_LIMIT", NMS | change, scores, boxes, classes, [0] * len(scores))


def test_each_image_has_its_own_suppression_and_limit():
    arguments = NMS | {"batch_indexes": ints([3, 7, 7]), "max_detections": 1}
    check("BOX_WITH_NMS_LIMIT", arguments, [0.8, 0.9], [A, B], [1, 1], [3, 7])


def test_quantized_boxes_count_in_eighths():
    def arguments(scale):
        boxes = Value.constant((NMS["boxes"] * 8).astype(np.uint16), Quantization(scale))
        return NMS | {"scores": u8([[9, 8, 0], [9, 9, 0], [9, 5, 7]], 0.1), "boxes": boxes}

    expected = [9, 5, 7], np.multiply([B, C, C], 8), [1, 1, 2], [0, 0, 0]
    assert_close(run("BOX_WITH_NMS_LIMIT", arguments(0.125)), expected)
    refused("BOX_WITH_NMS_LIMIT", arguments(0.25), "boxes must have .*0.125")


@pytest.mark.parametrize(
    ("change", "scores", "boxes"),
    [
        ({}, [0.9, 0.2], [B, [3, 0, 6.5, 4]]),
        ({"pre_nms_limit": 2}, [0.9], [B]),
        ({"post_nms_limit": 1}, [0.9], [B]),
        ({"min_size": 3.75}, [0.9], [B]),
        ({"min_size": 4.0}, [], np.empty((0, 4))),
    ],
)
def test_generate_proposals(change, scores, boxes):
    check("GENERATE_PROPOSALS", PROPOSALS | change, scores, boxes, [0] * len(scores))
    planar = {name: PROPOSALS[name].transpose(0, 3, 1, 2) for name in ("scores", "deltas")} | {"nchw": True}
    check("GENERATE_PROPOSALS", PROPOSALS | change | planar, scores, boxes, [0] * len(scores))


@pytest.mark.parametrize(
    ("change", "scores", "boxes", "classes"),
    [
        ({}, [0.9, 0.7], [B, C], [0, 1]),
        (
            {"max_detections": 2, "max_classes_per_detection": 2},
            [0.9, 0, 0.7, 0.5],
            [B, B, C, C],
            [0, 1, 1, 0],
        ),
        ({"regular_nms": True, "background_label": True}, [0.9, 0.7, 0.5], [B, C, C], [1, 2, 1]),
        ({"regular_nms": True, "max_detections_per_class": 1}, [0.9, 0.7], [B, C], [0, 1]),
        ({"score_threshold": 1.0}, [], [], []),
    ],
)
def test_detection_postprocessing_pads_with_zeros(change, scores, boxes, classes):
    zeros = [0] * (4 - len(scores))
    expected = scores + zeros, boxes + [[0] * 4] * len(zeros), classes + zeros, len(scores)
    check("DETECTION_POSTPROCESSING", DETECTIONS | change, *([each] for each in expected))


@pytest.mark.parametrize("seed", range(5))
def test_suppression_in_blocks_agrees_with_one_box_at_a_time(seed):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 100, (600, 2))
    boxes = floats(np.hstack([corners, corners + random.uniform(0, 30, (600, 2))]))
    scores, candidates = floats(random.integers(1, 50, 600)), np.flatnonzero(random.random(600) < 0.9)
    one_at_a_time = list(soft_survivors(boxes, scores, candidates, lambda iou: iou < 0.3, 0.5))
    assert list(hard_survivors(boxes, scores, candidates, 0.3)) == one_at_a_time
    assert 128 < len(one_at_a_time) < len(candidates)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("AXIS_ALIGNED_BBOX_TRANSFORM", TRANSFORM | {"batch_indexes": ints([-1])}, "must be 0 to 1"),
        ("AXIS_ALIGNED_BBOX_TRANSFORM", TRANSFORM | {"boxes": floats([[2, 0, 1, 1]])}, "x1 <= x2"),
        ("BOX_WITH_NMS_LIMIT", NMS | {"kernel": 3}, "kernel must be"),
        ("BOX_WITH_NMS_LIMIT", NMS | {"kernel": 2, "sigma": 0.0}, "sigma must be positive"),
        ("BOX_WITH_NMS_LIMIT", NMS | {"boxes": floats([A, B, C])}, r"boxes must have shape \[3, 12\]"),
        ("GENERATE_PROPOSALS", PROPOSALS | {"anchors": floats([A, B])}, "anchors must have shape"),
        ("DETECTION_POSTPROCESSING", DETECTIONS | {"max_detections": 0}, "max_detections must be positive"),
    ],
)
def test_refusals(name, arguments, message):
    refused(name, arguments, message)
