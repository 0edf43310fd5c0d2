"""Who is asking, and by when."""

import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid
from nnhal.server.device.ledger import Account

# What one caller may hold of the ledger by default, and one client of its caller's: it leaves others room.
LARGEST_SHARE = 0.75


class Caller:
    """An authenticated name, which owns objects, cache tokens and quotas. Without authentication it is ""."""

    def __init__(self, name: str, account: Account) -> None:
        self.name = name
        self.account = account
        self.objects = 0
        self.executions = 0  # admitted and not yet answered
        self.spent = 0.0  # seconds of the device
        self.client_clock = 0.0  # what the client served last had spent
        self._clients: weakref.WeakValueDictionary[str, Client] = weakref.WeakValueDictionary()

    def client(self, name: str) -> "Client":
        if (client := self._clients.get(name)) is None:
            client = self._clients[name] = Client(self)
        return client


class Client:
    """One session of a caller, or one connection that has none. Each gets a fair part of its caller's."""

    def __init__(self, caller: Caller) -> None:
        self.account = Account(int(caller.account.limit * LARGEST_SHARE), caller.account)
        self.spent = 0.0
        self.on_leaving: dict[object, Callable[[], None]] = {}  # each cancels work that no call waits for

    def leave(self) -> None:
        while self.on_leaving:
            self.on_leaving.popitem()[1]()


@dataclass(slots=True)
class Origin:
    """Where one call came from."""

    caller: Caller
    client: Client
    session: str = ""
    deadline: float = math.inf  # the transport's, on time.monotonic
    peer: str = ""  # the connection's far end as gRPC writes it, if the call has no session

    def deadline_after(self, remaining_ns: int) -> float:
        return min(self.deadline, time.monotonic() + seconds(remaining_ns, "the deadline"))


def seconds(duration_ns: int, what: str) -> float:
    """A HAL duration, of which -1 is endless."""
    if duration_ns < -1:
        raise invalid(f"{what} must be -1 or more nanoseconds, got {duration_ns}")
    return math.inf if duration_ns == -1 else duration_ns / 1e9


def expired_on_arrival() -> HalError:
    return HalError(ErrorStatus.MISSED_DEADLINE_PERSISTENT, "the deadline had passed on arrival")
