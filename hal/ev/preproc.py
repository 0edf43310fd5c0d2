"""The preproc stage: a frame is converted, scaled, placed on a canvas, normalized and perhaps tiled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnhal.hal.errors import concerning, invalid, require
from nnhal.hal.ev.descriptors import (
    EvAxis,
    EvDType,
    EvLayoutKind,
    EvTensorDesc,
    axis_size,
    elem_size_bytes,
    tensor_axis_stride_bytes,
)
from nnhal.hal.ev.families import Family
from nnhal.hal.ev.layout import checked, plan
from nnhal.hal.ev.payload import CvuSemanticKind, CvuStagePayload
from nnhal.hal.ev.stage import (
    DTYPE_CODES,
    Output,
    Stage,
    checked_scale,
    in_range,
    is_plain,
    one_of,
    result_shape,
    scalar_quantization,
)
from nnhal.hal.tensor import Array, Shape, dtype_named, format_shape, known

MAX_SIDE = 16384


class PixelFormat(NamedTuple):
    name: str
    channels: int  # bytes for each pixel of the first plane
    half_rows: int = 2  # rows of all planes together for each two rows of the picture

    @property
    def is_yuv(self) -> bool:
        return self.half_rows > 2

    def shape(self, width: int | None, height: int | None) -> Shape:
        rows = height and height * self.half_rows // 2
        return (rows, width, 3) if self.channels == 3 else (rows, width)


_GRAY, _I420 = PixelFormat("GRAY", 1), PixelFormat("I420", 1, 3)
_OUTPUT_FORMATS = {"RGB": PixelFormat("RGB", 3), "BGR": PixelFormat("BGR", 3), "GRAY": _GRAY, "GRAY8": _GRAY}
PIXEL_FORMATS = _OUTPUT_FORMATS | {
    "NV12": PixelFormat("NV12", 1, 3),
    "NV16": PixelFormat("NV16", 1, 4),
    "I420": _I420,
    "IYUV": _I420,
}
_SCALINGS = {name: name for name in ("BILINEAR", "NEAREST", "BICUBIC", "INTERAREA", "NO_SCALING")} | {
    "NEAREST_NEIGHBOUR": "NEAREST",
    "NEAREST_NEIGHBOR": "NEAREST",
    "INTER_AREA": "INTERAREA",
}
# How many halves of the spare room lie to the left of the image and above it.
_CORNERS = {
    "CENTER": (1, 1),
    "TOPLEFT": (0, 0),
    "TOPRIGHT": (2, 0),
    "BOTTOMLEFT": (0, 2),
    "BOTTOMRIGHT": (2, 2),
}


class Planes(NamedTuple):
    """Distances in bytes within a frame. All but the first matter only for YUV."""

    pitch: int
    u_start: int
    v_start: int
    chroma_pitch: int
    chroma_step: int
    rows_per_chroma: int


@dataclass(frozen=True, slots=True)
class Frame:
    """Where a picture lies in the input's bytes."""

    width: int
    height: int
    planes: Planes
    offset: int
    nbytes: int  # to the next frame


class Placement(NamedTuple):
    """Where the image lies on the canvas."""

    x: int
    y: int
    width: int
    height: int


