"""The input shapes that a process has compiled since preparation, for all of its models."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from nnhal.hal.tensor import Array

_Instance: TypeAlias = Callable[..., Sequence[Array]]


class _Entry(NamedTuple):
    instance: _Instance
    nbytes: int


class ShapeCache:
    """The least recently used shapes give way. The newest stays even if it alone is over the limit."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.nbytes = 0  # as the compiler estimates them
        self._entries: OrderedDict[tuple[object, Hashable], _Entry] = OrderedDict()

    def get(self, owner: object, shapes: Hashable) -> _Instance | None:
        key = owner, shapes
        if entry := self._entries.get(key):
            self._entries.move_to_end(key)
            return entry.instance
        return None

    def add(self, owner: object, shapes: Hashable, nbytes: int, load: Callable[[], _Instance]) -> _Instance:
        """Makes room before it calls `load`."""
        self.shrink(self.limit_bytes - nbytes)
        instance = load()
        self._entries[owner, shapes] = _Entry(instance, nbytes)
        self.nbytes += nbytes
        return instance

    def shrink(self, nbytes: int = 0) -> None:
        """Drops shapes until no more than `nbytes` are left."""
        while self._entries and self.nbytes > nbytes:
            _, entry = self._entries.popitem(last=False)
            self.nbytes -= entry.nbytes

    def forget(self, owner: object) -> None:
        for key in [key for key in list(self._entries) if key[0] is owner]:
            self.nbytes -= self._entries.pop(key).nbytes
