"""The units that run other units: IF, WHILE, and the carrying of state between executions."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, invalid
from nnhal.hal.tensor import Array, Shape
from nnhal.server.kernels.contract import Host, Instance, Run, Unit
from nnhal.server.kernels.plan import as_hal_error, check_deadline, check_shapes


@dataclass(eq=False)
class Callee:
    """A compiled subgraph, which may declare more of its inputs' shapes than its callers know."""

    unit: Unit
    input_shapes: Sequence[Shape | None]

    def instantiate(self, host: Host) -> Instance:
        instance = self.unit.instantiate(host)

        def call(inputs: Sequence[Array | None], run: Run) -> Sequence[Array]:
            check_deadline(run)
            check_shapes("subgraph input", inputs, self.input_shapes)
            return instance(inputs, run)

        return call


@dataclass(eq=False)
class ControlUnit:
    """Takes its operation's inputs without the two subgraphs."""

    name: str
    callees: Sequence[Callee]
    output_shapes: Sequence[Shape | None]

    def instantiate(self, host: Host) -> Instance:
        first, second = map(host.shared, self.callees)

        def step(inputs: Sequence[Array | None], run: Run) -> Sequence[Array]:
            try:
                outputs = self.execute(first, second, inputs, run)
                check_shapes("output", outputs, self.output_shapes)
            except Exception as error:
                raise as_hal_error(error, self.name) from error
            return outputs

        return step

    def execute(
        self, first: Instance, second: Instance, inputs: Sequence[Array | None], run: Run, /
    ) -> Sequence[Array]:
        raise NotImplementedError


class IfUnit(ControlUnit):
    def execute(
        self, then: Instance, otherwise: Instance, inputs: Sequence[Array | None], run: Run, /
    ) -> Sequence[Array]:
        condition, *arguments = inputs
        if condition is None:
            raise invalid("the condition may not be omitted")
        return (then if condition[0] else otherwise)(arguments, run)


class WhileUnit(ControlUnit):
    def execute(
        self, condition: Instance, body: Instance, inputs: Sequence[Array | None], run: Run, /
    ) -> Sequence[Array]:
        values: list[Any] = list(inputs)
        count = len(self.output_shapes)
        if any(array is None for array in values[:count]):
            raise invalid("an input that the loop returns may not be omitted")
        limit = monotonic() + run.loop_timeout
        while condition(values, run)[0][0]:
            if monotonic() > limit:
                message = f"the loop ran past its timeout of {run.loop_timeout:g} s"
                raise HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, message)
            results = body(values, run)
            values[: len(results)] = results
        return values[:count]


@dataclass(eq=False)
class StatefulUnit:
    """Around a unit whose last inputs are the state, and whose last outputs are the next state."""

    unit: Unit
    initial: Sequence[Array]

    def instantiate(self, host: Host) -> Instance:
        instance, initial = self.unit.instantiate(host), self.initial
        split = -len(initial)

        def execute(inputs: Sequence[Array | None], run: Run) -> Sequence[Array]:
            results = instance([*inputs, *(run.state or initial)], run)
            if run.state is not None:
                run.state[:] = results[split:]
            return results[:split]

        return execute
