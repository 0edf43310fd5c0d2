"""The kernels of the ten operations, on either run target."""

from collections.abc import Callable, Sequence

import numpy as np

from nnhal.hal.ev.descriptors import EvRunTarget
from nnhal.hal.ev.layout import Block, Layout
from nnhal.hal.ev.stage import Output, result_shape
from nnhal.hal.ev.tensor_stage import CommandStage, Conversion, TensorStage
from nnhal.hal.ops.context import OpContext
from nnhal.hal.tensor import Array, dtype_named
from nnhal.server.kernels.ev import a65

# Follows a plan from the bytes of one buffer to those of another.
Move = Callable[[Array, Array], None]
Mover = Callable[[Sequence[Block]], Move]


def mover(conversion: Conversion, target: EvRunTarget) -> Mover:
    if target == EvRunTarget.A65:
        return a65.mover(conversion)
    from nnhal.server.kernels.ev import ev74

    return ev74.mover(conversion)


def flat_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def allocator(layout: Layout, output: Output) -> Callable[[], Array]:
    """Makes results in which every byte that the plan does not write is zero."""
    shape, dtype = result_shape(layout, output), dtype_named(output.dtype)
    return (lambda: np.zeros(shape, dtype)) if layout.has_gaps else (lambda: np.empty(shape, dtype))


class Transfers:
    def __init__(self, stage: TensorStage, target: EvRunTarget) -> None:
        self.stage = stage
        self.movers = [mover(conversion, target) for conversion in stage.conversions]

    def plan(self, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        stage, self.steps = self.stage, []
        for index, output in zip(stage.order, stage.outputs, strict=True):
            operand = stage.operands[index]
            transfer = stage.transfer(index, shapes[operand])
            self.steps.append(
                (operand, allocator(transfer.target, output), self.movers[index](transfer.blocks))
            )
        return []

    def __call__(self, context: OpContext) -> None:
        for operand, allocate, move in self.steps:
            context.outputs.append(allocate())
            move(flat_bytes(context.tensor(operand)), flat_bytes(context.outputs[-1]))


class Command:
    """Reads the buffer as it was submitted and writes a copy, so an output may take an input's place."""

    def __init__(self, stage: CommandStage, target: EvRunTarget) -> None:
        self.stage = stage
        self.movers = [mover(conversion, target) for conversion in stage.conversions]

    def plan(self, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        transfers = self.stage.transfers(shapes[0])
        self.moves = [each(transfer.blocks) for each, transfer in zip(self.movers, transfers, strict=True)]
        self.padded = [each.target for each in transfers if each.target.is_tiled and each.target.has_gaps]
        return []

    def __call__(self, context: OpContext) -> None:
        context.outputs = [context.tensor(0).copy()]
        before, after = flat_bytes(context.tensor(0)), flat_bytes(context.outputs[0])
        for layout in self.padded:
            after[layout.desc.addr : layout.end] = 0
        for move in self.moves:
            move(before, after)
