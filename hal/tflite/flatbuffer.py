"""FlatBuffers, read with every offset checked and written in one forward pass.

The generated accessors trust their input, cost microseconds a field and come only with the runtime.
Field kinds are `struct` codes.
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from nnhal.hal.errors import HalError, invalid
from nnhal.hal.model import Bytes

_UNPACK = {kind: struct.Struct("<" + kind).unpack_from for kind in "?bBHiIqQf"}
_OFFSET = struct.Struct("<I")
_MAX_SLOTS = 16  # no table that we read has more
_BLOB_ALIGNMENT = 64


def damaged(detail: str) -> HalError:
    return invalid(f"truncated, damaged or not a .tflite file: {detail}")


class Source:
    """The bytes, and how much more may be decoded: shared offsets can make a small file look vast."""

    def __init__(self, data: Bytes) -> None:
        self.data = memoryview(data).cast("B").toreadonly()
        self.allowance = 2 * len(self.data) + 4096
        self.vtables: dict[int, tuple[tuple[int, ...], int]] = {}

    def root(self) -> "Table":
        return Table(self, _UNPACK["I"](self.data, 0)[0])

    def span(self, start: int, length: int) -> memoryview:
        if start + length > len(self.data):
            raise damaged(f"{length} bytes at {start} reach past its end at {len(self.data)}")
        return self.data[start : start + length]

    def read_vtable(self, start: int) -> tuple[tuple[int, ...], int]:
        """The offset of each field, and the number of slots up to the last that is filled."""
        count = _UNPACK["H"](self.data, start)[0] // 2 - 2 if start >= 0 else -1
        if count < 0:
            raise damaged(f"there is no field list at {start}")
        self.spend(count)
        offsets = struct.unpack_from(f"<{count}H", self.data, start + 4)
        width = max((slot + 1 for slot, offset in enumerate(offsets) if offset), default=0)
        self.vtables[start] = (offsets + (0,) * _MAX_SLOTS)[:_MAX_SLOTS], width
        return self.vtables[start]

    def spend(self, items: int) -> None:
        self.allowance -= items
        if self.allowance < 0:
            raise damaged("it describes more than its size can hold")


class Table:
    """Reading past the end raises struct.error."""

    __slots__ = ("_offsets", "_source", "position", "width")

    def __init__(self, source: Source, start: int) -> None:
        vtable = start - _UNPACK["i"](source.data, start)[0]
        self._source, self.position = source, start
        self._offsets, self.width = source.vtables.get(vtable) or source.read_vtable(vtable)

    def refuse_fields_past(self, known: int, what: str) -> None:
        """A field that a later schema added may change the meaning of all the others."""
        if self.width > known:
            raise invalid(f"field {self.width - 1} of {what} is unknown")

    def number(self, slot: int, kind: str, default: Any = 0) -> Any:
        offset = self._offsets[slot]
        return _UNPACK[kind](self._source.data, self.position + offset)[0] if offset else default

    def table(self, slot: int) -> "Table | None":
        return Table(self._source, self._target(slot)) if self._offsets[slot] else None

    def view(self, slot: int, itemsize: int = 1) -> memoryview:
        """A vector's bytes, not copied."""
        start, count = self._vector(slot)
        return self._source.span(start, count * itemsize)

    def numbers(self, slot: int, kind: str) -> tuple[Any, ...]:
        if not self._offsets[slot]:
            return ()
        start, count = self._vector(slot)
        self._source.spend(count)
        return struct.unpack_from(f"<{count}{kind}", self._source.data, start)

    def text(self, slot: int) -> str:
        view = self.view(slot)
        self._source.spend(len(view))
        return str(view, "utf-8", "replace")

    def tables(self, slot: int) -> list["Table"]:
        start, count = self._vector(slot)
        self._source.spend(8 * count)
        offsets = self.numbers(slot, "I")
        return [Table(self._source, start + 4 * index + offset) for index, offset in enumerate(offsets)]

    def _target(self, slot: int) -> int:
        field = self.position + self._offsets[slot]
        return field + _UNPACK["I"](self._source.data, field)[0]  # type: ignore[no-any-return]

    def _vector(self, slot: int) -> tuple[int, int]:
        if not self._offsets[slot]:
            return 0, 0
        target = self._target(slot)
        return target + 4, _UNPACK["I"](self._source.data, target)[0]


