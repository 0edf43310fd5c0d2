"""Small cases whose results follow from each operation's definition: (operator, arguments, outputs).

The recurrent, detection and sampling families, and IF and WHILE, have files of their own.
"""

from math import e, inf, log, pi, sqrt

from tests.hal.ops.harness import bools, floats, image, ints, s8, u8

SAME, VALID = 1, 2
RELU, RELU1, RELU6 = 1, 2, 3
RAMP = floats([-7, -0.5, 0, 0.5, 7])
PAIR = {"x": floats([[1], [2]]), "y": floats([1, 2, 3])}
TRUTHS = {"x": bools([0, 0, 1, 1]), "y": bools([0, 1, 0, 1])}
MATRIX = floats([[1, 2, 3], [4, 5, 6]])
SQUARE = image([[1, 2], [3, 4]])
NINE = image([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
TWO_CHANNELS = floats([[[[1, 10], [2, 20]]]])
# Each tap shows as one decimal digit of the result.
DIGITS = {"x": NINE, "filter": image([[1000, 100], [10, 1]]), "bias": floats([0])}
STAMP = {"x": image([[1, 2]]), "filter": image([[1, 10, 100]]), "bias": floats([0])}
WINDOW = {"filter_w": 2, "filter_h": 2}
FLAGS = bools([[1, 0], [1, 1]])

ELEMENTWISE = [
    ("ADD", PAIR, floats([[2, 3, 4], [3, 4, 5]])),
    ("ADD", {"x": RAMP, "y": floats([1]), "fused": RELU6}, floats([0, 0.5, 1, 1.5, 6])),
    ("ADD", {"x": u8([12, 255], 0.5, 10), "y": u8([8, 255], 0.25)}, u8([8, 191], 1, 5)),
    ("SUB", PAIR | {"fused": RELU1}, floats([[0, -1, -1], [1, 0, -1]])),
    ("SUB", {"x": ints([2**30 + 1]), "y": ints([2])}, ints([2**30 - 1])),
    ("MUL", PAIR, floats([[1, 2, 3], [2, 4, 6]])),
    ("MUL", {"x": s8([-4, 100], 0.5), "y": s8([6, 100], 0.5)}, s8([-6, 127], 1)),
    ("DIV", {"x": floats([1, -3, 1]), "y": floats([4, 2, 0])}, floats([0.25, -1.5, inf])),
    ("DIV", {"x": ints([5, -5, 7, -(2**31)]), "y": ints([2, 2, 0, -1])}, ints([2, -3, 0, -(2**31)])),
    ("POW", PAIR, floats([[1, 1, 1], [2, 4, 8]])),
    ("MAXIMUM", PAIR, floats([[1, 2, 3], [2, 2, 3]])),
    ("MINIMUM", PAIR, floats([[1, 1, 1], [1, 2, 2]])),
    ("MAXIMUM", {"x": u8([10, 10], 1), "y": u8([12, 40], 0.5)}, u8([5, 10], 2)),
    ("EQUAL", PAIR, bools([[1, 0, 0], [0, 1, 0]])),
    ("EQUAL", {"x": u8([2, 2], 1), "y": u8([2, 5], 0.5, 1)}, bools([0, 1])),
    ("NOT_EQUAL", PAIR, bools([[0, 1, 1], [1, 0, 1]])),
    ("LESS", PAIR, bools([[0, 1, 1], [0, 0, 1]])),
    ("LESS", {"x": ints([2**24]), "y": ints([2**24 + 1])}, bools([1])),
    ("LESS_EQUAL", PAIR, bools([[1, 1, 1], [0, 1, 1]])),
    ("GREATER", PAIR, bools([[0, 0, 0], [1, 0, 0]])),
    ("GREATER", TRUTHS, bools([0, 0, 1, 0])),
    ("GREATER_EQUAL", PAIR, bools([[1, 0, 0], [1, 1, 0]])),
    ("LOGICAL_AND", TRUTHS, bools([0, 0, 0, 1])),
    ("LOGICAL_OR", TRUTHS, bools([0, 1, 1, 1])),
    ("LOGICAL_NOT", {"x": bools([0, 1])}, bools([1, 0])),
    ("PRELU", {"x": floats([[-2], [2]]), "alpha": floats([0.5, 3])}, floats([[-1, -6], [2, 2]])),
    ("SELECT", {"condition": bools([1, 0]), "x": floats([1, 2]), "y": floats([3, 4])}, floats([1, 4])),
    ("SELECT", {"condition": bools([1, 0]), "x": u8([8, 8], 1), "y": u8([8, 8], 4)}, u8([4, 16], 2)),
    ("RELU", {"x": RAMP}, floats([0, 0, 0, 0.5, 7])),
    ("RELU1", {"x": RAMP}, floats([-1, -0.5, 0, 0.5, 1])),
    ("RELU6", {"x": RAMP}, floats([0, 0, 0, 0.5, 6])),
    ("RELU6", {"x": u8([0, 104, 200], 0.5, 100)}, u8([100, 104, 112], 0.5, 100)),
    ("LOGISTIC", {"x": floats([-200, 0, log(3), 200])}, floats([0, 0.5, 0.75, 1])),
    ("LOGISTIC", {"x": s8([-100, 0, 100], 1)}, s8([-128, 0, 127], 1 / 256, -128)),
    ("TANH", {"x": floats([0, log(2), -50])}, floats([0, 0.6, -1])),
    ("TANH", {"x": u8([0, 50, 100], 1, 50)}, u8([0, 128, 255], 1 / 128, 128)),
    ("HARD_SWISH", {"x": floats([-4, -1.5, 1.5, 4])}, floats([0, -0.375, 1.125, 4])),
    ("ELU", {"x": floats([-log(2), 0, 3]), "alpha": 4}, floats([-2, 0, 3])),
    ("RSQRT", {"x": floats([4, 0.25])}, floats([0.5, 2])),
    ("RSQRT", {"x": floats([0, inf])}, floats([inf, 0])),
    ("RSQRT", {"x": u8([0, 1, 16], 0.25)}, u8([255, 200, 50], 0.01)),
    ("SQRT", {"x": floats([0, 9])}, floats([0, 3])),
    ("EXP", {"x": floats([0, 1])}, floats([1, e])),
    ("LOG", {"x": floats([1, e, 0])}, floats([0, 1, -inf])),
    ("SIN", {"x": floats([0, pi / 6, -pi / 2])}, floats([0, 0.5, -1])),
    ("FLOOR", {"x": RAMP}, floats([-7, -1, 0, 0, 7])),
    ("ABS", {"x": RAMP}, floats([7, 0.5, 0, 0.5, 7])),
    ("NEG", {"x": ints([-3, 4])}, ints([3, -4])),
    ("QUANTIZE", {"x": floats([-99, -1.25, 0.25, 1.25, 999])}, u8([0, 7, 11, 13, 255], 0.5, 10)),
    ("DEQUANTIZE", {"x": s8([-128, 2], 0.5, -2)}, floats([-63, 2])),
    ("DEQUANTIZE", {"x": s8([[2, 2], [-4, 4]], (0.5, 3), axis=1)}, floats([[1, 6], [-2, 12]])),
    ("CAST", {"x": floats([-1.9, 1.9, 1e20, -1e20])}, ints([-1, 1, 2**31 - 1, -(2**31)])),
    ("CAST", {"x": ints([-5, 7, 300])}, u8([0, 7, 255], 4, 100)),
    ("CAST", {"x": u8([200], 0.5, 9)}, floats([200])),
]

WEIGHTED = [
    ("CONV_2D", DIGITS, image([[1245, 2356], [4578, 5689]])),
    (
        "CONV_2D",
        DIGITS | {"padding": SAME, "stride_w": 2, "stride_h": 2},
        image([[1245, 3060], [7800, 9000]]),
    ),
    ("CONV_2D", DIGITS | {"pad_left": 1, "stride_h": 2}, image([[104, 1245, 2356]])),
    ("CONV_2D", DIGITS | {"padding": VALID, "dilation_w": 2}, image([[1346], [4679]])),
    (
        "CONV_2D",
        {
            "x": s8([[[[3, 5]]]], 0.5, 1),
            "filter": s8([[[[1, 1]]], [[[2, -3]]]], (1, 2), axis=0),
            "bias": ints([4, 1]),
        },
        s8([[[[5, -7]]]], 1),
    ),
    (
        "DEPTHWISE_CONV_2D",
        {
            "x": TWO_CHANNELS,
            "filter": floats([[[[1, 2, 3, 4], [1, 0, 0, -1]]]]),
            "bias": floats([0, 0, 0, 100]),
            "multiplier": 2,
        },
        floats([[[[3, 2, 30, 120]]]]),
    ),
    (
        "GROUPED_CONV_2D",
        {
            "x": TWO_CHANNELS,
            "filter": floats([[[[1], [1]]], [[[2], [3]]]]),
            "bias": floats([1, 0]),
            "groups": 2,
        },
        floats([[[[4, 80]]]]),
    ),
    ("TRANSPOSE_CONV_2D", STAMP | {"stride_w": 2}, image([[1, 10, 102, 20, 200]])),
    ("TRANSPOSE_CONV_2D", STAMP | {"pad_left": 1, "pad_right": -1}, image([[12, 120, 200, 0]])),
    (
        "TRANSPOSE_CONV_2D",
        STAMP | {"output_shape": [1, 1, 4, 1], "padding": SAME, "stride_w": 2},
        image([[1, 10, 102, 20]]),
    ),
    (
        "FULLY_CONNECTED",
        {
            "x": floats([[1, 2, 3, 4]]),
            "weights": floats([[1, 10], [-1, 0]]),
            "bias": floats([0, 2]),
            "fused": RELU,
        },
        floats([[21, 1], [43, 0]]),
    ),
    (
        "FULLY_CONNECTED",
        {"x": u8([[12, 14]], 0.5, 10), "weights": u8([[3, 5]], 2, 1), "bias": ints([6], 1)},
        u8([[16]], 2, 3),
    ),
    ("BATCH_MATMUL", {"x": MATRIX, "y": MATRIX, "adj_y": True}, floats([[14, 32], [32, 77]])),
    (
        "BATCH_MATMUL",
        {"x": ints([[[1], [2]], [[3], [4]]]), "y": ints([[[10], [1]]]), "adj_x": True},
        ints([[[12]], [[34]]]),
    ),
    ("BATCH_MATMUL", {"x": ints([[2**27 + 1, 1]]), "y": ints([[3], [2]])}, ints([[3 * 2**27 + 5]])),
]

IMAGES = [
    ("MAX_POOL_2D", WINDOW | {"x": -NINE, "pad_left": 1, "stride_h": 2}, image([[-1, -1, -2]])),
    ("MAX_POOL_2D", WINDOW | {"x": NINE, "fused": RELU6}, image([[5, 6], [6, 6]])),
    (
        "AVERAGE_POOL_2D",
        WINDOW | {"x": NINE, "padding": SAME, "stride_w": 2, "stride_h": 2},
        image([[3, 4.5], [7.5, 9]]),
    ),
    (
        "AVERAGE_POOL_2D",
        {
            "x": image([[60], [0], [0], [0], [120]]),
            "padding": SAME,
            "stride_h": 2,
            "filter_h": 8,
            "filter_w": 1,
        },
        image([[36], [36], [30]]),
    ),
    ("L2_POOL_2D", {"x": image([[1, 7]]), "padding": SAME} | WINDOW, image([[5, 7]])),
    ("RESIZE_BILINEAR", {"x": image([[0, 8]]), "width": 4, "height": 1}, image([[0, 4, 8, 8]])),
    (
        "RESIZE_BILINEAR",
        {"x": image([[0, 8]]), "scale_w": 2.25, "scale_h": 1, "half_pixel": True},
        image([[0, 2, 6, 8]]),
    ),
    (
        "RESIZE_BILINEAR",
        {"x": SQUARE, "width": 1, "height": 3, "align_corners": True},
        image([[1], [2], [3]]),
    ),
    ("RESIZE_NEAREST_NEIGHBOR", {"x": SQUARE, "width": 3, "height": 1}, image([[1, 1, 2]])),
    (
        "RESIZE_NEAREST_NEIGHBOR",
        {"x": SQUARE, "width": 3, "height": 1, "half_pixel": True},
        image([[3, 4, 4]]),
    ),
    (
        "RESIZE_NEAREST_NEIGHBOR",
        {"x": SQUARE, "width": 3, "height": 1, "align_corners": True},
        image([[1, 2, 2]]),
    ),
    (
        "DEPTH_TO_SPACE",
        {"x": floats([[[range(8)]]]), "block": 2},
        floats([[[[0, 1], [2, 3]], [[4, 5], [6, 7]]]]),
    ),
    (
        "SPACE_TO_DEPTH",
        {"x": image([[1, 2, 3, 4], [5, 6, 7, 8]]), "block": 2},
        floats([[[[1, 2, 5, 6], [3, 4, 7, 8]]]]),
    ),
    (
        "BATCH_TO_SPACE_ND",
        {"x": floats([[[[1]]], [[[2]]], [[[3]]], [[[4]]]]), "block": [1, 2]},
        floats([[[[1], [3]]], [[[2], [4]]]]),
    ),
    (
        "SPACE_TO_BATCH_ND",
        {"x": u8([[[[1], [2], [3]]]], 1, 9), "block": [1, 2], "paddings": [[0, 0], [1, 0]]},
        u8([[[[9], [2]]], [[[1], [3]]]], 1, 9),
    ),
    (
        "INSTANCE_NORMALIZATION",
        {"x": image([[1, 7]]), "gamma": 10, "beta": 1, "epsilon": 16},
        image([[-5, 7]]),
    ),
]

STATISTICS = [
    ("SOFTMAX", {"x": floats([[0, log(3) / 2], [500, 500]]), "beta": 2}, floats([[0.25, 0.75], [0.5, 0.5]])),
    ("SOFTMAX", {"x": u8([[9, 0], [9, 99]], 1), "axis": 0}, u8([[128, 0], [128, 255]], 1 / 256)),
    ("LOG_SOFTMAX", {"x": floats([[0], [log(3)]]), "axis": 0}, floats([[log(0.25)], [log(0.75)]])),
    ("L2_NORMALIZATION", {"x": floats([[3, -4], [0, 0]])}, floats([[0.6, -0.8], [0, 0]])),
    ("L2_NORMALIZATION", {"x": s8([[0, -5], [5, 0]], 1), "axis": 0}, s8([[0, -128], [127, 0]], 1 / 128)),
    (
        "LOCAL_RESPONSE_NORMALIZATION",
        {"x": floats([1, 2, 3]), "radius": 1, "bias": 6, "alpha": 2},
        floats([1 / 4, 2 / sqrt(34), 3 / sqrt(32)]),
    ),
    ("MEAN", {"x": MATRIX, "axes": [-1, 1], "keep_dims": 1}, floats([[2], [5]])),
    ("MEAN", {"x": MATRIX, "axes": [0, 1], "keep_dims": -1}, floats([3.5])),
    ("REDUCE_SUM", {"x": MATRIX, "axes": [0]}, floats([5, 7, 9])),
    ("REDUCE_PROD", {"x": MATRIX, "axes": [1]}, floats([6, 120])),
    ("REDUCE_MAX", {"x": -MATRIX, "axes": [0, 1], "keep_dims": True}, floats([[-1]])),
    ("REDUCE_MIN", {"x": s8([[5, -7], [9, 8]], 0.5, 3), "axes": [1]}, s8([-7, 8], 0.5, 3)),
    ("REDUCE_ALL", {"x": FLAGS, "axes": [1]}, bools([0, 1])),
    ("REDUCE_ANY", {"x": ~FLAGS, "axes": [0]}, bools([0, 1])),
    ("ARGMAX", {"x": floats([1, 9, 9]), "axis": 0}, ints([1])),
    ("ARGMIN", {"x": ints([[2, 1], [2, 0]]), "axis": 0}, ints([0, 1])),
    (
        "TOPK_V2",
        {"x": floats([0.0, -2, 5, -0.0, 5, -1]), "k": 5},
        [floats([5, 5, 0, 0, -1]), ints([4, 2, 3, 0, 5])],
    ),
]

MOVES = [
    ("RESHAPE", {"x": MATRIX, "shape": [3, -1]}, floats([[1, 2], [3, 4], [5, 6]])),
    ("SQUEEZE", {"x": SQUARE, "axes": [0, -4]}, floats([[[1], [2]], [[3], [4]]])),
    ("SQUEEZE", {"x": image([[7]]), "axes": None}, floats([7])),
    ("EXPAND_DIMS", {"x": ints([1, 2]), "axis": -1}, ints([[1], [2]])),
    ("TRANSPOSE", {"x": MATRIX, "perm": None}, floats([[1, 4], [2, 5], [3, 6]])),
    (
        "TRANSPOSE",
        {"x": floats([[[1, 2, 3], [4, 5, 6]]]), "perm": [1, 2, 0]},
        floats([[[1], [2], [3]], [[4], [5], [6]]]),
    ),
    ("REVERSE", {"x": MATRIX, "axis": [1]}, floats([[3, 2, 1], [6, 5, 4]])),
    ("CHANNEL_SHUFFLE", {"x": floats(range(6)), "groups": 2}, floats([0, 3, 1, 4, 2, 5])),
    ("TILE", {"x": ints([[1, 2]]), "multiples": [2, 2]}, ints([[1, 2, 1, 2], [1, 2, 1, 2]])),
    ("FILL", {"shape": ints([1, 2]), "value": 2.5}, floats([[2.5, 2.5]])),
    ("RANK", {"x": NINE}, ints(4)),
    (
        "CONCATENATION",
        {"tensors": [MATRIX, floats([[7], [8]])], "axis": 1},
        floats([[1, 2, 3, 7], [4, 5, 6, 8]]),
    ),
    ("CONCATENATION", {"tensors": [u8([6], 1), u8([6], 4, 1)], "axis": 0}, u8([6, 20], 1)),
    ("PACK", {"axis": 1, "tensors": [ints([1, 2]), ints([3, 4])]}, ints([[1, 3], [2, 4]])),
    ("SPLIT", {"x": MATRIX, "axis": 0, "count": 2}, [floats([[1, 2, 3]]), floats([[4, 5, 6]])]),
    ("SLICE", {"x": MATRIX, "begin": [1, 1], "size": [1, -1]}, floats([[5, 6]])),
    (
        "STRIDED_SLICE",
        {"x": MATRIX, "begin": [1, 99], "end": [2, 1], "strides": [1, -2], "end_mask": 2, "shrink_mask": 1},
        floats([6, 4]),
    ),
    ("GATHER", {"x": MATRIX, "axis": 1, "indices": ints([[2, 0]])}, floats([[[3, 1]], [[6, 4]]])),
    ("EMBEDDING_LOOKUP", {"indices": ints([1, 1]), "table": MATRIX}, floats([[4, 5, 6], [4, 5, 6]])),
    (
        "HASHTABLE_LOOKUP",
        {"lookups": ints([9, 0, -4, 50]), "keys": ints([-4, 9]), "values": u8([5, 6], 1, 3)},
        [u8([6, 0, 5, 0], 1, 3), u8([1, 0, 1, 0], 1)],
    ),
    ("PAD", {"x": s8([1, 2], 1, -5), "paddings": [[1, 2]]}, s8([-5, 1, 2, -5, -5], 1, -5)),
    (
        "PAD_V2",
        {"x": floats([[1]]), "paddings": [[0, 1], [1, 0]], "value": 9.5},
        floats([[9.5, 1], [9.5, 9.5]]),
    ),
    ("PAD_V2", {"x": u8([1], 0.5, 3), "paddings": [[1, 0]], "value": 200}, u8([200, 1], 0.5, 3)),
    ("MIRROR_PAD", {"x": ints([1, 2, 3]), "paddings": [[2, 1]]}, ints([3, 2, 1, 2, 3, 2])),
    ("MIRROR_PAD", {"x": ints([1, 2]), "paddings": [[2, 1]], "mode": 1}, ints([2, 1, 1, 2, 2])),
]

CASES = [*ELEMENTWISE, *WEIGHTED, *IMAGES, *STATISTICS, *MOVES]
