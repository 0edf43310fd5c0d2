"""Puts image decoding and the preproc stage in front of a model, and maps its results back onto the frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from nnhal.hal.errors import concerning, invalid, require
from nnhal.hal.ev.descriptors import EvTensorDesc, label_axes
from nnhal.hal.ev.families import FAMILIES
from nnhal.hal.ev.image import image_size
from nnhal.hal.ev.payload import CvuStagePayload
from nnhal.hal.ev.preproc import PIXEL_FORMATS, Placement, PreprocStage
from nnhal.hal.ev.stage import DTYPE_CODES, one_of
from nnhal.hal.graph.ir import Value
from nnhal.hal.model import Bytes, Model, TensorMetadata
from nnhal.hal.pixels import pixel_normalization
from nnhal.hal.tensor import Array, TensorInfo, known, with_metadata

_ENCODED = ("JPEG", "PNG")


@dataclass(frozen=True, slots=True)
class Preprocess:
    """What the caller will send, and what the model expects of it. Size and quantization come from the model.

    The model sees (pixel / 255 - mean) / stddev. Without those the model's metadata supplies them, and
    failing that a uint8 input gets the bare pixels.
    """

    format: str  # RGB, BGR, GRAY, NV12, NV16 or I420; or JPEG or PNG, either of which takes both
    size: tuple[int, int] | None = None  # a raw frame's width and height; None takes any
    mean: float | Sequence[float] | None = None
    stddev: float | Sequence[float] | None = None
    channel_order: str = "RGB"  # or BGR, for a model with three channels
    letterbox: bool = False  # keep the aspect ratio, and pad
    scaling: str = "BILINEAR"
    padding: str = "CENTER"
    pad_value: int = 0
    input: int | str = 0  # which of the model's inputs is the image


@dataclass(frozen=True, slots=True)
class FrameMapping:
    """From positions in the model's input to positions in one frame."""

    frame: tuple[int, int]  # the width and height of the part that the model saw
    canvas: tuple[int, int]
    placement: Placement

    def points(self, points: npt.ArrayLike) -> Array:
        """Rows of x, y, in pixels."""
        x, y, *size = self.placement
        return np.asarray((np.asarray(points, float) - (x, y)) * self.frame / size)

    def boxes(self, boxes: npt.ArrayLike) -> Array:
        """From SSD's top, left, bottom, right in 0..1 to left, top, right, bottom inside the frame."""
        shape = np.shape(boxes)
        corners = np.reshape(boxes, (-1, 2))[:, ::-1] * self.canvas
        return np.asarray(self.points(corners).clip(0, self.frame).reshape(shape))


# Gives the mapping for one frame or encoded image, as the model would be sent it.
FrameMapper: TypeAlias = Callable[[Array | Bytes], FrameMapping]


def with_preprocess(model: Model, preprocess: Preprocess) -> tuple[Model, FrameMapper]:
    """A model that takes a frame in place of its image input, under the same name."""
    from nnhal.hal.graph.builder import ModelBuilder
    from nnhal.hal.graph.validation import resolve

    graph, builder = resolve(model), ModelBuilder()
    image = _image_input(graph.inputs, preprocess.input)
    position = graph.inputs.index(image)
    info = with_metadata([value.info for value in graph.inputs], model.interface.input_metadata)[position]
    is_encoded = one_of("format", preprocess.format, [*PIXEL_FORMATS, *_ENCODED]) in _ENCODED
    require(not (is_encoded and preprocess.size), "an encoded image brings its own size")
    with concerning(f"input {image.name!r}"):
        fields = _payload_fields(info, preprocess, "RGB" if is_encoded else preprocess.format)
        stage = PreprocStage(FAMILIES["preproc"], CvuStagePayload(**fields), ["uint8"])
    if preprocess.size and stage.source.is_yuv:
        require(
            preprocess.size[1] % 2 == 0, f"{stage.source.name} needs an even height, got {preprocess.size}"
        )

    def supply(value: Value) -> Any:
        if value is not image:
            return builder.input(value.name, value.shape, value.dtype, value.quantization)
        shape = (None,) if is_encoded else stage.source.shape(*preprocess.size or (None, None))
        frame = builder.input(value.name, shape, "uint8")
        picture = builder.op("image.decode", frame) if is_encoded else frame
        canvas = builder.op("cvu.preproc", picture, **fields)
        canvas.type, canvas.quantization = value.type, value.quantization  # which its numbers already have
        return canvas

    outputs = builder.inline(model, *map(supply, graph.inputs))
    combined = builder.build(*outputs if isinstance(outputs, list) else [outputs])
    combined.interface.output_names = model.interface.output_names or combined.interface.output_names
    combined.interface.signatures = model.interface.signatures
    combined.interface.input_metadata = [  # a frame is not normalized
        TensorMetadata() if index == position else each
        for index, each in enumerate(model.interface.input_metadata)
    ]
    combined.interface.output_metadata = model.interface.output_metadata
    combined.relax_computation_float32to_float16 = model.relax_computation_float32to_float16

    def mapper(frame: Array | Bytes) -> FrameMapping:
        if is_encoded:
            size = image_size(frame.data if isinstance(frame, np.ndarray) else frame)
        else:
            found = stage.frame(np.shape(frame))
            size = found.width, found.height
        placement = stage.place(*size)
        seen = placement[2:] if stage.scaling == "NO_SCALING" else size
        return FrameMapping(seen, (stage.width, stage.height), placement)

    return combined, mapper


