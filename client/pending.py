"""One call on a burst, from its submission to its reply."""

import math
from typing import TYPE_CHECKING, Any

from nnhal.client._arguments import EncodedRequest
from nnhal.client._runtime.base import F, Flavoured, Runtime, operation
from nnhal.client._runtime.promise import Promise, missed
from nnhal.hal import ErrorStatus, HalError, Timing
from nnhal.hal.tensor import Array

if TYPE_CHECKING:
    from nnhal.client._burst.dispatcher import Dispatcher


class Pending(Promise[Any], Flavoured[F]):
    """What `Burst.submit` returns. `when_done` and `outcome` serve those who do not want to wait."""

    id = 0  # 0 until it is sent
    resent = False
    raw = False  # whether the outcome is the ExecutionResult itself
    release: int | None = None  # the memory identifier, if the call is releaseMemoryResource
    timing = Timing()  # set on a burst that measures timing

    def __init__(self, dispatcher: "Dispatcher", encoded: EncodedRequest, deadline: float = math.inf) -> None:
        self._outcomes = []
        self._callbacks = []
        self.dispatcher = dispatcher
        self.encoded = encoded
        self.nbytes = len(encoded.fields)
        self.deadline = deadline

    @property
    def _runtime(self) -> Runtime:  # type: ignore[override]
        return self.dispatcher.runtime

    @operation
    async def result(self) -> list[Array]:
        """Waits for the outputs, until the execution's deadline at most."""
        return await self._result()  # type: ignore[no-any-return]

    def cancel(self) -> None:
        self.dispatcher.withdraw(self, HalError(ErrorStatus.GENERAL_FAILURE, "the execution was cancelled"))

    async def _result(self) -> Any:
        if not self._outcomes:
            await self._wait()
        return self.unwrap()

    async def _wait(self) -> None:
        try:
            if not await self.settled(self.dispatcher.runtime, self.deadline):
                self.dispatcher.withdraw(self, missed("before the reply came"))
        except BaseException:  # the task was cancelled, or the thread interrupted
            self.cancel()
            raise
