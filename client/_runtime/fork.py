"""What a forked child does with the client that it inherits.

The child has copies of the parent's sockets and locks, and none of its threads. So each object that has any
lets go of them as the child starts, as if the connection had been lost.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol

from nnhal.client._runtime.errors import object_lost
from nnhal.hal import HalError


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, while it has only one thread. It must not wait, or call gRPC."""


_registered: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_grpc_was_busy = False
_errands: set[object] = set()
_errands_changed = threading.Condition()
_ERRAND_SECONDS = 5.0


def register(owner: ForkAware) -> None:
    _registered.add(owner)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """A fork waits for the block. It is for the client's own calls, which a program cannot wait for."""
    with _errands_changed:
        _errands.add(errand := object())
    try:
        yield
    finally:
        with _errands_changed:
            _errands.discard(errand)
            _errands_changed.notify_all()


def note_busy_grpc() -> None:
    """For a child whose parent was using gRPC on another thread. There, gRPC would abort or hang."""
    global _grpc_was_busy
    _grpc_was_busy = True


def require_usable_grpc() -> None:
    if _grpc_was_busy:
        raise refusal("had calls in flight or an asyncio device open")


def refusal(what_the_parent_did: str) -> HalError:
    return object_lost(
        f"this process was forked from one that {what_the_parent_did}, which gRPC does not survive:"
        ' fork earlier, or use multiprocessing\'s "spawn" or "forkserver"'
    )


def _before_fork() -> None:
    _errands_changed.acquire()
    _errands_changed.wait_for(lambda: not _errands, _ERRAND_SECONDS)


def _after_fork() -> None:
    _errands.clear()
    _errands_changed.release()
    for owner in list(_registered):
        owner.after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_errands_changed.release, after_in_child=_after_fork)
