"""The tables of a .tflite file. Numbers passed to a Table are field slots in LiteRT's schema."""

import contextlib
import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Value
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array, Quantization, Shape, TensorInfo, dtype_named
from nnhal.hal.tflite import packed
from nnhal.hal.tflite.builtins import CUSTOM, Builtin
from nnhal.hal.tflite.calls import (
    MAX_RANK,
    TENSOR_TYPES,
    check_quantization,
    check_size,
    option_value,
)
from nnhal.hal.tflite.flatbuffer import Source, Table, damaged

RESOURCE = 13
_DTYPE_NAMES = {code: name for name, code in TENSOR_TYPES.items()}
_PACKED_BITS = {17: 4, 19: 2}
_OTHER_TYPES = {5: "string", RESOURCE: "resource", 14: "variant", 20: "uint4", 21: "float8", 22: "float8"}


@dataclass(slots=True)
class Signature:
    key: str
    subgraph: int
    inputs: list[tuple[str, int]]  # a name and its tensor
    outputs: list[tuple[str, int]]


@dataclass(slots=True)
class Subgraph:
    tensors: list[Table]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: list[Table]

    def tensor(self, index: int) -> Table:
        if not 0 <= index < len(self.tensors):
            raise damaged(f"it refers to tensor {index} and has {len(self.tensors)}")
        return self.tensors[index]


