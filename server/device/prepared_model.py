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
from nnhal.hal.model import Bytes
from nnhal.server.device.buffer import Ports
from nnhal.server.device.caller import Caller, Client, seconds
from nnhal.server.device.config import check_execution_config
from nnhal.server.device.fence import Fence, when_all
from nnhal.server.device.models.loaded_model import LoadedModel
from nnhal.server.device.models.shape_profile import ShapeProfile
from nnhal.server.device.registry import HalObject
from nnhal.server.device.request import BoundRequest
from nnhal.server.device.scheduling.job import Job, Terms, cancelled
from nnhal.server.device.scheduling.scheduler import Scheduler
from nnhal.server.device.scheduling.serial_queue import SerialQueue

_serials = itertools.count()


class PreparedModel(HalObject):
    def __init__(
        self, loaded: LoadedModel, caller: Caller, config: PrepareModelConfig, scheduler: Scheduler
    ) -> None:
        self.loaded = loaded
        self.info = loaded.info
        self.caller = caller
        preference = ExecutionPreference(config.preference)
        max_batch = config.max_batch if config.max_batch > 1 and not self.info.batching_obstacle else 0
        self.terms = Terms(loaded, caller, Priority(config.priority), preference, max_batch)
        self.ports = Ports(next(_serials), self.info.inputs, self.info.declared_outputs)
        self.scheduler = scheduler
        # Where this model's jobs go.
        self.queue = SerialQueue(scheduler) if preference == ExecutionPreference.LOW_POWER else scheduler

    def job(
        self,
        client: Client,
        profile: ShapeProfile,
        inputs: Sequence[Bytes],
        config: ExecutionConfig,
        deadline: float,
        on_done: Callable[[Job], None] = lambda _: None,
    ) -> Job:
        check_execution_config(config)
        job = Job(self.terms, client, profile, inputs, time.monotonic(), deadline, on_done)
        job.measured = config.measure_timing
        if config.loop_timeout_duration_ns != -1:
            job.loop_timeout = config.loop_timeout_duration_ns / 1e9
        return job

    def read(self, request: BoundRequest) -> tuple[ShapeProfile, Sequence[Bytes]]:
        shapes, inputs = request.read_inputs()
        return self.loaded.profile(shapes), inputs

    async def run(self, job: Job, queue: Scheduler | SerialQueue | None = None) -> None:
        """Returns when the job is done, failed or not. Cancelling the wait cancels the job."""
        ended = asyncio.Event()
        job.on_done = lambda _: ended.set()
        (queue or self.queue).submit([job])
        try:
            await ended.wait()
        finally:
            if not job.done:
                self.scheduler.abort(job, cancelled())
            job.release()

    async def execute(
        self,
        client: Client,
        request: BoundRequest,
        config: ExecutionConfig,
        deadline: float,
        queue: Scheduler | SerialQueue | None = None,
    ) -> ExecutionResult:
        try:
            await self.run(job := self.job(client, *self.read(request), config, deadline), queue)
        except asyncio.CancelledError:
            request.invalidate_outputs()
            raise
        if isinstance(outcome := request.deliver(job), HalError):
            raise outcome.copy()
        return outcome

    def execute_fenced(
        self,
        client: Client,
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
                job.profile, job.inputs = self.read(request)
                job.profile.check_limits()
                client.account.check_size(job.profile.input_bytes, "the execution")
            except HalError as failure:
                self.scheduler.abort(job, failure.copy())
            else:
                self.scheduler.set_deadline(job, min(deadline, unblocked + duration))
                self.queue.start([job])

        def finish(job: Job) -> None:
            outcome = request.deliver(job)
            job.release()
            client.on_leaving.pop(fence, None)
            if isinstance(outcome, HalError):
                fence.info = ExecutionInfo(status=outcome.status)
                lease.release()
            else:
                fence.info = ExecutionInfo(
                    status=ErrorStatus.NONE, timing_launched=job.timing(), timing_fenced=job.timing(unblocked)
                )
                lease.add(sum(map(len, outcome.outputs)) - lease.nbytes)
            fence.settle(outcome)

        unread = self.loaded.profile((None,) * len(self.info.inputs))
        job = self.job(client, unread, (), config, deadline, finish)
        lease = client.account.reserve(request.held_bytes, "queueing the execution").release_with(fence)
        client.on_leaving[fence] = lambda: self.scheduler.abort(job, cancelled())
        if self.scheduler.admit([job]):
            when_all(wait_for, start)