# A table to write: slot -> (kind, value). Beside numbers, the kinds are "table", "tables", "blob", and
# "[x" for a vector of x.
Fields: TypeAlias = dict[int, tuple[str, Any]]


@dataclass(frozen=True, slots=True)
class _Layout:
    vtable: bytes
    offsets: list[int]
    packer: struct.Struct


def write(root: Fields, identifier: bytes) -> bytes:
    """The flatbuffer, followed by its blobs. A blob's field is its 64-bit position in the whole."""
    writer = _Writer(identifier)
    writer.link(0, writer.table(root))
    pieces: list[Bytes] = [writer.out]
    end = len(writer.out)
    for field, blob in writer.blobs:
        gap = -end % _BLOB_ALIGNMENT
        struct.pack_into("<Q", writer.out, field, end + gap)
        pieces += [bytes(gap), blob]
        end += gap + len(blob)
    return b"".join([*pieces, bytes(_BLOB_ALIGNMENT)])  # vector loads may run past the last element


class _Writer:
    def __init__(self, identifier: bytes) -> None:
        self.out = bytearray(4) + identifier
        self.blobs: list[tuple[int, Bytes]] = []
        self._vtables: dict[bytes, int] = {}

    def link(self, field: int, target: int) -> None:
        _OFFSET.pack_into(self.out, field, target - field)

    def table(self, fields: Fields) -> int:
        out = self.out
        layout = _layout(tuple([(slot, kind) for slot, (kind, _) in fields.items()]))
        if layout.vtable not in self._vtables:
            self._vtables[layout.vtable] = self._align(2)
            out += layout.vtable
        start = self._align(8)
        numbers = [value if len(kind) == 1 else 0 for kind, value in fields.values()]
        out += layout.packer.pack(start - self._vtables[layout.vtable], *numbers)
        for (kind, value), offset in zip(fields.values(), layout.offsets, strict=True):
            if kind[0] == "[":
                self.link(start + offset, self._vector(kind[1], value))
            elif kind == "blob":
                self.blobs.append((start + offset, value))
            elif len(kind) > 1:
                self.link(start + offset, self.table(value) if kind == "table" else self._tables(value))
        return start

    def _tables(self, tables: Sequence[Fields]) -> int:
        start = self._vector("I", [0] * len(tables))
        for index, fields in enumerate(tables, 1):
            self.link(start + 4 * index, self.table(fields))
        return start

    def _vector(self, kind: str, items: Sequence[Any]) -> int:
        start = self._align(8, ahead=4)
        self.out += struct.pack(f"<I{len(items)}{kind}x", len(items), *items)  # the zero ends a string
        return start

    def _align(self, multiple: int, ahead: int = 0) -> int:
        self.out += bytes(-(len(self.out) + ahead) % multiple)
        return len(self.out)


@functools.cache
def _layout(fields: tuple[tuple[int, str], ...]) -> _Layout:
    codes, offsets = "<i", []
    for _, kind in fields:
        code = kind if len(kind) == 1 else "Q" if kind == "blob" else "I"
        codes += "x" * (-struct.calcsize(codes) % struct.calcsize(code))
        offsets.append(struct.calcsize(codes))
        codes += code
    by_slot = {slot: offset for (slot, _), offset in zip(fields, offsets, strict=True)}
    slots = [by_slot.get(slot, 0) for slot in range(max(by_slot, default=-1) + 1)]
    vtable = struct.pack(f"<{2 + len(slots)}H", 4 + 2 * len(slots), struct.calcsize(codes), *slots)
    return _Layout(vtable, offsets, struct.Struct(codes))
