"""What the server's processes ask of the kernel and the C library. Much of it exists only on Linux."""

import contextlib
import ctypes
import fcntl
import os
import platform
import resource
import signal
import sys
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None)
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_ENGINE_NICENESS = 5
_UNTOUCHED_BYTES = 256 * 2**20  # thread stacks, and what runtimes reserve ahead of need


def trim_heap() -> None:
    """glibc keeps what is freed in mid-heap, so a busy moment would otherwise stay resident for good."""
    if _HAS_GLIBC:
        _LIBC.malloc_trim(0)


def allow_all_open_files() -> None:
    """Every connection, model and engine process takes a descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def adopt_orphans() -> None:
    """A worker that outlives its loader then becomes this process's child, which can reap it."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def name_process(name: str) -> None:
    """As `top` and `pgrep` show it. A fork's command line is still its parent's."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def end_group_with(lifeline: int) -> None:
    """The kernel kills this process group when the pipe's other end closes, even inside a native call."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def yield_to_front() -> None:
    """The front gets a processor first, and if the machine runs out of memory, it is killed last."""
    os.nice(_ENGINE_NICENESS)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def dump_no_core() -> None:
    """A caller could fill the disk with them, and they would hold callers' tensors."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def limit_growth(nbytes: int) -> None:
    """Fails an allocation that is too large for the ledger at once, before the front could see it grow."""
    if sys.platform == "linux":
        wanted = psutil.Process().memory_info().data + nbytes + _UNTOUCHED_BYTES
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(
            resource.RLIMIT_DATA, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
