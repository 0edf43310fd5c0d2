"""Handles: which objects exist, whose they are, and when they go."""

import asyncio
import collections
import re
import secrets
import time
from dataclasses import dataclass
from typing import TypeVar

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import NotFoundError, require
from nnhal.server.device.caller import Caller, Client, Origin
from nnhal.server.device.timers import call_at
from nnhal.server.settings import Settings

_HANDLE = re.compile(r"(?P<boot>[0-9a-f]{8})-[0-9a-f]{32}")


class HalObject:
    """Whatever a handle can name. It lives on for as long as another object refers to it."""

    def released(self) -> None:
        """Called when the handle goes."""


class Session(HalObject):
    client: Client

    def __init__(self) -> None:
        self.handles: set[str] = set()

    def released(self) -> None:
        self.client.leave()


T = TypeVar("T", bound=HalObject)


@dataclass(slots=True)
class _Entry:
    target: HalObject
    caller: Caller
    session: Session | None
    last_used: float
    expiry: asyncio.TimerHandle | None = None


class Registry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._boot = secrets.token_hex(4)
        self._entries: dict[str, _Entry] = {}

    def add(self, target: HalObject, origin: Origin, handle: str = "") -> str:
        """Names the object. Only within a session may the client choose the handle."""
        caller = origin.caller
        session = self.get(Session, origin.session, caller) if origin.session else None
        if handle:
            owner, _, name = handle.partition("/")
            require(
                owner == origin.session and 0 < len(name) <= 32 and handle not in self._entries,
                "a client's own handle must be the session's, a slash and a new name of up to 32 characters",
            )
        if caller.objects >= self._settings.max_objects:
            raise HalError(
                ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT,
                f"the caller holds {caller.objects} objects, the limit (--max-objects): release some",
            )
        handle = handle or f"{self._boot}-{secrets.token_hex(16)}"
        self._entries[handle] = _Entry(target, caller, session, time.monotonic())
        caller.objects += 1
        if session:
            session.handles.add(handle)
        elif not isinstance(target, Session):
            self._expire_if_idle(handle)
        return handle

    def open_session(self, origin: Origin) -> Origin:
        """The origin of whatever is done within the new session."""
        handle = self.add(session := Session(), Origin(origin.caller, origin.client))
        session.client = origin.caller.client(handle)
        return Origin(origin.caller, session.client, handle)

    def get(self, kind: type[T], handle: str, caller: Caller) -> T:
        entry = self._entries.get(handle)
        if entry is not None and entry.caller is caller and isinstance(entry.target, kind):
            entry.last_used = time.monotonic()
            return entry.target
        if (match := _HANDLE.match(handle)) and match["boot"] != self._boot:
            raise HalError(
                ErrorStatus.DEVICE_UNAVAILABLE,
                "the handle is from another server, or an earlier run of this one",
            )
        name = "object" if kind is HalObject else kind.__name__
        raise NotFoundError(
            ErrorStatus.INVALID_ARGUMENT, f"no {name} has the handle {handle[:80]!r}: released or expired?"
        )

    def release(self, handle: str, caller: Caller) -> None:
        """Passes over a handle that is already gone, or is not the caller's."""
        entry = self._entries.get(handle)
        if entry is None or entry.caller is not caller:
            return
        del self._entries[handle]
        caller.objects -= 1
        if entry.expiry:
            entry.expiry.cancel()
        if entry.session:
            entry.session.handles.discard(handle)
        entry.target.released()
        if isinstance(entry.target, Session):
            for owned in list(entry.target.handles):
                self.release(owned, caller)

    def census(self) -> collections.Counter[str]:
        """How many handles there are of each kind."""
        return collections.Counter(type(entry.target).__name__ for entry in list(self._entries.values()))

    def _expire_if_idle(self, handle: str) -> None:
        entry = self._entries[handle]
        due = entry.last_used + self._settings.idle_timeout
        if due <= time.monotonic():
            self.release(handle, entry.caller)
        else:
            entry.expiry = call_at(due, self._expire_if_idle, handle)
