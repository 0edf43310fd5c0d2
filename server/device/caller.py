"""Who is asking, and by when."""

import math
import secrets
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid
from nnhal.server.device.ledger import Account

if TYPE_CHECKING:
    from nnhal.server.device.buffer import Buffer


class Caller:
    """An authenticated name, which owns objects, cache tokens and quotas. Without authentication it is ""."""

    def __init__(self, name: str, account: Account) -> None:
        self.name = name
        self.account = account
        self.objects = 0
        self.executions = 0  # admitted and not yet answered
        self.buffers: dict[int, Buffer] = {}
        # A random start keeps the token of another server's buffer from naming one here.
        self.last_buffer_token = secrets.randbelow(2**31 - 1)


@dataclass(slots=True)
class Origin:
    """Where one call came from."""

    caller: Caller
    session: str = ""
    deadline: float = math.inf  # the transport's, on time.monotonic

    def deadline_after(self, remaining_ns: int) -> float:
        return min(self.deadline, time.monotonic() + seconds(remaining_ns, "the deadline"))


def seconds(duration_ns: int, what: str) -> float:
    """A HAL duration, of which -1 is endless."""
    if duration_ns < -1:
        raise invalid(f"{what} must be -1 or more nanoseconds, got {duration_ns}")
    return math.inf if duration_ns == -1 else duration_ns / 1e9


def expired_on_arrival() -> HalError:
    return HalError(ErrorStatus.MISSED_DEADLINE_PERSISTENT, "the deadline had passed on arrival")
