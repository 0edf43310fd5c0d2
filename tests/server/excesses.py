"""Inputs past each limit of a server with 1 GB: for each, a method and its requests."""

import numpy as np

from nnhal.hal import ModelBuilder
from nnhal.hal.serde import to_proto
from nnhal.hal.wire.framing import field_header
from tests.networks import adder
from tests.server.specimens import request_of

MB = 2**20
# What a server works out for itself from a cap of 1 GB.
ONE_GIGABYTE = {"memory_mb": 716, "max_message_mb": 32, "threads": 2}
RUN = "IPreparedModel/executeSynchronously"


def field(number, contents):
    return field_header(number, len(contents)) + contents


def preparing(model):
    return "IDevice/prepareModel", [request_of("IDevice/prepareModel", model=to_proto(model))]


def preparing_graph(subgraph):
    return "IDevice/prepareModel", [field(1, field(1, subgraph))]


def outer_sum(shape=(None,)):
    """n numbers in, n by n out."""
    b = ModelBuilder()
    x = b.input("x", shape)
    return b.build(b.add(b.expand_dims(x, 0), b.expand_dims(x, 1)))


def running(wire, model, x):
    shapes = {"ranks_and_extents": [x.ndim, *x.shape]}
    return RUN, [
        request_of(RUN, prepared_model=wire.prepare(model), input_shapes=shapes, inputs=[x.tobytes()])
    ]


def nested(depth):
    b = ModelBuilder()
    flag, x = b.input("flag", (1,), "bool"), b.input("x", (1,))

    def level(n):
        return lambda flag, x: b.if_(flag, level(n - 1), level(0), flag, x) if n else b.neg(x)

    return b.build(level(depth)(flag, x))


def many_live_tensors():
    b = ModelBuilder()
    x = b.input("x", (25 * MB,))
    return b.build(*[b.add(x, float(n)) for n in range(10)])


def tiled_by_input():
    b = ModelBuilder()
    return b.build(b.tile(np.ones((8, 8), np.float32), b.input("multiples", (2,), "int32")))


def folded_constant():
    b = ModelBuilder()
    return b.build(b.add(b.input("x", (1,)), b.tile(np.ones(8, np.float32), [2**27])))


def huge_buffer(wire):
    models = [{"prepared_model": wire.prepare(adder(shape=(None,)))}]
    fields = {"desc": {"dimensions": [2**30]}, "prepared_models": models, "input_roles": [{}]}
    return "IDevice/allocate", [request_of("IDevice/allocate", **fields)]


def call(name, **fields):
    return lambda wire: (name, [request_of(name, **fields)])


EXCESSES = {
    "message": lambda wire: ("IMemory/write", [field(3, bytes(33 * MB))]),
    "request of empty parts": lambda wire: (RUN, [field(2, field(1, b"") * 15 * MB)]),
    "request of packed numbers": lambda wire: (RUN, [field(2, field(1, field(3, b"\1" * 30 * MB)))]),
    "frame of empty calls": lambda wire: ("IBurst/exchange", [field(2, b"") * 15 * MB]),
    "list of handles": lambda wire: ("ISession/release", [field(1, b"") * 15 * MB]),
    "KServe inputs": lambda wire: ("GRPCInferenceService/ModelInfer", [field(5, b"") * 15 * MB]),
    "declared model size": call("IDevice/uploadModel", size=2**33, data=b"x"),
    "upload past the ledger": call("IDevice/uploadModel", size=2**30, data=b"x"),
    "memory": call("IMemory/create", size=2**30),
    "buffer": huge_buffer,
    "operations": lambda wire: preparing_graph(field(2, b"") * 200_001),
    "millions of operations": lambda wire: preparing_graph(field(2, b"") * 15 * MB),
    "operands": lambda wire: preparing_graph(field(1, b"") * 2 * MB),
    "subgraphs": lambda wire: ("IDevice/prepareModel", [field(1, field(2, b"") * 15 * MB)]),
    "fields of a pool": lambda wire: (
        "IDevice/prepareModel",
        [field(1, field(4, b"\x10\1" * 100_000) * 150)],
    ),
    "depth": lambda wire: preparing(nested(33)),
    "declared tensor": lambda wire: preparing(adder(shape=(2**15, 2**15))),
    "inferred tensor": lambda wire: preparing(outer_sum((2**15,))),
    "sum of tensors": lambda wire: preparing(many_live_tensors()),
    "folded constant": lambda wire: preparing(folded_constant()),
    "output of open shape": lambda wire: running(wire, outer_sum(), np.ones(2**15, np.float32)),
    "output too large to send": lambda wire: running(wire, outer_sum(), np.ones(7500, np.float32)),
    "output sized by data": lambda wire: running(wire, tiled_by_input(), np.int32([2**12, 2**12])),
}
