"""Arithmetic on extents that only an execution will know."""

import collections
import enum
import itertools
from dataclasses import dataclass
from typing import TypeAlias

# These keep each step's cost constant, whatever a graph multiplies together.
_MOST_SYMBOLS = 16
_LARGEST_FACTOR = 2**63
_INT32 = range(-(2**31), 2**31)

COUNTS_ROWS = "depends on the size of the batch"

_symbols = itertools.count(1)


class Obstacle(Exception):
    """Why requests may not be stacked. A rule's message goes after the name of the operation."""


@dataclass(frozen=True, slots=True)
class Product:
    """A positive factor times some symbols. Symbol 0 is the number of rows in the execution.

    Every other symbol is an extent that a stack has in common with each of its requests.
    """

    factor: int
    symbols: tuple[int, ...]  # sorted


class Unknown(enum.Enum):
    """Any number at all that does not depend on the batch."""

    UNKNOWN = enum.auto()


UNKNOWN = Unknown.UNKNOWN
BATCH = Product(1, (0,))

Size: TypeAlias = int | Product
Element: TypeAlias = int | float | Product | Unknown


def unknown_size() -> Product:
    return Product(1, (next(_symbols),))


def counts_batch(element: object) -> bool:
    return isinstance(element, Product) and element.symbols[0] == 0


def require_batch_free(*elements: object) -> None:
    if any(map(counts_batch, elements)):
        raise Obstacle(COUNTS_ROWS)


def product(*sizes: Size) -> Size:
    factor = 1
    symbols: tuple[int, ...] = ()
    for each in map(_as_product, sizes):
        factor, symbols = factor * each.factor, symbols + each.symbols
        if len(symbols) > _MOST_SYMBOLS or not 0 <= factor < _LARGEST_FACTOR:
            raise Obstacle("has extents that cannot be followed")
    return Product(factor, tuple(sorted(symbols))) if factor and symbols else factor


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless it is whole whatever the symbols stand for."""
    above, below = _as_product(dividend), _as_product(divisor)
    symbols = collections.Counter(above.symbols)
    symbols.subtract(below.symbols)
    if below.factor <= 0 or above.factor % below.factor or min(symbols.values(), default=0) < 0:
        return None
    return product(Product(above.factor // below.factor, tuple(symbols.elements())))


def _as_product(size: Size) -> Product:
    return size if isinstance(size, Product) else Product(size, ())


# What operators make of the elements of small tensors, such as the pieces of a shape.


def forget(*elements: Element) -> Element:
    require_batch_free(*elements)
    return UNKNOWN


def to_integer(x: Element) -> Element:
    """A cast to 32 bits or more."""
    if isinstance(x, int):
        return int(x) if x in _INT32 else UNKNOWN
    return x if isinstance(x, Product) else UNKNOWN


def add(x: Element, y: Element) -> Element:
    return to_integer(x + y) if isinstance(x, int) and isinstance(y, int) else forget(x, y)


def subtract(x: Element, y: Element) -> Element:
    return to_integer(x - y) if isinstance(x, int) and isinstance(y, int) else forget(x, y)


def multiply(x: Element, y: Element) -> Element:
    if isinstance(x, int) and isinstance(y, int):
        return to_integer(x * y)
    if isinstance(x, Size) and isinstance(y, Size) and not (_is_negative(x) or _is_negative(y)):
        return product(x, y)
    return forget(x, y)


def divide(x: Element, y: Element) -> Element:
    """Only exact quotients are followed, so it does not matter how the operator rounds."""
    whole = quotient(x, y) if isinstance(x, Size) and isinstance(y, Size) and not _is_negative(x) else None
    return forget(x, y) if whole is None else whole


def equal(x: Element, y: Element) -> Element:
    """Exporters compare a shape with -1, which no extent is."""
    if isinstance(x, int) and isinstance(y, int):
        return x == y
    if (isinstance(x, Product) and _is_negative(y)) or (isinstance(y, Product) and _is_negative(x)):
        return False
    return forget(x, y)


def select(condition: Element, x: Element, y: Element) -> Element:
    return (x if condition else y) if isinstance(condition, int) else forget(condition, x, y)


def _is_negative(x: Element) -> bool:
    return isinstance(x, int) and x < 0
