"""Compiles kernels with numba, keeping the machine code on disk where there is a private place for it."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
import platformdirs
from numba import types

# numba and llvmlite are not annotated, so these only tell the reader.
NumbaType: TypeAlias = Any
Compiled: TypeAlias = Any  # a function that numba has compiled
Intrinsic: TypeAlias = tuple[NumbaType, Callable[..., object]]  # its signature, and what emits its code


def _cache_folder() -> str:
    """Cached kernels are code, so only a folder that nobody else may write will do."""
    places: list[Callable[[], Path]] = [
        lambda: platformdirs.user_cache_path("nnhal") / "kernels",
        lambda: Path(tempfile.gettempdir(), f"nnhal-kernels-{os.getuid()}"),
    ]
    for place in places:
        with contextlib.suppress(OSError, RuntimeError):
            folder = place()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK):
                return str(folder)
    return ""


_CACHE = numba.config.CACHE_DIR = os.getenv("NUMBA_CACHE_DIR") or _cache_folder()


def reads(dtype: str, rank: int = 1) -> NumbaType:
    """The type of a contiguous array that a kernel only reads."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), rank, "C", readonly=True)


def writes(dtype: str, rank: int = 1) -> NumbaType:
    return types.Array(numba.from_dtype(np.dtype(dtype)), rank, "C")


def kernel(*parameters: NumbaType, **options: object) -> Callable[[Callable[..., object]], Compiled]:
    """Compiles at once, for these types alone, so that no execution ever waits for the compiler."""

    def compile_now(function: Callable[..., object]) -> Compiled:
        compiler = functools.partial(numba.njit, parameters, nogil=True, error_model="numpy", **options)
        if _CACHE:
            with contextlib.suppress(OSError, RuntimeError):  # the disk is full, or has turned read-only
                return compiler(cache=True)(function)
        return compiler()(function)

    return compile_now


def inline(function: Callable[..., object]) -> Compiled:
    """A piece of a kernel, which is compiled as part of its callers."""
    return numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)(function)
