"""One execution on its way through the scheduler."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnhal.hal import ErrorStatus, ExecutionPreference, HalError, Priority, Timing
from nnhal.hal.model import Bytes
from nnhal.server.device.caller import Caller, Client
from nnhal.server.device.ledger import Lease
from nnhal.server.device.models.loaded_model import LoadedModel
from nnhal.server.device.models.shape_profile import ShapeProfile


class Terms(NamedTuple):
    """What a caller prepared. Jobs on equal terms may share a turn, whichever handle they came by."""

    model: LoadedModel
    caller: Caller
    priority: Priority
    preference: ExecutionPreference
    max_batch: int  # 0 if its jobs are not stacked


class Job:
    """`on_done` is called exactly once, with `error` or `outputs` set. Its owner then calls `release`."""

    # Defaults live on the class, so that making a job costs little.
    loop_timeout: float | None = None
    measured = False
    state: bytes | None = (
        None  # the model's, before the execution and then after it; empty is the initial one
    )

    place: memoryview | None = None  # where its outputs go, end to end, if they fit

    placed = False
    outputs: Sequence[bytes] = ()
    output_shapes: Sequence[tuple[int, ...]] = ()
    error: HalError | None = None
    done = False
    started = finished = 0.0

    window_bytes = 0  # its stream's

    # The scheduler's.
    lease: Lease | None = None  # which it shares with the jobs that it came with
    leased_bytes = 0
    timer: asyncio.TimerHandle | None = None
    cost = 0.0  # expected seconds; 0 is unknown
    attempts = 1
    stackable = True

    def __init__(
        self,
        terms: Terms,
        client: Client,
        profile: ShapeProfile,
        inputs: Sequence[Bytes],
        received: float,
        deadline: float,
        on_done: Callable[["Job"], None],
        tag: Any = None,
    ) -> None:
        self.terms = terms
        self.client = client
        self.profile = profile
        self.inputs = inputs  # an omitted one is empty
        self.received = received
        self.deadline = deadline
        self.on_done = on_done
        self.tag = tag  # the submitter's own

    def release(self) -> None:
        """Takes its inputs and outputs off the ledger."""
        if self.lease:
            self.lease.add(-self.leased_bytes)
            self.lease = None

    def timing(self, since: float | None = None) -> Timing:
        if not self.measured or self.error:
            return Timing()
        return Timing(
            time_on_device_ns=int((self.finished - self.started) * 1e9),
            time_in_driver_ns=int((self.finished - (since or self.received)) * 1e9),
        )


def cancelled() -> HalError:
    return HalError(ErrorStatus.GENERAL_FAILURE, "the caller cancelled the execution")
