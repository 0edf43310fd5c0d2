"""Rules beyond the vendor suite's mutations: extensions, state, pools and subgraph references."""

import dataclasses
import random

import numpy as np
import pytest

from nnhal.hal import (
    DataLocation,
    ExtensionNameAndPrefix,
    HalError,
    Memory,
    Model,
    ModelBuilder,
    Operand,
    OperandLifeTime,
    OperandType,
    Operation,
    OperationType,
    Quantization,
    Subgraph,
    serde,
)
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.validation import resolve
from nnhal.hal.model import TensorSpec
from nnhal.hal.wire.model_file import decode_model, encode_model
from nnhal.server.kernels.compiler import supported_operations
from nnhal.server.kernels.contract import CompileOptions
from tests.programs import fails


def serialized(model):
    return b"".join(encode_model(model))


def rich_model():
    """A pool, a loop, state, quantization, an extension tensor, and outputs that need copies."""
    b = ModelBuilder()
    x, ids = b.input("x", (None, 64)), b.input("ids", (), "int64")
    total = b.state(np.zeros(1, np.int32))
    b.set_state(total, count := b.while_(lambda i: b.less(i, 3), lambda i: b.add(i, 1), total))
    y = b.fully_connected(x, np.ones((128, 64)), np.zeros(128))
    return b.build(y, y, ids, count, small=b.quantize(y, quantization=Quantization(0.1, 3)))


def with_constant(kind, dimensions, values, offset=0):
    """RANK of one constant, which lies at the end of `values`."""
    location = DataLocation(offset=offset, length=len(values) - offset)
    operands = [
        Operand(type=kind, dimensions=dimensions, lifetime=OperandLifeTime.CONSTANT_COPY, location=location),
        Operand(type=OperandType.INT32, lifetime=OperandLifeTime.SUBGRAPH_OUTPUT),
    ]
    operation = Operation(type=OperationType.RANK, inputs=[0], outputs=[1])
    return Model(
        main=Subgraph(operands=operands, operations=[operation], output_indexes=[1]), operand_values=values
    )


def test_export_undoes_resolve():
    data = serialized(rich_model())
    assert serialized(to_model(resolve(decode_model(data)))) == data == serialized(rich_model())


def test_names_are_kept_and_made_distinct():
    graph = resolve(rich_model())
    assert [value.name for value in graph.inputs] == ["x", "ids"]
    assert [value.name for value in graph.outputs] == ["output_0", "output_1", "ids", "output_3", "small"]


def test_large_constants_are_never_copied():
    model = rich_model()
    [pool] = model.pools
    graph = resolve(model)
    [weights] = [node["weights"].data for node in graph.nodes if node.operator.name == "FULLY_CONNECTED"]
    assert not weights.flags.writeable
    assert np.shares_memory(weights, np.frombuffer(pool.data, np.uint8))
    assert np.shares_memory(weights, np.frombuffer(to_model(graph).pools[0].data, np.uint8))


def test_a_misaligned_constant_is_aligned():
    model = with_constant(OperandType.TENSOR_FLOAT32, [1], b"\0" + np.float32(2.5).tobytes(), offset=1)
    data = resolve(model).nodes[0].inputs[0].data
    assert data.flags.aligned
    assert data.tolist() == [2.5]


def test_any_nonzero_byte_is_true():
    data = resolve(with_constant(OperandType.TENSOR_BOOL8, [3], bytes([0, 2, 255]))).nodes[0].inputs[0].data
    assert data.view(np.uint8).tolist() == [0, 1, 1]


def test_overlapping_constants_cannot_multiply_a_model():
    size = 2**20
    model = with_constant(OperandType.TENSOR_FLOAT32, [size // 4], bytes(size))
    model.operand_values = bytes(size + 400)
    model.main.operands += [
        dataclasses.replace(model.main.operands[0], location=DataLocation(offset=offset, length=size))
        for offset in range(0, 400, 4)
    ]
    with fails("RESOURCE_EXHAUSTED_PERSISTENT", "overlapping constants"):
        resolve(model)


def respecified(**fields):
    def change(model):
        model.main.operands[1].extra_params = serde.to_bytes(TensorSpec(**{"dtype": "int64"} | fields))

    return change


def prefixed(name, prefix):
    return lambda model: model.extension_name_to_prefix.append(
        ExtensionNameAndPrefix(name=name, prefix=prefix)
    )


def referring_to(offset):
    reference = Operand(
        type=OperandType.SUBGRAPH, lifetime=OperandLifeTime.SUBGRAPH, location=DataLocation(offset=offset)
    )
    return lambda model: model.referenced[0].operands.append(reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (respecified(dtype="object"), "operand 1: unknown dtype"),
        (respecified(dimensions=[-2]), "extents are -1 or more"),
        (respecified(dimensions=[1] * 33), "rank is at most 32"),
        (respecified(dimensions=[0, 2**40, 2**40]), "too many elements"),
        (respecified(scales=[float("nan")]), "positive and finite"),
        (respecified(scales=[1, 2]), "need a channel_dim"),
        (respecified(scales=[1, 2], dimensions=[3], channel_dim=0), "do not run along axis 0"),
        (respecified(dtype="int8", scales=[1], zero_points=[200]), "outside the range of int8"),
        (respecified(is_state=True), "state is a constant or a temporary"),
        (prefixed("nnhal.tensor", 9), "one to one"),
        (prefixed("other.name", 1), "one to one"),
        (prefixed("other.name", 2**15), "1 to 32767"),
        (prefixed("Other.name", 9), r"\[a-z0-9._\]"),
        (lambda model: model.extension_name_to_prefix.clear(), "neither built in nor"),
        (lambda model: model.pools.append(Memory(size=4)), "pool 1 has no data"),
        (lambda model: setattr(model.pools[0], "data", b"short"), "lie within 5 bytes"),
        (lambda model: setattr(model.interface, "input_names", ["x"]), "2 inputs have 1 names"),
        (lambda model: setattr(model.interface, "input_names", ["x", "x"]), "the same name"),
        (referring_to(0), "part of a cycle"),
        (referring_to(2), "refers to subgraph 2"),
        (lambda model: model.referenced.reverse(), r"WHILE.*the condition must be TENSOR_BOOL8"),
    ],
)
def test_an_invalid_model_says_why(change, message):
    change(model := rich_model())
    with fails("INVALID_ARGUMENT", message):
        resolve(model)


def test_an_unknown_extension_is_valid_and_unsupported():
    b = ModelBuilder()
    model = b.build(b.exp(b.exp(b.input("x", (2,)))))
    prefixed("vendor.magic", 7)(model)
    model.main.operations[1].type = 7 << 16 | 3
    first, second = supported_operations(model, CompileOptions())
    assert first is None
    assert "no operation 3 of extension vendor.magic" in second


def test_corrupt_models_are_refused_or_judged():
    data, rng, judged = serialized(rich_model()), random.Random(0), 0
    weights = range(data.index(np.float32(1).tobytes() * 8), data.rindex(np.float32(1).tobytes() * 8))
    places = [place for place in range(len(data)) if place not in weights]
    for _ in range(1500):
        corrupt = bytearray(data)
        corrupt[rng.choice(places)] = rng.choice([0, 1, 2, 3, 127, 255, rng.randrange(256)])
        try:
            reasons = supported_operations(decode_model(corrupt), CompileOptions(tuned=False))
        except HalError:
            continue
        judged += 1
        assert not any("Error: " in reason for reason in filter(None, reasons)), reasons
    assert 100 < judged < 1400
