"""What is known of a tensor before it has data, and the arithmetic of quantization."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from nnhal.hal.enums import OperandType
from nnhal.hal.errors import invalid
from nnhal.hal.model import TensorMetadata, TensorSpec

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
# None is an open extent, 0 an empty one, and () a scalar. A shape that is itself None has unknown rank.
Shape: TypeAlias = tuple[int | None, ...]

# The extension whose operand type 0 is a tensor described by a TensorSpec.
TENSOR_EXTENSION = "nnhal.tensor"

OPERAND_DTYPES: dict[OperandType, DType] = {
    OperandType.FLOAT32: np.dtype("float32"),
    OperandType.INT32: np.dtype("int32"),
    OperandType.UINT32: np.dtype("uint32"),
    OperandType.TENSOR_FLOAT32: np.dtype("float32"),
    OperandType.TENSOR_INT32: np.dtype("int32"),
    OperandType.TENSOR_QUANT8_ASYMM: np.dtype("uint8"),
    OperandType.BOOL: np.dtype("bool"),
    OperandType.TENSOR_QUANT16_SYMM: np.dtype("int16"),
    OperandType.TENSOR_FLOAT16: np.dtype("float16"),
    OperandType.TENSOR_BOOL8: np.dtype("bool"),
    OperandType.FLOAT16: np.dtype("float16"),
    OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL: np.dtype("int8"),
    OperandType.TENSOR_QUANT16_ASYMM: np.dtype("uint16"),
    OperandType.TENSOR_QUANT8_SYMM: np.dtype("int8"),
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED: np.dtype("int8"),
    OperandType.SUBGRAPH: np.dtype("uint32"),
}
SCALAR_TYPES = frozenset(
    {OperandType.FLOAT32, OperandType.INT32, OperandType.UINT32, OperandType.BOOL, OperandType.FLOAT16}
)
_PLAIN_TYPES = {
    "float32": OperandType.TENSOR_FLOAT32,
    "float16": OperandType.TENSOR_FLOAT16,
    "int32": OperandType.TENSOR_INT32,
    "bool": OperandType.TENSOR_BOOL8,
}
_QUANTIZED_TYPES = {
    "uint8": OperandType.TENSOR_QUANT8_ASYMM,
    "int8": OperandType.TENSOR_QUANT8_ASYMM_SIGNED,
    "uint16": OperandType.TENSOR_QUANT16_ASYMM,
    "int16": OperandType.TENSOR_QUANT16_SYMM,
    "int32": OperandType.TENSOR_INT32,
}
_NUMPY_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bhilBHILefdFD"}
_ML_DTYPES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)


def dtype_named(name: str) -> DType:
    if name in _ML_DTYPES:
        import ml_dtypes

        dtype: DType = np.dtype(getattr(ml_dtypes, name))
        return dtype
    if name not in _NUMPY_DTYPES:
        raise invalid(f"unknown dtype {name!r}; expected one of {', '.join([*_NUMPY_DTYPES, *_ML_DTYPES])}")
    return _NUMPY_DTYPES[name]


def known(shape: Shape | None) -> tuple[int, ...] | None:
    """The shape if nothing in it is open."""
    return None if shape is None or None in shape else shape  # type: ignore[return-value]


def fits(shape: Shape | None, other: Shape | None) -> bool:
    """Whether one tensor could have both shapes."""
    if shape is None or other is None:
        return True
    return len(shape) == len(other) and all(
        a == b or a is None or b is None for a, b in zip(shape, other, strict=True)
    )


def merge(shape: Shape | None, other: Shape | None) -> Shape | None:
    """All that two shapes of one tensor say together."""
    if not fits(shape, other):
        raise invalid(f"expected shape {format_shape(shape)}, got {format_shape(other)}")
    if shape is None or other is None:
        return other if shape is None else shape
    return tuple(b if a is None else a for a, b in zip(shape, other, strict=True))


def common_shape(*shapes: Shape | None) -> Shape | None:
    """What is known of a tensor that has one of these shapes."""
    ranked = [shape for shape in shapes if shape is not None]
    if len(ranked) < len(shapes) or len(set(map(len, ranked))) > 1:
        return None
    return tuple(extents[0] if len(set(extents)) == 1 else None for extents in zip(*ranked, strict=True))


def format_shape(shape: Shape | None) -> str:
    if shape is None:
        return "[...]"
    return f"[{', '.join('?' if extent is None else str(extent) for extent in shape)}]"


def round_half_away(real: Array) -> Array:
    """The HAL's rounding; numpy's own rounds halves to even."""
    just_under_half = np.nextafter(real.dtype.type(0.5), real.dtype.type(0))
    return np.asarray(np.trunc(real + np.copysign(just_under_half, real)))


@dataclass(frozen=True, slots=True)
class Quantization:
    """real = scale * (stored - zero_point). With an `axis`, there is one scale for each index along it."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...] = 0
    axis: int | None = None

    def in_float32(self) -> "Quantization":
        """With its scales as a Model carries them."""
        scale = np.asarray(self.scale, np.float32).tolist()
        return Quantization(scale if self.axis is None else tuple(scale), self.zero_point, self.axis)

    def dequantize(self, stored: Array) -> Array:
        scale, zero_point = self._broadcast(stored.ndim)
        real = stored.astype(np.float32)
        if self.zero_point:
            real -= zero_point
        real *= scale
        return real

    def quantize(self, real: Array, dtype: npt.DTypeLike) -> Array:
        """Rounds halves away from zero and saturates. NaN becomes the zero point."""
        scale, zero_point = self._broadcast(real.ndim)
        limits = np.iinfo(np.dtype(dtype).str)
        with np.errstate(over="ignore"):
            steps: Array = np.asarray(real / scale, np.float32 if limits.bits <= 16 else np.float64)
        if np.isnan(steps.min(initial=0)):
            steps[np.isnan(steps)] = 0
        if limits.bits > 8:
            return np.asarray((round_half_away(steps) + zero_point).clip(limits.min, limits.max), dtype)
        # The same in fewer, narrower passes: whole half steps, counted toward zero, round exactly in int16.
        steps.clip(limits.min - zero_point, limits.max - zero_point, out=steps)
        steps += steps
        halves = steps.astype(np.int16)
        halves += halves >> 15
        halves += 2 * zero_point.astype(np.int16) + 1
        halves >>= 1
        return halves.astype(dtype)

    def _broadcast(self, rank: int) -> tuple[Array, Array]:
        shape = () if self.axis is None else (-1,) + (1,) * (rank - 1 - self.axis)
        return (
            np.asarray(self.scale, np.float32).reshape(shape),
            np.asarray(self.zero_point, np.float32).reshape(shape),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorInfo:
    """One input or output of a model."""

    name: str = ""
    shape: Shape | None
    dtype: DType
    quantization: Quantization | None = None
    metadata: TensorMetadata | None = field(default=None, repr=False, hash=False)

    @property
    def nbytes(self) -> int | None:
        shape = known(self.shape)
        return None if shape is None else math.prod(shape) * self.dtype.itemsize

    @property
    def operand_type(self) -> OperandType | None:
        """The HAL's tensor type for this, if it has one. It has no scalar or empty tensors."""
        quantization, name = self.quantization, self.dtype.name
        if self.shape is not None and (not self.shape or 0 in self.shape):
            return None
        if quantization is None:
            return _PLAIN_TYPES.get(name)
        if quantization.axis is not None:
            symmetric = name == "int8" and not np.any(quantization.zero_point)
            return OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL if symmetric else None
        return None if name in ("int16", "int32") and quantization.zero_point else _QUANTIZED_TYPES.get(name)

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"

    def to_spec(self) -> TensorSpec:
        spec = TensorSpec(
            name=self.name,
            dtype=self.dtype.name,
            dimensions=[-1 if extent is None else extent for extent in self.shape or ()],
            unknown_rank=self.shape is None,
            metadata=self.metadata,
        )
        if self.quantization:
            scales, zero_points = np.broadcast_arrays(
                np.ravel(self.quantization.scale), self.quantization.zero_point
            )
            spec.scales, spec.zero_points = scales.tolist(), zero_points.tolist()
            spec.channel_dim = self.quantization.axis
        return spec

    @staticmethod
    def from_spec(spec: TensorSpec) -> "TensorInfo":
        quantization = None
        if spec.scales:
            zero_points = tuple(spec.zero_points) or (0,) * len(spec.scales)
            if spec.channel_dim is None:
                quantization = Quantization(spec.scales[0], zero_points[0])
            else:
                shared = zero_points[0] if len(set(zero_points)) == 1 else zero_points
                quantization = Quantization(tuple(spec.scales), shared, spec.channel_dim)
        shape = tuple(None if extent < 0 else extent for extent in spec.dimensions)
        return TensorInfo(
            name=spec.name,
            shape=None if spec.unknown_rank else shape,
            dtype=dtype_named(spec.dtype),
            quantization=quantization,
            metadata=spec.metadata,
        )


def with_metadata(infos: Sequence[TensorInfo], metadata: Sequence[TensorMetadata]) -> list[TensorInfo]:
    """`metadata` is a ModelInterface's: empty, or one for each tensor."""
    return [
        replace(info, metadata=each) if each and each != TensorMetadata() else info
        for info, each in itertools.zip_longest(infos, metadata)
    ]
