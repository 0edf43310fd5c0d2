"""Waiting, for threads and tasks alike. Lists stand in for locks: `append` and `pop` are atomic."""

import logging
import math
import threading
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from nnhal.client._runtime import fork
from nnhal.client._runtime.base import Coro, Runtime, Waiter
from nnhal.client._runtime.deadlines import time_left
from nnhal.client._runtime.errors import missed, unavailable
from nnhal.hal import HalError

T = TypeVar("T")


class Promise(Generic[T]):
    """A value or an error, yet to come. The first to arrive counts."""

    __slots__ = ("_callbacks", "_outcomes")

    def __init__(self) -> None:
        self._outcomes: list[T | HalError] = []
        self._callbacks: list[Callable[[Any], None]] = []

    @property
    def done(self) -> bool:
        return bool(self._outcomes)

    @property
    def outcome(self) -> T | HalError:
        """The value or the error, once it is done."""
        return self._outcomes[0]

    def settle(self, outcome: T | HalError) -> None:
        self._outcomes.append(outcome)
        if self._callbacks:
            self._call_back()

    def when_done(self, callback: Callable[[Self], None]) -> None:
        """The callback runs on the client's own thread or task, so it must be brief."""
        self._callbacks.append(callback)
        if self._outcomes:
            self._call_back()

    async def settled(self, runtime: Runtime, deadline: float = math.inf) -> bool:
        """False if the deadline came first."""
        if not self._outcomes:
            waiter = runtime.waiter()
            self.when_done(waiter.wake)
            await waiter.wait(time_left(deadline))
        return bool(self._outcomes)

    def unwrap(self) -> T:
        if isinstance(outcome := self._outcomes[0], HalError):
            raise outcome.copy()
        return outcome

    def _abandon(self, error: HalError) -> None:
        """Fails it in a forked child, without the callbacks, which are the parent's to run."""
        self._callbacks.clear()
        self.settle(error)

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self)
            except Exception:  # a user's callback must not end the thread or task that serves other calls
                logging.getLogger("nnhal").exception("a callback failed")


class AutoResetEvent:
    """Wakes its one waiter, or ends the next wait at once. A wait clears it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._is_set = False
        self._waiters: list[Waiter] = []

    def set(self) -> None:
        self._is_set = True
        if self._waiters:
            try:
                waiter = self._waiters.pop()
            except IndexError:
                return
            waiter.wake()

    async def wait(self, timeout: float | None = None) -> None:
        self._waiters.append(waiter := self._runtime.waiter())
        if not self._is_set:
            await waiter.wait(timeout)
        self._waiters.clear()
        self._is_set = False


class Renewable(Generic[T]):
    """A value that is made again when it goes stale: once, in the background, for all who are waiting."""

    def __init__(
        self,
        runtime: Runtime,
        value: T,
        is_fresh: Callable[[T], bool],
        renew: Callable[[], Coro[T]],
    ) -> None:
        self.value = value
        self._runtime = runtime
        self._is_fresh = is_fresh
        self._renew = renew
        self._attempt: Promise[T] | None = None
        self._lock = threading.Lock()
        fork.register(self)

    def after_fork(self) -> None:
        self._attempt, self._lock = None, threading.Lock()

    async def get(self, deadline: float) -> T:
        with self._lock:
            if self._is_fresh(self.value):
                return self.value
            if (attempt := self._attempt) is None or attempt.done:
                attempt = self._attempt = Promise()
                self._runtime.spawn(self._make(attempt))
        if not await attempt.settled(self._runtime, deadline):
            raise missed("while reconnecting")
        return attempt.unwrap()

    async def _make(self, attempt: Promise[T]) -> None:
        try:
            self.value = await self._renew()
            attempt.settle(self.value)
        except HalError as error:
            attempt.settle(error.copy())
        finally:
            attempt.settle(unavailable("reconnecting was interrupted"))