def _image_input(inputs: Sequence[Value], which: int | str) -> Value:
    for index, value in enumerate(inputs):
        if which in (index, value.name):
            return value
    raise invalid(f"the model has no input {which!r}, only {[value.name for value in inputs]}")


def _payload_fields(image: TensorInfo, preprocess: Preprocess, source: str) -> dict[str, Any]:
    shape = image.shape or ()
    sizes = known((1, *shape[1:]) if len(shape) == 4 and shape[0] is None else shape) or ()
    layout = "HWC" if sizes[-1:] in ((1,), (3,)) else "CHW"
    if sizes[:-3] not in ((), (1,)) or len(sizes) < 3 or sizes[layout.index("C") - 3] not in (1, 3):
        raise invalid(f"expected one HWC or CHW image of known size, with 1 or 3 channels, got {image}")
    element, quantization = image.dtype.name, image.quantization
    require(
        element in ("uint8", "int8", "int16", "float32"),
        f"expected uint8, int8, int16 or float32, got {image}",
    )
    channels = sizes[layout.index("C") - 3]
    is_unstated = preprocess.mean is None and preprocess.stddev is None
    if is_unstated and (stated := pixel_normalization(image, channels)):
        mean, stddev = ((each / 255).tolist() for each in stated)
        preprocess = replace(preprocess, mean=mean, stddev=stddev)
    canvas = EvTensorDesc(
        dtype=DTYPE_CODES[element], sizes=sizes, axis_semantics=label_axes(len(sizes), layout)
    )
    fields: dict[str, Any] = {
        "input_img_type": source,
        "output_img_type": "GRAY" if channels == 1 else preprocess.channel_order,
        "output_tensors": [canvas],
        "output_dtype": element,
        "unsigned_output": element == "uint8",
        "scaling_type": preprocess.scaling,
        "padding_type": preprocess.padding,
        "pad_value": preprocess.pad_value,
        "aspect_ratio": int(preprocess.letterbox),
        "normalize": int(preprocess.mean is not None or preprocess.stddev is not None),
    }
    if not fields["normalize"]:
        require(element == "uint8", f"{image} needs the mean and stddev that the model was trained with")
        return fields
    for name, given, default in (("mean", preprocess.mean, 0.0), ("stddev", preprocess.stddev, 1.0)):
        values = np.ravel(default if given is None else given).tolist()
        fields[f"channel_{name}"] = values * 3 if len(values) == 1 else values
    if element != "float32":
        if not quantization or isinstance(quantization.scale, tuple):
            raise invalid(f"{image} has no single scale with which to quantize normalized pixels")
        # The HAL's scale is the size of a step; the stage's is the number of steps in 1.
        fields |= {"q_scale": 1 / quantization.scale, "q_zp": quantization.zero_point}
    return fields
