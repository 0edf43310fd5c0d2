"""Operators that a file may spell in an older or a private way, respelled as today's builtins."""

import struct
from typing import Any

import numpy as np

from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.tflite.calls import Call, call, constant, like, with_ones
from nnhal.hal.tflite.flatbuffer import Table
from nnhal.hal.tflite.options import RESHAPE_OPTIONS, options_table


def give_reshape_its_shape(reshape: Call, operator: Table) -> None:
    """Early files keep the new shape in the options, where [0] means a scalar."""
    shape = reshape.inputs[1] if len(reshape.inputs) == 2 else None
    if shape is None or shape.dtype != np.int32 or (shape.shape is not None and len(shape.shape) != 1):
        options = options_table(operator, RESHAPE_OPTIONS)
        extents = options.numbers(0, "i") if options else ()
        reshape.inputs[1:] = [constant(() if extents == (0,) else extents)]


def transposed_convolution(inputs: list[Value | None], outputs: list[Value], options: memoryview) -> Call:
    """MediaPipe's Convolution2DTransposeBias, whose options are a C struct."""
    require((len(inputs), len(outputs)) == (3, 1), "expected 3 inputs and an output")
    require(len(options) >= 12, "expected padding and two strides as its options")
    padding, stride_w, stride_h = struct.unpack_from("<3i", options)
    x, filter, bias = inputs
    shape = constant(with_ones(outputs[0].shape or ()))
    return call(
        "TRANSPOSE_CONV",
        [shape, filter, x, bias],
        *outputs,
        padding=padding - 1,
        stride_w=stride_w,
        stride_h=stride_h,
    )


def shape_detections(options: dict[str, Any], outputs: list[Value]) -> list[Value]:
    """The converter leaves the outputs of TFLite_Detection_PostProcess without shapes."""
    count = options["max_detections"] * options["max_classes_per_detection"]
    require(len(outputs) == 4 and 0 < count <= 2**20, "expected 4 outputs of 1 to 1,048,576 detections")
    shapes = [(1, count, 4), (1, count), (1, count), (1,)]
    return [like(value, shape) for value, shape in zip(outputs, shapes, strict=True)]
