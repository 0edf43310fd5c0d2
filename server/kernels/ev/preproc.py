"""The kernel of the preproc stage.

The picture is drawn, as bytes, on a canvas whose padding never changes. Normalization and quantization are
one table of 256 entries for each channel, and the layout plan takes the canvas to the result.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from nnhal.hal.ev.descriptors import EvRunTarget
from nnhal.hal.ev.preproc import PreprocStage
from nnhal.hal.ev.tensor_stage import Conversion
from nnhal.hal.ops.context import OpContext
from nnhal.hal.tensor import Array
from nnhal.server.kernels.ev.transfers import allocator, flat_bytes, mover

_CONVERSIONS = {
    ("RGB", "BGR"): cv2.COLOR_RGB2BGR,
    ("BGR", "RGB"): cv2.COLOR_BGR2RGB,
    ("RGB", "GRAY"): cv2.COLOR_RGB2GRAY,
    ("BGR", "GRAY"): cv2.COLOR_BGR2GRAY,
    ("GRAY", "RGB"): cv2.COLOR_GRAY2RGB,
    ("GRAY", "BGR"): cv2.COLOR_GRAY2BGR,
    ("YUY2", "RGB"): cv2.COLOR_YUV2RGB_YUY2,
    ("YUY2", "BGR"): cv2.COLOR_YUV2BGR_YUY2,
    ("NV12", "RGB"): cv2.COLOR_YUV2RGB_NV12,
    ("NV12", "BGR"): cv2.COLOR_YUV2BGR_NV12,
}
_INTERPOLATIONS = {
    "BILINEAR": cv2.INTER_LINEAR,
    "NEAREST": cv2.INTER_NEAREST,
    "BICUBIC": cv2.INTER_CUBIC,
    "INTERAREA": cv2.INTER_AREA,
}


class Preproc:
    def __init__(self, stage: PreprocStage) -> None:
        cv2.setNumThreads(0)  # the device decides what runs in parallel
        self.stage = stage
        self.allocate = allocator(stage.layout, stage.outputs[0])
        # OpenCV copies a table's entries as they are, but has no name for some of their types.
        table = stage.table.view({1: np.uint8, 2: np.uint16, 4: np.int32}[stage.table.itemsize])
        self.table = np.ascontiguousarray(
            table[:, None, :1] if (table == table[:, :1]).all() else table[:, None]
        )
        self.is_identity = table.itemsize == 1 and bool((table == np.arange(256)[:, None]).all())
        self.is_direct = stage.is_plain_hwc  # whether a finished canvas is a frame of the result
        if not self.is_direct:
            self.lay_out = mover(Conversion(stage.element, stage.element), EvRunTarget.EV74)(stage.blocks)
        self.sampler = None
        if stage.source.is_yuv and stage.target.channels == 3 and stage.scaling in ("BILINEAR", "NEAREST"):
            from nnhal.server.kernels.ev.sampling import Sampler

            self.sampler = Sampler

    def plan(self, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        stage = self.stage
        self.frame = frame = stage.frame(shapes[0])
        self.place = x, y, width, height = stage.place(frame.width, frame.height)
        self.window = np.s_[y : y + height, x : x + width]
        self.draw: Callable[[Array, Array, Array], None] = self._draw
        is_nearest, is_bgr = stage.scaling == "NEAREST", stage.target.name == "BGR"
        sampler = self.sampler and self.sampler(frame, self.place, nearest=is_nearest, is_bgr=is_bgr)
        if sampler and sampler.pays:
            self.draw, scratch = sampler, np.zeros(sampler.scratch_shape, np.int32)
        else:
            scratch = np.empty((frame.height, frame.width, 3 if stage.source.is_yuv else 0), np.uint8)
        canvas = np.full(
            (stage.height, stage.width, stage.target.channels), stage.payload.pad_value, np.uint8
        )
        return [scratch, canvas, canvas if self.is_identity else self._look_up(canvas, None)]

    def __call__(self, context: OpContext) -> None:
        scratch, canvas, finished = context.workspace
        source, frame, window = flat_bytes(context.tensor(0)), self.frame, self.window
        context.outputs = [self.allocate()]
        for index, result in enumerate(flat_bytes(context.outputs[0]).reshape(self.stage.batch, -1)):
            self.draw(source[frame.offset + index * frame.nbytes :], canvas, scratch)
            if not self.is_identity:
                self._look_up(canvas[window], finished[window])
            if self.is_direct:
                result[:] = flat_bytes(finished)
            else:
                self.lay_out(flat_bytes(finished), result)

    def _look_up(self, pixels: Array, into: Array | None) -> Array:
        return np.asarray(cv2.LUT(pixels, self.table, into)).reshape(pixels.shape)

    def _draw(self, frame: Array, canvas: Array, scratch: Array) -> None:
        stage, (_, _, width, height) = self.stage, self.place
        colours, wanted, window = stage.source.name, stage.target.name, canvas[self.window]
        if stage.source.is_yuv:
            colours = "RGB" if wanted == "GRAY" else wanted
            image = self._from_yuv(frame, colours, scratch)
        else:
            image = self._plane(frame, 0, self.frame.planes.pitch, 1, 1, stage.source.channels)
        # Going gray rounds, so it must come first. Reordering or repeating channels is cheaper afterwards.
        if wanted == "GRAY" != colours:
            image, colours = cv2.cvtColor(image, _CONVERSIONS[colours, wanted]), wanted
        if stage.scaling == "NO_SCALING" or image.shape[:2] == (height, width):
            image = image[:height, :width]
        else:
            into = window if colours == wanted else None
            image = cv2.resize(image, (width, height), into, interpolation=_INTERPOLATIONS[stage.scaling])
        if colours != wanted:
            cv2.cvtColor(image, _CONVERSIONS[colours, wanted], window)
        elif image is not window:
            window[...] = image.reshape(window.shape)

    def _from_yuv(self, frame: Array, colours: str, into: Array) -> Array:
        pitch, u_start, v_start, chroma_pitch = self.frame.planes[:4]
        luma, layout = self._plane(frame, 0, pitch, 1, 1, 1), self.stage.source.name
        if layout == "NV16":
            packed = cv2.merge([luma, self._plane(frame, u_start, pitch, 1, 1, 1)])
            return cv2.cvtColor(packed, _CONVERSIONS["YUY2", colours], into)
        if layout == "I420":
            chroma = cv2.merge(
                [self._plane(frame, start, chroma_pitch, 2, 2, 1) for start in (u_start, v_start)]
            )
        else:
            chroma = self._plane(frame, u_start, pitch, 2, 2, 2)
        return cv2.cvtColorTwoPlane(luma, chroma, _CONVERSIONS["NV12", colours], into)

    def _plane(self, frame: Array, start: int, pitch: int, down: int, across: int, channels: int) -> Array:
        """A view of one plane, which is subsampled by `down` and `across`."""
        shape = (self.frame.height // down, self.frame.width // across, channels)
        return np.ndarray(shape, np.uint8, frame.data, start, (pitch, channels, 1))
