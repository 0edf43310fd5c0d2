"""The tables of a .tflite file. Numbers passed to a Table are field slots in LiteRT's schema."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Value
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array, DType, Quantization, Shape, TensorInfo, dtype_named
from nnhal.hal.tflite import packed
from nnhal.hal.tflite.calls import MAX_RANK, TENSOR_TYPES, check_quantization, check_size
from nnhal.hal.tflite.flatbuffer import Source, Table, damaged

RESOURCE = 13
# How many fields each table has in the schema that this reader follows.
WIDTHS = {
    "Model": 10,
    "OperatorCode": 4,
    "SubGraph": 6,
    "Operator": 14,
    "Tensor": 11,
    "QuantizationParameters": 7,
    "Buffer": 3,
}
_QUANTIZATION_DETAILS = {1: "custom", 2: "blockwise", 3: "multi-axis"}
_DTYPE_NAMES = {code: name for name, code in TENSOR_TYPES.items()}
_OTHER_TYPES = {5: "string", RESOURCE: "resource", 14: "variant", 20: "uint4", 21: "float8", 22: "float8"}


class OperatorCode(NamedTuple):
    builtin: int
    custom_name: str
    version: int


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
        root.refuse_fields_past(WIDTHS["Model"], "the model")
        self.metadata = {each.text(0): each.number(1, "I") for each in reversed(root.tables(6))}  # to buffers
        require("COMPRESSION_METADATA" not in self.metadata, "COMPRESSION_METADATA is not supported")
        self._codes = [_operator_code(each) for each in root.tables(1)]
        self.subgraphs = [_subgraph(each) for each in root.tables(2)]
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

    def code(self, operator: Table) -> OperatorCode:
        index: int = operator.number(0, "I")
        if index >= len(self._codes):
            raise damaged(f"it refers to operator code {index} and has {len(self._codes)}")
        return self._codes[index]

    def custom_options(self, operator: Table) -> memoryview:
        require(not operator.number(6, "b"), "its custom_options_format is not supported")
        return self._inline_or_beyond(operator, inline=5, offset=9)

    def buffer(self, index: int) -> memoryview:
        if index >= max(len(self.buffers), 1):
            raise damaged(f"it refers to buffer {index} and has {len(self.buffers)}")
        if not index:
            return memoryview(b"")
        self.buffers[index].refuse_fields_past(WIDTHS["Buffer"], "its buffer")
        return self._inline_or_beyond(self.buffers[index], inline=0, offset=1)

    def value(self, tensor: Table) -> Value:
        """A tensor, with its data if it is a constant. Stored densely, that is a view of the file."""
        tensor.refuse_fields_past(WIDTHS["Tensor"], "the tensor")
        kind, stored = tensor.number(1, "b"), tensor.numbers(0, "i")
        if kind not in _DTYPE_NAMES and kind not in packed.BITS:
            raise invalid(f"{_OTHER_TYPES.get(kind, f'type {kind}')} tensors are not supported")
        require(not tensor.number(10, "I"), "weights in another file are not supported")
        dtype = dtype_named(_DTYPE_NAMES.get(kind, "int8"))
        shape: Shape = stored
        if len(stored) > MAX_RANK or min(stored, default=0) < -1:
            raise invalid(f"expected at most {MAX_RANK} extents of -1 or more, got {list(stored[:16])}")
        data = self._data(tensor, kind, stored)
        if data is None:
            require(kind not in packed.BITS, "only constants may have fewer than 8 bits")
            signature = tensor.numbers(7, "i")
            marks = signature if len(signature) == len(stored) else stored
            shape = tuple([None if min(pair) < 0 else pair[0] for pair in zip(stored, marks, strict=True)])
        quantization = _quantization(tensor.table(4), dtype, len(shape))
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
        view = self.buffer(index)
        if not view and not sparsity:
            return None
        require(min(shape, default=0) >= 0, f"a constant cannot have the open shape {list(shape)}")
        # Converters share a buffer among tensors with the same values, wherever each one places them.
        key = (index, kind, shape, sparsity and sparsity.position)
        if key in self._constants:
            return self._constants[key]
        dtype = dtype_named(_DTYPE_NAMES.get(kind, "int8"))
        data = np.frombuffer(view, dtype, len(view) // dtype.itemsize)
        # Buffers may overlap, and later stages copy each one, so even a view counts for something.
        self.make_room(
            math.prod(filter(None, shape)) * dtype.itemsize * (1 if sparsity or kind in packed.BITS else 8)
        )
        if kind in packed.BITS:
            data = packed.widen(data, packed.BITS[kind], count)
        if sparsity:
            data = packed.densify(data, shape, sparsity)
        require(len(data) >= count, f"shape {list(shape)} needs {count} elements, got {len(data)}")
        self._constants[key] = data[:count].reshape(shape)
        return self._constants[key]

    def _inline_or_beyond(self, table: Table, inline: int, offset: int) -> memoryview:
        """Files of over 2 GB keep data past the end of the flatbuffer."""
        view, start = table.view(inline), table.number(offset, "Q")
        return view if view or start <= 1 else self._source.span(start, table.number(offset + 1, "Q"))


def _operator_code(table: Table) -> OperatorCode:
    table.refuse_fields_past(WIDTHS["OperatorCode"], "an operator code")
    # Codes above 127 came with a wider field, and older files fill only the narrow one.
    return OperatorCode(
        max(table.number(0, "b"), table.number(3, "i")), table.text(1), table.number(2, "i", 1)
    )


def _subgraph(table: Table) -> Subgraph:
    table.refuse_fields_past(WIDTHS["SubGraph"], "a subgraph")
    return Subgraph(table.tables(0), table.numbers(1, "i"), table.numbers(2, "i"), table.tables(3))


def _quantization(table: Table | None, dtype: DType, rank: int) -> Quantization | None:
    if table is None:
        return None
    table.refuse_fields_past(WIDTHS["QuantizationParameters"], "its quantization")
    if details := table.number(4, "B"):
        raise invalid(
            f"{_QUANTIZATION_DETAILS.get(details, f'type {details}')} quantization is not supported"
        )
    if dtype.kind not in "iu":
        return None
    scales, zero_points = table.numbers(2, "f"), table.numbers(3, "q")
    if not any(scales):
        require(not (scales and any(zero_points)), "a zero point with a scale of 0 is not supported")
        return None
    zero_point = zero_points if len(set(zero_points)) > 1 else zero_points[0] if zero_points else 0
    if len(scales) == 1 and isinstance(zero_point, int):
        return Quantization(scales[0], zero_point)
    # Old converters gave a bias its filter's axis. A vector has only one.
    return Quantization(scales, zero_point, 0 if rank == 1 else table.number(6, "i"))
