"""The calls of a burst that have yet to be sent."""

import collections
import threading

from nnhal.client._burst.call import BurstCall
from nnhal.client._burst.shedding import LoadShedder
from nnhal.hal import ErrorStatus, HalError


class CallQueue:
    """Shared by the callers, who append to `unsent`, and the stream, which takes from it."""

    def __init__(self, *, stateful: bool) -> None:
        self.stateful = stateful
        self.lock = threading.Lock()
        self.unsent: collections.deque[BurstCall] = collections.deque()
        self.closing = False
        self.refusal: HalError | None = None  # why it takes no more calls
        self.shedder = LoadShedder()

    def fail(self, call: BurstCall | None, error: HalError) -> None:
        """Fails a call, or notes one that could not be made. On a stateful burst, no later call may run."""
        later: list[BurstCall] = []
        if error.status == ErrorStatus.MISSED_DEADLINE_TRANSIENT:
            self.shedder.note_miss()
        if self.stateful:
            lost = error.status == ErrorStatus.DEVICE_UNAVAILABLE
            status = error.status if lost else ErrorStatus.GENERAL_FAILURE
            ended = HalError(status, f"the stateful burst ended when an execution failed ({error})")
            with self.lock:
                self.refusal = self.refusal or ended
                while call and self.unsent and call not in later[-1:]:
                    later.append(self.unsent.pop())
        if call:
            call.settle(error)
        for other in reversed(later):
            other.settle(ended)

    def drop_finished(self) -> None:
        """Frees the oldest calls that ended unsent. A stalled stream would let them pile up."""
        with self.lock:
            while self.unsent and self.unsent[0].done:
                self.unsent.popleft()
