"""The float LSTM and its sequence forms.

Omitted operands choose the variant: without an input gate it is coupled to the forget gate, and peepholes,
layer normalisation and the projection each apply when their weights are given. A clip of 0 is none.
"""

from typing import Any

import numpy as np

from nnhal.hal.enums import OperationType
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Node
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.recurrent import (
    ACTIVATIONS,
    BIDIRECTIONAL_OUTPUTS,
    Operands,
    batch_size,
    bidirectional_shapes,
    both_directions,
    in_time_order,
    recurrent_rule,
    require_shapes,
    require_together,
    sigmoid,
    times,
)
from nnhal.hal.ops.signature import FLOAT16, FLOAT32, FLOATS, Signature
from nnhal.hal.tensor import Array, Shape

GATES = ("input", "forget", "cell", "output")
_TYPES = {"T": FLOATS, "S": (FLOAT32, FLOAT16)}
_PARAMETERS = "activation: int = 4, cell_clip: S = 0.0, projection_clip: S = 0.0"


def for_gates(template: str, gates: tuple[str, ...] = GATES) -> str:
    """Signature text: the template once for each gate."""
    return ", ".join(template.format(gate) for gate in gates)


def cell_signature(prefix: str = "", weights: str = "T", peepholes: str = "T", biases: str = "T") -> str:
    return f"""{prefix}input_to_input?: {weights},
        {for_gates(f"{prefix}input_to_{{}}: {weights}[2]", GATES[1:])},
        {prefix}recurrent_to_input?: {weights},
        {for_gates(f"{prefix}recurrent_to_{{}}: {weights}[2]", GATES[1:])},
        {for_gates(f"{prefix}cell_to_{{}}?: {peepholes}", ("input", "forget", "output"))},
        {prefix}input_bias?: {biases}, {for_gates(f"{prefix}{{}}_bias: {biases}[1]", GATES[1:])},
        {prefix}projection?: {weights}, {prefix}projection_bias?: {biases}"""


def state_shapes(operands: Operands, prefix: str, input_size: int) -> list[Shape]:
    """Checks one cell's operands, and gives the shapes of its output state and its cell state."""
    units, output_size = operands[f"{prefix}recurrent_to_output"].dims
    states = {
        "output_state": (batch_size(operands), output_size),
        "cell_state": (batch_size(operands), units),
    }
    per_gate = {
        "input_to_{}": (units, input_size),
        "aux_to_{}": (units, aux.dims[-1] if (aux := operands.get("aux_input")) else 0),
        "recurrent_to_{}": (units, output_size),
        "cell_to_{}": (units,),
        "{}_bias": (units,),
        "{}_norm": (units,),
    }
    shapes = {template.format(gate): dims for template, dims in per_gate.items() for gate in GATES}
    require_shapes(
        operands, prefix, **shapes, **states, projection=(output_size, units), projection_bias=(output_size,)
    )

    input_gate = [prefix + name for name in ("input_to_input", "recurrent_to_input", "input_bias")]
    require_together(operands, *input_gate)
    gates = GATES if operands[input_gate[0]] else GATES[1:]
    require_together(operands, *(f"{prefix}cell_to_{gate}" for gate in gates if gate != "cell"))
    require_together(operands, *(f"{prefix}aux_to_{gate}" for gate in gates))
    require_together(operands, *(f"{prefix}{gate}_norm" for gate in gates))
    if not operands.get(f"{prefix}projection"):
        require(not operands.get(f"{prefix}projection_bias"), f"{prefix}projection_bias needs a projection")
        require(
            output_size == units,
            f"without a projection the output size must be the {units} units, got {output_size}",
        )
    for name in ("cell_clip", "projection_clip"):
        require(operands.get(name, 0) >= 0, f"{name} may not be negative, got {operands.get(name)}")
    return list(states.values())


def _unroll(cell: Operands, x: Array, aux: Array | None = None) -> list[Array]:
    """The outputs of all steps, then the last output state and cell state."""
    activate, cell_clip = ACTIVATIONS[cell["activation"]], cell["cell_clip"]
    coupled = cell["input_to_input"] is None
    x = np.ascontiguousarray(x)
    gates = {name: _Gate(cell, name, x, aux) for name in GATES[coupled:]}
    output, state = cell["output_state"], cell["cell_state"]
    outputs = np.empty((len(x), *output.shape), np.float32)
    for step in range(len(x)):
        forget = sigmoid(gates["forget"].level(step, output, state))
        admit = 1 - forget if coupled else sigmoid(gates["input"].level(step, output, state))
        state = _clip(forget * state + admit * activate(gates["cell"].level(step, output, state)), cell_clip)
        output = sigmoid(gates["output"].level(step, output, state)) * activate(state)
        if cell["projection"] is not None:
            output = output @ cell["projection"].T
            if cell["projection_bias"] is not None:
                output += cell["projection_bias"]
            output = _clip(output, cell["projection_clip"])
        outputs[step] = output
    return [outputs, output, state]


