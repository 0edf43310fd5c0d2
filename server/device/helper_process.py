"""The helper process: validates and compiles models at low priority, away from the serving process's GIL.

It is handed each model as a file descriptor and answers with a pickle, whose large buffers follow it raw.
"""

import contextlib
import ctypes
import gc
import logging
import mmap
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.wire.model_file import check_graph_size, decode_model
from nnhal.server.kernels.contract import CompileOptions

LENGTH = struct.Struct("<Q")
_LEAST_MEMORY = 640 * 2**20  # room for every runtime
_SMALLEST_BUFFER = 4096


@dataclass(frozen=True)
class Task:
    options: CompileOptions
    only_ask: bool  # which operations are supported, instead of compiling


@dataclass(frozen=True)
class Answer:
    pickled: bytes  # the result, or a HalError
    # Each buffer's length, and its offset if it is part of the model and so need not be sent back.
    buffers: list[tuple[int, int | None]]


def main() -> None:
    os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from nnhal.server.kernels import compiler  # noqa: F401  (loaded now, ahead of the first model)

    gc.freeze()
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        gc.disable()  # Collecting while a large graph is being built takes a third of the time.
        while _answer_next(channel):
            pass


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent holds the other end, and never writes
    os._exit(0)


def _answer_next(channel: socket.socket) -> bool:
    message, descriptors, _, _ = socket.recv_fds(channel, 65_536, 1)
    if not message:
        return False
    image = memoryview(mmap.mmap(descriptors[0], 0, access=mmap.ACCESS_READ))
    os.close(descriptors[0])
    buffers: list[pickle.PickleBuffer] = []

    def goes_in_band(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < _SMALLEST_BUFFER
        if not small:
            buffers.append(buffer)
        return small

    pickled = pickle.dumps(_perform(pickle.loads(message), image), 5, buffer_callback=goes_in_band)
    _give_back_memory()
    views = [buffer.raw() for buffer in buffers]
    offsets = _offsets_in(image, views)
    header = pickle.dumps(Answer(pickled, [(len(v), at) for v, at in zip(views, offsets, strict=True)]))
    with channel.makefile("wb") as stream:
        stream.writelines([LENGTH.pack(len(header)), header])
        stream.writelines(view for view, offset in zip(views, offsets, strict=True) if offset is None)
    return True


def _perform(task: Task, image: memoryview) -> Any:
    from nnhal.server.kernels import compiler

    try:
        _limit_memory(task.options.max_instance_bytes)
        check_graph_size(image, task.options.max_operations)
        model = decode_model(image)
        if task.only_ask:
            return compiler.supported_operations(model, task.options)
        program = compiler.compile_model(model, task.options)
        program.instantiate(1, lambda nbytes: None)  # a model that crashes its runtime does so here
        return program
    except HalError as error:
        return error.copy()
    except MemoryError:
        return HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, "compiling the model ran out of memory")
    except Exception as error:
        logging.getLogger("nnhal").exception("the compiler failed")
        return HalError(ErrorStatus.GENERAL_FAILURE, f"the compiler failed: {error!r}")


def _give_back_memory() -> None:
    """This process's copy of a model goes before the serving process loads its own."""
    gc.collect(0)  # with the collector off, that is all that the model made
    with contextlib.suppress(AttributeError):  # only glibc has it, or needs it
        ctypes.CDLL(None).malloc_trim(0)


def _limit_memory(nbytes: int) -> None:
    """Allocations fail past the caller's quota, and if the machine runs out first, this process goes."""
    with contextlib.suppress(OSError, ValueError):  # only Linux has both
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (max(nbytes, _LEAST_MEMORY), hard))
        Path("/proc/self/oom_score_adj").write_text("1000")


def _offsets_in(image: memoryview, views: list[memoryview]) -> list[int | None]:
    """Sharing keeps the whole model in memory, which pays only if most of it is shared."""
    start, *addresses = (np.frombuffer(view, np.uint8).ctypes.data for view in (image, *views))
    offsets = [address - start if 0 <= address - start < len(image) else None for address in addresses]
    shared = sum(len(view) for view, offset in zip(views, offsets, strict=True) if offset is not None)
    return offsets if shared > len(image) / 2 else [None] * len(views)
