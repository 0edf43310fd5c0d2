"""A Model as bytes: the file that `Model.save` writes, the upload, and the server's cache entry."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from itertools import islice

from blake3 import blake3

from nnhal.hal import serde
from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, require
from nnhal.hal.model import Bytes, Memory, Model
from nnhal.hal.wire.framing import WireField, field_header, split_fields
from nnhal.protos.v1 import model_pb2

MAX_POOLS = 65_536
GRAPH_BYTES_PER_OPERATION = 320
OPERANDS_PER_OPERATION = 3
_MAX_FIELDS = 2 * MAX_POOLS
_MAX_POOL_FIELDS = 8
_MAIN = model_pb2.Model.MAIN_FIELD_NUMBER
_SUBGRAPHS = (_MAIN, model_pb2.Model.REFERENCED_FIELD_NUMBER)
_OPERAND_VALUES = model_pb2.Model.OPERAND_VALUES_FIELD_NUMBER
_POOLS = model_pb2.Model.POOLS_FIELD_NUMBER
_POOL_DATA = model_pb2.Memory.DATA_FIELD_NUMBER


def encode_model(model: Model) -> list[Bytes]:
    """Pieces that join into the serialized Model. Weights among them are the model's own, not copies."""
    graph = serde.to_proto(dataclasses.replace(model, operand_values=b"", pools=[]))
    main = graph.main.SerializeToString(deterministic=True)
    graph.ClearField("main")
    values = memoryview(model.operand_values).cast("B")
    return [
        field_header(_OPERAND_VALUES, len(values)),
        values,
        *(piece for pool in model.pools for piece in _encode_pool(pool)),
        graph.SerializeToString(deterministic=True),
        # Protobuf has no end mark. With the main subgraph last, no truncated file passes for a model.
        field_header(_MAIN, len(main)),
        main,
    ]


def decode_model(data: Bytes) -> Model:
    """The model's weights are views of `data`."""
    graph: list[Bytes] = []
    values: Bytes = b""
    pools = []
    for field in _fields_of(data):
        if field.number == _OPERAND_VALUES and field.contents is not None:
            values = field.contents
        elif field.number == _POOLS and field.contents is not None:
            pools.append(_decode_pool(field.contents))
        else:
            graph.append(field.whole)
    model = serde.from_bytes(Model, b"".join(graph))
    require(
        model.main.operands or model.main.operations, "truncated, or not a model: it has no main subgraph"
    )
    return dataclasses.replace(model, operand_values=values, pools=pools)


def check_graph_size(data: Bytes, max_operations: int) -> None:
    """Refuses a graph that is too large before `decode_model` spends minutes and gigabytes on it."""
    fields = [field for field in _fields_of(data) if field.number not in (_OPERAND_VALUES, _POOLS)]
    nbytes = sum(len(field.whole) for field in fields)
    if nbytes > (most := max(GRAPH_BYTES_PER_OPERATION * max_operations, 2**26)):
        raise _too_large("bytes besides its constants", most)
    if nbytes <= 2 * max_operations:  # too short to hold too many
        return
    limits = {"operations": max_operations, "operands": max(OPERANDS_PER_OPERATION * max_operations, 2**16)}
    names = {field.number: field.name for field in model_pb2.Subgraph.DESCRIPTOR.fields}
    counts: collections.Counter[str] = collections.Counter()
    for subgraph in (field.contents for field in fields if field.number in _SUBGRAPHS and field.contents):
        for field in split_fields(subgraph):
            counts[name := names.get(field.number, "unknown fields")] += 1
            if counts[name] > (most := limits.get(name, limits["operands"])):
                raise _too_large(name, most)


def inline_pools(data: Bytes, read: Callable[[str], Bytes]) -> list[Bytes] | None:
    """The model with the contents of server memory in place of its handles, or None if it has none."""
    pieces: list[Bytes] = []
    found = False
    for field in _fields_of(data):
        if field.number == _POOLS and field.contents and (handle := _decode_pool(field.contents).handle):
            pieces += _encode_pool(Memory(data=read(handle)))
            found = True
        else:
            pieces.append(field.whole)
    return pieces if found else None


def digest(pieces: Iterable[Bytes]) -> bytes:
    """The 32-byte BLAKE3 hash of a serialized model, and so its default cache token."""
    hasher = blake3()
    for piece in pieces:
        hasher.update(piece)
    return hasher.digest()


def _too_large(what: str, limit: int) -> HalError:
    message = f"the model has too many {what}: the limit is {limit:,} (--max-operations)"
    return HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)


def _fields_of(message: Bytes) -> list[WireField]:
    fields = list(islice(split_fields(message), _MAX_FIELDS + 1))
    require(len(fields) <= _MAX_FIELDS, f"the model has over {_MAX_FIELDS} pools, subgraphs and extensions")
    return fields


def _encode_pool(pool: Memory) -> list[Bytes]:
    data = memoryview(pool.data).cast("B")
    head = serde.to_bytes(dataclasses.replace(pool, data=b"")) + field_header(_POOL_DATA, len(data))
    return [field_header(_POOLS, len(head) + len(data)) + head, data]


def _decode_pool(message: memoryview) -> Memory:
    fields = list(islice(split_fields(message), _MAX_POOL_FIELDS + 1))
    require(len(fields) <= _MAX_POOL_FIELDS, "a pool of the model is not a serialized Memory")
    pool = serde.from_bytes(Memory, b"".join(field.whole for field in fields if field.number != _POOL_DATA))
    for field in fields:
        if field.number == _POOL_DATA and field.contents is not None:
            pool.data = field.contents
    return pool
