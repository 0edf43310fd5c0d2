"""What can be told of an encoded image without decoding it."""

import contextlib
import io
import struct

from nnhal.hal.errors import invalid, require
from nnhal.hal.ev.preproc import MAX_SIDE
from nnhal.hal.model import Bytes

MAX_PIXELS = 2**26
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def image_size(encoded: Bytes) -> tuple[int, int]:
    """The width and height of a JPEG or PNG file that image.decode will take, once it is upright."""
    from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

    is_png = encoded[:4] == b"\x89PNG"
    reader = PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile
    try:
        image = reader(io.BytesIO(encoded))
    except (OSError, SyntaxError, ValueError) as error:
        raise invalid(f"expected a JPEG or PNG file: {error}") from error
    width, height = image.size
    with contextlib.suppress(SyntaxError, struct.error):  # a damaged tag turns nothing
        (exif := Image.Exif()).load(image.info.get("exif", b""))
        if exif.get(ExifTags.Base.Orientation) in _SIDEWAYS:
            width, height = height, width
    require(
        width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE,
        f"an image may have {MAX_PIXELS} pixels and {MAX_SIDE} on a side, got {width}x{height}",
    )
    return width, height
