"""The typed view of a kernel's arguments that Ascend CANN's OpArgContext gives, for plug-ins."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from nnhal.hal.errors import invalid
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
