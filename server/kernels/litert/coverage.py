"""What the engine takes of the HAL, for the operator reference. A test holds the engine to it."""

from typing import NamedTuple

from nnhal.hal.enums import OperandType
from nnhal.hal.ops.signature import BOOL8, I32
from nnhal.hal.tflite.table import PAIRINGS
from nnhal.server.kernels.litert.lowering import MAX_RANK
from nnhal.server.kernels.litert.recipes import RECIPES

# What every lowered operation needs.
CONDITIONS = f"constant parameters and optional operands, ranks of at most {MAX_RANK}, and no empty tensor"


class Coverage(NamedTuple):
    except_types: tuple[OperandType, ...] = ()  # of the first input; all others are lowered
    condition: str = ""


_LSTM = "an activation other than none or sigmoid, and an output no longer than the cell state"
LOWERED: dict[str, Coverage] = {
    **dict.fromkeys([*PAIRINGS, *RECIPES], Coverage()),
    **dict.fromkeys(["DIV", "BATCH_MATMUL"], Coverage((I32,))),
    **dict.fromkeys(["LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"], Coverage((BOOL8,))),
    **dict.fromkeys(["RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"], Coverage(condition="no sigmoid activation")),
    **dict.fromkeys(["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"], Coverage(condition=_LSTM)),
    "BIDIRECTIONAL_SEQUENCE_RNN": Coverage(
        condition="no sigmoid activation or parallel linking; if time-major, `aux_input` shaped as `x`"
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Coverage(
        condition=f"{_LSTM}; cells of one size; no layer norm or parallel linking"
    ),
    "QUANTIZED_LSTM": Coverage(
        condition="constant weights, and an output no longer than the cell state, or with peepholes as long; "
        "with a projection clip, an output zero point of 0"
    ),
    "CAST": Coverage(condition="not int32 to uint8"),
    "SOFTMAX": Coverage(condition="beta above 0"),
    "LSH_PROJECTION": Coverage((OperandType.TENSOR_FLOAT16,), "not the deprecated sparse kind"),
}
