"""The cache directory, which several servers may share.

    v1/<hash of the caller's name>/<digest>.model   a serialized Model, named by its BLAKE3 hash
    v1/<hash of the caller's name>/<token>.token    that digest, then a hash of the token and the digest

Files appear by rename and are checked when read, so a crash or tampering costs a miss and nothing else.
"""

import contextlib
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISREG

from blake3 import blake3

from nnhal.hal import HalError
from nnhal.hal.model import Bytes
from nnhal.server.device.caller import Caller
from nnhal.server.device.model_image import ModelImage

log = logging.getLogger("nnhal")

_BLOCK = 4096  # what even a tiny file occupies
_ABANDONED_SECONDS = 3600
_OWN_FILE = re.compile(r"[0-9a-f]{32}/([0-9a-f]{64}\.(model|token)|tmp\w{8}\.partial)")


class DiskCache:
    """Every method blocks, and none fails because of the disk."""

    def __init__(self, directory: Path, budget: int) -> None:
        self._root = directory / "v1"
        self._budget = budget
        self._unchecked = budget  # bytes written since the directory was last measured

    def find(self, caller: Caller, token: bytes) -> bytes | None:
        """The digest of the model stored under the token."""
        with _tolerating("read"):
            path = self._token_path(caller, token)
            with path.open("rb") as file:
                entry = file.read(65)
            if entry == _token_entry(token, entry[:32]):
                self.touch(caller, token, entry[:32])
                return entry[:32]
            log.warning("ignoring the corrupt cache entry %s", path)
        return None

    def size_of(self, caller: Caller, digest: bytes) -> int:
        """0 if there is no such model."""
        with _tolerating("read"):
            return self._model_path(caller, digest).stat().st_size
        return 0

    def load(self, caller: Caller, digest: bytes, image: ModelImage) -> bool:
        """Fills an empty image, and checks that, so that later changes to the file cannot reach it."""
        path = self._model_path(caller, digest)
        with _tolerating("read"), path.open("rb") as file:
            with contextlib.suppress(HalError):  # its size has changed meanwhile
                image.append(iter(lambda: file.read(2**22), b""))
                image.check_complete()
                if image.digest == digest:
                    return True
            log.warning("dropping the corrupt cache entry %s", path)
            path.unlink()
        return False

    def store(self, caller: Caller, token: bytes, image: ModelImage) -> None:
        with _tolerating("write"):
            # The token's old model must not outlive a failure to store the new one.
            self._token_path(caller, token).unlink(missing_ok=True)
            if image.size <= self._budget:
                self._write(self._model_path(caller, image.digest), image.view())
                self._write(self._token_path(caller, token), _token_entry(token, image.digest))
                if self._unchecked >= self._budget // 20:
                    self._evict()

    def touch(self, caller: Caller, token: bytes, digest: bytes) -> None:
        """Marks the entry as recently used."""
        with contextlib.suppress(OSError):
            os.utime(self._model_path(caller, digest))
            os.utime(self._token_path(caller, token))

    def _write(self, path: Path, data: Bytes) -> None:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
        self._unchecked += max(len(data), _BLOCK)

    def _evict(self) -> None:
        """Keeps the most recently used files that fit the budget. Others' files neither count nor go."""
        self._unchecked = 0
        files = []
        for path in self._root.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                stat = path.lstat()
                if S_ISREG(stat.st_mode) and _OWN_FILE.fullmatch(f"{path.parent.name}/{path.name}"):
                    files.append((stat, path))
        kept = 0
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            kept += max(stat.st_size, _BLOCK)
            abandoned = path.suffix == ".partial" and time.time() - stat.st_mtime > _ABANDONED_SECONDS
            if kept > self._budget or abandoned:
                path.unlink(missing_ok=True)

    def _token_path(self, caller: Caller, token: bytes) -> Path:
        return self._folder(caller) / f"{token.hex()}.token"

    def _model_path(self, caller: Caller, digest: bytes) -> Path:
        return self._folder(caller) / f"{digest.hex()}.model"

    def _folder(self, caller: Caller) -> Path:
        return self._root / blake3(caller.name.encode()).hexdigest(16)


def _token_entry(token: bytes, digest: bytes) -> bytes:
    return digest + blake3(token + digest).digest()


@contextlib.contextmanager
def _tolerating(action: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        log.warning("cannot %s the cache directory: %s", action, error)
