"""Model files, read into a HAL Model."""

import os
from pathlib import Path

import numpy as np

from nnhal.hal.errors import concerning, invalid
from nnhal.hal.model import Model
from nnhal.hal.wire.model_file import decode_model


def load_model(path: str | os.PathLike[str], *, signature: str | None = None) -> Model:
    """Reads a .tflite file, an .onnx file or a saved Model. `signature` picks one of a .tflite's."""
    path = Path(path)
    try:
        data = np.fromfile(path, np.uint8).data  # numpy asks for huge pages, which fill much faster
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}") from error
    with concerning(path):
        if bytes(data[4:8]) == b"TFL3" or path.suffix.lower() == ".tflite":
            from nnhal.hal.tflite.importer import import_tflite

            return import_tflite(data, signature=signature)
        if path.suffix.lower() == ".onnx":
            from nnhal.hal.onnx.importer import import_onnx

            return import_onnx(data, path=path)
        with concerning("not a .tflite file, an .onnx file or a saved model"):
            return decode_model(data)
