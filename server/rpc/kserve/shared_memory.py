"""Triton's system shared memory: regions that a user of this host registers, and tensors inside them.

A region is read and written through its descriptor. Were it mapped, shrinking it would crash the server.
"""

import collections
import os
import re
import stat
from typing import NamedTuple

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import NotFoundError, invalid, require
from nnhal.server.device.caller import Caller, Origin
from nnhal.server.device.ledger import Lease
from nnhal.server.rpc.kserve.peers import UserOf

MOST_REGIONS = 256  # for each caller; each takes a descriptor
_FOLDER = "/dev/shm"
_KEY = re.compile(r"/?(?!\.\.?$)([^/\0]{1,255})")
_LONGEST_NAME = 1024


class Placement(NamedTuple):
    """Where a request says that a tensor lies."""

    region: str
    offset: int
    nbytes: int


class Region:
    def __init__(self, name: str, key: str, offset: int, descriptor: int, lease: Lease) -> None:
        self.name = name
        self.key = key
        self.offset = offset
        self.nbytes = lease.nbytes
        self._descriptor: int | None = descriptor
        self._lease = lease

    def read(self, place: Placement) -> bytes:
        data = os.pread(self._open_descriptor(), place.nbytes, self.offset + place.offset)
        if len(data) < place.nbytes:
            raise self._shrunk()
        return data

    def write(self, place: Placement, data: bytes) -> None:
        descriptor, start = self._open_descriptor(), self.offset + place.offset
        if os.lseek(descriptor, 0, os.SEEK_END) < start + len(data):
            raise self._shrunk()
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.pwrite(descriptor, rest, start + len(data) - len(rest)) :]
        except OSError as error:
            message = f"cannot write to shared memory region {self.name!r}: {error.strerror}"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message) from error

    def close(self) -> None:
        os.close(self._open_descriptor())
        self._descriptor = None
        self._lease.release()

    def _open_descriptor(self) -> int:
        if self._descriptor is None:
            raise invalid(f"shared memory region {self.name!r} was unregistered before the request ended")
        return self._descriptor

    def _shrunk(self) -> HalError:
        return invalid(f"shared memory region {self.name!r} has shrunk since it was registered")


class Regions:
    """Without authentication all callers are one, so a region belongs to its user as well as its caller."""

    def __init__(self, user_of: UserOf) -> None:
        self._user_of = user_of
        self._regions: dict[Caller, dict[tuple[int, str], Region]] = collections.defaultdict(dict)

    def register(self, origin: Origin, name: str, key: str, offset: int, nbytes: int) -> None:
        user, regions = self._user_of(origin.peer), self._regions[origin.caller]
        require(0 < len(name) <= _LONGEST_NAME, f"a region's name has 1 to {_LONGEST_NAME} characters")
        require((user, name) not in regions, f"shared memory region {name!r} is registered already")
        if len(regions) >= MOST_REGIONS:
            message = f"the caller has {MOST_REGIONS} shared memory regions, the limit: unregister some"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
        # The server keeps its pages alive, and pays for those that it is the first to write.
        lease = origin.caller.account.reserve(nbytes, "the shared memory region")
        try:
            regions[user, name] = Region(name, key, offset, _open(key, user, offset + nbytes), lease)
        except HalError:
            lease.release()
            raise

    def unregister(self, origin: Origin, name: str) -> None:
        """An empty name means all. One that is not registered is passed over, as Triton does."""
        for key in self._matching(origin, name):
            self._regions[origin.caller].pop(key).close()

    def status(self, origin: Origin, name: str) -> list[Region]:
        if not (keys := self._matching(origin, name)) and name:
            raise _unknown(name)
        return [self._regions[origin.caller][key] for key in keys]

    def holding(self, origin: Origin, places: list[Placement]) -> dict[str, Region]:
        """By name, the regions in which these lie."""
        user, regions, found = self._user_of(origin.peer), self._regions[origin.caller], {}
        for name, offset, nbytes in places:
            if (region := regions.get((user, name))) is None:
                raise _unknown(name)
            if offset + nbytes > region.nbytes:
                size = f"shared memory region {name!r} has {region.nbytes} bytes"
                raise invalid(f"{size}, so {nbytes} at offset {offset} do not fit")
            found[name] = region
        return found

    def _matching(self, origin: Origin, name: str) -> list[tuple[int, str]]:
        """Clients unregister all as they start, which succeeds even where none could be registered."""
        if not (regions := self._regions[origin.caller]):
            return []
        user = self._user_of(origin.peer)
        return [key for key in regions if key[0] == user and name in ("", key[1])]


def _open(key: str, user: int, nbytes: int) -> int:
    """Nothing is opened for reading or writing until it is known to be the user's own."""
    if not (match := _KEY.fullmatch(key)):
        raise invalid(f"a shared memory key is one name, with no slash but a leading one, got {key[:80]!r}")
    # The same whether it is missing or another user's.
    not_theirs = invalid(f"user {user} owns no shared memory object {key!r} on the server's host")
    try:
        handle = os.open(f"{_FOLDER}/{match[1]}", os.O_PATH | os.O_NOFOLLOW)
    except OSError as error:
        raise not_theirs from error
    try:
        if (found := os.fstat(handle)).st_uid != user:
            raise not_theirs
        require(stat.S_ISREG(found.st_mode) and found.st_nlink == 1, f"{key!r} is a link or a special file")
        require(
            nbytes <= found.st_size, f"{key!r} has {found.st_size} bytes, and the region ends at {nbytes}"
        )
        return os.open(f"/proc/self/fd/{handle}", os.O_RDWR | os.O_NONBLOCK)  # a file lease would block
    except OSError as error:
        raise invalid(f"the server's user cannot open {key!r}: {error.strerror}") from error
    finally:
        os.close(handle)


def _unknown(name: str) -> HalError:
    return NotFoundError(ErrorStatus.INVALID_ARGUMENT, f"no shared memory region is called {name[:80]!r}")
