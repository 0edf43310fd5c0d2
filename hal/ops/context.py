"""The one calling convention of kernels: ordered lists of typed values, after CANN's OpArgContext."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnhal.hal.errors import invalid
from nnhal.hal.graph.ir import Node
from nnhal.hal.tensor import Array


class OpArgDef(IntEnum):
    """The lists. Only the first seven are stored."""

    INPUT = 0
    OUTPUT = 1
    ATTR = 2
    WORKSPACE = 3
    OUTSHAPE = 4
    OPTION = 5
    EXEC_MODE = 6
    MEMSET = 7
    EMPTY = 8


class OpArgType(IntEnum):
    TENSOR = 0
    TENSOR_LIST = 1
    SCALAR = 2
    STRING = 3
    BOOL = 4
    INT = 5
    UINT = 6
    FLOAT = 7
    DOUBLE = 8
    DATATYPE = 9
    INT_LIST = 10
    UINT_LIST = 11
    FLOAT_LIST = 12
    BOOL_LIST = 13
    IMPLMODE = 14
    MEMSET_WORKSPACE = 15


class OpImplMode(IntEnum):
    """What a kernel that has the choice should favour."""

    DEFAULT = 1
    HIGH_PERFORMANCE = 2
    HIGH_PRECISION = 4


class MemsetWorkspace(list[Array]):
    """Scratch tensors that are zero at the start of every execution."""


# Subclasses come before their bases.
_TYPES: list[tuple[Any, OpArgType]] = [
    (str | bytes, OpArgType.STRING),
    (bool | np.bool_, OpArgType.BOOL),
    (OpImplMode, OpArgType.IMPLMODE),
    (np.unsignedinteger, OpArgType.UINT),
    (int | np.integer, OpArgType.INT),
    (float, OpArgType.DOUBLE),
    (np.floating, OpArgType.FLOAT),
    (np.dtype, OpArgType.DATATYPE),
    (MemsetWorkspace, OpArgType.MEMSET_WORKSPACE),
]
_LISTS = {
    OpArgType.TENSOR: OpArgType.TENSOR_LIST,
    OpArgType.SCALAR: OpArgType.TENSOR_LIST,
    OpArgType.BOOL: OpArgType.BOOL_LIST,
    OpArgType.INT: OpArgType.INT_LIST,
    OpArgType.UINT: OpArgType.UINT_LIST,
    OpArgType.FLOAT: OpArgType.FLOAT_LIST,
    OpArgType.DOUBLE: OpArgType.FLOAT_LIST,
}


class OpArg(NamedTuple):
    type: OpArgType
    value: Any
    name: str = ""

    @staticmethod
    def of(value: Any, name: str = "") -> "OpArg":
        """Tags a value with its kind. None is an absent tensor, and an array of rank 0 a scalar."""
        if value is None or isinstance(value, np.ndarray):
            return OpArg(OpArgType.TENSOR if value is None or value.ndim else OpArgType.SCALAR, value, name)
        for kind, tag in _TYPES:
            if isinstance(value, kind):
                return OpArg(tag, value, name)
        if isinstance(value, Sequence):
            tags = {_LISTS.get(OpArg.of(item, name).type) for item in value} or {OpArgType.INT_LIST}
            if tags == {OpArgType.INT_LIST, OpArgType.FLOAT_LIST}:
                tags = {OpArgType.FLOAT_LIST}
            if len(tags) == 1 and (only := tags.pop()) is not None:
                return OpArg(only, value, name)
        raise invalid(
            f"{name or 'an argument'} must be a tensor, number, string, dtype or list, got {value!r}"
        )


class OpArgList(tuple[OpArg, ...]):
    def visit_by(self, visit: Callable[[int, OpArg], int | None]) -> int:
        """Visits in order, stopping at the first result that is not zero, which it returns."""
        return next(filter(None, (visit(index, arg) for index, arg in enumerate(self))), 0)

    def visit_at(self, index: int, visit: Callable[[int, OpArg], int | None]) -> int:
        return visit(index, self[index]) or 0


@dataclass(slots=True, kw_only=True)
class OpContext:
    """One operation's arguments in one plan instance: built at preparation, refilled for each execution.

    The fields hold bare values, so an execution pays nothing for tags; `get_op_arg` gives them typed.
    """

    node: Node
    inputs: Sequence[Array | None]  # an omitted one is None and keeps its place; read-only to the kernel
    outputs: list[Array]  # set by the kernel, to arrays that it will not write again
    attributes: dict[str, Any] = field(default_factory=dict)
    workspace: Sequence[Array] = ()  # lasts from one execution to the next
    options: dict[str, Any] = field(default_factory=dict)

    def tensor(self, index: int) -> Array:
        """An input that the kernel cannot do without."""
        if (array := self.inputs[index]) is None:
            raise invalid(f"input {index} may not be omitted")
        return array

    def get_op_arg(self, kind: int) -> OpArgList | None:
        """One of the seven stored lists, or None for any other number."""
        if kind in (OpArgDef.ATTR, OpArgDef.OPTION):
            named = self.attributes if kind == OpArgDef.ATTR else self.options
            return OpArgList(OpArg.of(value, name) for name, value in named.items())
        lists: dict[int, Sequence[Any]] = {
            OpArgDef.INPUT: self.inputs,
            OpArgDef.OUTPUT: self.outputs,
            OpArgDef.WORKSPACE: [self.workspace] if self.workspace else [],
            OpArgDef.OUTSHAPE: [array.shape for array in self.outputs],
            OpArgDef.EXEC_MODE: [],  # kernels have one way to run: on the host, at once
        }
        return OpArgList(map(OpArg.of, lists[kind])) if kind in lists else None

    def contains_op_arg_type(self, kind: int) -> bool:
        return bool(self.get_op_arg(kind))

    def append_op_workspace_arg(self, tensors: Sequence[Array]) -> None:
        """Does nothing if there is a workspace already."""
        self.workspace = self.workspace or tensors


Kernel: TypeAlias = Callable[[OpContext], None]
