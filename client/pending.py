"""One call on a burst, from its submission to its reply."""

import math
from typing import TYPE_CHECKING, Any

from nnhal.client.arguments import Captured
from nnhal.client.promise import Promise, missed
from nnhal.client.runtime import F, Flavoured, Runtime, operation
from nnhal.hal import ErrorStatus, HalError, Timing
from nnhal.hal.tensor import Array

if TYPE_CHECKING:
    from nnhal.client.burst_pump import BurstPump


class Pending(Promise[Any], Flavoured[F]):
    """What `Burst.submit` returns. `when_done` and `outcome` serve those who do not want to wait."""

    id = 0  # 0 until it is sent
    resent = False
    raw = False  # whether the outcome is the ExecutionResult itself
    release: int | None = None  # the memory identifier, if the call is releaseMemoryResource
    timing = Timing()  # set on a burst that measures timing

    def __init__(self, pump: "BurstPump", captured: Captured, deadline: float = math.inf) -> None:
        self._outcomes = []
        self._callbacks = []
        self.pump = pump
        self.captured = captured
        self.nbytes = len(captured.fields)
        self.deadline = deadline

    @property
    def _runtime(self) -> Runtime:  # type: ignore[override]
        return self.pump.runtime

    @operation
    async def result(self) -> list[Array]:
        """Waits for the outputs, until the execution's deadline at most."""
        return await self._result()  # type: ignore[no-any-return]

    def cancel(self) -> None:
        self.pump.withdraw(self, HalError(ErrorStatus.GENERAL_FAILURE, "the execution was cancelled"))

    async def _result(self) -> Any:
        if not self._outcomes:
            await self._wait()
        return self.unwrap()

    async def _wait(self) -> None:
        try:
            if not await self.settled(self.pump.runtime, self.deadline):
                self.pump.withdraw(self, missed("before the reply came"))
        except BaseException:  # the task was cancelled, or the thread interrupted
            self.cancel()
            raise
