"""Guards check what LiteRT's kernels take on trust. They are in `hazards`, and `screening` applies them.

A guard reads Values. One that needs data or a shape which only an execution has raises NotKnownYet at
preparation, and then runs before each execution of its operator.
"""

from collections.abc import Callable
from typing import TypeAlias

from nnhal.hal.errors import invalid
from nnhal.hal.graph.ir import Value
from nnhal.hal.tensor import Array
from nnhal.hal.tflite.builtins import BUILTINS, Builtin
from nnhal.hal.tflite.calls import MAX_RANK, Call

Guard: TypeAlias = Callable[[Call], None]

GUARDS: dict[Builtin, list[Guard]] = {}


def builtins_named(names: str) -> frozenset[Builtin]:
    """The names are separated by spaces. A misspelt one fails on import, so it cannot disarm a check."""
    return frozenset(BUILTINS[name] for name in names.split())


def guard(names: str) -> Callable[[Guard], Guard]:
    def define(check: Guard) -> Guard:
        for builtin in builtins_named(names):
            GUARDS.setdefault(builtin, []).append(check)
        return check

    return define


def require_within(name: str, array: Array, low: int, high: int) -> None:
    if array.size and not low <= array.min() <= array.max() <= high:
        raise invalid(f"{name} must be {low} to {high}, got {array.min()} to {array.max()}")


def numbers(value: Value, count: int | None = None, lowest: int = 0) -> list[int]:
    """The elements of a parameter tensor."""
    array = value.array
    if array.size > 2 * MAX_RANK or count not in (None, array.size):
        raise invalid(f"expected a parameter of {count or 'a few'} elements, got {value.info}")
    require_within("a parameter", array, lowest, 2**31 - 1)
    return array.ravel().tolist()