class _Gate:
    """One gate's weights, with what the input adds to it already worked out for all steps."""

    def __init__(self, cell: Operands, name: str, x: Array, aux: Array | None) -> None:
        self.recurrent: Array = cell[f"recurrent_to_{name}"].T
        self.peephole: Array | None = cell.get(f"cell_to_{name}")
        self.norm: Array | None = cell[f"{name}_norm"]
        self.bias: Array = cell[f"{name}_bias"]
        self.driven = times(x, cell[f"input_to_{name}"])
        if aux is not None:
            self.driven += times(aux, cell[f"aux_to_{name}"])
        if self.norm is None:
            self.driven += self.bias

    def level(self, step: int, output: Array, state: Array) -> Array:
        """What goes into the gate's activation."""
        level: Array = self.driven[step] + output @ self.recurrent
        if self.peephole is not None:
            level += self.peephole * state
        if self.norm is not None:
            level -= level.mean(axis=1, keepdims=True)
            level *= self.norm / np.sqrt(np.square(level).mean(axis=1, keepdims=True) + 1e-8)
            level += self.bias
        return level


def _clip(x: Array, limit: float) -> Array:
    return x.clip(-limit, limit) if limit else x


@recurrent_rule
def _step_shapes(node: Node, operands: Operands) -> list[Shape]:
    output, state = state_shapes(operands, "", operands["x"].dims[1])
    batches, units = operands["cell_state"].dims
    input_gate = operands["input_to_input"]
    scratch = 3 * units if input_gate is None else None if input_gate.data is None else 4 * units
    return [(batches, scratch), output, state, output]


@operator(
    OperationType.LSTM,
    Signature(
        f"""x: T[2], {cell_signature()}, output_state: T[2], cell_state: T[2], {_PARAMETERS}
        | {for_gates("{}_norm?: T")} -> scratch: T, output_state: T, cell_state: T, output: T""",
        **_TYPES,
    ),
    shape=_step_shapes,
    real=True,
)
def lstm(x: Array, **cell: Any) -> list[Array]:
    outputs, output, state = _unroll(cell, x[None])
    gates = 3 if cell["input_to_input"] is None else 4
    return [np.zeros((len(x), gates * state.shape[1]), np.float32), output, state, outputs[0]]


@recurrent_rule
def _sequence_shapes(node: Node, operands: Operands) -> list[Shape]:
    *leading, size = operands["x"].dims
    output, state = state_shapes(operands, "", size)
    return [(*leading, output[1]), output, state]


@operator(
    OperationType.UNIDIRECTIONAL_SEQUENCE_LSTM,
    Signature(
        f"""x: T[3], {cell_signature()}, output_state: T[2], cell_state: T[2], {_PARAMETERS},
        time_major: bool = False, {for_gates("{}_norm?: T")} -> output: T | output_state: T, cell_state: T""",
        **_TYPES,
    ),
    shape=_sequence_shapes,
    real=True,
)
def unidirectional_sequence_lstm(x: Array, **cell: Any) -> list[Array]:
    outputs, *states = _unroll(cell, in_time_order(x, cell))
    return [in_time_order(outputs, cell), *states]


@recurrent_rule
def _bidirectional_shapes(node: Node, operands: Operands) -> list[Shape]:
    return bidirectional_shapes(node, operands, "aux_to_forget", state_shapes)


_BOTH_STATES = "fw_output_state: T[2], fw_cell_state: T[2], bw_output_state: T[2], bw_cell_state: T[2]"


@operator(
    OperationType.BIDIRECTIONAL_SEQUENCE_LSTM,
    *(
        Signature(
            f"""x: T[3], {cell_signature("fw_")}, {cell_signature("bw_")}, {_BOTH_STATES}, aux_input?: T,
            {for_gates("fw_aux_to_{}?: T")}, {for_gates("bw_aux_to_{}?: T")}, {_PARAMETERS},
            merge_outputs: bool = {merged}, time_major: bool = False,
            {for_gates("fw_{}_norm?: T")}, {for_gates("bw_{}_norm?: T")} -> {outputs} | {_BOTH_STATES}""",
            **_TYPES,
        )
        for merged, outputs in BIDIRECTIONAL_OUTPUTS.items()
    ),
    shape=_bidirectional_shapes,
    real=True,
)
def bidirectional_sequence_lstm(**operands: Any) -> list[Array]:
    return both_directions(operands, "aux_to_forget", _unroll)
