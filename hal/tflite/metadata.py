"""A file's TFLITE_METADATA: how its tensors are normalized, and the labels in the zip archive at its end.

LiteRT runs a file whatever its metadata holds, so a fault there becomes the `problem` of the tensors that
it concerns, and stops only what needs the metadata. Numbers are field slots in the metadata's schema.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Sequence

from nnhal.hal.errors import HalError, invalid, require
from nnhal.hal.model import MAX_METADATA_SIZE, Bytes, TensorMetadata
from nnhal.hal.tflite.flatbuffer import Source, Table
from nnhal.hal.tflite.reader import File

_KEY = "TFLITE_METADATA"
_NORMALIZATION_OPTIONS = 1
_TENSOR_AXIS_LABELS, _TENSOR_VALUE_LABELS = 2, 3
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)


def read_metadata(file: File, data: Bytes, index: int) -> tuple[list[TensorMetadata], list[TensorMetadata]]:
    """Of one subgraph's inputs and of its outputs. A list is empty if nothing is said of that side."""
    if _KEY not in file.metadata:
        return [], []
    subgraph, reader = file.subgraph(index), _Reader(data)

    def side(slot: int, count: int) -> list[TensorMetadata]:
        try:
            tables = _tensor_tables(file.buffer(file.metadata[_KEY]), index, slot)
        except (HalError, struct.error):
            return [TensorMetadata(problem=f"{_KEY} is damaged, or of a later format")] * count
        if tables and len(tables) != count:
            problem = f"{_KEY} describes {len(tables)} tensors in place of {count}"
            return [TensorMetadata(problem=problem)] * count
        found = [reader.tensor(table) for table in tables]
        return found if any(each != TensorMetadata() for each in found) else []

    return side(2, len(subgraph.inputs)), side(3, len(subgraph.outputs))


def _tensor_tables(metadata: memoryview, index: int, slot: int) -> list[Table]:
    require(bytes(metadata[4:8]) == b"M001", "its identifier is unknown")
    subgraphs = Source(metadata).root().tables(3)
    return subgraphs[index].tables(slot) if index < len(subgraphs) else []


class _Reader:
    def __init__(self, data: Bytes) -> None:
        self._data = data
        self._room = MAX_METADATA_SIZE
        self._archive: zipfile.ZipFile | None = None

    def tensor(self, table: Table) -> TensorMetadata:
        metadata = TensorMetadata()
        try:
            for unit in table.tables(4):
                if unit.number(0, "B") == _NORMALIZATION_OPTIONS and (options := unit.table(1)):
                    mean, stddev = options.numbers(0, "f"), options.numbers(1, "f")
                    self._claim(len(mean) + len(stddev))
                    metadata.mean, metadata.stddev = list(mean), list(stddev)
                    break
            files = table.tables(6)
            metadata.axis_labels = self._labels(files, _TENSOR_AXIS_LABELS)
            metadata.value_labels = self._labels(files, _TENSOR_VALUE_LABELS)
        except HalError as error:
            metadata.problem = f"{_KEY}: {error.message}"
        except struct.error:
            metadata.problem = f"{_KEY} is damaged"
        return metadata

    def _labels(self, files: Sequence[Table], kind: int) -> list[str]:
        """From the first file of this kind. Any others are translations."""
        name = next((each.text(0) for each in files if each.number(2, "b") == kind), None)
        if name is None:
            return []
        try:
            self._archive = self._archive or zipfile.ZipFile(_ViewReader(self._data))
            member = self._archive.getinfo(name)
            # Only these are inflated a bounded piece at a time.
            is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            require(is_plain, f"{name[:100]!r} is neither stored nor deflated")
            self._claim(member.file_size + 1)
            with io.TextIOWrapper(self._archive.open(member), "utf-8-sig") as lines:
                text = "".join(lines).rstrip()  # read() would inflate it all, whatever its stated size
            return [line.strip() for line in text.split("\n")] if text else []
        except UnicodeDecodeError:
            raise invalid(f"{name[:100]!r} is not UTF-8 text") from None
        except (KeyError, *_ZIP_ERRORS):
            raise invalid(f"{name[:100]!r} is not packed in the file, or is damaged") from None

    def _claim(self, size: int) -> None:
        require(size <= self._room, f"it holds over {MAX_METADATA_SIZE >> 20} MiB")
        self._room -= size


class _ViewReader(io.RawIOBase):
    """BytesIO would copy the whole model."""

    def __init__(self, data: Bytes) -> None:
        self._view, self._position = memoryview(data).cast("B"), 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._view))[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        piece = self._view[self._position :][: size if size >= 0 else None]
        self._position += len(piece)
        return bytes(piece)
