""".tflite files written with LiteRT's own schema classes, and what LiteRT itself makes of a file."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter


def fill(table, **fields):
    for name, value in fields.items():
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


class TfliteFile:
    """`main` is its first subgraph."""

    def __init__(self):
        self.model = fill(
            schema.ModelT(), version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()]
        )
        self.main = self.subgraph()

    def subgraph(self):
        return Subgraph(self.model)

    def sign(self, key, subgraph, inputs, outputs):
        def named(tensors):
            return [
                fill(schema.TensorMapT(), name=name, tensorIndex=index) for name, index in tensors.items()
            ]

        fields = {"inputs": named(inputs), "outputs": named(outputs), "subgraphIndex": subgraph.index}
        self.model.signatureDefs = [
            *(self.model.signatureDefs or []),
            fill(schema.SignatureDefT(), signatureKey=key, **fields),
        ]

    def __bytes__(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


class Subgraph:
    """Tensors are their indexes."""

    def __init__(self, model):
        self.model, self.index = model, len(model.subgraphs)
        self.table = fill(schema.SubGraphT(), tensors=[], inputs=[], outputs=[], operators=[])
        model.subgraphs.append(self.table)

    def tensor(self, dtype, shape=(), scale=None, zero_point=0, axis=0, **fields):
        """An extent of -1 is open."""
        tensor = fill(schema.TensorT(), type=getattr(schema.TensorType, dtype.upper()), **fields)
        tensor.shape, tensor.shapeSignature = (
            [abs(extent) for extent in shape],
            list(shape) if -1 in shape else None,
        )
        if scale is not None:
            scales = np.ravel(scale).tolist()
            quantization = {
                "scale": scales,
                "zeroPoint": [zero_point] * len(scales),
                "quantizedDimension": axis,
            }
            tensor.quantization = fill(schema.QuantizationParametersT(), **quantization)
        self.table.tensors.append(tensor)
        return len(self.table.tensors) - 1

    def input(self, *arguments, **fields):
        self.table.inputs.append(self.tensor(*arguments, **fields))
        return self.table.inputs[-1]

    def constant(self, data, dtype=None, shape=None, **fields):
        data = np.asarray(data, None if hasattr(data, "dtype") else dtype or "int32")
        self.model.buffers.append(fill(schema.BufferT(), data=np.frombuffer(data.tobytes(), np.uint8)))
        return self.tensor(
            dtype or data.dtype.name, shape or data.shape, buffer=len(self.model.buffers) - 1, **fields
        )

    def op(self, name, inputs, outputs, table=None, /, **options):
        """`table` names the options, as "Conv2D" does Conv2DOptions. Any name but a builtin's is custom."""
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code = fill(schema.OperatorCodeT(), builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        code.customCode, code.version = None if name.isupper() else name, 2 if name == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(code)
        operator = fill(schema.OperatorT(), opcodeIndex=len(self.model.operatorCodes) - 1, inputs=inputs)
        operator.outputs = outputs if isinstance(outputs, list) else [outputs]
        if table and hasattr(schema.BuiltinOptions, f"{table}Options"):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = fill(getattr(schema, f"{table}OptionsT")(), **options)
        elif table:
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{table}Options")
            operator.builtinOptions2 = fill(getattr(schema, f"{table}OptionsT")(), **options)
        else:
            fill(operator, **options)
        self.table.operators.append(operator)
        return outputs

    def returns(self, *outputs):
        self.table.outputs = list(outputs)


def sparse(graph, matrix, block=1, **fields):
    """A constant that holds only those runs of `block` elements of `matrix` that are not all zero."""
    blocks = matrix.reshape(len(matrix), -1, block)
    kept = blocks.any(-1)
    listed = {
        "format": schema.DimensionType.SPARSE_CSR,
        "arraySegmentsType": schema.SparseIndexVector.Int32Vector,
        "arraySegments": fill(schema.Int32VectorT(), values=[0, *np.cumsum(kept.sum(1)).tolist()]),
        "arrayIndicesType": schema.SparseIndexVector.Uint8Vector,
        "arrayIndices": fill(schema.Uint8VectorT(), values=kept.nonzero()[1].tolist()),
    }
    levels = [
        fill(schema.DimensionMetadataT(), **each)
        for each in ({"denseSize": len(matrix)}, listed, {"denseSize": block})
    ]
    sparsity = fill(schema.SparsityParametersT(), traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels)
    return graph.constant(blocks[kept], shape=matrix.shape, sparsity=sparsity, **fields)


class Litert:
    """Keeps state from call to call."""

    def __init__(self, data):
        self.interpreter = Interpreter(model_content=bytes(data))
        self.interpreter.allocate_tensors()

    def __call__(self, *inputs):
        interpreter = self.interpreter
        details = interpreter.get_input_details()
        if [tuple(each["shape"]) for each in details] != [np.shape(array) for array in inputs]:
            for each, array in zip(details, inputs, strict=True):
                interpreter.resize_tensor_input(each["index"], array.shape)
            interpreter.allocate_tensors()
        for each, array in zip(details, inputs, strict=True):
            interpreter.set_tensor(each["index"], array)
        interpreter.invoke()
        return [
            np.asarray(interpreter.get_tensor(each["index"])) for each in interpreter.get_output_details()
        ]


def random_inputs(infos, rng, batch=1):
    shapes = [[extent or batch for extent in info.shape] for info in infos]
    return [
        (rng.random(shape) if info.dtype.kind == "f" else rng.integers(-128, 128, shape)).astype(info.dtype)
        for info, shape in zip(infos, shapes, strict=True)
    ]


def assert_same(actual, expected):
    for array, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(array, wanted, rtol=0, atol=1e-5 * (wanted.dtype.kind == "f"), strict=True)
