"""The processors and memory that this process may really use."""

import math
import os
import sys
import tempfile
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def cpu_count(cgroup: Path = _CGROUP) -> int:
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = [_numbers(folder / "cpu.max") for folder in _groups(cgroup)]
    quotas.append(_numbers(cgroup / "cpu/cpu.cfs_quota_us") + _numbers(cgroup / "cpu/cpu.cfs_period_us"))
    return min([count, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def memory_bytes(cgroup: Path = _CGROUP) -> int:
    files = [*(folder / "memory.max" for folder in _groups(cgroup)), cgroup / "memory/memory.limit_in_bytes"]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for file in files for limit in _numbers(file))])


def private_bytes(process: psutil.Process | None = None) -> int:
    """Resident memory that no file backs. It includes what a fork still shares with its parent."""
    memory = (process or psutil.Process()).memory_info()
    return memory.rss - memory.shared if sys.platform == "linux" else memory.rss


def still_shared_bytes(process: psutil.Process) -> int:
    """The part of `private_bytes` that is not the process's alone. It is slow, and only for Linux."""
    memory = process.memory_full_info()
    return max(memory.rss - memory.shared - memory.uss, 0)


def exit_code(pid: int) -> int | None:
    """Of a process that is ending and has not been reaped, where Linux tells. It is negative for a signal."""
    return os.waitstatus_to_exitcode(_stat(pid, field=52)) or None


def page_faults(pid: int) -> int:
    return _stat(pid, field=10)


def anonymous_file(name: str) -> int:
    """On Linux it needs no writable file system, and takes nothing from /dev/shm."""
    if sys.platform == "linux":
        return os.memfd_create(name)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _stat(pid: int, field: int) -> int:
    """As proc(5) numbers them, or 0 if there is none. The second is the name, which may hold spaces."""
    words = " ".join(_words(Path(f"/proc/{pid}/stat"))).rpartition(")")[2].split()
    return int(words[field - 3]) if len(words) > field - 3 else 0


def _groups(cgroup: Path) -> list[Path]:
    """This process's version 2 group and those above it, any of which may hold a limit."""
    paths = [Path(word[4:]) for word in _words(Path("/proc/self/cgroup")) if word.startswith("0::/")]
    return [cgroup, *(cgroup / group for path in paths for group in (path, *path.parents))]


def _numbers(file: Path) -> list[int]:
    """The limits in a file; "max" and -1 are none."""
    return [int(word) for word in _words(file) if word.isdigit()]


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
