"""A model as its caller sent it. It is kept, so that an engine process can load it again at any time."""

import mmap
import os
import resource
import weakref
from collections.abc import Iterable

from blake3 import blake3

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import require
from nnhal.hal.model import Bytes
from nnhal.server.device.caller import LARGEST_SHARE
from nnhal.server.device.ledger import Account
from nnhal.server.device.registry import HalObject
from nnhal.server.process.host import anonymous_file

_images_of: "weakref.WeakKeyDictionary[Account, weakref.WeakSet[ModelImage]]" = weakref.WeakKeyDictionary()


class ModelImage(HalObject):
    """A serialized model, written once, in an anonymous file that engine processes can map too."""

    def __init__(self, size: int, account: Account) -> None:
        require(size > 0, "the model is empty")
        self.size = size
        account.reserve(size, "the model").release_with(self)
        self.descriptor = anonymous_file("nnhal-model")
        weakref.finalize(self, os.close, self.descriptor)
        (images := _images_of.setdefault(account, weakref.WeakSet())).add(self)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4  # connections need some
        shares_ledger = any(account.limit < above.limit for above in account.lineage)
        if self.descriptor > most or (shares_ledger and len(images) > most * LARGEST_SHARE):
            message = "the server's limit of open files allows this caller no more models: release some"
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
