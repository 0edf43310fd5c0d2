"""The ten EV operations: each moves tensors between two layouts, converting the elements on the way."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnhal.hal.errors import concerning, invalid, require
from nnhal.hal.ev.descriptors import (
    MAX_TENSORS,
    EvCommand,
    EvLayoutKind,
    EvTensorDesc,
    EvTiledFlags,
    elem_size_bytes,
    label_axes,
)
from nnhal.hal.ev.families import Family, family_of_op, identify
from nnhal.hal.ev.layout import Block, Layout, checked, plan
from nnhal.hal.ev.payload import CvuGraphFamily as Kind
from nnhal.hal.ev.payload import CvuStagePayload
from nnhal.hal.ev.stage import (
    DTYPE_CODES,
    Output,
    Stage,
    checked_scale,
    in_range,
    is_plain,
    result_shape,
    scalar_quantization,
)
from nnhal.hal.tensor import Shape, dtype_named, format_shape, known

_INTEGERS = ("int8", "uint8", "int16", "int32")
_COPIES = [(element, element) for element in DTYPE_CODES]
_QUANTIZE = [("float32", integer) for integer in _INTEGERS]
_DEQUANTIZE = list(itertools.product(_INTEGERS, ("float32", "float16")))
# The (input, output) elements that each family converts. Of those that fit a payload, the first is taken.
_ELEMENTS = {
    Kind.TESS: _COPIES,
    Kind.DETESS: _COPIES,
    Kind.CAST: [("float32", "bfloat16"), ("bfloat16", "float32")],
    Kind.CASTTESS: [("float32", "bfloat16")],
    Kind.DETESSCAST: [("bfloat16", "float32")],
    Kind.QUANT: _QUANTIZE,
    Kind.QUANTTESS: _QUANTIZE,
    Kind.DEQUANT: _DEQUANTIZE,
    Kind.DETESSDEQUANT: _DEQUANTIZE,
}
_READS_TILES = (Kind.DETESS, Kind.DETESSCAST, Kind.DETESSDEQUANT)
_WRITES_TILES = (Kind.TESS, Kind.CASTTESS, Kind.QUANTTESS)
_BF16_CBLOCK16_READER = 1 << 6


@dataclass(frozen=True, slots=True)
class Conversion:
    """What happens to each element: a copy, a cast, or quantization in the direction that the types give."""

    source: str
    target: str
    scale: float = 1.0
    zero_point: int = 0
    rounding: int = 0


class Transfer(NamedTuple):
    source: Layout
    target: Layout
    blocks: list[Block]


class TensorStage(Stage):
    input_name = "input_tensor"

    def __init__(self, family: Family, payload: CvuStagePayload, dtypes: Sequence[str]) -> None:
        count = in_range("the number of tensors", len(payload.input_tensors or dtypes), 1, MAX_TENSORS)
        super().__init__(family, payload, count)
        require(
            len(dtypes) in (1, count), f"input_tensors describes {count} tensors, got {len(dtypes)} inputs"
        )
        require(
            len(payload.output_tensors) in (0, count),
            f"output_tensors must describe {count} tensors, got {len(payload.output_tensors)}",
        )
        require(payload.opt_flags & ~0x7E == 0, f"opt_flags may set bits 1 to 6, got {payload.opt_flags:#x}")
        described = payload.input_tensors or payload.output_tensors
        require(not (described and (payload.shape or payload.layout)), "shape and layout repeat a descriptor")
        self.reads_tiles, self.writes_tiles = family.kind in _READS_TILES, family.kind in _WRITES_TILES
        require(described or payload.shape or not self.reads_tiles, "shape, or a descriptor, is required")
        # Several descriptors may share one operand.
        self.operands = [index % len(dtypes) for index in range(count)]
        self.dtypes = dtypes
        absent: list[EvTensorDesc | None] = [None] * count
        self.descs = list(zip(payload.input_tensors or absent, payload.output_tensors or absent, strict=True))
        self.conversions = [self._conversion(index) for index in range(count)]
        self.logical = [self._output(index) for index in range(count)]
        self.route(self.logical)

    def logical_shapes(self, shapes: Sequence[Shape | None]) -> list[Shape | None]:
        dims = [known(shapes[operand]) for operand in self.operands]
        return [
            None if shape is None else result_shape(self.transfer(index, shape).target, self.logical[index])
            for index, shape in enumerate(dims)
        ]

    def transfer(self, index: int, shape: tuple[int, ...]) -> Transfer:
        """The plan for one tensor, whose operand has this shape."""
        source, target = self._descriptors(index, shape)
        with concerning(self._subject("input", index)):
            reading = checked(source, self.batch)
            reading.require_inside(math.prod(shape) * dtype_named(self.dtypes[self.operands[index]]).itemsize)
        with concerning(self._subject("output", index)):
            writing = checked(self._placed(target), self.batch, written=True)
            return Transfer(reading, writing, plan(reading, writing))

    def _placed(self, target: EvTensorDesc) -> EvTensorDesc:
        return replace(target, addr=0)  # each output has a buffer of its own

    def _subject(self, side: str, index: int) -> str:
        return f"{side}_tensors[{index}]" if self.descs[index][side == "output"] else f"{side} {index}"

    def _descriptors(self, index: int, shape: tuple[int, ...]) -> tuple[EvTensorDesc, EvTensorDesc]:
        """The payload's two descriptors. A missing one follows from the other, or from the operand."""
        source, target = self.descs[index]
        given = [desc for desc in (source, target) if desc]
        if given:
            sizes = given[0].sizes
            axes = next((desc.axis_semantics for desc in given if any(desc.axis_semantics)), ())
        else:
            sizes = self.payload.shape or shape[self.batch > 1 :]
            axes = label_axes(len(sizes), self.payload.layout)
        if not source and not self.reads_tiles:
            expected = (self.batch,) * (self.batch > 1) + tuple(sizes)
            require(
                shape == expected,
                f"input {index} must be {format_shape(expected)}, got {format_shape(shape)}",
            )

        def completed(side: str, desc: EvTensorDesc | None, element: str, is_tiled: bool) -> EvTensorDesc:
            with concerning(self._subject(side, index)):
                kind = EvLayoutKind.TILED if is_tiled else EvLayoutKind.STRIDED
                if desc and desc.layout_kind != kind:
                    raise invalid(f"layout_kind must be {kind:d} ({kind.name}), got {desc.layout_kind}")
                desc = desc or EvTensorDesc(dtype=DTYPE_CODES[element], sizes=sizes)
                if not any(desc.axis_semantics) and len(axes) == len(desc.sizes):
                    desc = replace(desc, axis_semantics=axes)
                return self.tiled(desc) if is_tiled else desc

        conversion = self.conversions[index]
        source = completed("input", source, conversion.source, self.reads_tiles)
        legacy = self.family.kind == Kind.DETESSDEQUANT and source.flags == EvTiledFlags.NONE
        if legacy or (self.payload.opt_flags & _BF16_CBLOCK16_READER and source.flags in set(EvTiledFlags)):
            source = replace(source, flags=EvTiledFlags.CBLOCK16)
        return source, completed("output", target, conversion.target, self.writes_tiles)

    def _conversion(self, index: int) -> Conversion:
        source, target = self.descs[index]
        operand = self.dtypes[self.operands[index]]
        is_bytes = operand == "uint8" if source and not self.reads_tiles else self.reads_tiles
        if self.reads_tiles:
            require(operand in ("uint8", "int8"), f"input {index} must be tiled bytes, got {operand}")
        clues = [
            ("input_dtype", 0, self.input_dtype),
            ("output_dtype", 1, self.output_dtype),
            (f"the dtype of input_tensors[{index}]", 0, source and source.dtype),
            (f"the dtype of output_tensors[{index}]", 1, target and target.dtype),
            (f"the dtype of input {index}", 0, None if is_bytes else operand),
        ]
        pairs = _ELEMENTS[self.family.kind]
        for field, side, clue in clues:
            if clue is not None:
                fitting = [pair for pair in pairs if clue in (pair[side], DTYPE_CODES[pair[side]])]
                expected = " or ".join(dict.fromkeys(pair[side] for pair in pairs))
                require(fitting, f"{field} must be {expected}, got {clue}")
                pairs = fitting
        if _ELEMENTS[self.family.kind] not in (_QUANTIZE, _DEQUANTIZE):
            return Conversion(*pairs[0])
        scale, zero_point = self._quantization(index)
        if "int32" not in pairs[0]:
            in_range("the zero point", zero_point, -(2**16), 2**16)
        return Conversion(*pairs[0], scale, zero_point, self.payload.round_off)

    def _quantization(self, index: int) -> tuple[float, int]:
        found: list[float] = []
        for name, scalar in zip(("scale", "zp"), scalar_quantization(self.payload), strict=True):
            entries = {}
            for field in (f"dq_{name}_array", f"q_{name}_array"):
                array, count = getattr(self.payload, field), len(self.descs)
                require(
                    len(array) in (0, 1, count), f"{field} must have 1 or {count} entries, got {len(array)}"
                )
                if len(array):
                    entries[field] = array[index % len(array)]
            field, value = next(iter(entries.items()), (f"q_{name}", scalar))
            if value is None:
                raise invalid(f"q_{name} or q_{name}_array is required")
            found.append(checked_scale(field, value) if name == "scale" else value)
            require(len(set(entries.values())) < 2, f"{' and '.join(entries)} disagree on tensor {index}")
        return found[0], int(found[1])

    def _output(self, index: int) -> Output:
        target, element = self.descs[index][1], self.conversions[index].target
        return Output(
            name="output_tensor" if len(self.descs) == 1 else f"output_tensor_{index}",
            element=element,
            is_tiled=self.writes_tiles,
            is_bytes=bool(target and not is_plain(target, elem_size_bytes(DTYPE_CODES[element]))),
            semantic=self.family.semantic,
        )


