"""The kernel of image.decode."""

from collections.abc import Sequence

import cv2

from nnhal.hal.errors import invalid, require
from nnhal.hal.ev.image import image_size
from nnhal.hal.ops.context import OpContext
from nnhal.hal.tensor import Array
from nnhal.server.kernels.analysis import check_tensor


class Decode:
    def __init__(self, max_tensor_bytes: int) -> None:
        import PIL.JpegImagePlugin
        import PIL.PngImagePlugin  # noqa: F401 (so that the first execution does not wait for them)

        self.max_tensor_bytes = max_tensor_bytes

    def plan(self, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        require(len(shapes[0]) == 1, f"encoded must be a vector of bytes, got rank {len(shapes[0])}")
        return []

    def __call__(self, context: OpContext) -> None:
        encoded = context.tensor(0)
        width, height = image_size(encoded.data)
        check_tensor(encoded.dtype, (height, width, 3), self.max_tensor_bytes)
        image = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)  # which turns it upright
        if image is None or sorted(image.shape[:2]) != sorted((height, width)):
            raise invalid(f"the {width}x{height} image is truncated or corrupt")
        context.outputs = [image]
