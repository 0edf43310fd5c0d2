"""One call on a burst, from its submission to its reply."""

import math
from typing import Any, Protocol

from nnhal.client._encoding.requests import EncodedRequest
from nnhal.client._runtime.base import Runtime
from nnhal.client._runtime.errors import missed
from nnhal.client._runtime.promise import Promise
from nnhal.hal import ErrorStatus, HalError, Timing


class Carrier(Protocol):
    """What a call needs of its burst."""

    runtime: Runtime

    def withdraw(self, call: "BurstCall", error: HalError) -> None: ...


class BurstCall(Promise[Any]):
    """Its outcome is a list of arrays, or the ExecutionResult itself if it is `raw`."""

    id = 0  # 0 until it is sent
    resent = False
    raw = False
    release: int | None = None  # the memory identifier, if the call is releaseMemoryResource
    timing = Timing()  # set on a burst that measures timing

    def __init__(self, carrier: Carrier, request: EncodedRequest, deadline: float = math.inf) -> None:
        self._outcomes = []
        self._callbacks = []
        self._carrier = carrier
        self.request = request
        self.nbytes = request.nbytes if request.shared else len(request.fields)
        self.deadline = deadline

    def cancel(self) -> None:
        self._carrier.withdraw(self, HalError(ErrorStatus.GENERAL_FAILURE, "the execution was cancelled"))

    def _expire(self) -> None:
        self._carrier.withdraw(self, missed("before the reply came"))

    async def _result(self) -> Any:
        if not self._outcomes:
            await self._wait()
        return self.unwrap()

    async def _wait(self) -> None:
        try:
            if not await self.settled(self._carrier.runtime, self.deadline):
                self._expire()
        except BaseException:  # the task was cancelled, or the thread interrupted
            self.cancel()
            raise
