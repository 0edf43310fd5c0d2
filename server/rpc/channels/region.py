"""The memory that a session shares with its client."""

import fcntl
import mmap
import os
import sys
import weakref

from nnhal.hal.errors import invalid
from nnhal.server.device.ledger import Account

_LARGEST = 2**30


class Region:
    """The client lays it out. It is sealed, so the client cannot shrink it under the server.

    Inputs are copied out of it before a model sees them, so rewriting one can only change its own result.
    """

    def __init__(self, account: Account) -> None:
        assert sys.platform == "linux"
        self.descriptor = os.memfd_create("nnhal-region", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, max(min(account.limit // 4, _LARGEST), mmap.PAGESIZE))
        fcntl.fcntl(
            self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        )
        self._bytes = memoryview(mmap.mmap(self.descriptor, 0))
        self._lease = account.charge(0).release_with(self)  # for as much as has been named so far

    def views(self, places: list[int]) -> list[memoryview]:
        """`places` has an offset and a length for each."""
        if len(places) % 2:
            raise invalid("places come as pairs of an offset and a length")
        spans = [(start, start + length) for start, length in zip(places[::2], places[1::2])]  # noqa: B905
        if (reach := max([end for _, end in spans], default=0)) > self._lease.nbytes:
            if reach > len(self._bytes):
                raise invalid(
                    f"a place ends at byte {reach:,}, outside the {len(self._bytes):,} that are shared"
                )
            self._lease.resize(reach, "the shared memory")
        return [self._bytes[start:end] for start, end in spans]
