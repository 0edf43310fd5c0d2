"""What every stage has in common: dtypes by name, tile settings, and the routing of outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnhal.hal.errors import invalid, require
from nnhal.hal.ev.descriptors import EvDType, EvLayoutKind, EvTensorDesc, EvTiledFlags, tensor_is_contiguous
from nnhal.hal.ev.families import (
    Family,
    Resolution,
    RunTargetOptions,
    parse_run_target,
    refuse_unread_fields,
    resolve_run_target,
)
from nnhal.hal.ev.layout import Layout
from nnhal.hal.ev.payload import CvuSemanticKind, CvuStagePayload, CvuTransportKind
from nnhal.hal.tensor import Shape

# Element types go by their numpy names.
DTYPE_CODES = {
    "int8": EvDType.INT8,
    "uint8": EvDType.INT8,
    "int16": EvDType.INT16,
    "bfloat16": EvDType.BF16,
    "int32": EvDType.INT32,
    "float32": EvDType.FP32,
    "float16": EvDType.FP16,
}
_SHORT_NAMES = {"u8": "uint8", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class Output(NamedTuple):
    name: str
    element: str
    is_tiled: bool = False
    is_bytes: bool = False  # whether it comes back as flat uint8, its layout not being contiguous
    semantic: CvuSemanticKind = CvuSemanticKind.TENSOR
    published: bool = True

    @property
    def dtype(self) -> str:
        return "uint8" if self.is_tiled or self.is_bytes else self.element


class Stage(ABC):
    """One operation's payload, checked against the dtypes of its inputs. Their shapes may come later."""

    input_name: str
    outputs: list[Output]  # in the order of the results
    order: list[int]  # which logical output each result is
    is_abi_operation = False

    def __init__(self, family: Family, payload: CvuStagePayload, input_count: int) -> None:
        refuse_unread_fields(payload, family)
        self.family, self.payload = family, payload
        self.batch = max(payload.batch_size, 1)
        self.input_name = payload.default_input_name or self.input_name
        for field, most in (("debug", 2), ("round_off", 3), ("input_stride", 1), ("output_stride", 1)):
            in_range(field, getattr(payload, field), 0, most)
        require(
            payload.num_in_tensor in (0, input_count),
            f"num_in_tensor must be {input_count}, got {payload.num_in_tensor}",
        )
        self.input_dtype = element_named("input_dtype", payload.input_dtype)
        repeated = element_named("out_dtype", payload.out_dtype)
        self.output_dtype = element_named("output_dtype", payload.output_dtype) or repeated
        require(repeated in (None, self.output_dtype), f"out_dtype must repeat output_dtype, got {repeated}")

    @abstractmethod
    def logical_shapes(self, shapes: Sequence[Shape | None]) -> list[Shape | None]:
        """Checks as much of the inputs' shapes as is known, and gives those of the outputs before routing."""

    def output_shapes(self, shapes: Sequence[Shape | None]) -> list[Shape | None]:
        logical = self.logical_shapes(shapes)
        return [logical[index] for index in self.order]

    def resolve(self, options: RunTargetOptions) -> Resolution:
        payload = self.payload
        resolution = resolve_run_target(self.family, payload, options, is_abi_operation=self.is_abi_operation)
        require(
            parse_run_target(payload.run_target) in (0, resolution.run_target),
            f"run_target is {payload.run_target!r}, but it resolves to {resolution}",
        )
        require(
            payload.resolved_exec_backend.upper() in ("", resolution.backend),
            f"resolved_exec_backend is {payload.resolved_exec_backend!r}, but it resolves to {resolution}",
        )
        return resolution

    def tiled(self, desc: EvTensorDesc) -> EvTensorDesc:
        """A descriptor with the payload's tile settings, which may not contradict its own."""
        payload = self.payload
        flags = None
        if payload.encoding:
            flags = EvTiledFlags[one_of("encoding", payload.encoding, EvTiledFlags.__members__)]
        byte_align = 16 if payload.byte_align == 1 else max(payload.byte_align, 0)
        aligns = {desc.tile_align_bytes, payload.tile_align_bytes, byte_align} - {0}
        require(len(aligns) < 2, f"byte_align and tile_align_bytes disagree: {sorted(aligns)}")
        desc = replace(desc, tile_align_bytes=max(aligns, default=0))
        if desc.layout_kind == EvLayoutKind.TILED:
            require(not payload.tile_sizes and flags is None, "tile_sizes and encoding repeat a descriptor")
            return desc
        flags = EvTiledFlags.COMPACT_CHANNELS if flags is None else flags
        return replace(desc, layout_kind=EvLayoutKind.TILED, tile_sizes=payload.tile_sizes, flags=flags)

    def route(self, runtime: Sequence[Output], *, primary: int | None = None) -> None:
        """Names and orders the outputs. `primary` is given where the payload has no say in it."""
        payload = self.payload
        published = [index for index, output in enumerate(runtime) if output.published]
        named = list(runtime)
        if names := payload.default_output_names:
            require(
                all(names) and len(set(names)) == len(names), "default_output_names must be distinct names"
            )
            entries = _entries("default_output_names", len(names), runtime)
            for index, name in zip(entries, names, strict=True) if len(entries) == len(names) else ():
                named[index] = runtime[index]._replace(name=name)
        slots = _slots(payload, named)
        if payload.primary_output_name:
            allowed = {named[index].name: index for index in (published if primary is None else [primary])}
            if len(names) == 1:
                allowed[names[0]] = published[0]
            require(
                payload.primary_output_name in allowed,
                f"primary_output_name must be {' or '.join(allowed)}, got {payload.primary_output_name!r}",
            )
            primary = allowed[payload.primary_output_name]
        for kind in ("transport_kind", "semantic_kind"):
            field = f"primary_output_{kind}"
            _check_entry(field, getattr(payload, field), named[primary or 0], len(published))
        ordered = sorted(published, key=lambda index: slots.get(index, index))
        self.outputs = [named[index] for index in ordered]
        self.order = [published.index(index) for index in ordered]


