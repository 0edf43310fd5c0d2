"""What the front and the engine processes say to each other. It travels pickled."""

import struct
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from nnhal.hal import ErrorStatus, HalError
from nnhal.server.kernels.contract import CompileOptions

LENGTH = struct.Struct("<Q")  # precedes each reply of a fork server or a loader

Shapes: TypeAlias = tuple[tuple[int, ...] | None, ...]  # one for each input; None where it is omitted


@dataclass(frozen=True)
class Load:
    """Comes with the model's file descriptor. The reply is a ModelInfo."""

    key: int
    options: CompileOptions
    threads: int = 1


@dataclass(frozen=True)
class ListRefusals:
    """Comes with the model's file descriptor. The reply has a reason, or None, for each operation."""

    options: CompileOptions


@dataclass(frozen=True)
class ListExtensions:
    pass


@dataclass(frozen=True)
class Drop:
    keys: list[int]


@dataclass(frozen=True)
class ForkLoader:
    """Comes with the child's end of its channel. The reply is Forked."""

    memory_limit: int


@dataclass(frozen=True)
class ForkWorker:
    """Comes with the child's channel and slots, and with a model if it is to load one for itself."""

    memory_limit: int
    load: Load | None


@dataclass(frozen=True)
class Reap:
    """The reply is the child's exit code, which is negative for a signal."""

    pid: int


Request: TypeAlias = Load | ListRefusals | ListExtensions | Drop | ForkLoader | ForkWorker | Reap


class Forked(NamedTuple):
    """The child says this too, on a socket that comes first with the request, lest its parent die first."""

    pid: int
    inherited_bytes: int  # which the child shares with its parent


def cannot_start(error: OSError) -> HalError:
    message = f"cannot start an engine process: {error.strerror}"
    return HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)


# The rest is sent for every execution, where plain tuples pickle several times faster.

# The inputs' shapes and offsets in the slots, the deadline, the loop timeout, and the model's state. A
# state of None starts afresh and keeps nothing, and an empty one starts afresh.
Order: TypeAlias = tuple[Shapes, list[int], float, float, bytes | None]

# When it started and finished, the outputs' shapes, the offsets between which they lie, and the next state.
Result: TypeAlias = tuple[float, float, list[tuple[int, ...]], list[int], bytes | None]

# A result for each order that was begun, the turn's processor seconds, and how many of them were compiling.
Report: TypeAlias = tuple[list[Result | HalError], float, float]

# A worker begins no further order of a turn after this long, and the front gives them to another.
TURN_LIMIT_SECONDS = 0.015
