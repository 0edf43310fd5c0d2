"""The models that an operator starts the server with."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from nnhal.hal import Model
from nnhal.hal.errors import invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.wire.model_file import encode_model
from nnhal.server.settings import Settings

_SUFFIXES = (".tflite", ".onnx", ".nnhal")


def find_named_models(settings: Settings) -> dict[str, Path]:
    found = list(_in_folder(Path(settings.models_dir))) if settings.models_dir else []
    for entry in settings.model:
        name, _, path = entry.partition("=")
        require(name and path, f"--model takes NAME=PATH, got {entry!r}")
        found.append((name, Path(path).expanduser()))
    paths: dict[str, Path] = {}
    for name, file in found:
        require(name not in paths, f"two models are called {name!r}: {paths.get(name)} and {file}")
        paths[name] = file
    return paths


def version_of(name: str, path: Path) -> str:
    """What a Triton repository's NAME/VERSION/ says, and otherwise 1."""
    return path.parent.name if path.parent.name.isdecimal() and path.parent.parent.name == name else "1"


async def read_model(path: Path) -> Sequence[Bytes]:
    """The pieces of the file as a serialized Model."""
    return encode_model(await asyncio.to_thread(Model.load, path))


def _in_folder(folder: Path) -> list[tuple[str, Path]]:
    """NAME.tflite, NAME/any.tflite, or as in a Triton repository the highest NAME/VERSION/any.tflite."""
    if not folder.is_dir():
        raise invalid(f"--models-dir: {folder} is not a folder")
    found = [(path.stem, path) for path in _model_files(folder)]
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            versions = [each for each in child.iterdir() if each.name.isdecimal() and each.is_dir()]
            latest = max(versions, key=lambda each: int(each.name), default=child)
            found += [(child.name, path) for path in _model_files(latest)]
    return found


def _model_files(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and path.is_file())
    return sorted(path for path in files if not path.name.startswith("."))
