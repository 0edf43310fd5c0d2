"""IPreparedModel: one caller's handle to a loaded model, and the ways to execute it."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence

from nnhal.hal import (
    ErrorStatus,
    ExecutionConfig,
    ExecutionInfo,
    ExecutionPreference,
    ExecutionResult,
    HalError,
    PrepareModelConfig,
    Priority,
)
from nnhal.hal.errors import invalid
from nnhal.hal.tensor import Array
from nnhal.server.device.caller import Caller, seconds
from nnhal.server.device.config import check_execution_config
from nnhal.server.device.fence import Fence, when_all
from nnhal.server.device.form import Form
from nnhal.server.device.job import Job
from nnhal.server.device.loaded_model import LoadedModel
from nnhal.server.device.registry import HalObject
from nnhal.server.device.request import BoundRequest
from nnhal.server.device.scheduler import Scheduler, cancelled
from nnhal.server.device.series import Series

_serials = itertools.count()


class PreparedModel(HalObject):
    def __init__(
        self, loaded: LoadedModel, caller: Caller, config: PrepareModelConfig, scheduler: Scheduler
    ) -> None:
        self.loaded = loaded
        self.caller = caller
        self.priority = Priority(config.priority)
        self.preference = ExecutionPreference(config.preference)
        stacks = config.max_batch > 1 and not loaded.program.batching_obstacle
        self.max_batch = config.max_batch if stacks else 0
        self.serial = next(_serials)
        self.scheduler = scheduler
        # Where this model's jobs go.
        self.lane = Series(scheduler) if self.preference == ExecutionPreference.LOW_POWER else scheduler

    def job(
        self,
        inputs: Sequence[Array | None],
        config: ExecutionConfig,
        deadline: float,
        on_done: Callable[[Job], None],
    ) -> Job:
        check_execution_config(config)
        job = Job(self, self._form_of(inputs), inputs, time.monotonic(), deadline, on_done)
        job.measured = config.measure_timing
        if config.loop_timeout_duration_ns != -1:
            job.loop_timeout = config.loop_timeout_duration_ns / 1e9
        return job

    async def run(
        self,
        inputs: Sequence[Array | None],
        config: ExecutionConfig,
        deadline: float,
        lane: Scheduler | Series | None = None,
    ) -> Job:
        """The finished job, failed or not. Cancelling the wait cancels the job."""
        ended = asyncio.Event()
        job = self.job(inputs, config, deadline, lambda _: ended.set())
        (lane or self.lane).submit([job])
        try:
            await ended.wait()
        except asyncio.CancelledError:
            self.scheduler.abort(job, cancelled())
            raise
        return job

    async def execute(
        self,
        request: BoundRequest,
        config: ExecutionConfig,
        deadline: float,
        lane: Scheduler | Series | None = None,
    ) -> ExecutionResult:
        try:
            outcome = request.deliver(await self.run(request.read_inputs(), config, deadline, lane))
        except asyncio.CancelledError:
            request.invalidate_outputs()
            raise
        if isinstance(outcome, HalError):
            raise outcome.copy()
        return outcome

    def execute_fenced(
        self,
        request: BoundRequest,
        config: ExecutionConfig,
        deadline: float,
        wait_for: Sequence[Fence],
        duration_ns: int,
        fence: Fence,
    ) -> None:
        """Validates now, runs once `wait_for` is signalled, and then settles `fence`."""
        duration = seconds(duration_ns, "the duration")
        request.require_known_outputs()
        for earlier in wait_for:
            if earlier.error:
                request.invalidate_outputs()  # as they would be had it failed a moment later
                raise invalid(f"a fence of wait_for has already failed: {earlier.error.message}")
        unblocked = 0.0

        def start(error: HalError | None) -> None:
            nonlocal unblocked
            if job.done:
                return
            unblocked = time.monotonic()
            try:
                if error:
                    raise HalError(
                        ErrorStatus.GENERAL_FAILURE, f"a fence of wait_for failed: {error.message[:1000]}"
                    )
                job.inputs = request.read_inputs()
                job.form = self._form_of(job.inputs)
            except HalError as failure:
                self.scheduler.abort(job, failure.copy())
            else:
                self.scheduler.set_deadline(job, min(deadline, unblocked + duration))
                self.lane.start(job)

        def finish(job: Job) -> None:
            outcome = request.deliver(job)
            if isinstance(outcome, HalError):
                fence.info = ExecutionInfo(status=outcome.status)
            else:
                fence.info = ExecutionInfo(
                    status=ErrorStatus.NONE, timing_launched=job.timing(), timing_fenced=job.timing(unblocked)
                )
            nbytes = 0 if isinstance(outcome, HalError) else sum(map(len, outcome.outputs))
            fence.lease = self.caller.account.charge(nbytes)
            fence.settle(outcome)

        job = self.job([None] * len(self.loaded.program.inputs), config, deadline, finish)
        fence.lease = self.caller.account.reserve(request.held_bytes, "queueing the execution")
        if self.scheduler.admit([job]):
            when_all(wait_for, start)

    def _form_of(self, inputs: Sequence[Array | None]) -> Form:
        return self.loaded.form(tuple([None if array is None else array.shape for array in inputs]))
