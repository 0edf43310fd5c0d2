"""The LiteRT operators that nnhal runs: their codes, operands and options. It is also the allow-list.

Operands are letters. `T` is one dtype throughout the operator, out of those that the row allows; the
others are in `DTYPES`. A digit fixes the rank, `?` may be absent, `*` is one or more, and `!` is state
that LiteRT updates in place. Options are their table's number in the schema, then its fields in order as
`name:kind=default`, where the kind is a `struct` code and int32 if left out.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

CUSTOM = 32

_FLOAT = frozenset({"float32", "float16"})
_REAL = _FLOAT | {"int8", "uint8", "int16"}
_NUMBER = _REAL | {"int32", "int64", "uint32", "uint16"}
_ANY = _NUMBER | {"bool", "uint64", "float64", "bfloat16", "complex64", "complex128"}
DTYPES = {
    "a": _ANY,
    "b": {"bool"},
    "c": {"complex64", "complex128"},
    "f": {"float32"},
    "i": {"int32"},
    "n": {"int32", "int64", "int16"},
    "r": _REAL,
    "s": _NUMBER,
}


class Operand(NamedTuple):
    letter: str
    rank: int | None
    mark: str


class Option(NamedTuple):
    slot: int
    kind: str
    default: Any


@dataclass(frozen=True, eq=False, slots=True)
class Builtin:
    code: int
    name: str
    dtypes: frozenset[str]
    inputs: list[Operand]
    outputs: list[Operand]
    options_type: int
    options: dict[str, Option]
    states: list[int]  # positions among the inputs

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: option.default for name, option in self.options.items()}


def spread(operands: Sequence[Operand], count: int) -> list[Operand]:
    """The patterns of `count` operands. The list is longer or shorter if that many cannot be."""
    if operands and operands[-1].mark == "*":
        return [*operands, *[operands[-1]] * (count - len(operands))]
    return list(operands[:count] if all(each.mark == "?" for each in operands[count:]) else operands)


def _operands(text: str) -> list[Operand]:
    return [
        Operand(x, int(rank) if rank else None, mark)
        for x, rank, mark in re.findall(r"(\w)(\d?)([?*!]?)", text)
    ]


def _options(fields: str) -> dict[str, Option]:
    return {
        name: Option(slot, kind or "i", () if kind.startswith("[") else int(default or 0))
        for slot, (name, kind, default) in enumerate(re.findall(r"(\w+):?([^\s=]*)=?(\d*)", fields))
        if name != "_"
    }


BUILTINS: dict[str, Builtin] = {}


def _add(
    codes: dict[str, int], dtypes: frozenset[str], operands: str, table: int = 0, fields: str = ""
) -> None:
    inputs, outputs = map(_operands, operands.split("->"))
    states = [position for position, operand in enumerate(inputs) if operand.mark == "!"]
    for name, code in codes.items():
        BUILTINS[name] = Builtin(code, name, dtypes, inputs, outputs, table, _options(fields), states)


_FUSED = "fused_activation_function:b"
_HYBRID = "asymmetric_quantize_inputs:?"
_STRIDES = "padding:b stride_w stride_h"
_DILATIONS = "dilation_w_factor=1 dilation_h_factor=1"
_CLIPS = f"{_FUSED} cell_clip:f proj_clip:f"
_GATES = "r2? r2 r2 r2 r2? r2 r2 r2 r1? r1? r1? s1? s1 s1 s1 r2? s1?"
_LSTM = f"{_GATES} r! r! r1? r1? r1? r1?"

# Elementwise
_add({"ADD": 0}, _NUMBER, "T T -> T", 11, f"{_FUSED} pot_scale_int16:?=1")
_add({"SUB": 41}, _NUMBER, "T T -> T", 28, f"{_FUSED} pot_scale_int16:?=1")
_add({"MUL": 18}, _NUMBER | {"complex64"}, "T T -> T", 21, _FUSED)
_add({"DIV": 42}, _REAL | {"int32"}, "T T -> T", 29, _FUSED)
_add({"MAXIMUM": 55, "MINIMUM": 57, "POW": 78, "FLOOR_DIV": 90, "FLOOR_MOD": 95}, _NUMBER, "T T -> T")
_add({"PRELU": 54, "SQUARED_DIFFERENCE": 99, "BITWISE_XOR": 160, "RIGHT_SHIFT": 161}, _NUMBER, "T T -> T")
_add({"ATAN2": 156, "STABLEHLO_ADD": 163, "STABLEHLO_MULTIPLY": 165}, _ANY, "T T -> T")
_add({"STABLEHLO_MAXIMUM": 166, "STABLEHLO_AND": 176, "STABLEHLO_MINIMUM": 181}, _ANY, "T T -> T")
_add({"STABLEHLO_SHIFT_LEFT": 207}, _NUMBER, "T T -> T")
_add({"LESS": 58, "GREATER": 61, "GREATER_EQUAL": 62, "LESS_EQUAL": 63}, _NUMBER, "T T -> b")
_add({"EQUAL": 71, "NOT_EQUAL": 72}, _NUMBER | {"bool"}, "T T -> b")
_add({"LOGICAL_OR": 84, "LOGICAL_AND": 86}, _ANY, "b b -> b")
_add({"LOGICAL_NOT": 87}, _ANY, "b -> b")
_add({"SELECT": 64, "SELECT_V2": 123}, _ANY, "b T T -> T")
_add({"ADD_N": 106}, _NUMBER, "T T* -> T")
_add({"LOGISTIC": 14, "RELU": 19, "RELU_N1_TO_1": 20, "RELU6": 21, "TANH": 28, "EXP": 47}, _REAL, "T -> T")
_add({"LOG_SOFTMAX": 50, "LOG": 73, "SQRT": 75, "RSQRT": 76, "ELU": 111, "HARD_SWISH": 117}, _REAL, "T -> T")
_add({"FLOOR": 8, "SIN": 66, "CEIL": 104, "COS": 108, "ROUND": 116, "RELU_0_TO_1": 152}, _REAL, "T -> T")
_add({"NEG": 59, "SQUARE": 92, "ZEROS_LIKE": 93, "ABS": 101, "SIGN": 158}, _NUMBER | {"float64"}, "T -> T")
_add({"LEAKY_RELU": 98}, _REAL, "T -> T", 75, "alpha:f")
_add({"GELU": 150}, _REAL, "T -> T", 116, "approximate:?")
_add({"BUCKETIZE": 147}, _NUMBER | {"float64"}, "T -> i", 115, "boundaries:[f")
_add({"IMAG": 133, "REAL": 134, "COMPLEX_ABS": 135}, _ANY, "c -> a")

# Conversions
_add({"DEQUANTIZE": 6}, _ANY, "r -> f")
_add({"QUANTIZE": 114}, _ANY, "s -> s")
_add({"CAST": 53, "BITCAST": 159}, _ANY, "a -> a")
_add({"FAKE_QUANT": 80}, _ANY, "f -> f", 58, "min:f max:f num_bits narrow_range:?")

# Layers
_add({"CONV_2D": 3}, _REAL, "T4 r4 s? -> T4", 1, f"{_STRIDES} {_FUSED} {_DILATIONS} quantized_bias_type:b")
_add(
    {"DEPTHWISE_CONV_2D": 4}, _REAL, "T4 r4 s? -> T4", 2, f"{_STRIDES} depth_multiplier {_FUSED} {_DILATIONS}"
)
_add({"TRANSPOSE_CONV": 67}, _REAL, "i1 r4 T4 s? -> T4", 49, f"{_STRIDES} {_FUSED} quantized_bias_type:b")
_CONV_3D = f"padding:b stride_d stride_w stride_h {_FUSED} dilation_d_factor=1 {_DILATIONS}"
_add({"CONV_3D": 132}, _ANY, "f5 f5 f? -> f5", 106, _CONV_3D)
_add({"CONV_3D_TRANSPOSE": 141}, _ANY, "i1 f5 f5 f? -> f5", 106, _CONV_3D)
_POOL = f"{_STRIDES} filter_width filter_height {_FUSED}"
_add({"AVERAGE_POOL_2D": 1, "L2_POOL_2D": 12, "MAX_POOL_2D": 17}, _REAL, "T4 -> T4", 5, _POOL)
_DENSE = f"{_FUSED} weights_format:b keep_num_dims:? {_HYBRID} quantized_bias_type:b"
_add({"FULLY_CONNECTED": 9}, _ANY, "r r2 s? -> r", 8, _DENSE)
_add({"BATCH_MATMUL": 126}, _ANY, "r r -> s", 101, f"adj_x:? adj_y:? {_HYBRID}")
_add({"SOFTMAX": 25}, _ANY, "r -> r", 9, "beta:f")
_add({"L2_NORMALIZATION": 11}, _REAL, "T -> T", 12, _FUSED)
_add({"LOCAL_RESPONSE_NORMALIZATION": 13}, _ANY, "f4 -> f4", 13, "radius bias:f alpha:f beta:f")
_add({"RESIZE_BILINEAR": 23}, _REAL, "T4 i1 -> T4", 15, "_ _ align_corners:? half_pixel_centers:?")
_add({"RESIZE_NEAREST_NEIGHBOR": 97}, _REAL, "T4 i1 -> T4", 74, "align_corners:? half_pixel_centers:?")
_add({"RFFT2D": 131}, _ANY, "f i1 -> c")
_add({"LSH_PROJECTION": 15}, _ANY, "f2 a f1? -> i", 4, "type:b")

# Recurrent layers
_add({"RNN": 24}, _ANY, "f2 r2 r2 f1 f2! -> f", 7, f"{_FUSED} {_HYBRID}")
_add({"SVDF": 27}, _REAL, "T2 r2 r2 s1? r2! -> T", 6, f"rank {_FUSED} {_HYBRID}")
_add(
    {"UNIDIRECTIONAL_SEQUENCE_RNN": 35}, _ANY, "f3 r2 r2 f1 f2! -> f", 31, f"time_major:? {_FUSED} {_HYBRID}"
)
_add(
    {"BIDIRECTIONAL_SEQUENCE_RNN": 46},
    _ANY,
    "f3 r2 r2 f1 f2! r2 r2 f1 f2! f? r? r? -> f f?",
    70,
    f"time_major:? {_FUSED} merge_outputs:? {_HYBRID}",
)
_add({"LSTM": 16}, _REAL, f"T2 {_LSTM} -> T", 14, f"{_CLIPS} kernel_type:b {_HYBRID}")
_add(
    {"UNIDIRECTIONAL_SEQUENCE_LSTM": 44},
    _REAL,
    f"T3 {_LSTM} -> T",
    71,
    f"{_CLIPS} time_major:? {_HYBRID} diagonal_recurrent_tensors:?",
)
_add(
    {"BIDIRECTIONAL_SEQUENCE_LSTM": 52},
    _ANY,
    f"f3 {_GATES} {_GATES} f! f! f! f! f? {'r? ' * 8} -> f f?",
    69,
    f"{_CLIPS} merge_outputs:? time_major:?=1 {_HYBRID}",
)

# Reductions
_add({"MEAN": 40, "SUM": 74, "REDUCE_PROD": 81}, _NUMBER, "T i -> T", 27, "keep_dims:?")
_add({"REDUCE_MAX": 82, "REDUCE_MIN": 89}, _NUMBER | {"bool"}, "T i -> T", 27, "keep_dims:?")
_add({"REDUCE_ANY": 91, "REDUCE_ALL": 140}, _ANY, "b i -> b", 27, "keep_dims:?")
_add({"ARG_MAX": 56}, _NUMBER | {"bool"}, "T n -> n", 40, "output_type:b")
_add({"ARG_MIN": 79}, _NUMBER | {"bool"}, "T n -> n", 57, "output_type:b")
_add({"TOPK_V2": 48}, _NUMBER, "T n -> T n")
_add({"CUMSUM": 128}, _NUMBER, "T i -> T", 102, "exclusive:? reverse:?")
_add({"SEGMENT_SUM": 125}, _NUMBER, "T i1 -> T")
_add({"UNSORTED_SEGMENT_PROD": 153, "UNSORTED_SEGMENT_MAX": 154}, _NUMBER, "T i i -> T")
_add({"UNSORTED_SEGMENT_SUM": 155, "UNSORTED_SEGMENT_MIN": 157}, _NUMBER, "T i i -> T")
_add({"UNIQUE": 103}, _NUMBER, "T1 -> T n", 80, "idx_out_type:b=2")
_add({"WHERE": 109}, _ANY, "T -> n")

# Shapes and movement
_add({"RESHAPE": 22, "REVERSE_V2": 105}, _ANY, "T i1 -> T")
_add({"TRANSPOSE": 39}, _ANY, "T i1 -> T")
_add({"SQUEEZE": 43}, _ANY, "T -> T", 30, "squeeze_dims:[i")
_add({"EXPAND_DIMS": 70}, _ANY, "T n -> T")
_add({"SHAPE": 77}, _ANY, "a -> n", 55, "out_type:b")
_add({"RANK": 110}, _ANY, "a -> i")
_add({"BROADCAST_ARGS": 145}, _NUMBER, "T1 T1 -> T")
_add({"TILE": 69, "BROADCAST_TO": 130}, _ANY, "T n1 -> T")
_add({"CONCATENATION": 2}, _ANY, "T* -> T", 10, f"axis {_FUSED}")
_add({"PACK": 83}, _ANY, "T* -> T", 59, "values_count axis")
_add({"UNPACK": 88}, _ANY, "T -> T*", 64, "num axis")
_add({"SPLIT": 49}, _ANY, "i T -> T*", 35, "num_splits")
_add({"SPLIT_V": 102}, _ANY, "T n1 i -> T*", 79, "num_splits")
_add({"SLICE": 65}, _ANY, "T n1 n1 -> T")
_MASKS = "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"
_add({"STRIDED_SLICE": 45}, _ANY, "T i1 i1 i1 -> T", 32, f"{_MASKS} offset:?")
_add({"DYNAMIC_UPDATE_SLICE": 151}, _ANY, "T T n1 -> T")
_add({"PAD": 34}, _ANY, "T n2 -> T")
_add({"PADV2": 60}, _ANY, "T n2 T? -> T")
_add({"MIRROR_PAD": 100}, _NUMBER, "T n2 -> T", 77, "mode:b")
_add({"DILATE": 203}, _ANY, "T i1 T -> T")
_add({"DEPTH_TO_SPACE": 5}, _NUMBER, "T4 -> T4", 94, "block_size")
_add({"SPACE_TO_DEPTH": 26}, _NUMBER, "T4 -> T4", 19, "block_size")
_add({"BATCH_TO_SPACE_ND": 37, "SPACE_TO_BATCH_ND": 38}, _NUMBER, "T i1 i2 -> T")
_add({"REVERSE_SEQUENCE": 112}, _NUMBER, "T n1 -> T", 87, "seq_dim batch_dim")
_add({"MATRIX_DIAG": 113}, _NUMBER, "T -> T")
_add({"MATRIX_SET_DIAG": 115}, _NUMBER, "T T -> T")

# Lookups and scatters
_add({"GATHER": 36}, _ANY, "T n -> T", 23, "axis batch_dims")
_add({"GATHER_ND": 107}, _ANY, "T n -> T")
_add({"EMBEDDING_LOOKUP": 7}, _ANY, "i1 s -> s")
_add({"EMBEDDING_LOOKUP_SPARSE": 33}, _ANY, "i1 i2 i1 f1 f -> f", 20, "combiner:b")
_add({"HASHTABLE_LOOKUP": 10}, _NUMBER, "i1 i1 T -> T s")
_add({"SCATTER_ND": 122}, _ANY, "i T i1 -> T")
_add({"SPARSE_TO_DENSE": 68}, _NUMBER, "n n1 T T -> T", 50, "validate_indices:?")

# Sources
_add({"FILL": 94}, _ANY, "n1 T -> T")
_add({"RANGE": 96}, _NUMBER, "T0 T0 T0 -> T")
_add({"ONE_HOT": 85}, _ANY, "n i T T -> T", 61, "axis")
_add({"RANDOM_STANDARD_NORMAL": 146, "RANDOM_UNIFORM": 148}, _ANY, "i1 -> f", 114, "seed:q seed2:q")
_add({"MULTINOMIAL": 149}, _ANY, "f2 i0 -> n", 114, "seed:q seed2:q")

# Detection. A custom operator's options are a FlexBuffer map.
_add({"NON_MAX_SUPPRESSION_V4": 120}, _ANY, "f2 f1 i0 f0 f0 -> i i")
_add({"NON_MAX_SUPPRESSION_V5": 121}, _ANY, "f2 f1 i0 f0 f0 f0 -> i f i")
_add(
    {"TFLite_Detection_PostProcess": CUSTOM},
    frozenset({"float32", "uint8"}),
    "T3 r3 T2 -> f f f f",
    fields="max_detections max_classes_per_detection detections_per_class=100 use_regular_nms:? num_classes "
    "nms_score_threshold:f nms_iou_threshold:f y_scale:f x_scale:f h_scale:f w_scale:f",
)

# The newest version of each that LiteRT runs; the others have only version 1. Up to these, a version says
# nothing that the operands and options do not.
_NEWEST = {
    2: "DIV FLOOR_MOD SQUARED_DIFFERENCE LESS_EQUAL SELECT_V2 EXP LOG_SOFTMAX LOG SQRT SIN COS SIGN SUM "
    "LEAKY_RELU FAKE_QUANT L2_NORMALIZATION REDUCE_PROD WHERE SQUEEZE DEPTH_TO_SPACE SPACE_TO_DEPTH RANGE",
    3: "FLOOR_DIV LESS GREATER GREATER_EQUAL LOGISTIC RELU RELU6 TANH RSQRT GELU AVERAGE_POOL_2D MAX_POOL_2D "
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_LSTM MEAN REDUCE_MAX "
    "REDUCE_MIN ARG_MAX ARG_MIN TOPK_V2 TILE SPLIT_V MIRROR_PAD SPARSE_TO_DENSE",
    4: "MAXIMUM MINIMUM NOT_EQUAL SELECT SOFTMAX RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SVDF LSTM "
    "UNIDIRECTIONAL_SEQUENCE_LSTM REVERSE_V2 BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND",
    5: "SUB EQUAL ABS TRANSPOSE_CONV BATCH_MATMUL BROADCAST_TO PACK SPLIT FILL",
    6: "ADD QUANTIZE UNPACK DYNAMIC_UPDATE_SLICE PAD PADV2 GATHER_ND EMBEDDING_LOOKUP",
    7: "DEPTHWISE_CONV_2D CONCATENATION",
    8: "MUL CONV_2D SLICE STRIDED_SLICE GATHER",
    9: "TRANSPOSE",
    10: "DEQUANTIZE CAST",
    17: "FULLY_CONNECTED",
}
NEWEST_VERSIONS = {name: version for version, names in _NEWEST.items() for name in names.split()}

# Codes 162 to 202, in order.
_STABLEHLO = (
    "LOGISTIC ADD DIVIDE MULTIPLY MAXIMUM RESHAPE CLAMP CONCATENATE BROADCAST_IN_DIM CONVOLUTION SLICE "
    "CUSTOM_CALL REDUCE ABS AND COSINE EXPONENTIAL FLOOR LOG MINIMUM NEGATE OR POWER REMAINDER RSQRT "
    "SELECT SUBTRACT TANH SCATTER COMPARE CONVERT DYNAMIC_SLICE DYNAMIC_UPDATE_SLICE PAD IOTA DOT_GENERAL "
    "REDUCE_WINDOW SORT WHILE GATHER TRANSPOSE"
)
# The rest of the schema's operators. They are named here only so that a refusal can name them.
NOT_RUN = {
    29: "CONCAT_EMBEDDINGS",
    30: "SKIP_GRAM",
    31: "CALL",
    51: "DELEGATE",
    136: "HASHTABLE",
    137: "HASHTABLE_FIND",
    138: "HASHTABLE_IMPORT",
    139: "HASHTABLE_SIZE",
    **{
        code: f"STABLEHLO_{name}"
        for code, name in enumerate(_STABLEHLO.split(), 162)
        if f"STABLEHLO_{name}" not in BUILTINS
    },
    204: "STABLEHLO_RNG_BIT_GENERATOR",
    205: "REDUCE_WINDOW",
    208: "STABLEHLO_CBRT",
    209: "STABLEHLO_CASE",
}
_BY_CODE = {builtin.code: builtin for builtin in BUILTINS.values() if builtin.code != CUSTOM}


def find_builtin(code: int, custom_name: str) -> Builtin | None:
    builtin = BUILTINS.get(custom_name) if code == CUSTOM else _BY_CODE.get(code)
    return builtin if builtin and builtin.code == code else None
