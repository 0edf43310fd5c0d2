"""Seeded mutations of valid models, requests and EV commands, sent to a real server."""

import collections
import functools
import math
import random
import re
import struct

import grpc
import numpy as np

from nnhal.client.conformance import load_cases
from nnhal.hal import Model
from nnhal.hal.ev.descriptors import EvCommand, EvDType, EvLayoutKind, EvOpType, EvTensorDesc
from nnhal.hal.graph.single_op import single_op_model
from nnhal.hal.serde import to_proto
from nnhal.hal.tensor import dtype_named
from tests.data import data_file
from tests.networks import accumulator, counter
from tests.server.specimens import request_of, specimens

NUMBERS = [0, 1, -1, 2, 3, 4, 7, 64, 255, 256, 2**15, 2**16, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)]
REALS = [0.0, -1.0, 1e-38, 1e38, math.inf, math.nan]
FILES = ["tflm_hello_world_f32", "tflm_mnist_lstm_int8", "tiny_kws_dscnn_int8", "mww_okay_nabu_stateful_int8"]
# How the server words an exception that it did not expect, or a process that it lost.
UNHANDLED = re.compile(r"a bug in the server|compiler failed|crashed|execution failed|\b[A-Z]\w+Error\b")
PATIENCE = 30
# 20,000 in all.
BATCHES = [
    (kind, seed, 1000) for kind, n in (("models", 10), ("requests", 5), ("commands", 5)) for seed in range(n)
]


def mutate_bytes(data, chance):
    data, at = bytearray(data), chance.randrange(len(data) or 1)
    match chance.randrange(8):
        case 0:
            del data[at:]
        case 1:
            data[at:at] = chance.randbytes(chance.randint(1, 8))
        case 2 | 3 | 4:
            data[at : at + 1] = chance.choice([chance.randbytes(1), bytes([chance.randrange(9)])])
        case 5:
            data[at & ~3 : (at & ~3) + 4] = struct.pack("f", chance.choice(REALS))
        case _:
            size = chance.choice([4, 4, 8])
            word = (chance.choice(NUMBERS) % 256**size).to_bytes(size, "little")
            data[at & -size : (at & -size) + size] = word
    return bytes(data)


def other_value(value, chance):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return chance.choice([chance.choice(NUMBERS), value + 1, value - 1, value * 2, chance.randrange(110)])
    if isinstance(value, float):
        return chance.choice(REALS)
    if isinstance(value, str):
        return chance.choice(["", value[:-1], value[:99] * 99, "\0\n%s{}\u2028"])
    return mutate_bytes(value, chance)


