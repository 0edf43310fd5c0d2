"""Generated files, one feature each, against LiteRT run on the same bytes."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from nnhal.hal.graph.validation import resolve
from nnhal.hal.tflite.builtins import BUILTINS, CUSTOM, NEWEST_VERSIONS, NOT_RUN
from nnhal.hal.tflite.importer import import_tflite
from tests.programs import execute, fails
from tests.tflite_files import Litert, TfliteFile, assert_same, fill, sparse

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def operators_of(file):
    return [node.operator.name for node in resolve(import_tflite(bytes(file))).nodes]


def assert_as_litert(file, *inputs):
    assert_same(execute(import_tflite(bytes(file)), *inputs), Litert(file)(*inputs))


def test_codes_and_options_are_those_of_the_schema():
    assert all(getattr(schema.BuiltinOperator, name) == code for code, name in NOT_RUN.items())
    for name, builtin in BUILTINS.items():
        assert getattr(schema.BuiltinOperator, name, CUSTOM) == builtin.code
        if builtin.options_type:
            [table] = [
                key for key, number in vars(schema.BuiltinOptions).items() if number == builtin.options_type
            ]
            fields = {key.lower(): value or 0 for key, value in vars(getattr(schema, f"{table}T")()).items()}
            fields.pop("quantspec", None)
            ours = {key.replace("_", ""): value or 0 for key, value in builtin.defaults.items()}
            assert list(ours.items()) == list(fields.items()), name


def ints(numbers):
    return np.array(numbers, np.int32)


X, IMAGE = floats(2, 3), floats(1, 4, 4, 4)
WINDOW = {"table": "Conv2D", "strideW": 1, "strideH": 2}
GENERIC = "litert.builtin"
# The operator, its inputs (the first arrives with the request), its options, and what it becomes.
SINGLE = [
    ("DIV", [X, X + 9], {}, "DIV"),
    ("DIV", [ints([-5, 5]), ints([2, -2])], {}, GENERIC),
    ("TOPK_V2", [ints([1, 3, 3, 2]), ints(2)], {}, GENERIC),
    ("ADD", [X, X], {"table": "Add", "fusedActivationFunction": 3}, "ADD"),
    ("ADD", [X.astype(np.int64), np.int64([2**40])], {}, GENERIC),
    ("SUM", [X, ints([1])], {"table": "Reducer"}, "REDUCE_SUM"),
    ("SUM", [X, ints([0, 1])], {"table": "Reducer"}, GENERIC),
    ("MEAN", [IMAGE, ints([1, -2])], {"table": "Reducer", "keepDims": True}, "MEAN"),
    ("ARG_MAX", [X, ints(1)], {"table": "ArgMax", "outputType": 2}, "ARGMAX"),
    ("ARG_MIN", [X, ints(1)], {"table": "ArgMin", "outputType": 4}, GENERIC),
    ("CONV_2D", [IMAGE, floats(2, 3, 3, 4), floats(2)], WINDOW, "CONV_2D"),
    ("CONV_2D", [IMAGE, floats(2, 3, 3, 2), floats(2)], WINDOW, "GROUPED_CONV_2D"),
    ("FULLY_CONNECTED", [X, floats(4, 3)], {"table": "FullyConnected"}, "FULLY_CONNECTED"),
    ("FULLY_CONNECTED", [IMAGE, floats(5, 4)], {"table": "FullyConnected", "keepNumDims": True}, GENERIC),
    ("BATCH_MATMUL", [X, X], {"table": "BatchMatMul", "adjY": True}, "BATCH_MATMUL"),
    ("BATCH_MATMUL", [IMAGE, floats(4, 2)], {"table": "BatchMatMul"}, GENERIC),
    ("SQUEEZE", [IMAGE], {"table": "Squeeze"}, "SQUEEZE"),
    ("SQUEEZE", [IMAGE], {"table": "Squeeze", "squeezeDims": [-4]}, "SQUEEZE"),
    ("RESHAPE", [X], {"table": "Reshape", "newShape": [3, -1]}, "RESHAPE"),
    ("PADV2", [X, ints([[1, 0], [0, 2]]), np.float32(7)], {}, "PAD_V2"),
    (
        "STRIDED_SLICE",
        [X, ints([-1, 0]), ints([0, 3]), ints([1, 2])],
        {"table": "StridedSlice", "shrinkAxisMask": 1},
        GENERIC,
    ),
    (
        "STRIDED_SLICE",
        [X, ints([1, 0]), ints([2, 3]), ints([1, 2])],
        {"table": "StridedSlice", "shrinkAxisMask": 1},
        "STRIDED_SLICE",
    ),
    (
        "STRIDED_SLICE",
        [IMAGE, ints([0, 0, 1]), ints([0, 0, 3]), ints([1, 1, 1])],
        {"table": "StridedSlice", "ellipsisMask": 1, "newAxisMask": 2},
        GENERIC,
    ),
    ("GATHER", [X, ints([2, 0])], {"table": "Gather", "axis": 1}, "GATHER"),
    ("GATHER", [X, ints([[2], [0]])], {"table": "Gather", "axis": 1, "batchDims": 1}, GENERIC),
    (
        "BATCH_TO_SPACE_ND",
        [floats(4, 2, 2, 1), ints([2, 2]), ints([[0, 0], [0, 0]])],
        {},
        "BATCH_TO_SPACE_ND",
    ),
    ("BATCH_TO_SPACE_ND", [floats(4, 2, 2, 1), ints([2, 2]), ints([[1, 0], [0, 0]])], {}, GENERIC),
    ("SELECT", [X > 0, X, -X], {}, "SELECT"),
    ("SELECT_V2", [X > 0, X, np.float32(1)], {}, GENERIC),
    ("PACK", [X, X + 1], {"table": "Pack", "valuesCount": 2, "axis": 1}, "PACK"),
    ("PACK", [X, X + 1], {"table": "Pack", "valuesCount": 2, "axis": -1}, GENERIC),
    ("GELU", [X], {"table": "Gelu", "approximate": True}, GENERIC),
    ("LEAKY_RELU", [X], {"table": "LeakyRelu", "alpha": 0.1}, GENERIC),
    ("CUMSUM", [X, ints(1)], {"table": "Cumsum", "reverse": True}, GENERIC),
    ("BROADCAST_TO", [X, ints([2, 2, 3])], {}, GENERIC),
    ("BROADCAST_ARGS", [ints([2, 1]), ints([3])], {}, GENERIC),
    (
        "ONE_HOT",
        [ints([0, 2]), ints(3), np.float32(1), np.float32(0)],
        {"table": "OneHot", "axis": -1},
        GENERIC,
    ),
    ("RANGE", [ints(1), ints(9), ints(3)], {}, GENERIC),
    ("WHERE", [X > 0], {}, GENERIC),
    ("SCATTER_ND", [ints([[2], [0]]), X, ints([4, 3])], {}, GENERIC),
    (
        "SPARSE_TO_DENSE",
        [ints([[1, 1], [0, 2]]), ints([2, 3]), floats(2), np.float32(0)],
        {"table": "SparseToDense"},
        GENERIC,
    ),
    (
        "SPARSE_TO_DENSE",
        [ints([3, 1]), ints([5]), floats(2), np.float32(0)],
        {"table": "SparseToDense"},
        GENERIC,
    ),
    ("REVERSE_SEQUENCE", [X, ints([2, 3])], {"table": "ReverseSequence", "seqDim": 1}, GENERIC),
    (
        "EMBEDDING_LOOKUP_SPARSE",
        [ints([1, 0]), ints([[0, 0], [1, 0]]), ints([2, 1]), floats(2), X],
        {"table": "EmbeddingLookupSparse"},
        GENERIC,
    ),
    (
        "CONV_3D_TRANSPOSE",
        [ints([1, 2, 2, 2, 1]), floats(1, 1, 1, 1, 2), floats(1, 2, 2, 2, 2)],
        {"table": "Conv3D", "strideD": 1, "strideW": 1, "strideH": 1},
        GENERIC,
    ),
    (
        "NON_MAX_SUPPRESSION_V4",
        [floats(5, 4), floats(5), ints(3), np.float32(0.5), np.float32(0)],
        {},
        GENERIC,
    ),
    ("RFFT2D", [floats(4, 4), ints([4, 4])], {}, GENERIC),
]
RESULTS = {
    "TOPK_V2": ["int32"] * 2,
    "NON_MAX_SUPPRESSION_V4": ["int32"] * 2,
    "ARG_MAX": ["int32"],
    "ARG_MIN": ["int64"],
    "WHERE": ["int64"],
    "RFFT2D": ["complex64"],
}


@pytest.mark.parametrize(("name", "arrays", "options", "becomes"), SINGLE, ids=[each[0] for each in SINGLE])
def test_an_operator_is_the_hals_only_if_signature_and_meaning_match(name, arrays, options, becomes):
    def file_with(shapes):
        file = TfliteFile()
        inputs = [
            file.main.input(arrays[0].dtype.name, arrays[0].shape),
            *map(file.main.constant, arrays[1:]),
        ]
        dtype = "float32" if any(each.dtype == np.float32 for each in arrays) else arrays[0].dtype.name
        outputs = [
            file.main.tensor(each, shape)
            for each, shape in zip(RESULTS.get(name, [dtype]), shapes, strict=False)
        ]
        fields = dict(options)
        file.main.returns(*file.main.op(name, inputs, outputs, fields.pop("table", None), **fields))
        return file

    shapeless = file_with([(), ()])
    file = file_with([each.shape for each in Litert(shapeless)(arrays[0])])
    assert operators_of(file) == [becomes]
    assert_as_litert(file, arrays[0])
    file.model.operatorCodes[0].version = NEWEST_VERSIONS.get(name, 1)
    assert_as_litert(file, arrays[0])


def test_the_interface_is_the_files_own(prepare):
    file = TfliteFile()
    main, other = file.main, file.subgraph()
    ids, offset = main.input("int64", [-1, 2], name="ids"), main.input("int64", name="offset")
    total = main.op("ADD", [ids, offset], main.tensor("int64", [-1, 2], name="sum"))
    top = main.op("REDUCE_MAX", [total, main.constant([0, 1])], main.tensor("int64", name="top"), "Reducer")
    main.returns(top, total, ids)
    file.sign("main", main, {"b": offset, "a": ids}, {"y": total, "z": ids, "x": top})
    x = other.input("float32", [1], name="x")
    other.returns(other.op("NEG", [x], other.tensor("float32", [1], name="negated")))
    file.sign("negate", other, {"x": x}, {"y": 1})

    with prepare(file) as model:
        assert [(each.name, each.shape, each.dtype) for each in model.inputs] == [
            ("ids", (None, 2), "int64"),
            ("offset", (), "int64"),
        ]
        assert [(each.name, each.shape) for each in model.outputs] == [
            ("top", ()),
            ("sum", (None, 2)),
            ("ids", (None, 2)),
        ]
        for rows in (1, 3):
            inputs = np.arange(2 * rows).reshape(rows, 2), np.array(2**40)
            assert_same(model.run(*inputs), Litert(file)(*inputs))
    [signature] = import_tflite(bytes(file)).interface.signatures
    assert (signature.key, signature.input_names, signature.output_names) == (
        "main",
        ["a", "b"],
        ["x", "y", "z"],
    )
    assert execute(import_tflite(bytes(file), signature="negate"), np.float32([2]))[0] == -2
    with fails("INVALID_ARGUMENT", r"no signature 'other'; the file has \['main', 'negate'\]"):
        import_tflite(bytes(file), signature="other")


def test_arithmetic_on_open_shapes_stays_in_one_segment(prepare):
    file = TfliteFile()
    main = file.main
    x = main.input("float32", [-1, -1, 2])
    shape = main.op("SHAPE", [x], main.tensor("int32", [3]), "Shape", outType=2)
    span = [main.constant([number]) for number in (0, 1, 1)]
    batch = main.op("STRIDED_SLICE", [shape, *span], main.tensor("int32"), "StridedSlice", shrinkAxisMask=1)
    target = main.op("PACK", [batch, main.constant(-1)], main.tensor("int32", [2]), "Pack", valuesCount=2)
    flat = main.op("RESHAPE", [x, target], main.tensor("float32", [-1, -1]))
    main.returns(main.op("SOFTMAX", [flat], main.tensor("float32", [-1, -1]), "Softmax", beta=1.0))
    with prepare(file) as model:
        assert [each.operators for each in model.partitions if each.engine != "folded"] == [
            [GENERIC, "SOFTMAX"]
        ]
        for array in (floats(2, 3, 2), floats(1, 5, 2)):
            assert_same(model.run(array), Litert(file)(array))


def test_shapes_that_depend_on_data_are_followed(prepare):
    file = TfliteFile()
    main = file.main
    x = main.input("float32", [4])
    positive = main.op("GREATER", [x, main.constant([0], "float32")], main.tensor("bool", [4]))
    places = main.op("WHERE", [positive], main.tensor("int64", [-1, 1]))
    kept = main.op("GATHER_ND", [x, places], main.tensor("float32", [-1]))
    main.returns(main.op("NEG", [kept], main.tensor("float32", [-1])))
    with prepare(file) as model:
        for numbers in ([1, -2, 3, 0], [-1] * 4, [4, 3, 2, 1], [0, 0, 0, 0], [0, 0, 0, 5]):
            assert model.run(np.float32(numbers))[0].tolist() == [-each for each in numbers if each > 0]


def dense(weights_in, dtype="float32", **quantization):
    file = TfliteFile()
    x, weights = file.main.input(dtype, [2, 8], **quantization), weights_in(file.main)
    output = file.main.tensor(dtype, [2, 4], **quantization)
    file.main.returns(file.main.op("FULLY_CONNECTED", [x, weights, -1], output, "FullyConnected"))
    return file


def test_float16_weights():
    halves = floats(4, 8).astype(np.float16)
    file = dense(lambda main: main.op("DEQUANTIZE", [main.constant(halves)], main.tensor("float32", [4, 8])))
    assert_as_litert(file, floats(2, 8))


def test_hybrid_16_bit_and_4_bit_weights():
    codes = RNG.integers(-8, 8, (4, 8), np.int8)
    nibbles = (codes[:, ::2] & 15) | (codes[:, 1::2] << 4)
    for weights in (
        lambda main: main.constant(codes, scale=0.1),
        lambda main: main.constant(nibbles, "int4", [4, 8], scale=0.1),
    ):
        assert_as_litert(dense(weights, "int16", scale=0.01), RNG.integers(-999, 999, (2, 8), np.int16))
        assert_as_litert(dense(weights, "int8", scale=0.01), RNG.integers(-9, 9, (2, 8), np.int8))
    assert_as_litert(dense(lambda main: main.constant(codes, scale=[0.1, 0.2, 0.3, 0.4])), floats(2, 8))


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights(block):
    kept = RNG.random((4, 8 // block)) < 0.5
    matrix = (floats(4, 8 // block, block) * kept[..., None]).reshape(4, 8)

    def weights(main):
        return main.op("DENSIFY", [sparse(main, matrix, block)], main.tensor("float32", [4, 8]))

    x = floats(2, 8)
    assert_as_litert(dense(weights), x)
    assert_same(execute(import_tflite(bytes(dense(weights))), x), [x @ matrix.T])


def test_buffers_past_the_flatbuffer():
    weights = floats(4, 8)
    file = dense(lambda main: main.constant(weights))
    fill(file.model.buffers[1], data=None, offset=4096, size=weights.nbytes)
    data = bytes(file).ljust(4096, b"\0") + weights.tobytes()
    assert_as_litert(data, floats(2, 8))
    with fails("INVALID_ARGUMENT", "reach past its end"):
        import_tflite(data[:-1])


def test_an_early_file_has_narrow_codes_and_no_inner_shapes():
    file = TfliteFile()
    main = file.main
    flat = main.op(
        "RESHAPE", [main.input("float32", [2, 3])], main.tensor("float32"), "Reshape", newShape=[6]
    )
    rounded = main.op("ROUND", [flat], main.tensor("float32"))
    main.returns(main.op("TANH", [rounded], main.tensor("float32")))
    for code in file.model.operatorCodes:
        code.builtinCode = 0
    assert_as_litert(file, X)
    file.model.version = 2
    with fails("INVALID_ARGUMENT", "expected schema version 3, got 2"):
        import_tflite(bytes(file))


def test_mediapipes_transposed_convolution():
    file = TfliteFile()
    main = file.main
    inputs = [main.input("float32", IMAGE.shape), main.constant(floats(3, 2, 2, 4)), main.constant(floats(3))]
    options = list(struct.pack("<3i", 1, 2, 2))
    main.returns(
        main.op(
            "Convolution2DTransposeBias", inputs, main.tensor("float32", [1, 8, 8, 3]), customOptions=options
        )
    )
    assert operators_of(file) == ["TRANSPOSE_CONV_2D"]
    assert_as_litert(file, IMAGE)


def test_unused_detections_are_zero_and_never_an_earlier_callers(prepare):
    file = TfliteFile()
    main = file.main
    anchors = np.float32([[index, index, 0.5, 0.5] for index in range(4)])
    inputs = [main.input("float32", [1, 4, 4]), main.input("float32", [1, 4, 3]), main.constant(anchors)]
    options = {
        "max_detections": 3,
        "max_classes_per_detection": 2,
        "num_classes": 2,
        "nms_iou_threshold": 0.5,
    }
    options |= dict.fromkeys(["nms_score_threshold", "y_scale", "x_scale", "h_scale", "w_scale"], 0.5)
    outputs = [main.tensor("float32") for _ in range(4)]
    main.returns(
        *main.op(
            "TFLite_Detection_PostProcess", inputs, outputs, customOptions=list(flexbuffers.Dumps(options))
        )
    )
    boxes, scores = (
        np.zeros((1, 4, 4), np.float32),
        np.linspace(0.6, 1, 12, dtype=np.float32).reshape(1, 4, 3),
    )
    with prepare(file) as model:
        assert [each.shape for each in model.outputs] == [(1, 6, 4), (1, 6), (1, 6), (1,)]
        assert_same(model.run(boxes, scores), Litert(file)(boxes, scores))
        scores[:, 1:] = 0
        *lists, count = model.run(boxes, scores)
    assert count == 1
    assert all(each[:, :2].any() and not each[:, 2:].any() for each in lists)


def test_a_text_input_is_refused_along_with_the_rest():
    file = TfliteFile()
    main = file.main
    shape = main.op("SHAPE", [main.input("string", [1])], main.tensor("int32", [1]), "Shape", outType=2)
    main.returns(main.op("Mine", [shape], main.tensor("int32", [1])))
    with fails("INVALID_ARGUMENT", "SHAPE .*: tensor 0: string tensors are not supported; Mine"):
        import_tflite(bytes(file))


def test_everything_that_cannot_run_is_listed_at_once():
    file = TfliteFile()
    main = file.main
    x = main.op("Mine", [main.input("float32", [1])], main.tensor("float32", [1]))
    text = main.op("SKIP_GRAM", [x], main.tensor("string", [1]))
    y = main.op("Mine", [main.op("ABS", [x], main.tensor("float32", [1]))], main.tensor("float32", [1]))
    main.returns(main.op("LOGICAL_NOT", [y], main.tensor("bool", [1])), text)
    expected = (
        r"Mine \(operator 0, 3\): an unknown custom.*SKIP_GRAM \(operator 1\).*"
        r"LOGICAL_NOT \(operator 4\): input 0 must be bool"
    )
    with fails("INVALID_ARGUMENT", expected):
        import_tflite(bytes(file))
