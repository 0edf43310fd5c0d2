"""The EV74 run target: a layout plan followed by compiled code, 16 channels at a time.

numba writes the loops. What they do to 16 channels is spelt out as LLVM vector instructions, because no
compiler vectorises byte planes or runs of three channels by itself.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nnhal.hal.ev.layout import LANES, Block
from nnhal.hal.ev.tensor_stage import Conversion
from nnhal.hal.tensor import Array, dtype_named
from nnhal.server.kernels.ev.jit import Compiled, Intrinsic, NumbaType, kernel, reads, writes

_COPIED_AS = {1: "int8", 2: "int16", 4: "int32"}
_RGB = 3  # The commonest short run has vectors of its own, which need no mask.


def mover(conversion: Conversion) -> Callable[[Sequence[Block]], Callable[[Array, Array], None]]:
    names = conversion.source, conversion.target
    source_size, target_size = (dtype_named(name).itemsize for name in names)
    walk = _walker(*([_COPIED_AS[source_size]] * 2 if names[0] == names[1] else names))
    scale = np.float32(conversion.scale if names[0] == "float32" else 1 / conversion.scale)
    settings = float(scale), float(conversion.zero_point), conversion.rounding

    def flatten(block: Block) -> tuple[Array, Array, int, int]:
        sides = block.source, block.target
        loops = [(1, 0, 0)] * 2 + list(
            zip(block.counts, block.source.strides, block.target.strides, strict=True)
        )
        adjacent = all(
            side.step == (size if side.plane == 1 else 1)
            for side, size in zip(sides, (source_size, target_size), strict=True)
        )
        ends = [(side.offset, side.group, side.step, side.plane) for side in sides]
        return (
            np.array(loops[min(len(block.counts), 2) :]),
            np.array(ends),
            block.channels,
            LANES if adjacent else 1,
        )

    def follow(blocks: Sequence[Block]) -> Callable[[Array, Array], None]:
        arguments = [(*flatten(block), *settings) for block in blocks]

        def move(source: Array, target: Array) -> None:
            for each in arguments:
                walk(source, target, *each)

        return move

    return follow


@functools.cache
def _walker(source_name: str, target_name: str) -> Compiled:
    def walk(
        source: Array,
        target: Array,
        loops: Array,
        ends: Array,
        channels: int,
        width: int,
        scale: float,
        zero_point: float,
        rounding: int,
    ) -> None:
        """`loops` has rows of count, source stride and target stride. `width` channels move together."""
        from_group, from_step, from_plane = ends[0, 1], ends[0, 2], ends[0, 3]
        to_group, to_step, to_plane = ends[1, 1], ends[1, 2], ends[1, 3]
        rows, from_row, to_row = loops[-2, 0], loops[-2, 1], loops[-2, 2]
        runs, from_run, to_run = loops[-1, 0], loops[-1, 1], loops[-1, 2]
        settings = from_plane, to_plane, scale, zero_point, rounding
        groups = channels // LANES if width == LANES else 0
        outer = 1
        for axis in range(len(loops) - 2):
            outer *= loops[axis, 0]
        for number in range(outer):
            origin = np.int64(source.ctypes.data) + ends[0, 0]
            destination = np.int64(target.ctypes.data) + ends[1, 0]
            for axis in range(len(loops) - 3, -1, -1):
                number, index = divmod(number, loops[axis, 0])
                origin += index * loops[axis, 1]
                destination += index * loops[axis, 2]
            for row in range(rows):
                if channels == _RGB and width == LANES:
                    for run in range(runs):
                        here = origin + row * from_row + run * from_run
                        there = destination + row * to_row + run * to_run
                        _move(source_name, target_name, _RGB, here, there, _RGB, settings)
                    continue
                for run in range(runs):
                    here = origin + row * from_row + run * from_run
                    there = destination + row * to_row + run * to_run
                    for _ in range(groups):
                        _move(source_name, target_name, LANES, here, there, LANES, settings)
                        here += from_group
                        there += to_group
                    # The last few channels together, or all of them singly if they are not adjacent.
                    rest, c = channels - groups * LANES, 0
                    while c < rest:
                        near = here + (c >> 4) * from_group + (c & 15) * from_step
                        far = there + (c >> 4) * to_group + (c & 15) * to_step
                        _move(source_name, target_name, LANES, near, far, min(width, rest), settings)
                        c += width

    walk.__qualname__ = f"{source_name}_to_{target_name}"  # which names its symbol and its cache files
    buffers = reads("uint8"), writes("uint8"), reads("int64", 2), reads("int64", 2)
    return kernel(*buffers, types.int64, types.int64, types.float32, types.float64, types.int64)(walk)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _move(
    typing: object,
    source: NumbaType,
    target: NumbaType,
    width: NumbaType,
    here: NumbaType,
    there: NumbaType,
    count: NumbaType,
    settings: NumbaType,
) -> Intrinsic:
    """Loads `count` of `width` elements from one address, converts them, and stores them at another."""
    names = source.literal_value, target.literal_value

    def emit(
        context: object, builder: ir.IRBuilder, signature: object, arguments: Sequence[ir.Value]
    ) -> None:
        here, there, count, settings = arguments[3:]
        from_plane, to_plane, *numbers = cgutils.unpack_tuple(builder, settings)
        lanes = _Lanes(builder, width.literal_value, count)
        bits = lanes.load(here, from_plane, dtype_named(names[0]).itemsize)
        lanes.store(there, to_plane, lanes.convert(bits, *names, *numbers))

    return types.void(source, target, width, types.int64, types.int64, types.int64, settings), emit


class _Lanes:
    """Emits instructions on `width` lanes, of which only the first `count` touch memory."""

    def __init__(self, builder: ir.IRBuilder, width: int, count: ir.Value) -> None:
        self.builder, self.width = builder, width
        self.bytes, self.words = self.integers(8), self.integers(32)
        self.floats, self.doubles = self.vector(ir.FloatType()), self.vector(ir.DoubleType())
        limit = self.splat(builder.trunc(count, ir.IntType(8)))
        self.mask = builder.icmp_unsigned("<", self.bytes(list(range(width))), limit)

    def vector(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.width)

    def integers(self, bits: int) -> ir.Type:
        return self.vector(ir.IntType(bits))

    def splat(self, scalar: ir.Value) -> ir.Value:
        vector = self.builder.insert_element(self.vector(scalar.type)(None), scalar, ir.IntType(32)(0))
        return self.builder.shuffle_vector(vector, vector, self.words(0))

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def load(self, address: ir.Value, plane: ir.Value, size: int) -> ir.Value:
        b, kind = self.builder, self.integers(8 * size)
        result = cgutils.alloca_once(b, kind)
        with b.if_else(b.icmp_signed("==", plane, plane.type(1))) as (whole, in_planes):
            with whole:
                b.store(self._load(address, kind), result)
            with in_planes:
                bits = kind(0)
                for byte in range(size):
                    part = self._load(b.add(address, b.mul(plane, plane.type(byte))), self.bytes)
                    bits = b.or_(bits, b.shl(b.zext(part, kind), kind(8 * byte)))
                b.store(bits, result)
        return b.load(result)

    def store(self, address: ir.Value, plane: ir.Value, bits: ir.Value) -> None:
        b = self.builder
        with b.if_else(b.icmp_signed("==", plane, plane.type(1))) as (whole, in_planes):
            with whole:
                self._store(address, bits)
            with in_planes:
                for byte in range(bits.type.element.width // 8):
                    part = b.trunc(b.lshr(bits, bits.type(8 * byte)), self.bytes)
                    self._store(b.add(address, b.mul(plane, plane.type(byte))), part)

    def _load(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        pointer = self.builder.inttoptr(address, kind.as_pointer())
        name = f"llvm.masked.load.v{self.width}{kind.element}.p0"
        return self.call(name, kind, pointer, ir.IntType(32)(1), self.mask, kind(0))

    def _store(self, address: ir.Value, bits: ir.Value) -> None:
        pointer = self.builder.inttoptr(address, bits.type.as_pointer())
        name = f"llvm.masked.store.v{self.width}{bits.type.element}.p0"
        self.call(name, ir.VoidType(), bits, pointer, ir.IntType(32)(1), self.mask)

    def convert(
        self,
        bits: ir.Value,
        source: str,
        target: str,
        scale: ir.Value,
        zero_point: ir.Value,
        rounding: ir.Value,
    ) -> ir.Value:
        """From the bits of one type to those of another."""
        b = self.builder
        if source == target:
            return bits
        if source == "bfloat16":
            return b.shl(b.zext(bits, self.words), self.words(16))
        if target == "bfloat16":
            return self._to_bfloat16(bits)
        # float32 holds every sum with a zero point exactly, unless the integers have 32 bits.
        exact = self.doubles if "int32" in (source, target) else self.floats
        offset = self.splat(b.fptrunc(zero_point, exact.element))
        if source == "float32":
            steps = self._round(b.fmul(b.bitcast(bits, self.floats), self.splat(scale)), rounding)
            return self._saturate(b.fadd(b.fpext(steps, exact), offset), target)
        steps = b.fsub((b.uitofp if source == "uint8" else b.sitofp)(bits, exact), offset)
        real = b.fmul(b.fptrunc(steps, self.floats), self.splat(scale))
        bits = b.bitcast(real, self.words)
        return self._to_float16(bits) if target == "float16" else bits

    def _to_float16(self, bits: ir.Value) -> ir.Value:
        """Rounds a number to nearest even. LLVM's own conversion needs a library where the CPU has none."""
        b, words = self.builder, self.words
        size = b.and_(bits, words(0x7FFFFFFF))
        odd = b.and_(b.lshr(size, words(13)), words(1))
        normal = b.lshr(b.add(b.add(size, words(0xFFF - (112 << 23))), odd), words(13))
        # Adding a half leaves a subnormal's rounded steps in the low bits.
        subnormal = b.bitcast(b.fadd(b.bitcast(size, self.floats), self.floats(0.5)), words)
        half = b.select(b.icmp_signed("<", size, words(113 << 23)), subnormal, normal)
        half = b.select(b.icmp_signed("<", size, words(143 << 23)), half, words(0x7C00))
        sign = b.and_(b.lshr(bits, words(16)), words(0x8000))
        return b.trunc(b.or_(half, sign), self.integers(16))

    def _to_bfloat16(self, bits: ir.Value) -> ir.Value:
        """Rounds to nearest even. A NaN keeps only its sign."""
        b, real = self.builder, self.builder.bitcast(bits, self.floats)
        high = b.lshr(bits, self.words(16))
        rounded = b.lshr(b.add(b.add(bits, self.words(0x7FFF)), b.and_(high, self.words(1))), self.words(16))
        nan = b.or_(b.and_(high, self.words(0x8000)), self.words(0x7FC0))
        return b.trunc(b.select(b.fcmp_unordered("uno", real, real), nan, rounded), self.integers(16))

    def _round(self, real: ir.Value, rounding: ir.Value) -> ir.Value:
        """NaN becomes 0."""
        b = self.builder
        real = b.select(b.fcmp_unordered("uno", real, real), self.floats(0.0), real)
        result = real
        for code, name in enumerate(("trunc", "rint", "ceil", "floor")):
            chosen = b.icmp_signed("==", rounding, rounding.type(code))
            result = b.select(chosen, self.call(f"llvm.{name}.v{self.width}f32", self.floats, real), result)
        return result

    def _saturate(self, steps: ir.Value, target: str) -> ir.Value:
        b, limits = self.builder, np.iinfo(target)
        for comparison, limit in ((">", limits.min), ("<", limits.max)):
            bound = steps.type(float(limit))
            steps = b.select(b.fcmp_ordered(comparison, steps, bound), steps, bound)
        return b.trunc(b.fptosi(steps, self.words), self.integers(limits.bits))
