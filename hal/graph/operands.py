"""One Operand, checked and turned into a Value."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nnhal.hal import serde
from nnhal.hal.enums import EXTENSION_TYPE_LOW_BITS_TYPE, OPERAND_TYPE_BASE_MAX, ErrorStatus
from nnhal.hal.enums import OperandLifeTime as LifeTime
from nnhal.hal.enums import OperandType as Type
from nnhal.hal.errors import HalError, invalid, require
from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.model import DataLocation, Model, Operand, SymmPerChannelQuantParams, TensorSpec
from nnhal.hal.ops.rules import MAX_RANK
from nnhal.hal.tensor import (
    OPERAND_DTYPES,
    SCALAR_TYPES,
    TENSOR_EXTENSION,
    Array,
    Quantization,
    Shape,
    TensorInfo,
    fits,
    format_shape,
)

# The elements of an unknown extension's operand type.
OPAQUE = np.dtype("V1")

_NOWHERE = DataLocation()
_LIFETIMES = frozenset(LifeTime)
_TYPES = {int(kind): kind for kind in Type}
_ZERO_POINTS = {
    Type.TENSOR_QUANT8_ASYMM: (0, 255),
    Type.TENSOR_QUANT8_ASYMM_SIGNED: (-128, 127),
    Type.TENSOR_QUANT16_ASYMM: (0, 65535),
    Type.TENSOR_QUANT8_SYMM: (0, 0),
    Type.TENSOR_QUANT16_SYMM: (0, 0),
}


class OperandReader:
    def __init__(self, model: Model, subgraphs: Mapping[int, Graph]) -> None:
        self.subgraphs = subgraphs
        self.extensions = _extension_names(model)
        self.states: set[Value] = set()
        self.copied = np.frombuffer(model.operand_values, np.uint8)
        self.pools = [np.frombuffer(pool.data, np.uint8) for pool in model.pools]
        for index, pool in enumerate(self.pools):
            require(pool.size, f"pool {index} has no data")
        self.constants: dict[object, Array] = {}
        # Constants may overlap, and later stages copy each one: a small model must not grow without bound.
        self.allowance = 4 * sum(pool.size for pool in [self.copied, *self.pools]) + 2**24

    def extension_of(self, code: int) -> tuple[str, int]:
        """The extension's name and the id within it."""
        prefix = code >> EXTENSION_TYPE_LOW_BITS_TYPE
        if prefix not in self.extensions:
            raise invalid(f"type {code} is neither built in nor of an extension that the model names")
        return self.extensions[prefix], code & OPERAND_TYPE_BASE_MAX

    def read(self, operand: Operand) -> Value:
        lifetime, location = operand.lifetime, operand.location
        if lifetime not in _LIFETIMES:
            raise invalid(f"there is no lifetime {lifetime}")
        kind = _TYPES.get(operand.type)
        value = self._extension(operand) if kind is None else _built_in(operand, kind)
        if (kind is Type.SUBGRAPH) != (lifetime == LifeTime.SUBGRAPH):
            raise invalid("the type SUBGRAPH and the lifetime SUBGRAPH come together")
        if kind is Type.SUBGRAPH:
            require(
                location == DataLocation(offset=location.offset), "a subgraph's location is only an offset"
            )
            value.subgraph = self.subgraphs[location.offset]
        elif lifetime in (LifeTime.CONSTANT_COPY, LifeTime.CONSTANT_POOL):
            value.data = self._data(value, self._pool(operand), location)
        elif location != _NOWHERE:
            raise invalid(f"a {LifeTime(lifetime).name} operand has no location, got {location}")
        value.omitted = lifetime == LifeTime.NO_VALUE
        return value

    def _extension(self, operand: Operand) -> Value:
        name, number = self.extension_of(operand.type)
        require(
            operand.scale == 0 and operand.zero_point == 0, "an extension type has no scale or zero point"
        )
        params, shape = operand.extra_params or b"", _shape(operand.dimensions)
        if isinstance(params, SymmPerChannelQuantParams):
            raise invalid("an extension type takes no channel quantization")
        if (name, number) != (TENSOR_EXTENSION, 0):
            return Value(type=None, dtype=OPAQUE, shape=shape)
        spec = serde.from_bytes(TensorSpec, params)
        value = Value.of(_spec_info(spec))
        if not fits(shape, value.shape):
            raise invalid(f"dimensions {format_shape(shape)} contradict the tensor {value.info}")
        value.name = ""
        # State has no other form, so it keeps the HAL type that lets HAL operations use it.
        if spec.is_state:
            self.states.add(value)
        else:
            value.type = None
        return value

    def _pool(self, operand: Operand) -> Array:
        pools = self.pools if operand.lifetime == LifeTime.CONSTANT_POOL else [self.copied]
        if not 0 <= operand.location.pool_index < len(pools):
            raise invalid(f"pool index {operand.location.pool_index} is not among {len(pools)} pools")
        return pools[operand.location.pool_index]

    def _data(self, value: Value, pool: Array, location: DataLocation) -> Array:
        start, length = location.offset, location.length
        if location.padding or not 0 <= start <= start + length <= pool.size:
            raise invalid(f"{location} must be unpadded and lie within {pool.size} bytes")
        if value.dtype is OPAQUE:
            return pool[start : start + length]
        if length != value.nbytes:
            size = "a complete shape" if value.nbytes is None else f"{value.nbytes} bytes, got {length}"
            raise invalid(f"the constant {value.info} needs {size}")
        key = (id(pool), start, value.dtype, value.shape)
        if (data := self.constants.get(key)) is None:
            self.allowance -= length
            if self.allowance < 0:
                message = "overlapping constants add up to over four times the model's data"
                raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)
            stored = pool[start : start + length]
            data = stored != 0 if value.dtype.kind == "b" and stored.max(initial=0) > 1 else stored
            data = data.view(value.dtype).reshape(value.dims)
            data = self.constants[key] = data if data.flags.aligned else data.copy()
            data.flags.writeable = False
        return data