def mutate(message, chance):
    """Changes one field, at any depth."""
    present = [field for field, _ in message.ListFields()]
    field = chance.choice(present if present and chance.random() < 0.85 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    try:
        if chance.random() < 0.03:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            value[chance.choice(NUMBERS)] = chance.randbytes(16)
        elif field.is_repeated and not value:
            value.add() if field.message_type else value.append({9: "x", 12: b"x"}.get(field.type, 1))
        elif field.is_repeated:
            at, roll = chance.randrange(len(value)), chance.random()
            if roll < 0.07:
                del value[at]
            elif roll < 0.14:
                value.append(value[at])
            elif field.message_type:
                mutate(value[at], chance)
            else:
                value[at] = other_value(value[at], chance)
        elif field.message_type:
            mutate(value, chance)
        else:
            setattr(message, field.name, other_value(value, chance))
    except ValueError:  # the number does not fit the field
        mutate(message, chance)


def mutant_of(message, chance):
    mutant = type(message).FromString(message.SerializeToString())
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        mutate(mutant, chance)
    return mutant


@functools.cache
def valid_models(suite):
    cases = [to_proto(case.model) for case in load_cases(data_file(f"conformance/{suite}"))]
    files = [to_proto(Model.load(data_file(f"models/{name}.tflite"))) for name in FILES]
    own = [to_proto(model) for model in (accumulator(), counter())]
    return cases + (files + own) * (1 + len(cases) // 30)


@functools.cache
def valid_commands():
    """Models of one EV operation, each with its packed command if it has one."""
    floats, image = EvTensorDesc.dense(EvDType.FP32, (2, 3, 2)), np.zeros((32, 32, 3), np.uint8)
    tiles = EvTensorDesc(layout_kind=EvLayoutKind.TILED, sizes=(2, 3, 2), tile_sizes=(2, 2, 2), addr=64)
    bytes_ = EvTensorDesc.dense(EvDType.INT8, (2, 3, 2), addr=320)
    models = []
    for op, source, target in [
        (EvOpType.QUANTTESS, floats, tiles),
        (EvOpType.DETESSDEQUANT, tiles, floats),
        (EvOpType.TESSELLATE, bytes_, tiles),
        (EvOpType.DETESSELLATE, tiles, bytes_),
        (EvOpType.QUANTIZE, floats, bytes_),
    ]:
        packed = EvCommand(op_type=op, inputs=[source], outputs=[target]).pack()
        scaling = {"q_scale": 1, "q_zp": 0} if op.name.startswith("QUANT") else {}
        scaling |= {"dq_scale_array": [1], "dq_zp_array": [0]} if "DEQUANT" in op.name else {}
        models.append((single_op_model("ev.command", [bytes(512)], command=packed, **scaling)[0], packed))
    for name, x, attributes in [
        ("ev.tessellate", image.view(np.int8), {"tile_sizes": (4, 4, 2)}),
        ("cvu.preproc", image, {"input_img_type": "RGB", "shape": (16, 16, 3)}),
        ("cvu.grider_fast", image[..., 0], {"max_features": 30}),
    ]:
        models.append((single_op_model(name, [x], **attributes)[0], b""))
    return [(to_proto(model), packed) for model, packed in models]


class Fuzzer:
    """Each method sends `count` mutants. `faults` gathers whatever was neither a result nor a refusal."""

    def __init__(self, wire, seed):
        self.wire, self.chance = wire, random.Random(seed)
        self.outcomes, self.faults = collections.Counter(), []

    def models(self, count, suite=""):
        for _ in range(count):
            self._try_model(mutant_of(self.chance.choice(valid_models(suite)), self.chance))

    def commands(self, count):
        for _ in range(count):
            model, packed = self.chance.choice(valid_commands())
            mutant, values = type(model).FromString(model.SerializeToString()), model.operand_values
            if packed:
                changed = mutate_bytes(packed, self.chance).ljust(len(packed), b"\0")[: len(packed)]
                assert packed in values
                mutant.operand_values = values.replace(packed, changed)
            else:
                mutant.operand_values = mutate_bytes(values, self.chance)
            self._try_model(mutant)

    def requests(self, count):
        while count > 0:
            with self.wire.session():
                for name, request in list(specimens(self.wire)[1].items())[:count]:
                    if self.chance.random() < 0.2:
                        self._send(name, mutate_bytes(request.SerializeToString(), self.chance))
                    else:
                        self._send(name, mutant_of(request, self.chance))
                    count -= 1

    def _try_model(self, model):
        if not (prepared := self._send("IDevice/prepareModel", model=model)):
            return
        shapes = [[max(extent, 1) for extent in spec.dimensions] for spec in prepared.inputs]
        sizes = [
            math.prod(s) * dtype_named(x.dtype).itemsize for s, x in zip(shapes, prepared.inputs, strict=True)
        ]
        if sum(sizes) <= 2**20:
            fill = self.chance.choice([self.chance.randbytes, bytes])
            self._send(
                "IPreparedModel/executeSynchronously",
                prepared_model=prepared.prepared_model,
                input_shapes={"ranks_and_extents": [n for shape in shapes for n in (len(shape), *shape)]},
                inputs=[fill(size) for size in sizes],
                loop_timeout_duration_ns=10**7,
            )
        self.wire.call("ISession/release", handles=[prepared.prepared_model])

    def _send(self, name, request=None, **fields):
        try:
            replies = self.wire.send(
                name, request_of(name, **fields) if fields else request, timeout=PATIENCE
            )
        except grpc.RpcError as error:
            code, text, replies = error.code(), error.details(), [None]
            # With no request id, the answer is not the server's own: it hung, or it went.
            lost = "x-request-id" not in dict(error.trailing_metadata() or ())
        else:
            code, lost = grpc.StatusCode.OK, False
            text = " ".join(each.error.message for reply in replies for each in getattr(reply, "replies", ()))
        self.outcomes[name.partition("/")[2], code.name] += 1
        if lost or UNHANDLED.search(text):
            self.faults.append(f"{name}: {code.name}: {text}")
        return replies[0] if replies else None
