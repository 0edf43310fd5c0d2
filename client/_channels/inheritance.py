"""A forked child gets its own copy of each array in shared memory, as it does of any other array."""

import ctypes
import mmap
import os
import threading
import weakref

from nnhal.hal.tensor import Array

_MAP_FIXED = 0x10  # Linux's, which the mmap module lacks

_blocks: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_forking = threading.local()


def copy_on_fork(block: Array) -> None:
    """The block must have its pages to itself."""
    _blocks[id(block)] = block


def _copy() -> None:
    """In the parent, which may write to them again before the child has started."""
    _forking.copies = [(block, block.copy()) for ref in _blocks.valuerefs() if (block := ref()) is not None]


def _unshare() -> None:
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for block, copy in _forking.copies:
        address, length = ctypes.c_void_p(block.ctypes.data), ctypes.c_size_t(block.nbytes)
        ctypes.CDLL(None).mmap(address, length, access, flags, -1, ctypes.c_long(0))
        block[...] = copy
    _blocks.clear()
    _forking.copies.clear()


os.register_at_fork(before=_copy, after_in_parent=lambda: _forking.copies.clear(), after_in_child=_unshare)
