"""The count of bytes that callers hold, so that work is refused before memory runs out.

Accounts form a tree: the ledger, each caller within it, and each of a caller's clients within that.
"""

import weakref
from collections.abc import Callable
from typing import Self

from nnhal.hal import ErrorStatus, HalError

# For a moment, a reply exists this many more times: as bytes, in a message, and serialized.
REPLY_COPIES = 3


class Account:
    """For the event loop's thread, except that any thread may release a lease."""

    def __init__(self, limit: int, parent: "Account | None" = None) -> None:
        self.limit: int = min(limit, parent.limit) if parent else limit
        self.used = 0
        self.lineage: tuple[Account, ...] = (*parent.lineage, parent) if parent else ()
        # The ledger's. Drops something idle that the given account pays for, and says whether it found any.
        self.evict: Callable[[Account], bool] = parent.evict if parent else lambda _: False

    @property
    def free(self) -> int:
        return min(account.limit - account.used for account in (self, *self.lineage))

    def pays_for(self, other: "Account") -> bool:
        return self is other or self in other.lineage

    def make_room(self, nbytes: int) -> bool:
        """Evicts until that much is free, if it can be."""
        for account in (self, *self.lineage):
            while account.used + nbytes > account.limit:
                if not self.evict(account):
                    return False
        return True

    def check_size(self, nbytes: int, purpose: str) -> None:
        """Refuses what could never fit."""
        if nbytes > self.limit:
            raise HalError(
                ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
                f"{purpose} needs {nbytes:,} bytes, over the limit of {self.limit:,} (--memory-mb)",
            )

    def require_room(self, nbytes: int, purpose: str) -> None:
        self.check_size(nbytes, purpose)
        if not self.make_room(nbytes):
            raise HalError(
                ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT,
                f"{purpose} needs {nbytes:,} bytes and {max(self.free, 0):,} are free: "
                "release something, or wait",
            )

    def reserve(self, nbytes: int, purpose: str) -> "Lease":
        self.require_room(nbytes, purpose)
        return Lease(self, nbytes)

    def charge(self, nbytes: int) -> "Lease":
        """Counts bytes that exist already, and so cannot be refused."""
        return Lease(self, nbytes)


class Lease:
    """Bytes counted against an account, until a `with` block ends or the lease's owner releases them."""

    __slots__ = ("account", "nbytes")

    def __init__(self, account: Account, nbytes: int) -> None:
        self.account = account
        self.nbytes = 0
        self.add(nbytes)

    def add(self, nbytes: int) -> None:
        """Unchecked. A negative number gives bytes back."""
        self.nbytes += nbytes
        self.account.used += nbytes
        for account in self.account.lineage:
            account.used += nbytes

    def resize(self, nbytes: int, purpose: str) -> None:
        if nbytes > self.nbytes:
            self.account.require_room(nbytes - self.nbytes, purpose)
        self.add(nbytes - self.nbytes)

    def release(self) -> None:
        self.add(-self.nbytes)

    def release_with(self, owner: object) -> Self:
        """For an object that lives for as long as any other refers to it, as the HAL's do."""
        weakref.finalize(owner, self.release)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.release()
