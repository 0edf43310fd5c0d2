"""Bytes that the server holds for a caller: pools, and uploaded models."""

import mmap
import os
import resource
import tempfile
import weakref
from collections.abc import Iterable

from blake3 import blake3

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import require
from nnhal.hal.model import Bytes
from nnhal.server.device.ledger import Account
from nnhal.server.device.registry import HalObject

_SMALLEST_MAPPING = 4 * 2**20


class ServerMemory(HalObject):
    """A pool that requests and models name by its handle."""

    def __init__(self, size: int, account: Account) -> None:
        require(size > 0, f"memory must have a positive size, got {size}")
        self._lease = account.reserve(size, "the memory")
        # Unlike the heap, a mapping goes back to the system at once; but a process may have only so many.
        self._bytes = memoryview(mmap.mmap(-1, size) if size >= _SMALLEST_MAPPING else bytearray(size))

    def __len__(self) -> int:
        return len(self._bytes)

    def read(self, offset: int, length: int) -> bytes:
        self._check_range(offset, length)
        return bytes(self._bytes[offset : offset + length])

    def write(self, offset: int, data: Bytes) -> None:
        self._check_range(offset, len(data))
        self._bytes[offset : offset + len(data)] = data

    def view(self) -> memoryview:
        return self._bytes

    def _check_range(self, offset: int, length: int) -> None:
        require(
            offset >= 0 and length >= 0 and offset + length <= len(self),
            f"{length} bytes at offset {offset} are outside a memory of {len(self)}",
        )


class ModelImage(HalObject):
    """A serialized model, written once, in an anonymous file that the helper process can map too."""

    def __init__(self, size: int, account: Account) -> None:
        require(size > 0, "the model is empty")
        self.size = size
        self.lease = account.reserve(size)
        self.descriptor = _anonymous_file()
        weakref.finalize(self, os.close, self.descriptor)
        if self.descriptor > resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4:  # connections need some
            message = "the server holds as many models as its limit of open files allows: release some"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
        self._written = 0
        self._hasher = blake3()

    def append(self, pieces: Iterable[Bytes]) -> None:
        with open(self.descriptor, "wb", closefd=False) as file:
            for piece in pieces:
                self._written += len(piece)
                require(self._written <= self.size, f"the upload is longer than its stated {self.size} bytes")
                self._hasher.update(piece)
                file.write(piece)

    def check_complete(self) -> None:
        require(self._written == self.size, f"the upload ended after {self._written} of {self.size} bytes")

    @property
    def digest(self) -> bytes:
        return self._hasher.digest()

    def view(self) -> memoryview:
        return memoryview(mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_READ))


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # needs no writable file system
        return os.memfd_create("nnhal-model")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
