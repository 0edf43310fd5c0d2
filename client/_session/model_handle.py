"""A prepared model's handle, which is renewed in each new session."""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nnhal.client._runtime.errors import object_lost, unavailable
from nnhal.client._runtime.promise import Renewable
from nnhal.client._session.connection import Connection, RetryPolicy
from nnhal.client._session.objects import Handle
from nnhal.client._session.session import Session
from nnhal.client._session.sources import ModelSource, Prepared
from nnhal.hal import HalError
from nnhal.hal.errors import NotFoundError, invalid

T = TypeVar("T")


class ModelHandle:
    def __init__(self, connection: Connection, source: ModelSource, first: Prepared) -> None:
        self.connection = connection
        self.runtime = connection.runtime
        self._released = False
        # Nothing that renews the handle refers to `self`, so dropping a model releases it at once.
        renewal = _Renewal(connection, source, first)
        self._handle = Renewable(
            self.runtime, first.handle, lambda handle: handle.session.usable, renewal.run
        )
        if not source.renewable:
            first.handle.session.pins.add(self)

    @property
    def latest(self) -> Handle:
        return self._handle.value

    async def current(self, deadline: float) -> Handle:
        if self._released:
            raise invalid("the prepared model has been released")
        return await self._handle.get(deadline)

    async def use(self, attempt: Callable[[Handle], Awaitable[T]], deadline: float, *, resendable: bool) -> T:
        """An attempt is `resendable` if it needs nothing on the server but the model."""
        retry = RetryPolicy()
        while True:
            handle = await self.current(deadline)
            try:
                return await attempt(handle)
            except HalError as error:
                if not resendable or self._released:
                    raise
                # The model is all that the attempt names, so it is unknown only if its session has ended.
                if not retry.allows(handle.session, error, session_gone=isinstance(error, NotFoundError)):
                    raise

    async def release(self) -> None:
        self._released = True
        self.latest.session.pins.discard(self)
        await self.latest.release()


class _Renewal:
    """Prepares a model again, and makes sure that it is the model which its callers know."""

    def __init__(self, connection: Connection, source: ModelSource, first: Prepared) -> None:
        self._connection = connection
        self._source = source
        self._first_reply = first.reply

    async def run(self) -> Handle:
        if not self._source.renewable:
            raise object_lost("the model was lost with the server memory that held its constants")
        again = await self._connection.use(self._prepare)
        if change := self._source.change(self._first_reply, again.reply):
            await again.handle.release()
            raise object_lost(change)
        return again.handle

    async def _prepare(self, session: Session) -> Prepared:
        try:
            return await self._source.prepare(session, math.inf)
        except NotFoundError as error:
            if not session.usable:
                raise unavailable(error.message) from None
            raise object_lost(f"the model cannot be prepared again: {error.message}") from None
