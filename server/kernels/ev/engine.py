"""Runs each operation as a step of its own, through an OpContext that lasts as long as the instance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from nnhal.hal.errors import HalError, invalid
from nnhal.hal.ev.families import Resolution, RunTargetOptions
from nnhal.hal.ev.preproc import PreprocStage
from nnhal.hal.ev.tensor_stage import CommandStage, TensorStage
from nnhal.hal.ev.visual import VisualStage
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.context import OpContext
from nnhal.hal.ops.ev import IMAGE_DECODE, stage_of
from nnhal.hal.tensor import Array, known
from nnhal.server.kernels.analysis import check_values, constant_bytes, infer, is_open, peak_bytes, too_large
from nnhal.server.kernels.contract import CompileOptions, Engine, Host, Instance, Run, Unit
from nnhal.server.kernels.ev.transfers import Command, Transfers
from nnhal.server.kernels.plan import Plan, Step, as_hal_error, check_shapes

Shapes = Sequence[tuple[int, ...]]


class EvKernel(Protocol):
    """Making one compiles all that it will ever need, whatever the shapes."""

    def plan(self, shapes: Shapes) -> list[Array]:
        """Checks the inputs' shapes, gets ready for them, and gives the workspace that they need."""

    def __call__(self, context: OpContext) -> None: ...


class EvEngine(Engine):
    def refusal(self, node: Node) -> str | None:
        try:
            _resolve(node)
        except HalError as error:
            return error.message
        return None

    def note(self, node: Node) -> str:
        return str(_resolve(node) or "")

    def compile(self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> "_Segment":
        steps = [Step(_Unit(node, _resolve(node)), node.inputs, node.outputs) for node in nodes]
        alone = len(steps) == 1 and steps[0][1:] == (list(inputs), list(outputs))
        return _Segment(
            unit=steps[0].unit if alone else Plan(steps, inputs, outputs),
            nbytes=constant_bytes([value for node in nodes for value in node.inputs]),
            instance_bytes=peak_bytes(nodes, outputs) + sum(_scratch_bytes(node) for node in nodes),
        )


def _resolve(node: Node) -> Resolution | None:
    if node.operator is IMAGE_DECODE:
        return None
    return stage_of(node).resolve(RunTargetOptions.from_environment())


def _scratch_bytes(node: Node) -> int:
    """An estimate: a kernel works with a few copies of its tensors at most."""
    return 3 * sum(value.nbytes or 0 for value in (*node.inputs, *node.outputs))


def _check_size(node: Node, shapes: Shapes, options: CompileOptions) -> None:
    """What preparation would have checked, had it known these input shapes."""
    inputs = [replace(value, shape=shape) for value, shape in zip(node.inputs, shapes, strict=True)]
    sized = replace(node, inputs=inputs, outputs=[replace(value) for value in node.outputs])
    if any(map(is_open, node.outputs)):
        infer(sized)
    check_values(sized.outputs, options.max_tensor_bytes)
    if (nbytes := _scratch_bytes(sized)) > options.max_instance_bytes:
        raise too_large("with these input shapes it", nbytes, options.max_instance_bytes)


@dataclass(eq=False)
class _Segment:
    unit: Unit
    nbytes: int
    instance_bytes: int

    def instantiate(self, host: Host) -> Instance:
        return self.unit.instantiate(host)


@dataclass(eq=False)
class _Unit:
    node: Node
    resolution: Resolution | None

    def instantiate(self, host: Host) -> Instance:
        node, kernel = self.node, self._kernel(host)
        context = OpContext(node=node, inputs=[], outputs=[])
        declared = [value.shape for value in node.outputs]
        planned: Shapes | None = None
        left_open = any(map(is_open, node.inputs)) and node.operator is not IMAGE_DECODE

        def plan(shapes: Shapes) -> None:
            nonlocal planned
            planned, context.workspace = None, []
            if left_open:
                _check_size(node, shapes, host.options)
            context.append_op_workspace_arg(kernel.plan(shapes))
            planned = shapes

        def step(inputs: Sequence[Array | None], run: Run) -> list[Array]:
            try:
                context.inputs = arrays = [
                    np.asarray(array, order="C") for array in inputs if array is not None
                ]
                if len(arrays) < len(inputs):
                    raise invalid("no input may be omitted")
                if (shapes := [array.shape for array in arrays]) != planned:
                    plan(shapes)
                kernel(context)
                check_shapes("output", context.outputs, declared)
                return context.outputs
            except Exception as error:
                raise as_hal_error(error, node) from error
            finally:
                context.inputs, context.outputs = [], []

        fixed = [dims for value in node.inputs if (dims := known(value.shape)) is not None]
        if len(fixed) == len(node.inputs):
            plan(fixed)
        return step

    def _kernel(self, host: Host) -> EvKernel:
        if self.resolution is None:
            from nnhal.server.kernels.ev.decode import Decode

            return Decode(host.options.max_tensor_bytes)
        stage = stage_of(self.node)
        if isinstance(stage, PreprocStage):
            from nnhal.server.kernels.ev.preproc import Preproc

            return Preproc(stage)
        if isinstance(stage, VisualStage):
            from nnhal.server.kernels.ev.visual import GRAPHS

            return GRAPHS[stage.family.name](stage)
        assert isinstance(stage, TensorStage)
        target = self.resolution.run_target
        return Command(stage, target) if isinstance(stage, CommandStage) else Transfers(stage, target)
