"""The memory that a session shares with its server, and the tensors of one execution in it."""

import collections
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnhal.client._channels.inheritance import copy_on_fork
from nnhal.hal.tensor import Array

WORTH_SHARING = 32 * 1024
_ALIGNMENT = 64
# What calls may take for copies of their tensors. The server counts it for as long as the session lasts.
_MOST_FOR_CALLS = 96 * 2**20


class SharedTensors(NamedTuple):
    region: "Region"
    inputs: Sequence[Array]
    input_places: list[int]
    output_place: tuple[int, int]
    block: Array | None  # holds the copies, and the room for outputs

    def quarantine(self) -> None:
        """Keeps its block from other calls, since a server that lost the channel might yet write to it."""
        if self.output_place[1]:
            self.region.quarantined[self.output_place[0]] = self.block


class Region:
    """Hands out blocks, each of which comes back when the last array over it goes."""

    def __init__(self, descriptor: int) -> None:
        self.bytes = memoryview(mmap.mmap(descriptor, 0))
        self.quarantined: dict[int, Array | None] = {}
        self._address = _address_of(np.frombuffer(self.bytes, np.uint8))
        self._lock = threading.Lock()
        self._top = self._taken_for_calls = 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)  # offsets, by size

    def allocate(self, nbytes: int, *, for_call: bool = False) -> tuple[Array, int] | None:
        """A block of bytes and its offset, or None if there is no room."""
        step = max(1 << max(nbytes.bit_length() - 3, 0), mmap.PAGESIZE)  # so that few sizes recur
        size = max(-(-nbytes // step), 1) * step
        with self._lock:
            if free := self._free[size]:
                offset = free.pop()
            elif self._top + size > len(self.bytes) or (
                for_call and self._taken_for_calls + size > _MOST_FOR_CALLS
            ):
                return None
            else:
                offset, self._top = self._top, self._top + size
                self._taken_for_calls += size * for_call
        block = np.frombuffer(self.bytes[offset : offset + nbytes], np.uint8)
        weakref.finalize(block, free.append, offset).atexit = False
        if not for_call:
            copy_on_fork(block)
        return block, offset

    def capture(self, arrays: Sequence[Array], output_bytes: int) -> SharedTensors | None:
        """Copies the arrays that are not in it already."""
        offsets = [self._offset_of(array) for array in arrays]
        sizes = [
            -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT if at is None else 0
            for array, at in zip(arrays, offsets, strict=True)
        ]
        room = output_bytes if output_bytes >= WORTH_SHARING else 0
        block, base, used = None, 0, 0
        if room or None in offsets:
            if not (taken := self.allocate(sum(sizes) + room, for_call=True)):
                return None
            block, base = taken
        inputs: list[Array] = []
        places: list[int] = []
        for array, offset, size in zip(arrays, offsets, sizes, strict=True):
            if offset is None:
                copy: Array = np.ndarray(array.shape, array.dtype, block, used)
                copy[...] = array
                array, offset, used = copy, base + used, used + size
            inputs.append(array)
            places += offset, array.nbytes
        return SharedTensors(self, inputs, places, (base + used, room), block)

    def _offset_of(self, array: Array) -> int | None:
        if not isinstance(array, np.ndarray) or array.base is None or not array.flags.c_contiguous:
            return None
        offset = _address_of(array) - self._address
        return offset if 0 <= offset < len(self.bytes) else None


def _address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
