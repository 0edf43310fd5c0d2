"""Cases derived from a given one. Each is None where it does not apply."""

import copy
from dataclasses import replace

import numpy as np

from nnhal.client.conformance.cases import Case, append_aligned
from nnhal.hal import DataLocation, Memory, OperandLifeTime, OperandType
from nnhal.hal.tensor import Array

_WITHOUT_SIGNED_FORM = {"HASHTABLE_LOOKUP", "LSH_PROJECTION", "PAD_V2", "CAST", "QUANTIZED_16BIT_LSTM"}


def with_open_outputs(case: Case) -> Case | None:
    if not all(array.ndim for array in case.expected):
        return None
    main = replace(case.model.main, operands=list(case.model.main.operands))
    for index in main.output_indexes:
        main.operands[index] = replace(
            main.operands[index], dimensions=[0] * len(main.operands[index].dimensions)
        )
    return replace(case, model=replace(case.model, main=main))


def with_constant_inputs(case: Case, chosen: slice) -> Case | None:
    """The chosen inputs are constants of the model. One that the case omits stays an input."""
    main, pool, pool_index = copy.deepcopy(case.model.main), bytearray(), len(case.model.pools)
    inputs = dict(zip(main.input_indexes, case.inputs, strict=True))
    for index in main.input_indexes[chosen]:
        if (array := inputs[index]) is not None:
            offset, operand = append_aligned(pool, array.tobytes()), main.operands[index]
            operand.lifetime = OperandLifeTime.CONSTANT_POOL
            operand.location = DataLocation(pool_index=pool_index, offset=offset, length=array.nbytes)
            del inputs[index]
    main.input_indexes = list(inputs)
    model = replace(case.model, main=main, pools=[*case.model.pools, Memory(data=bytes(pool))])
    return replace(case, model=model, inputs=list(inputs.values())) if pool else None


def signed_twin(case: Case) -> Case | None:
    """A one-operation case with every TENSOR_QUANT8_ASYMM moved down by 128."""
    if len(case.model.main.operations) > 1 or case.operations & _WITHOUT_SIGNED_FORM:
        return None
    twin = copy.deepcopy(case)
    unsigned = [
        operand
        for graph in twin.subgraphs
        for operand in graph.operands
        if operand.type == OperandType.TENSOR_QUANT8_ASYMM
    ]
    copied, pooled = bytearray(case.model.operand_values), [bytearray(pool.data) for pool in case.model.pools]
    for operand in unsigned:
        operand.type, operand.zero_point = OperandType.TENSOR_QUANT8_ASYMM_SIGNED, operand.zero_point - 128
        at = operand.location
        pool = pooled[at.pool_index] if operand.lifetime == OperandLifeTime.CONSTANT_POOL else copied
        np.frombuffer(pool, np.uint8, at.length, at.offset)[:] ^= 0x80
    model = replace(twin.model, operand_values=copied, pools=[Memory(data=pool) for pool in pooled])
    inputs = [None if array is None else _signed(array) for array in case.inputs]
    expected = [_signed(array) for array in case.expected]
    return replace(case, model=model, inputs=inputs, expected=expected) if unsigned else None


def _signed(array: Array) -> Array:
    return (array ^ 0x80).view(np.int8) if array.dtype == np.uint8 else array
