"""What the engine takes of the HAL, for the operator reference. A test holds the engine to it."""

from typing import NamedTuple

from nnhal.hal.enums import OperandType
from nnhal.hal.ops.signature import BOOL8, I32
from nnhal.hal.tflite.table import PAIRINGS
from nnhal.server.kernels.litert.recipes import RECIPES

# What every lowered operation needs.
CONDITIONS = "constant parameters and optional operands, ranks of at most 8, and no empty tensor"


class Coverage(NamedTuple):
    except_types: tuple[OperandType, ...] = ()  # of the first input; all others are lowered
    condition: str = ""


_CELLS = "RNN LSTM UNIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_LSTM"
LOWERED: dict[str, Coverage] = {
    **dict.fromkeys([*PAIRINGS, *RECIPES], Coverage()),
    **dict.fromkeys(["DIV", "BATCH_MATMUL"], Coverage((I32,))),
    **dict.fromkeys(["LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"], Coverage((BOOL8,))),
    **dict.fromkeys(_CELLS.split(), Coverage(condition="no sigmoid activation")),
    **dict.fromkeys(
        ["BIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_LSTM"],
        Coverage(condition="no sigmoid activation, layer norm or parallel linking"),
    ),
    "QUANTIZED_LSTM": Coverage(condition="constant weights"),
    "CAST": Coverage(condition="not int32 to uint8"),
    "SOFTMAX": Coverage(condition="beta above 0"),
    "LSH_PROJECTION": Coverage((OperandType.TENSOR_FLOAT16,), "not the deprecated sparse kind"),
}
