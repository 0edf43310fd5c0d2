"""A model's inputs, read from .npy, .npz and image files."""

import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nnhal.client._encoding.tensors import checked_array
from nnhal.hal import TensorInfo
from nnhal.hal.errors import HalError, concerning, invalid, require
from nnhal.hal.pixels import pixel_normalization
from nnhal.hal.tensor import Array

PixelRange = tuple[float, float]


def load_inputs(
    paths: Sequence[Path],
    infos: Sequence[TensorInfo],
    pixel_range: PixelRange | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> list[Array]:
    """The arrays in the model's order. `tell` gets a sentence on what was done to each image.

    Files fill the inputs in order. An .npz's arrays go to the inputs that they are named after.
    """
    given: list[tuple[Path, str, Array | None]] = []
    for path in paths:
        if path.suffix.lower() in (".npy", ".npz"):
            given += [(path, name, array) for name, array in _read_arrays(path).items()]
        else:
            given.append((path, "", None))
    names = [info.name for info in infos]
    described = ", ".join(f"{info.name!r}: {info}" for info in infos)
    require(len(given) == len(infos), f"expected {len(infos)} inputs ({described}), got {len(given)}")
    named = {name: entry for entry in given if (name := entry[1]) in names}
    rest = [entry for entry in given if named.get(entry[1]) is not entry]
    for path, name, _ in rest:
        anonymous = not name or name.startswith("arr_") or len(rest) == 1
        require(anonymous, f"{path}: the model has no input called {name!r}; it takes {described}")

    arrays = []
    for info in infos:
        path, _, array = named.get(info.name) or rest.pop(0)
        with concerning(path):
            if array is None:
                array, note = _read_image(path, info, pixel_range)
                tell(f"{path.name}: {note}")
            arrays.append(checked_array(array, info, f"input {info.name!r}"))
    return arrays


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise invalid(f"{path} is truncated, or is not a numpy file of numbers") from error
    require(all(isinstance(each, np.ndarray) for each in arrays.values()), f"{path} holds more than arrays")
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def _read_image(path: Path, info: TensorInfo, pixel_range: PixelRange | None) -> tuple[Array, str]:
    import cv2

    data = np.frombuffer(path.read_bytes(), np.uint8)
    if info.shape == (None,) and info.dtype == np.uint8:
        return data, "sent as it is, for the model to decode"
    shape = info.shape or ()
    channels_first = len(shape) in (3, 4) and shape[-1] not in (1, 3) and shape[-3] in (1, 3)
    if len(shape) not in (3, 4) or not (channels_first or shape[-1] in (1, 3)):
        raise invalid(f"input {info.name!r} is {info}, which is no image: give a .npy or .npz file")
    height, width, channels = (*shape[-2:], shape[-3]) if channels_first else shape[-3:]
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        image = cv2.imdecode(data, cv2.IMREAD_COLOR_RGB if channels == 3 else cv2.IMREAD_GRAYSCALE)
    except cv2.error:
        image = None
    if image is None:
        raise invalid("truncated, or neither an image nor a .npy or .npz file")
    size = (width or image.shape[1], height or image.shape[0])
    shrinking = size[0] <= image.shape[1] and size[1] <= image.shape[0]
    pixels = np.atleast_3d(
        cv2.resize(image, size, interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)
    )
    channel_axis = 0 if channels_first else 2
    array, scaling = _scale(np.moveaxis(pixels, 2, channel_axis), channel_axis, info, pixel_range)
    colour = "RGB" if channels == 3 else "grey"
    note = f"{image.shape[1]}x{image.shape[0]} resized to {size[0]}x{size[1]} {colour}, {scaling}"
    return array[np.newaxis] if len(shape) == 4 else array, note


def _scale(
    pixels: Array, channel_axis: int, info: TensorInfo, pixel_range: PixelRange | None
) -> tuple[Array, str]:
    is_integer = info.dtype.kind in "iu"
    require(
        not (pixel_range and is_integer and not info.quantization),
        f"input {info.name!r} is {info} and not quantized, so it takes no pixel range",
    )
    try:
        stated = None if pixel_range else pixel_normalization(info, pixels.shape[channel_axis])
    except HalError as error:
        raise invalid(f"input {info.name!r}: {error.message}; give --pixel-range") from None
    if stated:
        mean, stddev = stated
        real = np.moveaxis((np.moveaxis(pixels, channel_axis, 2) - mean) / stddev, 2, channel_axis)
        scaling = f"pixels normalized by the model's {describe_normalization(mean.tolist(), stddev.tolist())}"
    elif is_integer and not pixel_range and not (info.quantization and info.dtype.itemsize > 1):
        # An 8-bit input was calibrated on images, so its stored range is that of the pixels.
        low = -128 if info.dtype == np.int8 else 0
        stored = pixels.astype(np.int16) + low
        return stored.astype(info.dtype), f"pixels as {info.dtype} {low} to {low + 255}"
    else:
        black, white = pixel_range or (0.0, 1.0)
        real = pixels.astype(np.float32) * np.float32((white - black) / 255) + np.float32(black)
        scaling = f"pixels scaled to {black:g} to {white:g}"
        scaling += "" if pixel_range else " (--pixel-range changes it)"
    if info.quantization:
        return info.quantization.quantize(real, info.dtype), f"{scaling} and quantized"
    return real.astype(info.dtype), scaling


def describe_normalization(mean: Sequence[float], stddev: Sequence[float]) -> str:
    def listed(numbers: Sequence[float]) -> str:
        return " ".join(f"{each:g}" for each in (numbers[:1] if len(set(numbers)) == 1 else numbers[:8]))

    return f"mean {listed(mean or [0])}, stddev {listed(stddev or [1])}"
