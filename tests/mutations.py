"""The vendor suite's ways to make a valid model invalid, applied at every place of the main subgraph."""

import math
from dataclasses import replace

from nnhal.hal import DataLocation, Model, Operand, Operation, Subgraph, SymmPerChannelQuantParams
from nnhal.hal import OperandLifeTime as Life
from nnhal.hal import OperandType as Type
from nnhal.hal import OperationType as Op
from nnhal.hal.tensor import OPERAND_DTYPES, SCALAR_TYPES

WRITTEN = (Life.TEMPORARY_VARIABLE, Life.SUBGRAPH_OUTPUT)
FLOATS = {Type.TENSOR_FLOAT16, Type.TENSOR_FLOAT32}
QUANT8 = {Type.TENSOR_QUANT8_ASYMM, Type.TENSOR_QUANT8_ASYMM_SIGNED}
NUMBERS = FLOATS | QUANT8 | {Type.TENSOR_INT32}
PER_CHANNEL = Type.TENSOR_QUANT8_SYMM_PER_CHANNEL
TENSORS = {kind for kind in Type if kind.name.startswith("TENSOR")}
BAD_ZERO_POINTS = {
    Type.TENSOR_QUANT8_ASYMM: [-1, 256],
    Type.TENSOR_QUANT8_ASYMM_SIGNED: [-129, 128],
    Type.TENSOR_QUANT16_ASYMM: [-1, 65536],
    Type.TENSOR_QUANT8_SYMM: [-129, -1, 1, 128],
    Type.TENSOR_QUANT16_SYMM: [-32769, -1, 1, 32768],
}
CONVOLUTIONS = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.GROUPED_CONV_2D, Op.TRANSPOSE_CONV_2D)
# The types that an operand may take on its own, by its place among the inputs and then the outputs.
ALTERNATIVES = {
    (Op.LSH_PROJECTION, 1): NUMBERS - {Type.TENSOR_QUANT8_ASYMM_SIGNED},
    (Op.CAST, 0): NUMBERS,
    (Op.CAST, 1): NUMBERS,
    (Op.ARGMAX, 0): NUMBERS,
    (Op.ARGMIN, 0): NUMBERS,
    (Op.QUANTIZE, 0): FLOATS,
    (Op.QUANTIZE, 1): QUANT8,
    (Op.DEQUANTIZE, 0): QUANT8 | {Type.TENSOR_QUANT8_SYMM, PER_CHANNEL},
    (Op.DEQUANTIZE, 1): FLOATS,
    (Op.RANDOM_MULTINOMIAL, 0): FLOATS,
    (Op.AXIS_ALIGNED_BBOX_TRANSFORM, 1): QUANT8,
    (Op.RANK, 0): TENSORS,
    **{(kind, 1): QUANT8 | {PER_CHANNEL} for kind in CONVOLUTIONS},
}
# The input counts whose last input is an optional layout flag or axis.
OPTIONAL_LAST = {
    Op.DEPTHWISE_CONV_2D: (9, 12),
    **dict.fromkeys([Op.CONV_2D, Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D, Op.L2_POOL_2D], (8, 11)),
    **dict.fromkeys([Op.SPACE_TO_DEPTH, Op.DEPTH_TO_SPACE, Op.BATCH_TO_SPACE_ND, Op.SOFTMAX], (3,)),
    Op.SPACE_TO_BATCH_ND: (4,),
    Op.L2_NORMALIZATION: (2,),
    Op.LOCAL_RESPONSE_NORMALIZATION: (6,),
}
AXIS_MAY_FOLLOW = {(Op.L2_NORMALIZATION, 1), (Op.SOFTMAX, 2), (Op.LOCAL_RESPONSE_NORMALIZATION, 5)}


def mutations(model):
    """Pairs of a description and an invalid model."""
    for index in range(len(model.main.operands)):
        for what, mutant in operand_mutations(model, index):
            yield f"operand {index} {what}", mutant
    for index in range(len(model.main.operations)):
        for what, mutant in operation_mutations(model, index):
            yield f"operation {index} {what}", mutant


def cycle_of_adds():
    tensor = Operand(type=Type.TENSOR_FLOAT32, dimensions=[1])
    operands = [
        replace(tensor, lifetime=Life.SUBGRAPH_INPUT),
        Operand(type=Type.INT32, lifetime=Life.SUBGRAPH_INPUT),
        tensor,
        tensor,
        replace(tensor, lifetime=Life.SUBGRAPH_OUTPUT),
    ]
    adds = [Operation(type=Op.ADD, inputs=[0, a, 1], outputs=[b]) for a, b in [(3, 2), (2, 3), (3, 4)]]
    return Model(main=Subgraph(operands=operands, operations=adds, input_indexes=[0, 1], output_indexes=[4]))


