"""One account of the bytes that callers hold, so that work is refused before memory runs out."""

import threading
from collections.abc import Callable

from nnhal.hal import ErrorStatus, HalError

# For a moment, a reply exists this many more times: as bytes, in a message, and serialized.
REPLY_COPIES = 3


class Ledger:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        # Drops something that is only cached, and says whether there was anything. Any thread may call it.
        self.evict: Callable[[], bool] = lambda: False
        # Reentrant, because the garbage collector may end a lease at any moment.
        self.lock = threading.RLock()


class Account:
    """One caller's part of the ledger."""

    def __init__(self, ledger: Ledger, limit: int) -> None:
        self.ledger = ledger
        self.limit = min(limit, ledger.limit)
        self.used = 0

    @property
    def free(self) -> int:
        return min(self.limit - self.used, self.ledger.limit - self.ledger.used)

    def reserve(self, nbytes: int, purpose: str = "the model") -> "Lease":
        if nbytes > self.limit:
            raise HalError(
                ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
                f"{purpose} needs {nbytes:,} bytes, over the limit of {self.limit:,} (--memory-mb)",
            )
        ledger = self.ledger
        while True:
            with ledger.lock:
                if nbytes <= (free := max(self.free, 0)):
                    return self.charge(nbytes)
            if not ledger.evict():
                raise HalError(
                    ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT,
                    f"{purpose} needs {nbytes:,} bytes and {free:,} are free: release something, or wait",
                )

    def charge(self, nbytes: int) -> "Lease":
        """Counts bytes that exist already, and so cannot be refused."""
        with self.ledger.lock:
            self.used += nbytes
            self.ledger.used += nbytes
        return Lease(self, nbytes)


class Lease:
    """Reserved bytes. Whatever occupies them keeps the lease, so that both go at the same moment."""

    __slots__ = ("_account", "nbytes")

    def __init__(self, account: Account, nbytes: int) -> None:
        self._account = account
        self.nbytes = nbytes

    def __del__(self) -> None:
        with self._account.ledger.lock:
            self._account.used -= self.nbytes
            self._account.ledger.used -= self.nbytes
