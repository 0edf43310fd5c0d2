"""The memory that the front shares with one worker. They take turns at it.

    progress | inputs, aligned | the orders | outputs | the report

Only where a message lies travels on their socket. The file is sparse, so it costs what has been touched.
"""

import mmap
import os
import pickle
import select
import socket
import struct
import time
from typing import Any

_PLACE = struct.Struct("<QQ")
ALIGNMENT = 64

# The cells of `progress`, which the worker writes and the front may read at any time, even after a crash.
TURN_STARTED, ORDER, ORDER_STARTED, COMPILING = range(4)


class Slots:
    def __init__(self, memory: mmap.mmap, channel: socket.socket) -> None:
        self.memory = memory
        self.progress = memoryview(self.memory)[:ALIGNMENT].cast("d")
        self.channel = channel

    def rewind(self) -> None:
        self.memory.seek(ALIGNMENT)

    def send(self, message: object) -> None:
        """Writes it behind whatever this side has written, and hands the memory over."""
        start = self.memory.tell()
        self.channel.send(_PLACE.pack(start, start + self.memory.write(pickle.dumps(message))))

    def poll(self, until: float) -> None:
        """Stays awake for a message, since waking a processor can take longer than a small model runs."""
        waiting = select.poll()
        waiting.register(self.channel, select.POLLIN)
        while not waiting.poll(0) and time.monotonic() < until:
            os.sched_yield()

    def receive(self) -> Any:
        """Raises EOFError or ConnectionError if the other side has gone."""
        if not (place := self.channel.recv(_PLACE.size)):
            raise EOFError
        start, end = _PLACE.unpack(place)
        self.memory.seek(end)
        return pickle.loads(self.memory[start:end])

    def close(self) -> None:
        self.channel.close()
        self.progress.release()
        self.memory.close()
