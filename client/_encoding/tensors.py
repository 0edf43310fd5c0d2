"""Arrays to and from bytes."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from nnhal.hal import ErrorStatus, ExecutionResult, HalError, TensorInfo
from nnhal.hal.errors import invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array, DType, fits
from nnhal.hal.wire.framing import WORTH_SPLITTING, split_off
from nnhal.protos.v1 import burst_pb2, request_pb2

M = TypeVar("M", burst_pb2.BurstReplyFrame, request_pb2.ExecutionResult)


def checked_array(given: object, info: TensorInfo, what: str) -> Array:
    """Python numbers and lists take the tensor's dtype if it holds them. Arrays must have it."""
    try:
        array = np.frombuffer(given, np.uint8) if isinstance(given, bytes | bytearray) else np.asarray(given)
    except (TypeError, ValueError) as error:
        raise invalid(
            f"{what} must be {info}, got a {type(given).__name__} that is no array: {error}"
        ) from None
    if isinstance(given, list | tuple | int | float) and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(info.dtype)
        if info.dtype.kind not in "biu" or np.array_equal(converted, array):
            require_in_range(array, converted, what)
            array = converted
    if array.dtype != info.dtype or not fits(info.shape, array.shape):
        raise invalid(f"{what} must be {info}, got {array.dtype}{list(array.shape)}")
    return array


def require_in_range(given: Array, converted: Array, what: str) -> None:
    """Rounding to a narrower float is expected, but not that a finite number becomes infinite or NaN."""
    if (lost := np.isfinite(given) & ~np.isfinite(converted)).any():
        raise invalid(f"{what} holds {given[lost][0]}, which is beyond the range of {converted.dtype}")


def is_raw(data: object) -> bool:
    """Whether it is bytes that claim no dtype."""
    return isinstance(data, bytes | bytearray) or (isinstance(data, memoryview) and data.format == "B")


def as_array(data: Any) -> Array:
    """An array as it is, and bytes as a uint8 vector. Python numbers have no dtype, and are refused."""
    if not isinstance(data, np.ndarray | np.generic):
        try:
            view = memoryview(data)
        except TypeError:
            raise invalid(f"expected an array or bytes, got a {type(data).__name__}") from None
        return np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)
    require(not data.dtype.hasobject, "expected an array of numbers, got one of Python objects")
    return np.asarray(data)


def raw_bytes(array: Array) -> memoryview:
    """A view of the array where its layout allows."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def parse_outputs(kind: type[M], data: Bytes) -> tuple[M, list[Bytes]]:
    """A reply, and apart from it its `outputs`, which in a large one are views."""
    if len(data) > WORTH_SPLITTING:
        rest, outputs = split_off(data, kind.OUTPUTS_FIELD_NUMBER)
        return kind.FromString(rest), outputs
    reply = kind.FromString(data)  # type: ignore[arg-type]  # it takes any buffer
    return reply, list(reply.outputs[:])


def to_array(data: Bytes, dtype: DType, shape: Sequence[int]) -> Array:
    """Writable, and the caller's own. One that fills most of a large frame stays where it was received."""
    if isinstance(data, memoryview) and not data.readonly and 2 * len(data) > memoryview(data.obj).nbytes:
        array: Array = np.ndarray(shape, dtype, data)
        if array.flags.aligned:
            return array
    return np.ndarray(shape, dtype, bytearray(data))


def arrays_of(
    result: ExecutionResult, infos: Sequence[TensorInfo], kept: Sequence[object] | None = None
) -> list[Any]:
    """A result's outputs. Where `kept` has a device buffer, that stands for the output."""
    if not result.output_sufficient_size:
        shapes = [list(shape.dimensions) for shape in result.output_shapes]
        raise HalError(
            ErrorStatus.OUTPUT_INSUFFICIENT_SIZE, f"the outputs have shapes {shapes}, and did not fit"
        )
    return [
        buffer or to_array(data, info.dtype, shape.dimensions)
        for data, shape, info, buffer in zip(
            result.outputs, result.output_shapes, infos, kept or [None] * len(infos), strict=True
        )
    ]
