"""Bytes to messages, within bounds: two bytes on the wire can be a hundred once parsed."""

from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.hal.wire.framing import WORTH_SPLITTING, split_fields, split_off

# Messages up to this size can do little harm, and are neither inspected nor put on the ledger.
SMALL_BYTES = 128 * 1024
MOST_FIELDS = 65_536
_TEXTS = (FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_STRING)
_FLOATS = (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE)
# KServe's typed tensors: the one place where a long list of numbers is data.
_NUMBERS_ARE_DATA = "InferTensorContents"


def decode(kind: type[Message], data: Bytes) -> Any:
    if len(data) > SMALL_BYTES:
        parsed_size(kind.DESCRIPTOR, data)
    return parse(kind, data)


def parse(kind: type[Message], data: Bytes) -> Any:
    """For data that is small, or that `parsed_size` has passed."""
    try:
        return kind.FromString(data)  # type: ignore[arg-type]  # it takes any buffer
    except DecodeError:
        raise invalid(f"the request is not a serialized {kind.DESCRIPTOR.name}") from None


def parse_with_tensors(kind: type[Message], data: Bytes, name: str) -> tuple[Any, list[Bytes]]:
    """The message, and apart from it the items of one repeated bytes field."""
    if len(data) > WORTH_SPLITTING:
        rest, items = split_off(data, kind.DESCRIPTOR.fields_by_name[name].number)
        if len(rest) < len(data) // 8:  # views keep all of `data`, of which only they are accounted for
            return parse(kind, rest), items
    message = parse(kind, data)
    return message, getattr(message, name)[:]


def parsed_size(descriptor: Any, data: Bytes) -> int:
    """About how many bytes parsing would take. Refuses a message of too many parts."""
    parts, size = 0, len(data)
    pending: list[tuple[Descriptor, Bytes]] = [(descriptor, data)]
    while pending:
        message, contents = pending.pop()
        for field in split_fields(contents):
            parts += 1
            if field.contents and (known := message.fields_by_number.get(field.number)):
                if known.message_type:
                    pending.append((known.message_type, field.contents))
                elif known.type in _TEXTS:
                    pass
                elif message.name != _NUMBERS_ARE_DATA:
                    parts += len(field.contents)
                elif known.type not in _FLOATS:
                    size += 8 * len(field.contents)
            if parts > MOST_FIELDS:
                raise HalError(
                    ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
                    f"the {descriptor.name} has over {MOST_FIELDS:,} fields and numbers",
                )
    return size