class CommandStage(TensorStage):
    """A packed command, whose tensors all lie in one buffer. The result is that buffer afterwards."""

    is_abi_operation = True

    def __init__(self, payload: CvuStagePayload, dtypes: Sequence[str]) -> None:
        require(list(dtypes) == ["uint8"], f"a command takes one uint8 buffer, got {', '.join(dtypes)}")
        require(not payload.input_tensors and not payload.output_tensors, "input_tensors repeats the command")
        with concerning("command"):
            command = EvCommand.unpack(payload.command)
        payload = replace(
            payload,
            input_tensors=command.inputs,
            output_tensors=command.outputs,
            requested_run_target=command.run_target.name
            if command.run_target
            else payload.requested_run_target,
        )
        super().__init__(identify(payload, family_of_op(command.op_type)), payload, dtypes)
        self.outputs, self.order = [Output("buffer", "uint8")], [0]

    def logical_shapes(self, shapes: Sequence[Shape | None]) -> list[Shape | None]:
        if (shape := known(shapes[0])) is not None:
            self.transfers(shape)
        return [shapes[0]]

    def transfers(self, shape: tuple[int, ...]) -> list[Transfer]:
        transfers = [self.transfer(index, shape) for index in range(len(self.descs))]
        end = 0
        for index, transfer in sorted(enumerate(transfers), key=lambda entry: entry[1].target.desc.addr):
            with concerning(f"output_tensors[{index}]"):
                transfer.target.require_inside(math.prod(shape))
                addr = transfer.target.desc.addr
                require(addr >= end, f"addr {addr} overlaps another output, which ends at {end}")
            end = transfer.target.end
        return transfers

    def _placed(self, target: EvTensorDesc) -> EvTensorDesc:
        return target
