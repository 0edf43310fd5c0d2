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
        """What is `portable` needs only the model, and is tried once more if the server loses that."""
        held = await self.current(deadline)
        try:
            return await attempt(held)
        except HalError as error:
            if not (portable and (is_loss(error) or isinstance(error, NotFoundError))) or self._released:
                raise
        held.link.retire()
        return await attempt(await self.current(deadline))

    async def release(self) -> None:
        self._released = True
        await self.latest.release()