class PreprocStage(Stage):
    input_name = "input_image"

    def __init__(self, family: Family, payload: CvuStagePayload, dtypes: Sequence[str]) -> None:
        super().__init__(family, payload, 1)
        require(
            list(dtypes) == ["uint8"], f"{self.input_name} must be one uint8 tensor, got {', '.join(dtypes)}"
        )
        require(
            self.input_dtype in (None, "uint8", "int8"), f"input_dtype must be UINT8, got {self.input_dtype}"
        )
        require(
            payload.preproc_single_output_handoff is not False, "preproc_single_output_handoff must be true"
        )
        for field in ("input_tensors", "output_tensors"):
            require(len(getattr(payload, field)) < 2, f"{field} must describe one tensor")
        for field in ("aspect_ratio", "normalize", "tessellate"):
            in_range(field, getattr(payload, field), -1, 1)
        in_range("pad_value", payload.pad_value, 0, 255)
        require(payload.input_offset >= 0, f"input_offset may not be negative, got {payload.input_offset}")
        self.source = PIXEL_FORMATS[one_of("input_img_type", payload.input_img_type, PIXEL_FORMATS)]
        self.target = PIXEL_FORMATS[
            one_of("output_img_type", payload.output_img_type or "RGB", _OUTPUT_FORMATS)
        ]
        self.scaling = _SCALINGS[one_of("scaling_type", payload.scaling_type or "BILINEAR", _SCALINGS)]
        self.corner = _CORNERS[
            one_of("padding_type", payload.padding_type.replace("_", "") or "CENTER", _CORNERS)
        ]
        self.element = self._element()
        self.table = self._table()

        desc = self._canvas()
        with concerning("output_tensors[0]" if payload.output_tensors else "shape"):
            self.layout = checked(desc, self.batch, written=True)
            self.height, self.width, channels = (
                in_range(f"the canvas's {axis.name}", axis_size(self.layout.desc, axis, 1), 1, MAX_SIDE)
                for axis in (EvAxis.H, EvAxis.W, EvAxis.C)
            )
            require(
                math.prod(desc.sizes) == self.height * self.width * self.target.channels
                and channels in (1, 3),
                f"the canvas must be H, W, C with {self.target.channels} channels, got {list(desc.sizes)}",
            )
        in_range("scaled_width", payload.scaled_width, 0, self.width)
        in_range("scaled_height", payload.scaled_height, 0, self.height)
        # From one finished HWC canvas to one frame of the result.
        size = elem_size_bytes(desc.dtype)
        strides = {EvAxis.H.value: self.width * channels * size, EvAxis.W.value: channels * size}
        canvas = EvTensorDesc(
            dtype=desc.dtype,
            sizes=desc.sizes,
            axis_semantics=self.layout.desc.axis_semantics,
            strides_bytes=[strides.get(axis, size) for axis in self.layout.desc.axis_semantics],
        )
        self.blocks = plan(checked(canvas), replace(self.layout, batch=1))
        self.is_plain_hwc = not self.layout.has_gaps and all(
            block.source == block.target for block in self.blocks
        )

        tiled = self.layout.is_tiled
        dense = Output(
            "output_rgb_image", self.element, False, not is_plain(desc, size), CvuSemanticKind.IMAGE
        )
        tiles = Output(
            "output_tessellated_image", self.element, tiled, False, CvuSemanticKind.TESSELLATED_IMAGE
        )
        self.route([dense._replace(published=not tiled), tiles._replace(published=tiled)], primary=int(tiled))

    def logical_shapes(self, shapes: Sequence[Shape | None]) -> list[Shape | None]:
        if (shape := known(shapes[0])) is not None:
            self.frame(shape)
        return [result_shape(self.layout, self.outputs[0])]

    def frame(self, shape: tuple[int, ...]) -> Frame:
        """Finds the picture in an input of this shape."""
        payload, source = self.payload, self.source
        desc = payload.input_tensors[0] if payload.input_tensors else None
        if desc:
            with concerning("input_tensors[0]"):
                width, height, pitch = self._described_size(desc)
        else:
            stated = payload.width > 0 or payload.height > 0
            width, height = (payload.width, payload.height) if stated else self._size_of(shape)
            pitch = width * source.channels
        in_range("width", width, 1, MAX_SIDE)
        in_range("height", height, 1, MAX_SIDE)
        if source.is_yuv:
            require(
                width % 2 == height % 2 == 0,
                f"{source.name} needs an even width and height, got {width}x{height}",
            )
        if source is _I420:
            require(pitch % 2 == 0, f"strides_bytes must give I420 an even row pitch, got {pitch}")
        rows = height * source.half_rows // 2
        needed = rows * pitch if source.is_yuv else (rows - 1) * pitch + width * source.channels
        nbytes = desc.nbytes if desc and desc.nbytes else needed
        require(
            nbytes >= needed,
            f"a {width}x{height} {source.name} frame has {needed} bytes, but nbytes is {nbytes}",
        )
        offset = payload.input_offset + (desc.addr if desc else 0)
        require(
            offset + self.batch * nbytes <= math.prod(shape),
            f"{self.input_name} is short: {self.batch} x {width}x{height} {source.name} at offset {offset} "
            f"needs {offset + self.batch * nbytes} bytes, got {math.prod(shape)}",
        )
        luma = pitch * height
        if source is _I420:
            planes = Planes(pitch, luma, luma + luma // 4, pitch // 2, 1, 2)
        else:
            planes = Planes(pitch, luma, luma + 1, pitch, 2, 1 if source.name == "NV16" else 2)
        return Frame(width, height, planes, offset, nbytes)

    def place(self, width: int, height: int) -> Placement:
        """Where a picture of this size goes."""
        if self.scaling == "NO_SCALING":
            w, h = min(width, self.width), min(height, self.height)
        elif not self.payload.aspect_ratio:
            w, h = self.payload.scaled_width or self.width, self.payload.scaled_height or self.height
        elif self.width * height < self.height * width:
            w, h = self.width, -(-height * self.width // width)
        else:
            w, h = -(-width * self.height // height), self.height
        return Placement(
            (self.width - w) * self.corner[0] // 2, (self.height - h) * self.corner[1] // 2, w, h
        )

    def _described_size(self, desc: EvTensorDesc) -> tuple[int, int, int]:
        """An OPAQUE frame is tightly packed; a STRIDED one may have longer rows."""
        require(desc.dtype == EvDType.INT8, f"dtype must be 0 (UINT8), got {desc.dtype}")
        require(desc.layout_kind != EvLayoutKind.TILED, "layout_kind must be STRIDED or OPAQUE, got TILED")
        if len(desc.sizes) == 2 and not any(desc.axis_semantics):
            desc = replace(desc, axis_semantics=(EvAxis.H, EvAxis.W))
        is_tight = desc.layout_kind == EvLayoutKind.OPAQUE or not desc.strides_bytes
        kind = EvLayoutKind.STRIDED if desc.layout_kind == EvLayoutKind.OPAQUE else desc.layout_kind
        desc = checked(replace(desc, layout_kind=kind, nbytes=0)).desc
        width, height, depth = (axis_size(desc, axis, 1) for axis in (EvAxis.W, EvAxis.H, EvAxis.C))
        channels = self.source.channels
        require(
            math.prod(desc.sizes) == width * height * depth and (depth == channels or self.source.is_yuv),
            f"sizes must be the H, W and {channels} channels of a picture, got {list(desc.sizes)}",
        )
        pitch, step, lane = (
            tensor_axis_stride_bytes(desc, axis, 1) for axis in (EvAxis.H, EvAxis.W, EvAxis.C)
        )
        if is_tight and (self.source.is_yuv or height == 1):
            return width, height, width * channels
        require(
            step == channels and (lane == 1 or depth == 1) and pitch >= width * channels,
            f"strides_bytes must keep each row's pixels together, got {list(desc.strides_bytes)}",
        )
        return width, height, pitch

    def _size_of(self, shape: tuple[int, ...]) -> tuple[int, int]:
        source, dims = self.source, list(shape)
        if source.channels == 1 and dims[-1:] == [1] and len(dims) > 2 + (self.batch > 1):
            dims.pop()
        expected = source.shape(None, None)
        lead, picture = dims[: -len(expected)], dims[-len(expected) :]
        if len(picture) < len(expected) or picture[2:] not in ([], [3]) or math.prod(lead) != self.batch:
            raise invalid(
                f"{self.input_name} must be {self.batch} x {format_shape(expected)} for {source.name}, "
                f"or come with a width and height; got {format_shape(shape)}"
            )
        height, spare = divmod(2 * picture[0], source.half_rows)
        require(not spare, f"{picture[0]} rows are not the planes of an {source.name} frame of even height")
        return picture[1], height

    def _canvas(self) -> EvTensorDesc:
        payload, code = self.payload, DTYPE_CODES[self.element]
        if payload.output_tensors:
            require(not payload.shape, "shape repeats a descriptor")
            desc = replace(payload.output_tensors[0], addr=0)
            require(desc.dtype == code, f"the dtype of output_tensors[0] must be {code:d}, got {desc.dtype}")
        else:
            shape = payload.shape or (payload.scaled_height, payload.scaled_width, self.target.channels)
            require(any(shape[:2]), "shape, or a descriptor in output_tensors, must give the canvas")
            desc = EvTensorDesc(dtype=code, sizes=shape)
        if len(desc.sizes) == 2 and not any(desc.axis_semantics):
            desc = replace(desc, axis_semantics=(EvAxis.H, EvAxis.W))
        is_tiled = desc.layout_kind == EvLayoutKind.TILED
        if payload.tessellate == 0:
            require(
                not payload.tile_sizes and not payload.encoding, "tile_sizes and encoding need tessellate"
            )
            return replace(desc, layout_kind=EvLayoutKind.STRIDED, nbytes=0) if is_tiled else desc
        if payload.tessellate == 1 or is_tiled or payload.tile_sizes or payload.encoding:
            desc = self.tiled(desc if is_tiled else replace(desc, nbytes=0))
            return replace(desc, tile_align_bytes=desc.tile_align_bytes or 16, flags=desc.flags or 1)
        return desc

    def _element(self) -> str:
        payload = self.payload
        by_code = {EvDType.INT8.value: "int8", EvDType.FP32.value: "float32"}
        described = by_code.get(payload.output_tensors[0].dtype) if payload.output_tensors else None
        element = self.output_dtype or described or "int16"
        require(
            element not in ("int32", "float16"),
            f"output_dtype must be INT8, INT16, BF16 or FP32, got {element}",
        )
        if element in ("int8", "uint8"):
            return "uint8" if payload.unsigned_output or not payload.normalize else "int8"
        require(not payload.unsigned_output, f"unsigned_output needs an output_dtype of INT8, got {element}")
        return "bfloat16" if element == "int16" and scalar_quantization(payload)[0] is None else element

    def _table(self) -> Array:
        """The result for each of the 256 values of each channel."""
        payload, dtype, channels = self.payload, dtype_named(self.element), self.target.channels
        pixels = np.arange(256, dtype=np.float32)[:, None].repeat(channels, axis=1)
        if not payload.normalize:
            return pixels.astype(dtype)
        mean, stddev = (
            np.array(payload.channel_mean or [0.0] * 3),
            np.array(payload.channel_stddev or [1.0] * 3),
        )
        for field, values in (("channel_mean", mean), ("channel_stddev", stddev)):
            finite = len(values) == 3 and np.isfinite(values).all()
            require(finite, f"{field} must be three finite values, got {values.tolist()}")
        require(stddev.all(), f"channel_stddev may not be 0, got {stddev.tolist()}")
        scale, zero_point = scalar_quantization(payload) if dtype.kind in "iu" else (1.0, 0)
        if scale is None or zero_point is None:
            raise invalid(f"q_scale and q_zp are required to normalize into {self.element}")
        with np.errstate(over="ignore", invalid="ignore"):
            gain = (checked_scale("q_scale", scale) / (255 * stddev)).astype(np.float32)
            values = (pixels - (255 * mean).astype(np.float32)[:channels]) * gain[:channels]
        require(np.isfinite(values).all(), "channel_mean and channel_stddev give values past float32's range")
        if dtype.kind in "iu":
            limits = np.iinfo(dtype.str)
            values = (np.rint(values).astype(np.float64) + zero_point).clip(limits.min, limits.max)
        return np.asarray(values.astype(dtype))
