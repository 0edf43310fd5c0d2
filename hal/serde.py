"""Dataclasses to and from the protobuf messages of the same name, field by field."""

import dataclasses
import functools
import importlib
import pkgutil
import typing
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar, cast

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.protos import v1

T = TypeVar("T")


def to_proto(struct: object) -> Any:
    kind: type = type(struct)
    try:
        return _message_class(kind)(**_to_fields(struct))
    except (TypeError, ValueError) as error:
        raise invalid(f"a field of {kind.__name__} has an impossible value: {error}") from error


def from_proto(kind: type[T], message: Message) -> T:
    """An absent `optional` or message field takes the dataclass's default, if it has one."""
    values = {}
    for field in _fields(cast(type, kind)):
        if field.may_be_absent and not message.HasField(field.wire_name):
            continue
        value = getattr(message, field.wire_name)
        if field.repeated:
            value = [field.decode(item) for item in value] if field.decode else value[:]
        elif field.decode:
            value = field.decode(value)
        values[field.name] = value
    return kind(**values)


def to_bytes(struct: object) -> bytes:
    return bytes(to_proto(struct).SerializeToString(deterministic=True))


def from_bytes(kind: type[T], data: Bytes) -> T:
    try:
        return from_proto(kind, _message_class(cast(type, kind)).FromString(bytes(data)))
    except DecodeError as error:
        raise invalid(f"the bytes are not a serialized {kind.__name__}") from error


class _Field(NamedTuple):
    name: str
    wire_name: str  # differs from `name` for the members of a oneof
    repeated: bool
    may_be_absent: bool
    is_message: bool
    encode: Callable[[Any], Any] | None
    decode: Callable[[Any], Any] | None


def _to_fields(struct: object) -> dict[str, Any]:
    values = {}
    for field in _fields(cast(type, type(struct))):
        value = getattr(struct, field.name)
        if value is None:
            continue
        if field.name != field.wire_name and field.is_message != dataclasses.is_dataclass(value):
            continue  # the oneof's other member
        if field.encode:
            value = [field.encode(item) for item in value] if field.repeated else field.encode(value)
        values[field.wire_name] = value
    return values


@functools.cache
def _load_messages() -> None:
    for module in pkgutil.iter_modules(v1.__path__):
        if module.name.endswith("_pb2"):
            importlib.import_module(f"{v1.__name__}.{module.name}")


def _descriptor(kind: type) -> Descriptor:
    _load_messages()
    descriptor: Descriptor = descriptor_pool.Default().FindMessageTypeByName(f"nnhal.v1.{kind.__name__}")
    return descriptor


@functools.cache
def _message_class(kind: type) -> type[Message]:
    return message_factory.GetMessageClass(_descriptor(kind))


@functools.cache
def _fields(kind: type) -> list[_Field]:
    descriptor, hints = _descriptor(kind), typing.get_type_hints(kind)
    fields = []
    for field in dataclasses.fields(kind):
        oneof = descriptor.oneofs_by_name.get(field.name)
        has_default = (field.default, field.default_factory) != (dataclasses.MISSING, dataclasses.MISSING)
        for wire in oneof.fields if oneof else [descriptor.fields_by_name[field.name]]:
            fields.append(
                _Field(
                    field.name,
                    wire.name,
                    wire.is_repeated,
                    wire.has_presence and has_default,
                    wire.type == FieldDescriptor.TYPE_MESSAGE,
                    *_converters(wire.type, hints[field.name]),
                )
            )
    return fields


def _converters(wire_type: int, hint: Any) -> tuple[Callable[[Any], Any] | None, Callable[[Any], Any] | None]:
    if wire_type == FieldDescriptor.TYPE_BYTES:
        return _as_bytes, None
    for kind in _classes_in(hint):
        if wire_type == FieldDescriptor.TYPE_MESSAGE and dataclasses.is_dataclass(kind):
            return _to_fields, functools.partial(from_proto, kind)
        if issubclass(kind, IntEnum):
            # A number outside the enum stays a number, for the validator to name.
            members = {int(member): member for member in kind}
            return None, lambda number: members.get(number, number)  # noqa: B023
    return None, None


def _as_bytes(data: Bytes) -> bytes:
    return data if isinstance(data, bytes) else memoryview(data).tobytes()


def _classes_in(hint: Any) -> list[type]:
    if arguments := typing.get_args(hint):
        return [kind for argument in arguments for kind in _classes_in(argument)]
    return [hint] if isinstance(hint, type) else []
