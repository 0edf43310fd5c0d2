"""IMemory: bytes that the server holds for a caller."""

import mmap

from nnhal.hal.errors import require
from nnhal.hal.model import Bytes
from nnhal.server.device.ledger import Account
from nnhal.server.device.registry import HalObject

_SMALLEST_MAPPING = 4 * 2**20


class ServerMemory(HalObject):
    """A pool that requests and models name by its handle."""

    def __init__(self, size: int, account: Account) -> None:
        require(size > 0, f"memory must have a positive size, got {size}")
        account.reserve(size, "the memory").release_with(self)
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
