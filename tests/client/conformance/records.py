"""Hand-made cases, in the format of the suite's files."""

import base64
import json

import numpy as np

from nnhal.hal import OperandType
from nnhal.hal.tensor import OPERAND_DTYPES


def operand(kind, lifetime, numbers, **changes):
    array = np.array(numbers, OPERAND_DTYPES[OperandType[kind]])
    return {
        "type": kind,
        "dimensions": list(array.shape),
        "scale": 1.0 if "QUANT" in kind else 0.0,
        "zeroPoint": 0,
        "lifetime": lifetime,
        "channelQuant": None,
        "isIgnored": False,
        "data": base64.b64encode(array.tobytes()).decode(),
    } | changes


def addition(name, expected=(11, 22), kind="TENSOR_FLOAT32", activation=0, output=None, **changes):
    """[1, 2] + [10, 20]."""
    main = {
        "operands": [
            operand(kind, "SUBGRAPH_INPUT", [1, 2]),
            operand(kind, "CONSTANT_POOL", [10, 20]),
            operand("INT32", "CONSTANT_COPY", activation),
            operand(kind, "SUBGRAPH_OUTPUT", expected, **output or {}),
        ],
        "operations": [{"type": "ADD", "inputs": [0, 1, 2], "outputs": [3]}],
        "inputIndexes": [0],
        "outputIndexes": [3],
    }
    flags = {"isRelaxed": False, "expectFailure": False, "expectedMultinomialDistributionTolerance": 0}
    return {"name": name, "main": main, "referenced": []} | flags | changes


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()