def _entries(field: str, count: int, runtime: Sequence[Output]) -> list[int]:
    """The outputs that a routing array speaks of: all, or those published, which one entry may cover."""
    published = [index for index, output in enumerate(runtime) if output.published]
    require(
        count in (1, len(published), len(runtime)), f"{field} must have {len(runtime)} entries, got {count}"
    )
    return list(range(count)) if count == len(runtime) else published


def _slots(payload: CvuStagePayload, runtime: Sequence[Output]) -> dict[int, int]:
    """Checks the routing arrays, and gives the slot of each output that has one."""
    kinds = ("logical_index", "output_slot", "physical_index", "dtype", "transport_kind", "semantic_kind")
    fields = [f"runtime_output_{kind}_array" for kind in kinds]
    arrays = {field: list(values) for field in fields if (values := getattr(payload, field))}
    if not arrays:
        return {}
    count = len(next(iter(arrays.values())))
    for field, values in arrays.items():
        require(len(values) == count, f"{field} must have {count} entries, got {len(values)}")
        entries = _entries(field, count, runtime)
    logical, slots, physical = (arrays.pop(field, list(range(count))) for field in fields[:3])
    require(sorted(logical) == list(range(count)), f"{fields[0]} must name each output once, got {logical}")
    require(
        min(slots) >= 0 and len(set(slots)) == count, f"{fields[1]} must hold distinct slots, got {slots}"
    )
    require(min(physical) >= 0, f"{fields[2]} may not be negative, got {physical}")
    if count < len(entries):
        arrays = {field: values * len(entries) for field, values in arrays.items()}
        slots = described = entries
    else:
        described = [entries[index] for index in logical]
    for field, values in arrays.items():
        for value, index in zip(values, described, strict=True):
            _check_entry(field, value, runtime[index], len(entries))
    return dict(zip(described, slots, strict=True))


def _check_entry(field: str, value: int | str, output: Output, output_count: int) -> None:
    """A stated dtype or kind must be true of the output."""
    if isinstance(value, str):
        element = element_named(field, value)
        agrees = element == output.element or {element, output.element} == {"int8", "uint8"}
        require(agrees or not output.published, f"{field} must be {output.element}, got {value!r}")
        return
    if "transport" in field:
        allowed = [0, CvuTransportKind.PACKED if output.is_tiled else CvuTransportKind.DENSE]
        allowed += [CvuTransportKind.PACKED] * (output_count > 1)  # several tensors in one buffer
    else:
        allowed = [0, output.semantic, CvuSemanticKind.TENSOR]
    require(value in allowed, f"{field} must be {allowed[1]} for {output.name}, got {value}")


def element_named(field: str, text: str) -> str | None:
    name = text.lower().removeprefix("evxx_")
    name = _SHORT_NAMES.get(name, name)
    if text and name not in DTYPE_CODES:
        raise invalid(f"{field} must be INT8, UINT8, INT16, INT32, BF16, FP16 or FP32, got {text!r}")
    return name or None


def one_of(field: str, text: str, names: Collection[str]) -> str:
    require(text.upper() in names, f"{field} must be one of {', '.join(names)}, got {text!r}")
    return text.upper()


def in_range(field: str, value: int, least: int, most: int) -> int:
    require(least <= value <= most, f"{field} must be {least} to {most}, got {value}")
    return value


def checked_scale(field: str, scale: float) -> float:
    """The scale as the float32 that kernels use. Its reciprocal must be finite too."""
    with np.errstate(over="ignore"):
        single = float(np.float32(scale))
    require(2.0**-127 < single < math.inf, f"{field} must be finite and positive, got {scale}")
    return single


def scalar_quantization(payload: CvuStagePayload) -> tuple[float | None, int | None]:
    """q_scale and q_zp, each None unless the payload has it."""
    scale = (payload.q_scale or 0.0) if payload.has_q_scale else payload.q_scale
    zero_point = (payload.q_zp or 0) if payload.has_q_zp else payload.q_zp
    return None if payload.has_q_scale is False else scale, None if payload.has_q_zp is False else zero_point


def is_plain(desc: EvTensorDesc, element_size: int) -> bool:
    """Whether a result with this descriptor is an ordinary array."""
    contiguous = tensor_is_contiguous(desc) or (
        desc.layout_kind == EvLayoutKind.STRIDED and not desc.strides_bytes
    )
    return contiguous and desc.nbytes in (0, math.prod(desc.sizes) * element_size)


def result_shape(layout: Layout, output: Output) -> tuple[int, ...]:
    if output.is_tiled or output.is_bytes:
        return (layout.end,)
    return (layout.batch,) * (layout.batch > 1) + tuple(layout.desc.sizes)
