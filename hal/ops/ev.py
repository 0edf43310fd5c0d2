"""The extension operators of the EV engine: the ten EV operations, the CVU stages and image decoding."""

import functools
from collections.abc import Sequence

from nnhal.hal.errors import require
from nnhal.hal.ev.descriptors import EvOpType
from nnhal.hal.ev.families import FAMILIES, RunTargetOptions, family_of_op, identify, resolve_run_target
from nnhal.hal.ev.payload import CvuGraphFamily, CvuStagePayload
from nnhal.hal.ev.preproc import PreprocStage
from nnhal.hal.ev.stage import Stage
from nnhal.hal.ev.tensor_stage import CommandStage, TensorStage
from nnhal.hal.ev.visual import VisualStage
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.definition import Operator, register
from nnhal.hal.ops.signature import Signature
from nnhal.hal.tensor import Shape, TensorInfo, dtype_named

_OWN_STAGES = {CvuGraphFamily.PREPROC: PreprocStage, CvuGraphFamily.VISUAL_FRONTEND: VisualStage}
_EV = {f"ev.{op.name.lower()}": op for op in EvOpType if op != EvOpType.INVALID}
_CVU = {f"cvu.{name}": family for name, family in FAMILIES.items() if family.kind in _OWN_STAGES}


def build_stage(name: str, payload: CvuStagePayload, inputs: Sequence[Value]) -> Stage:
    """The checked payload of an operation of the operator `name`."""
    dtypes = [value.dtype.name for value in inputs]
    if name == "ev.command":
        return CommandStage(payload, dtypes)
    require(not payload.command, f"command has no meaning for {name}")
    family = identify(payload, family_of_op(_EV[name]) if name in _EV else _CVU.get(name))
    stage: Stage = _OWN_STAGES.get(family.kind, TensorStage)(family, payload, dtypes)
    stage.is_abi_operation = name in _EV
    return stage


def stage_of(node: Node) -> Stage:
    return build_stage(node.operator.name, node.payload, node.inputs)


def _stage_outputs(name: str, inputs: list[Value], payload: CvuStagePayload) -> list[TensorInfo]:
    outputs = build_stage(name, payload, inputs).outputs
    return [TensorInfo(name=output.name, shape=None, dtype=dtype_named(output.dtype)) for output in outputs]


def _check_stage(node: Node) -> None:
    stage = stage_of(node)
    resolve_run_target(
        stage.family, stage.payload, RunTargetOptions(), is_abi_operation=stage.is_abi_operation
    )
    expected, actual = [each.dtype for each in stage.outputs], [each.dtype.name for each in node.outputs]
    require(actual == expected, f"the outputs must be {', '.join(expected)}, got {', '.join(actual)}")


def _stage_shapes(node: Node) -> list[Shape | None]:
    return stage_of(node).output_shapes([value.shape for value in node.inputs])


for _name, _code in {
    **_EV,
    "ev.command": 0,
    **{name: family.graph_id for name, family in _CVU.items()},
    "cvu.stage": 0,
}.items():
    register(
        Operator(
            name=_name,
            code=int(_code),
            extension=f"nnhal.{_name.partition('.')[0]}",
            payload=CvuStagePayload,
            signatures=[Signature("*x: any -> *any")],
            shape=_stage_shapes,
            check=_check_stage,
            outputs=functools.partial(_stage_outputs, _name),
        )
    )


def _check_decode(node: Node) -> None:
    for side, value in (("encoded", node.inputs[0]), ("the output", node.outputs[0])):
        require(value.dtype == "uint8", f"{side} must be uint8, got {value.info}")


IMAGE_DECODE = register(
    Operator(
        name="image.decode",
        code=0,
        extension="nnhal.image",
        signatures=[Signature("encoded: any[1] -> any[3]")],
        shape=lambda: (None, None, 3),
        check=_check_decode,
        outputs=lambda inputs, payload: [TensorInfo(name="image", shape=None, dtype=dtype_named("uint8"))],
    )
)
