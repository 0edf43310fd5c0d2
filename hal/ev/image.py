"""What can be told of an encoded image without decoding it."""

import io

from nnhal.hal.errors import invalid, require
from nnhal.hal.ev.preproc import MAX_SIDE
from nnhal.hal.model import Bytes

MAX_PIXELS = 2**26


def image_size(encoded: Bytes) -> tuple[int, int]:
    """The width and height of a JPEG or PNG file that image.decode will take."""
    from PIL import JpegImagePlugin, PngImagePlugin

    is_png = encoded[:4] == b"\x89PNG"
    reader = PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile
    try:
        width, height = reader(io.BytesIO(encoded)).size
    except (OSError, SyntaxError, ValueError) as error:
        raise invalid(f"expected a JPEG or PNG file: {error}") from error
    require(
        width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE,
        f"an image may have {MAX_PIXELS} pixels and {MAX_SIDE} on a side, got {width}x{height}",
    )
    return width, height
