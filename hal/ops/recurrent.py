"""RNN, its sequence forms and SVDF, and what every recurrent operator shares.

State is explicit: each operator takes it in and gives it out. Kernels work on time-major sequences.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from nnhal.hal.enums import OperationType
from nnhal.hal.errors import HalError, require
from nnhal.hal.graph.ir import Node, NotKnownYet, Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import require_at_least, require_shape
from nnhal.hal.ops.signature import FLOATS, Signature
from nnhal.hal.tensor import Array, Shape

# Operands by name: Values in a rule, arrays in a kernel, numbers for scalars, None if omitted.
Operands: TypeAlias = Mapping[str, Any]
Activation: TypeAlias = Callable[[Array], Array]


def sigmoid(x: Array) -> Array:
    return np.asarray(0.5 * np.tanh(0.5 * x) + 0.5)


ACTIVATIONS: dict[int, Activation] = {
    0: lambda x: x,
    1: lambda x: np.maximum(x, 0),
    2: lambda x: x.clip(-1, 1),
    3: lambda x: x.clip(0, 6),
    4: np.tanh,
    6: sigmoid,
}
BIDIRECTIONAL_OUTPUTS = {False: "fw_output: T, bw_output: T", True: "output: T"}  # by merge_outputs


def recurrent_rule(rule: Callable[[Node, Operands], list[Shape]]) -> Callable[..., list[Shape]]:
    """A shape rule over all operands, whose objections wait while an execution could still omit one."""

    def deferring(node: Node, **operands: Any) -> list[Shape]:
        code = operands.get("activation", 0)
        require(code in ACTIVATIONS, f"activation must be 0 to 3, 4 (tanh) or 6 (sigmoid), got {code}")
        try:
            return rule(node, operands)
        except HalError:
            for parameter, value in zip(node.binding.inputs, node.inputs, strict=True):
                if parameter.omittable and not value.omitted and value.data is None:
                    raise NotKnownYet from None
            raise

    return deferring


def require_shapes(operands: Operands, prefix: str = "", **shapes: tuple[int, ...]) -> None:
    """Checks those of the named operands that are present."""
    for name, dims in shapes.items():
        if value := operands.get(prefix + name):
            require_shape(prefix + name, value, *dims)


def require_together(operands: Operands, *names: str) -> None:
    missing = [name for name in names if operands.get(name) is None]
    require(
        len(missing) in (0, len(names)),
        f"{', '.join(names)} must be given together or not at all, got no {', '.join(missing)}",
    )


def batch_size(operands: Operands) -> int:
    x: Value = operands["x"]
    return x.dims[1 if operands.get("time_major") else 0]


def in_time_order(sequence: Array, operands: Operands) -> Array:
    """Goes between the operation's layout and time-major, in either direction."""
    return sequence if operands["time_major"] else sequence.swapaxes(0, 1)


def times(x: Array, weights: Array) -> Array:
    """x @ weights.T, as one matrix product for all time steps."""
    *leading, size = x.shape
    return np.asarray(x.reshape(np.prod(leading), size) @ weights.T).reshape(*leading, len(weights))


def bidirectional_shapes(
    node: Node,
    operands: Operands,
    aux_weights: str,
    state_shapes: Callable[[Operands, str, int], list[Shape]],
) -> list[Shape]:
    """`state_shapes(operands, prefix, input size)` checks one cell, and gives its output's shape first."""
    merged = len(node.outputs) % 2 == 1
    require(
        operands["merge_outputs"] == merged,
        f"merge_outputs must be {merged} when there are {len(node.outputs)} outputs",
    )
    *leading, size = operands["x"].dims
    backward_size = size
    require_together(operands, f"fw_{aux_weights}", f"bw_{aux_weights}")
    if aux := operands["aux_input"]:
        require_shape("aux_input", aux, *leading, aux.dims[-1])
        backward_size = size if operands[f"fw_{aux_weights}"] else aux.dims[-1]
    else:
        require(not operands[f"fw_{aux_weights}"], f"fw_{aux_weights} needs aux_input")
    forward, backward = state_shapes(operands, "fw_", size), state_shapes(operands, "bw_", backward_size)
    widths = [forward[0][1] or 0, backward[0][1] or 0]
    return [*((*leading, width) for width in ([sum(widths)] if merged else widths)), *forward, *backward]


def both_directions(
    operands: Operands, aux_weights: str, unroll: Callable[[Operands, Array, Array | None], list[Array]]
) -> list[Array]:
    """With weights of its own, aux_input feeds both cells. Without, it is the backward cell's input."""
    x, aux = in_time_order(operands["x"], operands), operands["aux_input"]
    forward_cell, backward_cell = (
        {name.removeprefix(prefix): value for name, value in operands.items()} for prefix in ("fw_", "bw_")
    )
    if aux is None:
        forward, backward = unroll(forward_cell, x, None), unroll(backward_cell, x[::-1], None)
    elif forward_cell[aux_weights] is None:
        aux = in_time_order(aux, operands)
        forward, backward = unroll(forward_cell, x, None), unroll(backward_cell, aux[::-1], None)
    else:
        aux = in_time_order(aux, operands)
        forward, backward = unroll(forward_cell, x, aux), unroll(backward_cell, x[::-1], aux[::-1])
    outputs = [in_time_order(sequence, operands) for sequence in (forward[0], backward[0][::-1])]
    if operands["merge_outputs"]:
        outputs = [np.concatenate(outputs, axis=2)]
    return [*outputs, *forward[1:], *backward[1:]]


