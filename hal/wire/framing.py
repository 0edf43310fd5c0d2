"""Protobuf's outermost framing, so that weights and tensors pass in and out of messages uncopied."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array

# Below this size, letting protobuf copy a message's data is quicker than walking it in Python.
WORTH_SPLITTING = 64 * 1024

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class WireField(NamedTuple):
    number: int
    whole: memoryview  # with its tag
    contents: memoryview | None  # of a bytes, string or message field


@functools.lru_cache(1024)
def field_header(number: int, length: int) -> bytes:
    """What precedes the `length` bytes of a bytes or message field."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def split_fields(message: Bytes) -> Iterator[WireField]:
    """The top-level fields of a serialized message, as views of it."""
    view = memoryview(message)
    end = 0
    while end < len(view):
        start, contents = end, None
        tag, end = _read_varint(view, end)
        if tag & 7 == _LENGTH_DELIMITED:
            length, begin = _read_varint(view, end)
            end = begin + length
            contents = view[begin:end]
        elif tag & 7 == _VARINT:
            end = _read_varint(view, end)[1]
        elif tag & 7 in _FIXED_WIDTHS:
            end += _FIXED_WIDTHS[tag & 7]
        else:
            raise invalid(f"byte {start} does not start a protobuf field")
        if end > len(view):
            raise invalid(f"truncated: the field at byte {start} ends at {end}, past all {len(view)} bytes")
        yield WireField(tag >> 3, view[start:end], contents)


def split_off(message: Bytes, number: int) -> tuple[bytes, list[Bytes]]:
    """The message without one repeated bytes field, and that field's items as views."""
    rest: list[Bytes] = []
    items: list[Bytes] = []
    for field in split_fields(message):
        if field.number == number and field.contents is not None:
            items.append(field.contents)
        else:
            rest.append(field.whole)
    return b"".join(rest), items


def tensor_fields(number: int, arrays: Iterable[Array]) -> list[Any]:
    """Pieces for `bytes.join` that add C-contiguous arrays to a repeated bytes field."""
    pieces: list[Any] = []
    for array in arrays:
        pieces += field_header(number, array.nbytes), array
    return pieces


def bytes_fields(number: int, items: Iterable[bytes]) -> list[bytes]:
    """Pieces for `bytes.join` that add items to a repeated bytes field."""
    pieces: list[bytes] = []
    for item in items:
        pieces += field_header(number, len(item)), item
    return pieces


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _read_varint(view: memoryview, start: int) -> tuple[int, int]:
    if start < len(view) and (number := view[start]) < 0x80:
        return number, start + 1
    number = 0
    for count, byte in enumerate(view[start : start + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise invalid(f"truncated or corrupt: no number at byte {start}")
