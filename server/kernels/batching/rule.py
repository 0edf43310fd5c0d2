"""An operator's rule: a function from what is known of its operands to what is known of its results."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from nnhal.server.kernels.batching.sizes import COUNTS_ROWS, Obstacle
from nnhal.server.kernels.batching.tensors import Tensor

Function: TypeAlias = Callable[..., Tensor | list[Tensor]]
F = TypeVar("F", bound=Function)

ALL = "*"


@dataclass(frozen=True, slots=True)
class Rule:
    function: Function
    parameters: Sequence[str]  # of `function`
    positional: Sequence[str]  # the operands' names, in order
    rows: Sequence[str]  # the operands that may hold the batch
    sizes: Sequence[str]  # the operands that may count it

    def apply(
        self,
        operands: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
        count: int,
        names: Sequence[str] | None = None,
    ) -> list[Tensor]:
        """The first `count` results. `names` are those of the operands, where the format has any."""
        names = self.positional if names is None else names
        given = [operand for operand in operands if operand]
        arguments = {**attributes, "operands": given, "outputs": count}
        for position, operand in enumerate(operands):
            if operand is None:
                continue
            name = names[position] if position < len(names) else ""
            arguments[name] = operand
            if operand.has_rows and not (name in self.rows or ALL in self.rows):
                raise Obstacle("takes a weight or a parameter from the batch")
            if operand.counts_batch and not (name in self.sizes or ALL in self.sizes):
                raise Obstacle(COUNTS_ROWS)
        result = self.function(**{name: arguments[name] for name in self.parameters if name in arguments})
        results = result if isinstance(result, list) else [result]
        if len(results) < count:
            raise Obstacle("has an output that is not known to keep the rows apart")
        return results[:count]


class Rules(dict[str, Rule]):
    """One format's rules, by operator."""

    def add(
        self, operators: str, operands: str = "x", *, rows: str = "x", sizes: str = ""
    ) -> Callable[[F], F]:
        """`operands` names the operands in order. The function asks by name for those that it needs, for
        attributes, for the list of all `operands`, and for the number of `outputs`.

        Only the operands in `rows` may hold the batch, and only those in `sizes` may count it. All others
        are checked to be shared, so a function need not look at them.
        """

        def register(function: F) -> F:
            parameters = list(inspect.signature(function).parameters)
            rule = Rule(function, parameters, operands.split(), rows.split(), sizes.split())
            self.update(dict.fromkeys(operators.split(), rule))
            return function

        return register

    def find(self, operator: str) -> Rule:
        if operator not in self:
            raise Obstacle("is not known to keep the rows of a batch apart")
        return self[operator]


@contextlib.contextmanager
def blaming(operation: str) -> Iterator[None]:
    """Names the operation in an obstacle. Rules take their operands on trust, so any failure is one too."""
    try:
        yield
    except Obstacle as obstacle:
        raise Obstacle(f"{operation} {obstacle}") from obstacle
    except Exception as error:
        raise Obstacle(f"{operation} has operands that cannot be followed") from error
