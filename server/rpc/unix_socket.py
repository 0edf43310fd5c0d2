"""Listening on a Unix socket's path without harm to another server's.

gRPC unlinks whatever socket has the path, both before it binds and when it stops. So it is given a private
name, and the real one is linked to that.
"""

import contextlib
import errno
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def listening_at(path: Path, bind: Callable[[str], object]) -> Iterator[None]:
    """`bind` takes a gRPC address. Raises OSError if the path is in use."""
    _remove_if_stale(path)
    with _opened(path.parent) as folder:
        private = Path(f"/proc/self/fd/{folder}/.nnhal-{secrets.token_hex(8)}")  # short, whatever the folder
        bind(f"unix:{private}")
        with _opened(private) as ours:
            try:
                path.hardlink_to(private)
            finally:
                private.unlink()
            try:
                yield
            finally:
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(path.lstat(), os.fstat(ours)):
                        path.unlink()


def _remove_if_stale(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(FileNotFoundError):
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            if path.is_socket():
                path.unlink()
        else:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    """While it is open, no other file can get its inode number."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
