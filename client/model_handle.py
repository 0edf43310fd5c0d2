"""A prepared model's handle, which is renewed on whichever link is current."""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nnhal.client.connection import Connection, is_loss
from nnhal.client.link import Link
from nnhal.client.preparation import Recipe
from nnhal.client.promise import Renewable, unavailable
from nnhal.client.remote import Holding
from nnhal.hal import HalError
from nnhal.hal.errors import NotFoundError, invalid

T = TypeVar("T")

_MOST_ATTEMPTS = 8


class ModelHandle:
    def __init__(self, connection: Connection, recipe: Recipe, first: Holding) -> None:
        self.connection = connection
        self.runtime = connection.runtime
        self._released = False

        async def prepare_again(link: Link) -> Holding:
            try:
                return Holding(link, (await recipe(link, math.inf))[0].prepared_model)
            except NotFoundError as error:
                raise unavailable(f"the model cannot be prepared again: {error.message}") from None

        self._holding = Renewable(
            self.runtime,
            first,
            lambda held: held.link.usable,
            lambda: connection.persistently(prepare_again, math.inf),
        )

    @property
    def latest(self) -> Holding:
        return self._holding.value

    async def current(self, deadline: float) -> Holding:
        if self._released:
            raise invalid("the prepared model has been released")
        return await self._holding.get(deadline)

    async def use(self, attempt: Callable[[Holding], Awaitable[T]], deadline: float, *, portable: bool) -> T:
        """What is `portable` needs only the model. If the server is lost under it, it is sent once more."""
        resent = False
        for _ in range(_MOST_ATTEMPTS):
            held = await self.current(deadline)
            try:
                return await attempt(held)
            except HalError as error:
                never_ran = isinstance(error, NotFoundError)  # its session ended as it was sent
                if not portable or self._released or not (never_ran or (is_loss(error) and not resent)):
                    raise
                resent |= not never_ran
            held.link.retire()
        raise unavailable("the server keeps losing the prepared model")

    async def release(self) -> None:
        self._released = True
        await self.latest.release()
