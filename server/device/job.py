"""One execution on its way through the scheduler."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nnhal.hal import ErrorStatus, HalError, Timing
from nnhal.hal.tensor import Array
from nnhal.server.device.form import Form
from nnhal.server.kernels.contract import Instance, Run

if TYPE_CHECKING:
    from nnhal.server.device.prepared_model import PreparedModel


class Job(Run):
    """`on_done` is called exactly once, on the event loop, with either `error` or `outputs` set."""

    outputs: Sequence[Array] = ()
    error: HalError | None = None
    done = False
    started = finished = 0.0
    measured = False
    # The scheduler's, for a job that has to wait.
    lease: object = None
    timer: asyncio.TimerHandle | None = None
    cost = 0.0
    admitted_output_bytes = 0

    def __init__(
        self,
        model: "PreparedModel",
        form: Form,
        inputs: Sequence[Array | None],
        received: float,
        deadline: float,
        on_done: Callable[["Job"], None],
        tag: Any = None,
    ) -> None:
        self.model = model
        self.form = form
        self.inputs = inputs
        self.received = received
        self.deadline = deadline
        self.on_done = on_done
        self.tag = tag  # the submitter's own

    def run_on(self, instance: Instance) -> HalError | None:
        try:
            self.outputs = instance(self.inputs, self)
        except HalError as error:
            return error.copy()
        except MemoryError:
            return HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, "the execution ran out of memory")
        except Exception as error:
            logging.getLogger("nnhal").exception("an execution failed")
            return HalError(ErrorStatus.GENERAL_FAILURE, f"the execution failed: {error!r}")
        return None

    def timing(self, since: float | None = None) -> Timing:
        if not self.measured or self.error:
            return Timing()
        return Timing(
            time_on_device_ns=int((self.finished - self.started) * 1e9),
            time_in_driver_ns=int((self.finished - (since or self.received)) * 1e9),
        )
