"""Conversions that several servicers share."""

from collections.abc import Sequence
from typing import Any

from nnhal.hal import ExecutionConfig, Request
from nnhal.hal.serde import from_proto
from nnhal.hal.wire.short_form import split_shapes
from nnhal.server.device.caller import Origin
from nnhal.server.device.fence import Fence
from nnhal.server.device.models.shape_profile import ShapeProfile
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.device.registry import Registry

_DEFAULT_CONFIG = ExecutionConfig()


def duration_of(message: Any, field: str) -> int:
    """An `optional` number of nanoseconds, with the HAL's -1 for none."""
    return int(getattr(message, field)) if message.HasField(field) else -1


def deadline_of(message: Any, origin: Origin) -> float:
    return origin.deadline_after(message.deadline_ns) if message.HasField("deadline_ns") else origin.deadline


def request_of(message: Any) -> Request:
    return from_proto(Request, message.request)


def config_of(message: Any) -> ExecutionConfig:
    """Whether the message is of a plain method or of its WithConfig twin."""
    if "config" in message.DESCRIPTOR.fields_by_name:
        return from_proto(ExecutionConfig, message.config) if message.HasField("config") else _DEFAULT_CONFIG
    loop_timeout = duration_of(message, "loop_timeout_duration_ns")
    if loop_timeout == -1 and not message.measure_timing:
        return _DEFAULT_CONFIG
    return ExecutionConfig(measure_timing=message.measure_timing, loop_timeout_duration_ns=loop_timeout)


def profile_of(message: Any, model: PreparedModel) -> ShapeProfile:
    """Of executions in the short form."""
    numbers = message.input_shapes.ranks_and_extents[: 65 * len(model.info.inputs) + 1]
    return model.loaded.profile(split_shapes(numbers)) if numbers else model.loaded.own_profile()


def fences_of(handles: Sequence[str], registry: Registry, origin: Origin) -> list[Fence]:
    return [registry.get(Fence, handle, origin.caller) for handle in dict.fromkeys(handles)]