def operand_mutations(model, index):
    main = model.main
    operand = main.operands[index]

    def changed(**fields):
        return edit(model, operands=put(main.operands, index, replace(operand, **fields)))

    def given_lifetime(lifetime):
        if lifetime != Life.CONSTANT_COPY:
            return changed(lifetime=lifetime, location=DataLocation())
        size = math.prod(operand.dimensions) * OPERAND_DTYPES[operand.type].itemsize
        mutant = changed(lifetime=lifetime, location=DataLocation(length=size))
        return replace(mutant, operand_values=bytes(model.operand_values).ljust(size, b"\0"))

    for number in (-1, len(Type)):
        yield f"has type {number}", changed(type=number)
    if operand.type in SCALAR_TYPES:
        yield "has dimensions", changed(dimensions=[0])
    scale = 0 if operand.type in BAD_ZERO_POINTS else -1 if operand.type == Type.TENSOR_INT32 else 1
    yield f"has scale {scale}", changed(scale=scale)
    for zero_point in BAD_ZERO_POINTS.get(operand.type, [1]):
        yield f"has zero point {zero_point}", changed(zero_point=zero_point)

    if operand.lifetime not in (Life.NO_VALUE, Life.SUBGRAPH):
        given = (Life.SUBGRAPH_INPUT, Life.CONSTANT_COPY)
        own, opposite = (WRITTEN, given) if operand.lifetime in WRITTEN else (given, WRITTEN)
        for lifetime in opposite:
            yield f"is listed as {lifetime.name}", relisted(given_lifetime(lifetime))
        lifetime = own[operand.lifetime == own[0]]
        yield f"is {lifetime.name}, with the lists unchanged", given_lifetime(lifetime)

    places = [
        (operation, place)
        for operation in main.operations
        for place, used in enumerate([*operation.inputs, *operation.outputs])
        if used == index
    ]
    legal = {operand.type}.union(*(ALTERNATIVES.get((each.type, place), ()) for each, place in places))
    for kind in Type if places else ():
        if kind not in legal:
            yield f"is retyped to {kind.name}", changed(**retyped(operand, kind))

    reads = [(operation, place) for operation, place in places if place < len(operation.inputs)]
    if reads and not all(may_drop_input(*read) for read in reads):
        yield "is deleted", without_operand(model, index)


def operation_mutations(model, index):
    main = model.main
    operation, others = main.operations[index], put(main.operations, index)
    inputs, outputs, fresh = operation.inputs, operation.outputs, len(main.operands)
    consumed = {operand for each in main.operations for operand in each.inputs}

    def changed(*new_operands, **fields):
        operations = put(main.operations, index, replace(operation, **fields))
        return edit(model, operations=operations, operands=[*main.operands, *new_operands])

    if any(main.operands[each].lifetime in WRITTEN for each in inputs):
        yield "reads too early", edit(model, operations=[operation, *others])
    if consumed.intersection(outputs):
        yield "writes too late", edit(model, operations=[*others, operation])
    yield "is deleted", edit(model, operations=others)
    for number in (-1, len(Op)):
        yield f"has type {number}", changed(type=number)

    for place in range(len(inputs)):
        yield f"has input {place} out of range", changed(inputs=put(inputs, place, fresh))
        if not may_drop_input(operation, place):
            yield f"lacks input {place}", changed(inputs=put(inputs, place))

    copies = [replace(main.operands[each], lifetime=Life.TEMPORARY_VARIABLE) for each in outputs]
    for place, output in enumerate(outputs):
        yield f"has output {place} out of range", changed(outputs=put(outputs, place, fresh))
        yield f"lacks output {place}", changed(outputs=put(outputs, place))
        yield f"writes output {place} elsewhere", changed(copies[place], outputs=put(outputs, place, fresh))
        spare = list(range(fresh, fresh + len(outputs) - 1))
        rival = replace(operation, outputs=[*spare[:place], output, *spare[place:]])
        mutant = edit(
            model, operations=[*main.operations, rival], operands=main.operands + put(copies, place)
        )
        yield f"shares output {place} with a second writer", mutant

    if (operation.type, len(inputs)) not in AXIS_MAY_FOLLOW:
        extra = Operand(type=Type.INT32, lifetime=Life.SUBGRAPH_INPUT)
        yield "has an extra input", relisted(changed(extra, inputs=[*inputs, fresh]))
    extra = Operand(type=Type.INT32, lifetime=Life.SUBGRAPH_OUTPUT)
    yield "has an extra output", relisted(changed(extra, outputs=[*outputs, fresh]))


def may_drop_input(operation, place):
    count = len(operation.inputs)
    match operation.type:
        case Op.CONCATENATION:
            return count > 2 and place < count - 1
        case Op.PACK:
            return count > 2 and place > 0
        case Op.RESIZE_BILINEAR:
            return place >= 3
        case Op.RESIZE_NEAREST_NEIGHBOR:
            return count > 4 and place >= 3
    return place == count - 1 and count in OPTIONAL_LAST.get(operation.type, ())


def retyped(operand, kind):
    """The fields of an operand of that type which is valid in itself."""
    dimensions = (operand.dimensions or [1]) if kind in TENSORS else []
    return {
        "type": kind,
        "dimensions": dimensions,
        "scale": (operand.scale or 1.0) if kind in BAD_ZERO_POINTS else 0.0,
        "zero_point": 0,
        "extra_params": SymmPerChannelQuantParams(scales=[1.0] * dimensions[0])
        if kind == PER_CHANNEL
        else None,
    }


def without_operand(model, index):
    def renumbered(indexes):
        return [each - (each > index) for each in indexes if each != index]

    operations = [
        replace(each, inputs=renumbered(each.inputs), outputs=renumbered(each.outputs))
        for each in model.main.operations
    ]
    return relisted(edit(model, operands=put(model.main.operands, index), operations=operations))


def relisted(model):
    """With index lists that agree with the lifetimes."""
    inputs, outputs = (
        [index for index, operand in enumerate(model.main.operands) if operand.lifetime == lifetime]
        for lifetime in (Life.SUBGRAPH_INPUT, Life.SUBGRAPH_OUTPUT)
    )
    return edit(model, input_indexes=inputs, output_indexes=outputs)


def edit(model, **fields):
    return replace(model, main=replace(model.main, **fields))


def put(items, index, *replacement):
    return [*items[:index], *replacement, *items[index + 1 :]]
