"""What a shape rule proves of its outputs while some extents of its inputs are open.

Rules are written for integers. Here each open extent is an `OpenExtent`, which arithmetic keeps open and
which may compare either way. The rule is run once for each sequence of answers. Every real execution
follows one of those paths, so what all the paths that succeed agree on holds for every execution.
"""

import dataclasses
from collections.abc import Callable
from typing import NoReturn

from nnhal.hal.errors import HalError
from nnhal.hal.graph.ir import Node, NotKnownYet
from nnhal.hal.tensor import Shape, common_shape

_MOST_PATHS = 1024


class OpenExtent:
    """Any integer. `decide` answers each question about it."""

    def __init__(self, decide: Callable[[], bool]) -> None:
        self._decide = decide

    def __repr__(self) -> str:
        return "?"

    def __bool__(self) -> bool:
        return self._decide()

    def __eq__(self, other: object) -> bool:
        return other is not None and self._decide()

    def _compare(self, other: object) -> bool:
        return self._decide()

    def _compute(self, other: object = None) -> "OpenExtent":
        return OpenExtent(self._decide)  # a new one, since tuples take identical items to be equal

    def __divmod__(self, other: object) -> "tuple[OpenExtent, OpenExtent]":
        return self._compute(), self._compute()

    def _reveal(self) -> NoReturn:
        raise NotKnownYet

    __lt__ = __le__ = __gt__ = __ge__ = _compare
    __add__ = __sub__ = __mul__ = __floordiv__ = __mod__ = __lshift__ = __neg__ = __abs__ = _compute
    __radd__ = __rsub__ = __rmul__ = __rfloordiv__ = __rmod__ = __rlshift__ = _compute
    __index__ = __hash__ = _reveal


def is_open_extent(extent: object) -> bool:
    """For a rule that needs an extent's value, or that knows more than its paths would show."""
    return isinstance(extent, OpenExtent)


def provable_shapes(node: Node) -> list[Shape | None]:
    """The output shapes that hold whatever the open extents are. An error means that none could be valid."""
    unknown: list[Shape | None] = [None] * len(node.outputs)
    results, errors = [], []
    untried: list[list[bool]] = [[]]
    for _ in range(_MOST_PATHS):
        path = _Path(untried.pop())
        try:
            results.append(path.infer(node))
        except HalError as error:
            errors.append((len(path.answers), error))
        except (NotKnownYet, TypeError):  # a plug-in's rule may use an extent as only a number can be used
            return unknown
        untried += path.forks
        if not untried:
            break
    else:
        return unknown
    if not results:
        raise max(errors, key=lambda each: each[0])[1]  # of the path that got furthest
    return [common_shape(*shapes) for shapes in zip(*results, strict=True)]


class _Path:
    """One run of a rule, which gets the given answers first and False from then on."""

    def __init__(self, given: list[bool]) -> None:
        self._given = iter(given)
        self.answers: list[bool] = []
        self.forks: list[list[bool]] = []  # how the paths that leave this one begin

    def infer(self, node: Node) -> list[Shape | None]:
        inputs = [dataclasses.replace(value, shape=self._opened(value.shape)) for value in node.inputs]
        shapes = node.operator.infer(dataclasses.replace(node, inputs=inputs))
        return [shape and tuple(None if is_open_extent(n) else n for n in shape) for shape in shapes]

    def _opened(self, shape: Shape | None) -> Shape | None:
        return shape and tuple(OpenExtent(self._decide) if n is None else n for n in shape)  # type: ignore[misc]

    def _decide(self) -> bool:
        answer = next(self._given, None)
        if answer is None:
            self.forks.append([*self.answers, True])
        self.answers.append(bool(answer))
        return bool(answer)
