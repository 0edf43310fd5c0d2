"""What a model's metadata asks of the pixels that go into an image input."""

import numpy as np

from nnhal.hal.errors import require
from nnhal.hal.tensor import Array, TensorInfo

# The share of an 8-bit input's range that normalized pixels may cover. Symmetric quantization of 0 to 1 gives
# a half, which is sound. Metadata for -1 to 1 on a model calibrated for 0 to 1 gives two, which is not.
_LEAST_SPAN, _MOST_SPAN = 0.25, 1.75


def pixel_normalization(info: TensorInfo, channels: int) -> tuple[Array, Array] | None:
    """Each channel's mean and stddev, in pixels of 0 to 255. None if none is stated, or none is needed."""
    metadata = info.metadata
    if metadata is None or (info.dtype.kind in "iu" and info.quantization is None):
        return None
    if not (metadata.mean or metadata.stddev):
        require(not metadata.problem, f"its normalization is unknown ({metadata.problem})")
        return None
    mean, stddev = np.array(metadata.mean or [0.0]), np.array(metadata.stddev or [1.0])
    require(
        {len(mean), len(stddev)} <= {1, channels} and np.isfinite([*mean, *stddev]).all() and stddev.all(),
        f"its metadata's mean {mean[:4].tolist()} and stddev {stddev[:4].tolist()} "
        f"cannot normalize {channels} channels",
    )
    mean, stddev = np.broadcast_to(mean, channels), np.broadcast_to(stddev, channels)
    return None if _takes_bare_pixels(info, mean, stddev) else (mean, stddev)


def _takes_bare_pixels(info: TensorInfo, mean: Array, stddev: Array) -> bool:
    """An 8-bit input's quantization is meant to undo the normalization, so that pixels fill its range."""
    quantization = info.quantization
    if quantization is None or quantization.axis is not None or info.dtype.itemsize > 1:
        return False
    black, white = (
        (pixel - mean) / stddev / quantization.scale + quantization.zero_point for pixel in (0, 255)
    )
    # Files for libraries that always send bare pixels may state numbers that would clip or flatten an image.
    spans = np.abs(white - black) / 255
    is_unrelated = spans.min() < _LEAST_SPAN or spans.max() > _MOST_SPAN
    is_undone = info.dtype == np.uint8 and np.abs([black, white - 255]).max() <= 1.5
    return bool(is_unrelated or is_undone)
