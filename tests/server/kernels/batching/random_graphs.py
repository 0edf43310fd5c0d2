"""Random steps on tensors, written for ONNX, for HAL operations and for LiteRT's own operators.

Axes and extents are drawn without regard to the batch, so a step is as likely to cross it as not.
"""

import math

import numpy as np
import onnx

from nnhal.hal import ModelBuilder
from nnhal.hal.onnx.importer import import_onnx
from nnhal.hal.tflite.importer import import_tflite
from tests.onnx_models import onnx_model, tensor
from tests.tflite_files import TfliteFile

END = 2**31 - 1


class RandomGraph:
    """`shapes` has each tensor's shape in a stack of four rows. A step adds one from the latest."""

    def __init__(self, rng, declared, shapes):
        self.rng, self.declared, self.shapes = rng, declared, shapes
        self.tensors = [self.input(f"x{number}", shape) for number, shape in enumerate(declared)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def axis(self, rank):
        return int(self.rng.integers(-rank, rank))

    def weights(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def other(self, rank=None):
        """Any tensor so far, and its shape."""
        pairs = list(zip(self.tensors, self.shapes, strict=True))
        return self.pick(*[pair for pair in pairs if rank in (None, len(pair[1]))])

    def operand(self, shape):
        tail = [self.pick(1, extent) for extent in shape[self.rng.integers(len(shape)) :]]
        return self.pick(self.other()[0], self.other(len(shape))[0], self.constant(self.weights(*tail)))

    def extents(self, x, shape):
        """For a reshape: the same axes shuffled, merged or split, as constants, -1 or the extents of `x`."""
        order = self.pick(range(len(shape)), range(len(shape)), self.rng.permutation(len(shape)).tolist())
        extents = [self.pick(self.extent(x, axis), self.extent(x, axis), shape[axis]) for axis in order]
        at = int(self.rng.integers(len(shape)))
        merged = math.prod(shape[axis] for axis in order[at : at + 2])
        return self.pick(
            extents,
            [*extents[:at], self.pick(-1, merged), *extents[at + 2 :]],
            [*extents[:at], self.times(*[*extents[at : at + 2], 1][:2]), *extents[at + 2 :]],
            [*extents[:at], *self.pick((-1, 2), (2, -1), (1, -1)), *extents[at + 1 :]],
        )

    def step(self, name):
        self.tensors.append(getattr(self, name)(self.tensors[-1], self.shapes[-1]))

    @classmethod
    def steps(cls):
        return [name for name in dir(cls) if name.startswith("step_")]


class OnnxGraph(RandomGraph):
    def __init__(self, *arguments):
        self.inputs, self.nodes = [], []
        super().__init__(*arguments)

    def input(self, name, shape):
        self.inputs.append(tensor(name, "float32", shape))
        return name

    def op(self, name, *inputs, outputs=1, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        names = [f"t{len(self.nodes)}_{number}" for number in range(outputs)]
        self.nodes.append(onnx.helper.make_node(name, inputs, names, **attributes))
        return self.pick(*names)

    def constant(self, data):
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.asarray(data)))

    def extent(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def times(self, a, b):
        return self.op("Mul", a, b)

    def vector(self, extents):
        return self.op("Concat", *[self.op("Unsqueeze", each, [0]) for each in extents], axis=0)

    def model(self):
        needed, nodes = {self.tensors[-1]}, []
        for node in reversed(self.nodes):
            if needed & set(node.output):
                needed.update(node.input)
                nodes.insert(0, node)
        model = onnx_model(nodes, self.inputs, [tensor(self.tensors[-1], "float32", None)])
        return import_onnx(model.SerializeToString(), path=None)

    def step_binary(self, x, shape):
        return self.op(self.pick("Add", "Mul", "Max"), x, self.operand(shape))

    def step_along(self, x, shape):
        axis = self.axis(len(shape))
        return self.pick(
            self.op(self.pick("Softmax", "LpNormalization"), x, axis=axis),
            self.op("CumSum", x, axis),
            self.op("LayerNormalization", x, self.weights(*shape[-1:]), axis=axis),
            self.op("Trilu", x),
        )

    def step_reduce(self, x, shape):
        axes = [self.axis(len(shape))]
        reduced = self.op(self.pick("ReduceMean", "ReduceMax"), x, axes, keepdims=self.pick(0, 1))
        return self.pick(reduced, self.op("Sub", x, reduced), self.op("Sub", x, self.op("ReduceMin", x)))

    def step_transpose(self, x, shape):
        return self.op("Transpose", x, perm=self.rng.permutation(len(shape)).tolist())

    def step_reshape(self, x, shape):
        return self.op("Reshape", x, self.vector(self.extents(x, shape)))

    def step_reshape_like(self, x, shape):
        return self.op("Reshape", x, self.pick(self.op("Shape", self.other()[0]), [0, -1], [-1, 0]))

    def step_change_rank(self, x, shape):
        axis = self.axis(len(shape))
        return self.pick(
            self.op("Flatten", x, axis=axis),
            self.op("Unsqueeze", x, [axis]),
            self.op("Squeeze", x, *self.pick([], [[axis]])),
        )

    def step_matmul(self, x, shape):
        y = self.pick(self.other()[0], self.constant(self.weights(shape[-1], self.pick(2, 4))))
        return self.pick(
            self.op("MatMul", x, y),
            self.op("MatMul", self.weights(4, shape[-2:][0]), x),
            self.op("Gemm", x, y, transA=self.pick(0, 1), transB=self.pick(0, 1)),
            self.op("Einsum", x, y, equation=self.pick("ab,cb->ac", "ab,ab->a", "abc,adc->abd", "ab,ac->bc")),
        )

    def step_join(self, x, shape):
        axis = self.axis(len(shape))
        joined = self.op("Concat", x, self.other(len(shape))[0], axis=axis)
        return self.pick(joined, self.op("Split", joined, outputs=2, axis=axis, num_outputs=2))

    def step_slice(self, x, shape):
        end = self.pick(END, 2, -END, self.extent(self.other()[0], 0))
        bounds = [self.pick(0, 0, 1, -1)], self.vector([end]), [self.axis(len(shape))], [self.pick(1, 1, -1)]
        return self.op("Slice", x, *bounds)

    def step_gather(self, x, shape):
        indices = self.op(
            "Cast", self.op("Greater", self.other()[0], np.float32(0)), to=onnx.TensorProto.INT64
        )
        indices = self.pick(indices, indices, 0, [1, 0], [0, 0, 0, 0])
        table = self.pick(x, self.constant(self.weights(*shape)))
        return self.op(self.pick("Gather", "GatherElements"), table, indices, axis=self.axis(len(shape)))

    def step_pad(self, x, shape):
        return self.op("Pad", x, self.pick([1, 0], [1, -1], [0, 0]), "", [self.axis(len(shape))])

    def step_repeat(self, x, shape):
        counts = [self.pick(1, 1, 1, 2, self.extent(self.other()[0], 0)) for _ in shape]
        source = self.pick(x, self.constant(self.weights(*[self.pick(1, n) for n in shape])))
        return self.op(self.pick("Tile", "Expand"), source, self.vector(counts))

    def step_use_extent(self, x, shape):
        extent = self.extent(x, self.axis(len(shape)))
        value = self.pick(
            extent, self.op("Range", 0, extent, 1), self.op("Size", x), self.op("Equal", extent, 1)
        )
        return self.op("Add", x, self.op("Cast", value, to=onnx.TensorProto.FLOAT))

    def step_window(self, x, shape):
        window = [self.pick(1, 2) for _ in shape[2:]] or [1]
        return self.pick(
            self.op(
                "Conv", x, self.weights(2, *shape[1:2], *window), pads=[self.pick(0, 1)] * 2 * len(window)
            ),
            self.op("Conv", x, self.other(len(shape))[0]),
            self.op("MaxPool", x, kernel_shape=window, strides=window, ceil_mode=self.pick(0, 1)),
            self.op("Resize", x, "", np.float32([self.pick(1, 1, 2) for _ in shape])),
            self.op("GRU", x, self.weights(1, 6, shape[-1]), self.weights(1, 6, 2), outputs=2, hidden_size=2),
        )


class HalGraph(RandomGraph):
    def __init__(self, *arguments):
        self.b = ModelBuilder()
        self.input, self.constant = self.b.input, self.b.constant
        super().__init__(*arguments)

    def model(self):
        model = self.b.build(self.tensors[-1])
        for operand in model.main.operands:  # so that the rules must work the shapes out
            if operand.lifetime.name in ("TEMPORARY_VARIABLE", "SUBGRAPH_OUTPUT"):
                operand.dimensions = []
        return model

    def step_binary(self, x, shape):
        return self.pick(self.b.add, self.b.mul, self.b.maximum)(x, self.operand(shape))

    def step_along(self, x, shape):
        return self.pick(self.b.softmax, self.b.l2_normalization)(x, axis=self.axis(len(shape)))

    def step_reverse(self, x, shape):
        return self.b.reverse(x, [int(self.rng.integers(len(shape)))])

    def step_reduce(self, x, shape):
        reduced = self.pick(self.b.mean, self.b.reduce_max)(
            x, [self.axis(len(shape))], self.pick(False, True)
        )
        return self.b.sub(x, reduced) if self.pick(False, True) else reduced

    def step_transpose(self, x, shape):
        return self.b.transpose(x, self.rng.permutation(len(shape)).tolist())

    def step_reshape(self, x, shape):
        at = self.rng.integers(len(shape))
        return self.b.reshape(
            x, [*shape[:at], *self.pick([-1], [-1, 2], [2, -1]), *shape[at + self.pick(1, 2) :]]
        )

    def step_change_rank(self, x, shape):
        axis = self.axis(len(shape))
        return (
            self.b.expand_dims(x, axis)
            if self.pick(False, True)
            else self.b.squeeze(x, self.pick(None, [axis]))
        )

    def step_dense(self, x, shape):
        return self.b.fully_connected(x, self.weights(2, self.pick(2, 4, shape[-1])), self.weights(2))

    def step_matmul(self, x, shape):
        return self.b.batch_matmul(
            x, self.other(len(shape))[0], self.pick(False, True), self.pick(False, True)
        )

    def step_join(self, x, shape):
        axis, y = int(self.rng.integers(len(shape))), self.other(len(shape))[0]
        if self.pick(False, True):
            return self.b.pack(axis, x, y)
        return self.pick(*self.b.split(self.b.concatenation(x, y, axis), axis, 2))

    def step_slice(self, x, shape):
        begin, every = [self.pick(0, 0, 1) for _ in shape], 2 ** len(shape) - 1
        if self.pick(False, True):
            return self.b.slice(x, begin, [self.pick(-1, -1, 1) for _ in shape])
        strides = [self.pick(1, 1, -1) for _ in shape]
        return self.b.strided_slice(
            x, begin, [2] * len(shape), strides, self.pick(0, every), every - self.pick(0, 1)
        )

    def step_gather(self, x, shape):
        indices = self.b.argmax(self.other()[0], self.pick(0, -1))
        table = self.pick(x, self.weights(*[8] * len(shape)))
        return self.b.gather(table, self.axis(len(shape)), self.pick(indices, [1, 0]))

    def step_pad(self, x, shape):
        return self.b.pad(x, [[self.pick(0, 0, 1), 0] for _ in shape])

    def step_tile(self, x, shape):
        return self.b.tile(x, [self.pick(1, 1, 2) for _ in shape])

    def step_window(self, x, shape):
        return self.b.conv_2d(x, self.weights(2, 2, 2, shape[-1]), self.weights(2), padding=self.pick(1, 2))

    def step_blocks(self, x, shape):
        if self.pick(False, True):
            x = self.b.space_to_batch_nd(x, [2, 1], [[0, shape[1 % len(shape)] % 2], [0, 0]])
        return self.b.batch_to_space_nd(x, self.pick([2, 1], [1, 2]))


class LiteRtGraph(RandomGraph):
    """Shapes are computed in the graph, as the converter writes them. Its tensors declare only their rank."""

    def __init__(self, *arguments):
        self.file = TfliteFile()
        self.g, self.constant = self.file.main, self.file.main.constant
        super().__init__(*arguments)

    def input(self, name, shape):
        return self.g.input("float32", [extent or -1 for extent in shape], name=name)

    def op(self, name, inputs, rank, table=None, dtype="float32", **options):
        return self.g.op(name, inputs, self.g.tensor(dtype, [-1] * rank), table, **options)

    def extent(self, x, axis):
        shape = self.op("SHAPE", [x], 1, "Shape", "int32", outType=2)
        bounds = [self.constant([each]) for each in (axis, axis + 1, 1)]
        return (self.op("STRIDED_SLICE", [shape, *bounds], 0, "StridedSlice", "int32", shrinkAxisMask=1),)

    def scalar(self, extent):
        return extent[0] if isinstance(extent, tuple) else self.constant(extent)

    def times(self, a, b):
        return (self.op("REDUCE_PROD", [self.vector([a, b]), self.constant([0])], 0, "Reducer", "int32"),)

    def vector(self, extents):
        return self.op("PACK", list(map(self.scalar, extents)), 1, "Pack", "int32", valuesCount=len(extents))

    def model(self):
        self.g.returns(self.tensors[-1])
        needed, operators = {self.tensors[-1]}, []
        for operator in reversed(self.g.table.operators):
            if needed & set(operator.outputs):
                needed.update(operator.inputs)
                operators.insert(0, operator)
        self.g.table.operators = operators
        return import_tflite(bytes(self.file))

    def step_binary(self, x, shape):
        return self.op("SQUARED_DIFFERENCE", [x, self.other(len(shape))[0]], len(shape))

    def step_cumsum(self, x, shape):
        return self.op("CUMSUM", [x, self.constant(self.axis(len(shape)))], len(shape), "Cumsum")

    def step_transpose(self, x, shape):
        return self.op("TRANSPOSE", [x, self.constant(self.rng.permutation(len(shape)).tolist())], len(shape))

    def step_reshape(self, x, shape):
        extents = self.extents(x, shape)
        return self.op("RESHAPE", [x, self.vector(extents)], len(extents))

    def step_dense(self, x, shape):
        inputs, keep = [x, self.constant(self.weights(2, shape[-1])), -1], self.pick(False, True)
        return self.op(
            "FULLY_CONNECTED", inputs, len(shape) if keep else 2, "FullyConnected", keepNumDims=keep
        )

    def step_matmul(self, x, shape):
        y, other = self.other()
        adjoints = {"adjX": self.pick(False, True), "adjY": self.pick(False, True)}
        return self.op("BATCH_MATMUL", [x, y], max(len(shape), len(other)), "BatchMatMul", **adjoints)

    def step_unpack(self, x, shape):
        axis = self.axis(len(shape))
        parts = [self.g.tensor("float32", [-1] * (len(shape) - 1)) for _ in range(shape[axis])]
        return self.pick(*self.g.op("UNPACK", [x], parts, "Unpack", num=len(parts), axis=axis))

    def step_slice(self, x, shape):
        ends = self.vector(
            [self.pick(self.extent(x, axis), self.extent(x, 0), 2) for axis in range(len(shape))]
        )
        begin, strides = self.constant([self.pick(0, 0, 1) for _ in shape]), self.constant([1] * len(shape))
        dropped = self.pick(0, 0, 1 << int(self.rng.integers(len(shape))))
        rank = len(shape) - bool(dropped)
        return self.op(
            "STRIDED_SLICE", [x, begin, ends, strides], rank, "StridedSlice", shrinkAxisMask=dropped
        )

    def step_gather(self, x, shape):
        y, other = self.other()
        positive = self.op("GREATER", [y, self.constant(np.float32(0))], len(other), dtype="bool")
        indices, lead = self.op("CAST", [positive], len(other), dtype="int32"), self.pick(0, 1, 1)
        rank = len(shape) + len(other) - 1 - lead
        return self.op("GATHER", [x, indices], rank, "Gather", axis=self.axis(len(shape)), batchDims=lead)

    def step_fill(self, x, shape):
        extents = [self.pick(1, self.extent(x, axis), self.extent(x, 0)) for axis in range(len(shape))]
        value = self.pick(self.constant(np.float32(1)), self.op("CAST", list(self.extent(x, 0)), 0))
        return self.op(
            "ADD", [x, self.op("FILL", [self.vector(extents), value], len(shape))], len(shape), "Add"
        )

    def step_select(self, x, shape):
        y, other = self.other()
        positive = self.op("GREATER", [y, self.constant(np.float32(0))], len(other), dtype="bool")
        inputs = [positive, x, self.op("NEG", [x], len(shape))]
        return self.pick(
            self.op("SELECT", inputs, len(shape)), self.op("SELECT_V2", inputs, max(len(shape), len(other)))
        )

    def step_split(self, x, shape):
        inputs = [x, self.constant(self.pick([1, -1], [-1, 1])), self.constant(self.axis(len(shape)))]
        parts = [self.g.tensor("float32", [-1] * len(shape)) for _ in range(2)]
        return self.pick(*self.g.op("SPLIT_V", inputs, parts, "SplitV", numSplits=2))

    def step_one_hot(self, x, shape):
        axis, rank = self.constant(self.axis(len(shape))), len(shape)
        largest = self.op("ARG_MAX", [x, axis], rank - 1, "ArgMax", "int32", outputType=2)
        rest = [self.scalar(self.pick(4, self.extent(x, 0))), *map(self.constant, np.float32([1, 0]))]
        return self.op("ONE_HOT", [largest, *rest], rank, "OneHot", axis=int(self.rng.integers(-1, rank)))

    def step_repeat(self, x, shape):
        counts = self.vector([self.pick(1, 1, 2, self.extent(self.other()[0], 0)) for _ in shape])
        source = self.pick(x, self.constant(self.weights(*[1] * len(shape))))
        return self.op(self.pick("TILE", "BROADCAST_TO"), [source, counts], len(shape))

    def step_transpose_conv(self, x, shape):
        extents = [self.pick(4, self.extent(x, 0), self.extent(x, 0)), *shape[1:-1], 2]
        inputs = [self.vector(extents), self.constant(self.weights(2, 2, 2, shape[-1])), x]
        return self.op("TRANSPOSE_CONV", inputs, 4, "TransposeConv", strideW=1, strideH=1)