def _extension_names(model: Model) -> dict[int, str]:
    names = {each.prefix: each.name for each in model.extension_name_to_prefix}
    require(
        len(set(names.values())) == len(model.extension_name_to_prefix),
        "extension names and prefixes must pair one to one",
    )
    for prefix, name in names.items():
        require(0 < prefix < 2**15, f"the prefix of extension {name!r} must be 1 to 32767, got {prefix}")
        require(
            "." in name and not name.strip("abcdefghijklmnopqrstuvwxyz0123456789._"),
            f"an extension's name is made of [a-z0-9._] and has a dot, got {name!r}",
        )
    return names


def _shape(dimensions: Sequence[int]) -> Shape | None:
    if len(dimensions) > MAX_RANK:
        raise invalid(f"a rank is at most {MAX_RANK}, got {len(dimensions)}")
    if min(dimensions, default=0) < 0:
        raise invalid(f"extents may not be negative, got {list(dimensions)}")
    return tuple([extent or None for extent in dimensions]) or None


def _built_in(operand: Operand, kind: Type) -> Value:
    value = Value(type=kind, dtype=OPERAND_DTYPES[kind], shape=())
    if kind not in SCALAR_TYPES and kind is not Type.SUBGRAPH:
        value.shape = _shape(operand.dimensions)
        if (value.nbytes or 0) >= 2**32:
            raise invalid(f"the size of {value.info} does not fit in 32 bits")
    elif len(operand.dimensions):
        raise invalid(f"{kind.name} has no dimensions, got {list(operand.dimensions)}")

    scale, zero_point, params = operand.scale, operand.zero_point, operand.extra_params
    low, high = _ZERO_POINTS.get(kind, (0, 0))
    if not low <= zero_point <= high:
        raise invalid(f"the zero point of {kind.name} must be in [{low}, {high}], got {zero_point}")
    if kind in _ZERO_POINTS or (scale and kind is Type.TENSOR_INT32):
        _check_scales([scale])
        value.quantization = Quantization(scale, zero_point)
    elif scale:
        raise invalid(f"the scale of {kind.name} must be 0, got {scale}")

    if kind is Type.TENSOR_QUANT8_SYMM_PER_CHANNEL:
        if not isinstance(params, SymmPerChannelQuantParams):
            raise invalid(f"{kind.name} needs channel quantization in extra_params")
        _check_channels(value.shape, params.channel_dim, params.scales)
        value.quantization = Quantization(tuple(params.scales), 0, params.channel_dim)
    elif params is not None:
        raise invalid(f"{kind.name} takes no extra_params")
    return value


def _spec_info(spec: TensorSpec) -> TensorInfo:
    require(len(spec.dimensions) <= MAX_RANK, f"a rank is at most {MAX_RANK}, got {len(spec.dimensions)}")
    require(min(spec.dimensions, default=0) >= -1, f"extents are -1 or more, got {spec.dimensions}")
    require(not (spec.unknown_rank and spec.dimensions), "a tensor of unknown rank has no dimensions")
    require(len(spec.zero_points) in (0, len(spec.scales)), "each scale has one zero point, or none has")
    info = TensorInfo.from_spec(spec)
    require(math.prod(filter(None, info.shape or ())) < 2**56, f"{info} has too many elements to address")
    if spec.channel_dim is not None:
        _check_channels(info.shape, spec.channel_dim, spec.scales)
    elif spec.scales:
        require(len(spec.scales) == 1, f"{len(spec.scales)} scales need a channel_dim")
        _check_scales(spec.scales)
    if spec.scales:
        require(info.dtype.kind in "iu", f"only integers are quantized, got {info}")
        limits = np.iinfo(info.dtype.str)
        require(
            all(limits.min <= each <= limits.max for each in spec.zero_points),
            f"a zero point is outside the range of {info.dtype}",
        )
    return info


def _check_channels(shape: Shape | None, axis: int, scales: Sequence[float]) -> None:
    if shape is None or not 0 <= axis < len(shape) or shape[axis] != len(scales):
        raise invalid(f"{len(scales)} scales do not run along axis {axis} of {format_shape(shape)}")
    _check_scales(scales)


def _check_scales(scales: Sequence[float]) -> None:
    for scale in scales:
        if not 0 < scale < math.inf:
            raise invalid(f"a scale must be positive and finite, got {scale}")