class File:
    def __init__(self, data: Bytes) -> None:
        self._source = Source(data)
        root = self._source.root()
        if (version := root.number(0, "I")) != 3:
            raise damaged(f"expected schema version 3, got {version}")
        # Codes above 127 came with a wider field, and older files fill only the narrow one.
        self._codes: list[tuple[int, str]] = [
            (max(each.number(0, "b"), each.number(3, "i")), each.text(1)) for each in root.tables(1)
        ]
        self.subgraphs = [
            Subgraph(each.tables(0), each.numbers(1, "i"), each.numbers(2, "i"), each.tables(3))
            for each in root.tables(2)
        ]
        self.buffers = root.tables(4)
        self._constants: dict[object, Array] = {}
        self._room = 2**25 + 32 * len(self._source.data)
        self.signatures = [
            Signature(
                key=each.text(2),
                subgraph=each.number(4, "I"),
                inputs=[(entry.text(0), entry.number(1, "I")) for entry in each.tables(0)],
                outputs=[(entry.text(0), entry.number(1, "I")) for entry in each.tables(1)],
            )
            for each in root.tables(7)
        ]
        self.marks_scalars = any(each.number(8, "?") for graph in self.subgraphs for each in graph.tensors)

    def subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < len(self.subgraphs):
            raise damaged(f"it refers to subgraph {index} and has {len(self.subgraphs)}")
        return self.subgraphs[index]

    def code(self, operator: Table) -> tuple[int, str]:
        """The builtin code, and the name of a custom operator."""
        index: int = operator.number(0, "I")
        if index >= len(self._codes):
            raise damaged(f"it refers to operator code {index} and has {len(self._codes)}")
        return self._codes[index]

    def options(self, operator: Table, builtin: Builtin) -> dict[str, Any]:
        if builtin.code == CUSTOM:
            return _flexible_options(self.custom_options(operator), builtin)
        table = operator.table(4) if operator.number(3, "B") == builtin.options_type else None
        if table is None:  # LiteRT then takes zeros, whatever the schema's defaults
            return {name: () if option.default == () else 0 for name, option in builtin.options.items()}
        return {
            name: table.numbers(slot, kind[1]) if kind[0] == "[" else table.number(slot, kind, default)
            for name, (slot, kind, default) in builtin.options.items()
        }

    def custom_options(self, operator: Table) -> memoryview:
        return self._inline_or_beyond(operator, inline=5, offset=9)

    def value(self, tensor: Table) -> Value:
        """A tensor, with its data if it is a constant. Stored densely, that is a view of the file."""
        kind, stored = tensor.number(1, "b"), tensor.numbers(0, "i")
        if kind not in _DTYPE_NAMES and kind not in _PACKED_BITS:
            raise invalid(f"{_OTHER_TYPES.get(kind, f'type {kind}')} tensors are not supported")
        require(not tensor.number(10, "I"), "weights in another file are not supported")
        dtype = dtype_named(_DTYPE_NAMES.get(kind, "int8"))
        shape: Shape = stored
        if len(stored) > MAX_RANK or min(stored, default=0) < -1:
            raise invalid(f"expected at most {MAX_RANK} extents of -1 or more, got {list(stored[:16])}")
        data = self._data(tensor, kind, stored)
        if data is None:
            require(kind not in _PACKED_BITS, "only constants may have fewer than 8 bits")
            signature = tensor.numbers(7, "i")
            marks = signature if len(signature) == len(stored) else stored
            shape = tuple([None if min(pair) < 0 else pair[0] for pair in zip(stored, marks, strict=True)])
        quantization = _quantization(tensor.table(4), len(shape)) if dtype.kind in "iu" else None
        value = Value.of(TensorInfo(shape=shape, dtype=dtype, quantization=quantization), data)
        check_quantization(value)
        check_size(value)
        return value

    def make_room(self, nbytes: int) -> None:
        """Claims memory for data that the file only describes."""
        self._room -= nbytes
        require(self._room >= 0, "its sparse weights and state come to over 32 times the file's size")

    def _data(self, tensor: Table, kind: int, shape: tuple[int, ...]) -> Array | None:
        index, sparsity, count = tensor.number(2, "I"), tensor.table(6), math.prod(shape)
        if index >= max(len(self.buffers), 1):
            raise damaged(f"it refers to buffer {index} and has {len(self.buffers)}")
        view = self._inline_or_beyond(self.buffers[index], inline=0, offset=1) if index else b""
        if not view and not sparsity:
            return None
        require(min(shape, default=0) >= 0, f"a constant cannot have the open shape {list(shape)}")
        key = (index, kind, shape)
        if key in self._constants:
            return self._constants[key]
        dtype = dtype_named(_DTYPE_NAMES.get(kind, "int8"))
        data = np.frombuffer(view, dtype, len(view) // dtype.itemsize)
        # Buffers may overlap, and later stages copy each one, so even a view counts for something.
        self.make_room(
            math.prod(filter(None, shape)) * dtype.itemsize * (1 if sparsity or kind in _PACKED_BITS else 8)
        )
        if kind in _PACKED_BITS:
            data = packed.widen(data, _PACKED_BITS[kind], count)
        if sparsity:
            data = packed.densify(data, shape, sparsity)
        require(len(data) >= count, f"shape {list(shape)} needs {count} elements, got {len(data)}")
        self._constants[key] = data[:count].reshape(shape)
        return self._constants[key]

    def _inline_or_beyond(self, table: Table, inline: int, offset: int) -> memoryview:
        """Files of over 2 GB keep data past the end of the flatbuffer."""
        start = table.number(offset, "Q")
        return self._source.span(start, table.number(offset + 1, "Q")) if start > 1 else table.view(inline)


def _quantization(table: Table | None, rank: int) -> Quantization | None:
    if table is None:
        return None
    require(table.number(4, "B") <= 1, "blockwise quantization is not supported")
    scales, zero_points = table.numbers(2, "f"), table.numbers(3, "q")
    if not any(scales):
        return None
    zero_point = zero_points if len(set(zero_points)) > 1 else zero_points[0] if zero_points else 0
    if len(scales) == 1 and isinstance(zero_point, int):
        return Quantization(scales[0], zero_point)
    # Old converters gave a bias its filter's axis. A vector has only one.
    return Quantization(scales, zero_point, 0 if rank == 1 else table.number(6, "i"))


def _flexible_options(data: memoryview, builtin: Builtin) -> dict[str, Any]:
    from flatbuffers import flexbuffers

    require(len(data) <= 4096, f"its options take {len(data)} bytes")
    options = builtin.defaults
    try:
        entries = flexbuffers.GetRoot(bytes(data)).AsMap
        for name in options:
            with contextlib.suppress(KeyError):
                options[name] = option_value(builtin, name, [entries[name].AsFloat])
    except (ValueError, TypeError, IndexError, OverflowError, struct.error):
        raise invalid("its options are not a FlexBuffer map of numbers") from None
    return options