def _rnn_cell(prefix: str = "") -> str:
    return f"{prefix}weights: T[2], {prefix}recurrent_weights: T[2], {prefix}bias: T[1], {prefix}state: T[2]"


def _rnn_state_shapes(operands: Operands, prefix: str, input_size: int) -> list[Shape]:
    units = operands[f"{prefix}weights"].dims[0]
    state = batch_size(operands), units
    require_shapes(
        operands,
        prefix,
        weights=(units, input_size),
        recurrent_weights=(units, units),
        bias=(units,),
        state=state,
        aux_weights=(units, aux.dims[-1] if (aux := operands.get("aux_input")) else 0),
    )
    return [state]


def _unroll_rnn(cell: Operands, x: Array, aux: Array | None = None) -> list[Array]:
    """The outputs of all steps, and the last state."""
    outputs = times(x, cell["weights"]) + cell["bias"]
    if aux is not None:
        outputs += times(aux, cell["aux_weights"])
    state, recurrent, activate = cell["state"], cell["recurrent_weights"].T, ACTIVATIONS[cell["activation"]]
    for output in outputs:
        output[...] = state = activate(output + state @ recurrent)
    return [outputs, state]


@recurrent_rule
def _rnn_shapes(node: Node, operands: Operands) -> list[Shape]:
    return 2 * _rnn_state_shapes(operands, "", operands["x"].dims[1])


@operator(
    OperationType.RNN,
    Signature(f"x: T[2], {_rnn_cell()}, activation: int = 4 -> state: T, output: T", T=FLOATS),
    shape=_rnn_shapes,
    real=True,
)
def rnn(x: Array, **cell: Any) -> list[Array]:
    outputs, state = _unroll_rnn(cell, x[None])
    return [state, outputs[0]]


@recurrent_rule
def _sequence_rnn_shapes(node: Node, operands: Operands) -> list[Shape]:
    require(operands["time_major"] in (0, 1), f"time_major must be 0 or 1, got {operands['time_major']}")
    *leading, size = operands["x"].dims
    [state] = _rnn_state_shapes(operands, "", size)
    return [(*leading, state[1]), state]


@operator(
    OperationType.UNIDIRECTIONAL_SEQUENCE_RNN,
    Signature(
        f"x: T[3], {_rnn_cell()}, activation: int = 4, time_major: int = 0 -> output: T | state: T", T=FLOATS
    ),
    shape=_sequence_rnn_shapes,
    real=True,
)
def unidirectional_sequence_rnn(x: Array, **cell: Any) -> list[Array]:
    outputs, state = _unroll_rnn(cell, in_time_order(x, cell))
    return [in_time_order(outputs, cell), state]


@recurrent_rule
def _bidirectional_rnn_shapes(node: Node, operands: Operands) -> list[Shape]:
    return bidirectional_shapes(node, operands, "aux_weights", _rnn_state_shapes)


@operator(
    OperationType.BIDIRECTIONAL_SEQUENCE_RNN,
    *(
        Signature(
            f"""x: T[3], {_rnn_cell("fw_")}, {_rnn_cell("bw_")}, aux_input?: T, fw_aux_weights?: T,
            bw_aux_weights?: T, activation: int = 4, time_major: bool = False, merge_outputs: bool = {merged}
            -> {outputs} | fw_state: T, bw_state: T""",
            T=FLOATS,
        )
        for merged, outputs in BIDIRECTIONAL_OUTPUTS.items()
    ),
    shape=_bidirectional_rnn_shapes,
    real=True,
)
def bidirectional_sequence_rnn(**operands: Any) -> list[Array]:
    return both_directions(operands, "aux_weights", _unroll_rnn)


@recurrent_rule
def _svdf_shapes(node: Node, operands: Operands) -> list[Shape]:
    (batches, size), (filters, memory) = operands["x"].dims, operands["time_weights"].dims
    require_at_least(1, rank=operands["rank"], memory_size=memory)
    units, spare = divmod(filters, operands["rank"])
    require(not spare, f"rank must divide the {filters} filters, got {operands['rank']}")
    state = batches, filters * memory
    require_shapes(operands, feature_weights=(filters, size), bias=(units,), state=state)
    return [state, (batches, units)]


@operator(
    OperationType.SVDF,
    Signature(
        """x: T[2], feature_weights: T[2], time_weights: T[2], bias?: T, state: T[2], rank: int = 1,
        activation: int = 0 -> state: T, output: T""",
        T=FLOATS,
    ),
    shape=_svdf_shapes,
    real=True,
)
def svdf(
    x: Array,
    feature_weights: Array,
    time_weights: Array,
    bias: Array | None,
    state: Array,
    rank: int,
    activation: int,
) -> list[Array]:
    """Each filter's memory is oldest first, and its last slot stands empty for the next input."""
    memory = state.reshape(len(x), *time_weights.shape).copy()
    memory[..., -1] = x @ feature_weights.T
    filtered = np.einsum("bfm,fm->bf", memory, time_weights)
    output = filtered.reshape(len(x), len(time_weights) // rank, rank).sum(axis=2)
    memory[..., 0] = 0  # rolled into the last slot of the filter before
    return [
        np.roll(memory.reshape(state.shape), -1, axis=1),
        ACTIVATIONS[activation](output if bias is None else output + bias),
    ]
