"""Fences: pending, then signalled or failed for good. Waiting for one holds no thread."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from nnhal.hal import ErrorStatus, ExecutionInfo, ExecutionResult, HalError
from nnhal.hal.errors import require
from nnhal.server.device.registry import HalObject
from nnhal.server.device.timers import call_at, within


class Fence(HalObject):
    def __init__(self) -> None:
        self.outcome: ExecutionResult | HalError | None = None
        self.info: ExecutionInfo | None = None  # of the execution that settled it
        self._callbacks: list[Callable[[Fence], None]] = []

    @property
    def error(self) -> HalError | None:
        return self.outcome if isinstance(self.outcome, HalError) else None

    def settle(self, outcome: ExecutionResult | HalError | None = None) -> None:
        if self.outcome is None:
            self.outcome = outcome or ExecutionResult(output_sufficient_size=True, output_shapes=[])
            callbacks, self._callbacks = self._callbacks, []
            for callback in callbacks:
                self.when_settled(callback)

    def when_settled(self, callback: Callable[["Fence"], None]) -> None:
        """The callback runs in a later turn of the loop, so that long chains do not recurse."""
        if self.outcome is None:
            self._callbacks.append(callback)
        else:
            asyncio.get_running_loop().call_soon(callback, self)

    async def wait(self, deadline: float) -> ExecutionResult:
        if self.outcome is None:
            settled = asyncio.Event()
            self.when_settled(lambda _: settled.set())
            async with within(deadline, "waiting for the fence"):
                await settled.wait()
        if isinstance(self.outcome, ExecutionResult):
            return self.outcome
        assert self.outcome
        raise self.outcome.copy()

    def execution_info(self) -> ExecutionInfo:
        if self.info is None:
            raise HalError(ErrorStatus.GENERAL_FAILURE, "no execution has ended behind this fence yet")
        return self.info


class ClientFence(Fence):
    """A fence that its client settles. It fails when abandoned or overdue, so no wait is endless."""

    def __init__(self, deadline: float) -> None:
        super().__init__()
        assert deadline < math.inf
        self._activated = False
        message = f"the fence was not activated within {max(deadline - time.monotonic(), 0):.3g} s"
        self._timer = call_at(deadline, self.settle, HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, message))

    def activate(self, *, failure: str | None = None, after: Fence | None = None) -> None:
        require(not self._activated, "the fence has been activated already")
        if error := self.error:
            raise error.copy()
        self._activated = True
        if after:
            after.when_settled(lambda other: self.settle(other.error))
        elif failure is None:
            self.settle()
        else:
            self.settle(
                HalError(ErrorStatus.GENERAL_FAILURE, f"its client failed the fence: {failure[:1000]}")
            )

    def settle(self, outcome: ExecutionResult | HalError | None = None) -> None:
        self._timer.cancel()
        super().settle(outcome)

    def released(self) -> None:
        if not self._activated:
            self.settle(HalError(ErrorStatus.GENERAL_FAILURE, "the fence was abandoned while pending"))


def when_all(fences: Sequence[Fence], callback: Callable[[HalError | None], None]) -> None:
    """Calls back once: when every fence is signalled, or as soon as one fails."""
    pending = {id(fence): fence for fence in fences if fence.outcome is None}
    remaining = len(pending)

    def count(fence: Fence) -> None:
        nonlocal remaining
        if remaining:
            remaining = 0 if fence.error else remaining - 1
            if not remaining:
                callback(fence.error)

    if not pending:
        callback(None)
    for fence in pending.values():
        fence.when_settled(count)
