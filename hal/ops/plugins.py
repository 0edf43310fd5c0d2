"""Operators that an installed package adds through the entry-point group "nnhal.operators".

A plug-in's attributes are a dataclass. They travel as OpAttributes, typed by its annotations, so the package
needs no protobuf message of its own.
"""

import dataclasses
import functools
import logging
import numbers
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnhal.hal import serde
from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.model import Bytes
from nnhal.hal.ops.context import Kernel, MemsetWorkspace, OpArgType, OpContext, OpImplMode
from nnhal.hal.ops.definition import OPERATORS, Operator, register
from nnhal.hal.ops.signature import Signature
from nnhal.hal.tensor import Array, TensorInfo, dtype_named

ENTRY_POINT_GROUP = "nnhal.operators"


@dataclass(slots=True, kw_only=True)
class OpAttribute:
    name: str
    type: OpArgType
    strings: Sequence[str] = ()
    bools: Sequence[bool] = ()
    ints: Sequence[int] = ()
    uints: Sequence[int] = ()
    floats: Sequence[float] = ()


@dataclass(slots=True, kw_only=True)
class OpAttributes:
    attributes: list[OpAttribute]


class _Kind(NamedTuple):
    single: OpArgType
    several: OpArgType | None
    field: str  # of OpAttribute
    accepts: Any
    parse: Callable[[Any], Any]


_KINDS: dict[Any, _Kind] = {
    str: _Kind(OpArgType.STRING, None, "strings", str, str),
    bool: _Kind(OpArgType.BOOL, OpArgType.BOOL_LIST, "bools", bool | np.bool_, bool),
    int: _Kind(OpArgType.INT, OpArgType.INT_LIST, "ints", numbers.Integral, int),
    np.uint64: _Kind(OpArgType.UINT, OpArgType.UINT_LIST, "uints", numbers.Integral, np.uint64),
    np.float32: _Kind(OpArgType.FLOAT, OpArgType.FLOAT_LIST, "floats", numbers.Real, np.float32),
    float: _Kind(OpArgType.DOUBLE, OpArgType.FLOAT_LIST, "floats", numbers.Real, float),
    np.dtype: _Kind(OpArgType.DATATYPE, None, "strings", str, dtype_named),
    OpImplMode: _Kind(OpArgType.IMPLMODE, None, "ints", numbers.Integral, OpImplMode),
}


@functools.cache
def _schema(attributes: type) -> dict[str, tuple[OpArgType, _Kind]]:
    schema, hints = {}, typing.get_type_hints(attributes)
    for field in dataclasses.fields(attributes):
        hint = hints[field.name]
        is_list = typing.get_origin(hint) in (Sequence, list, tuple)
        kind = _KINDS.get(typing.get_args(hint)[0] if is_list else typing.get_origin(hint) or hint)
        if kind is None or (tag := kind.several if is_list else kind.single) is None:
            raise invalid(f"the attribute {field.name} cannot be of type {hint}")
        schema[field.name] = tag, kind
    return schema


@dataclass(frozen=True, eq=False, kw_only=True)
class _Plugin(Operator):
    workspace: Callable[[list[Value], Any], Sequence[Array]] | None

    def encode_payload(self, payload: Any) -> bytes:
        attributes = []
        for name, (tag, kind) in _schema(self.payload).items():
            value = getattr(payload, name)
            if tag == OpArgType.DATATYPE and not isinstance(value, str):
                value = np.dtype(value).name
            items = list(value) if tag == kind.several and np.ndim(value) == 1 else [value]
            require(
                all(isinstance(x, kind.accepts) for x in items), f"{name} must be {tag.name}, got {value!r}"
            )
            values: dict[str, Any] = {kind.field: [np.asarray(item).item() for item in items]}
            attributes.append(OpAttribute(name=name, type=tag, **values))
        return serde.to_bytes(OpAttributes(attributes=attributes))

    def decode_payload(self, data: Bytes) -> Any:
        assert self.payload
        schema, fields = _schema(self.payload), {}
        try:
            for attribute in serde.from_bytes(OpAttributes, data).attributes:
                require(attribute.name in schema, f"there is no attribute {attribute.name!r}")
                tag, kind = schema[attribute.name]
                items = tuple(map(kind.parse, getattr(attribute, kind.field)))
                fits = attribute.type == tag and (tag == kind.several or len(items) == 1)
                require(fits, f"{attribute.name} must be one {tag.name}")
                fields[attribute.name] = items if tag == kind.several else items[0]
            return self.payload(**fields)
        except (TypeError, ValueError) as error:
            raise invalid(str(error)) from error

    def kernel(self, node: Node) -> Kernel:
        function = typing.cast(Kernel, self.function)
        fields = {name: getattr(node.payload, name) for name in _schema(self.payload)} if self.payload else {}
        options = {name: fields.pop(name) for name in list(fields) if isinstance(fields[name], OpImplMode)}
        workspace = self.workspace(node.inputs, node.payload) if self.workspace else []

        def kernel(context: OpContext) -> None:
            context.attributes, context.options = fields, options
            context.append_op_workspace_arg(workspace)
            for scratch in context.workspace if isinstance(context.workspace, MemsetWorkspace) else ():
                scratch.fill(0)
            function(context)
            # What a kernel leaves in its workspace, the next execution will overwrite.
            context.outputs = [
                np.array(array, value.dtype, copy=_is_scratch(array, context.workspace) or None)
                for array, value in zip(context.outputs, node.outputs, strict=True)
            ]

        return kernel


def _is_scratch(array: Array, workspace: Sequence[Array]) -> bool:
    return any(np.may_share_memory(array, scratch) for scratch in workspace)


def plugin_operator(
    name: str,
    *,
    extension: str,
    code: int,
    signature: Signature,
    outputs: Callable[[list[Value], Any], Sequence[TensorInfo]],
    kernel: Kernel,
    attributes: type | None = None,
    workspace: Callable[[list[Value], Any], Sequence[Array]] | None = None,
    pure: bool = True,
) -> Operator:
    """What an entry point refers to. docs/extending.md describes each argument."""
    require(
        re.fullmatch(r"[a-z0-9._]+", extension) and "." in extension and not extension.startswith("nnhal."),
        f"an extension's name is of a-z, 0-9, _ and at least one dot, outside nnhal, got {extension!r}",
    )
    require(0 <= code <= 0xFFFF, f"code must be 0 to 65535, got {code}")
    if attributes:
        _schema(attributes)

    def check(node: Node) -> None:
        expected = [info.dtype.name for info in outputs(node.inputs, node.payload)]
        actual = [value.dtype.name for value in node.outputs]
        require(actual == expected, f"the outputs must be {', '.join(expected)}, got {', '.join(actual)}")

    return _Plugin(
        name=name,
        code=code,
        extension=extension,
        payload=attributes,
        signatures=[signature],
        shape=lambda node: [info.shape for info in outputs(node.inputs, node.payload)],
        check=check,
        outputs=outputs,
        function=kernel,
        workspace=workspace,
        pure=pure,
    )


def load_plugins() -> None:
    """A broken plug-in is reported and left out, so that it takes no other operator with it."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            operator = entry.load()
            taken = {(each.extension, each.code) for each in OPERATORS.values()}
            require((operator.extension, operator.code) not in taken, "its extension and code are taken")
            register(operator)
        except Exception:
            logging.getLogger(__name__).exception("cannot load the operator plug-in %r", entry.value)
