"""A prepared model's handle, which is renewed on whichever session is current."""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nnhal.client._runtime.promise import Renewable, unavailable
from nnhal.client._session.connection import Connection, is_loss
from nnhal.client._session.preparation import Recipe
from nnhal.client._session.remote import Handle
from nnhal.client._session.session import Session
from nnhal.hal import HalError
from nnhal.hal.errors import NotFoundError, invalid

T = TypeVar("T")

_MOST_ATTEMPTS = 8


class ModelHandle:
    def __init__(self, connection: Connection, recipe: Recipe, first: Handle) -> None:
        self.connection = connection
        self.runtime = connection.runtime
        self._released = False

        async def prepare_again(session: Session) -> Handle:
            try:
                return Handle(session, (await recipe(session, math.inf))[0].prepared_model)
            except NotFoundError as error:
                raise unavailable(f"the model cannot be prepared again: {error.message}") from None

        self._holding = Renewable(
            self.runtime,
            first,
            lambda held: held.session.usable,
            lambda: connection.persistently(prepare_again, math.inf),
        )

    @property
    def latest(self) -> Handle:
        return self._holding.value

    async def current(self, deadline: float) -> Handle:
        if self._released:
            raise invalid("the prepared model has been released")
        return await self._holding.get(deadline)

    async def use(self, attempt: Callable[[Handle], Awaitable[T]], deadline: float, *, resendable: bool) -> T:
        """What is `resendable` needs only the model. If the server is lost under it, it is sent once more."""
        resent = False
        for _ in range(_MOST_ATTEMPTS):
            held = await self.current(deadline)
            try:
                return await attempt(held)
            except HalError as error:
                never_ran = isinstance(error, NotFoundError)  # its session ended as it was sent
                if not resendable or self._released or not (never_ran or (is_loss(error) and not resent)):
                    raise
                resent |= not never_ran
            held.session.retire()
        raise unavailable("the server keeps losing the prepared model")

    async def release(self) -> None:
        self._released = True
        await self.latest.release()
