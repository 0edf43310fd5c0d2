"""What both ends of a direct channel know: its greeting, and frames behind a length prefix."""

import struct
from collections.abc import Callable

import numpy as np

from nnhal.hal.model import Bytes

GREETING = b"nnhal/1\n"
TICKET_BYTES = 32  # and those of the server's proof
PREFIX = struct.Struct("<I")
END = PREFIX.pack(0)  # the client has sent its last frame for now; in reply, all of them are answered

_STAGING_BYTES = 64 * 1024


def shm_address(name: str) -> str:
    """In Linux's abstract namespace. The prefix keeps a server from pointing a client at another service."""
    return f"\0nnhal-{name}"


class FrameReader:
    """Cuts a byte stream into frames. A large one is received straight into memory of its own."""

    def __init__(self, admit: Callable[[int], None] = lambda _: None) -> None:
        """`admit` is told a large frame's length before memory is taken for it, and may raise."""
        self._admit = admit
        self._staging = np.empty(_STAGING_BYTES, np.uint8).data
        self._start = self._end = 0
        self._large: memoryview | None = None
        self._filled = 0

    @property
    def is_empty(self) -> bool:
        return self._start == self._end and self._large is None

    def space(self) -> memoryview:
        """Where to receive the next bytes. Call it only after `take` has given None."""
        return self._staging[self._end :] if self._large is None else self._large[self._filled :]

    def received(self, count: int) -> None:
        if self._large is None:
            self._end += count
        else:
            self._filled += count

    def take(self) -> Bytes | None:
        """The next whole frame, if there is one."""
        if (large := self._large) is not None:
            if self._filled < len(large):
                return None
            self._large = None
            return large
        staging, start, end = self._staging, self._start + PREFIX.size, self._end
        if start <= end:
            [length] = PREFIX.unpack_from(staging, self._start)
            if start + length <= end:
                self._start = start + length
                return staging[start : start + length].tobytes()
            if length > _STAGING_BYTES - PREFIX.size:
                self._admit(length)
                self._large, self._filled = np.empty(length, np.uint8).data, end - start
                self._large[: self._filled] = staging[start:end]
                self._start = end
        if self._start:
            self._end = end - self._start
            if self._end:
                staging[: self._end] = staging[self._start : end]
            self._start = 0
        return None
