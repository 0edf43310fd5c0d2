"""An .onnx file travels whole, as one operation, with the files of external weights that it names."""

import functools
from pathlib import Path

import numpy as np
import onnx

from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.model import Bytes, Model
from nnhal.hal.onnx.reader import external_data, interface, parts, read_onnx
from nnhal.hal.ops.onnx import ONNX_MODEL, OnnxOperation


def import_onnx(data: Bytes, *, path: Path) -> Model:
    """`path` is where `data` came from. External weights are read from beside it, and from nowhere else."""
    model = read_onnx(data).model
    inputs, outputs = ([Value.of(info) for info in side] for side in interface(model.graph))
    externals = (external_data(part) for part in parts(model) if isinstance(part, onnx.TensorProto))
    locations = sorted({entries["location"] for entries in externals if entries})
    read_once = functools.cache(lambda file: np.fromfile(file, np.uint8))
    try:
        files = [np.frombuffer(data, np.uint8), *(read_once(_beside(path, each)) for each in locations)]
    except (OSError, RuntimeError, ValueError) as error:
        raise invalid(f"cannot read the external weights: {error}") from error
    payload = OnnxOperation(external_files=locations)
    node = ONNX_MODEL.node([*inputs, *map(Value.constant, files)], outputs, payload)
    return to_model(Graph(nodes=[node], inputs=inputs, outputs=outputs))


def _beside(model: Path, location: str) -> Path:
    """If the model is a link, as in a Hugging Face cache, its weights may be links to the same place."""
    named = model.parent / location
    path = named.resolve()
    linked_alike = named.parent.resolve() == model.parent.resolve() and path.parent == model.resolve().parent
    require(
        linked_alike or path.is_relative_to(model.parent.resolve()),
        f"the external weights {location!r} are outside the model's folder, or a link out of it",
    )
    require(path.is_file(), f"the external weights {location!r} are not a file beside the model")
    return path
