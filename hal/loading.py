"""Model files, read into a HAL Model."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnhal.hal.errors import concerning, invalid, require
from nnhal.hal.model import Model, ModelSignature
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

            model = import_onnx(data, path=path)
        else:
            with concerning("not a .tflite file, an .onnx file or a saved model"):
                model = decode_model(data)
        require_signature(model.interface.signatures, signature)
        return model


def require_signature(signatures: Sequence[ModelSignature], key: str | None) -> None:
    """Only a .tflite file has other subgraphs to choose from, so any other model must be the one meant."""
    keys = [each.key for each in signatures]
    require(key is None or key in keys, f"there is no signature {key!r}; the model has {keys}")
