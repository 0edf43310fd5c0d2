"""Admits jobs, runs the quickest on the event loop, queues the rest, and answers each exactly once."""

import asyncio
import math
import time
from collections.abc import Sequence

from nnhal.hal import ErrorStatus, HalError
from nnhal.server.device.caller import expired_on_arrival
from nnhal.server.device.job import Job
from nnhal.server.device.ledger import REPLY_COPIES
from nnhal.server.device.timers import call_at
from nnhal.server.device.workers import Outcomes, Workers

# How long the event loop may run models before it must look at its sockets again.
_INLINE_SECONDS = 500e-6
# A tiny job would spend longer waiting for the GIL on a worker than running, so a frame of them may overrun.
_TINY_SECONDS, _TINY_OVERRUN = 50e-6, 1.5e-3
# The most that a job may take on one thread, if it is to run on the loop with all of them.
_WIDE_INLINE_SECONDS = 2.5e-3
# A job is refused if the queue would use up more of its time than this, since the reply has to travel too.
_USABLE_SHARE = 0.85
_JOB_BYTES = 1024
_LARGE_OUTPUT_BYTES = 16 * 1024


class Scheduler:
    """Every method is for the event loop's thread, and the jobs of one call share a model and a form."""

    def __init__(self, threads: int, max_queued: int) -> None:
        self.workers = Workers(threads, self._report)
        self.waiting = 0  # admitted and not yet answered
        self._max_queued = max_queued
        self._loop = asyncio.get_running_loop()
        self._inline_until = 0.0

    def submit(self, jobs: Sequence[Job]) -> None:
        form = jobs[0].form
        # Several longer jobs are worth a hop between them, and leave the loop free to read the next.
        if form.quick and (len(jobs) == 1 or form.fastest < _TINY_SECONDS):
            jobs = jobs[self._run_inline(jobs) :]
        elif len(jobs) == 1 and self._has_device_to_itself(jobs[0]):
            jobs = jobs[self._run_inline(jobs, wide=True) :]
        if jobs:
            self._enqueue(self.admit(jobs))

    def admit(self, jobs: Sequence[Job]) -> list[Job]:
        """Counts jobs that must wait against their caller's limits, and starts their timers.

        Returns those that were not refused. Each is then passed to `start`, or to `abort`.
        """
        model, now = jobs[0].model, time.monotonic()
        caller = model.caller
        nbytes = sum(array.nbytes for job in jobs for array in job.inputs if array is not None)
        nbytes += len(jobs) * (jobs[0].form.output_bytes + _JOB_BYTES)
        try:
            lease = caller.account.reserve(nbytes, "queueing the execution")
        except HalError as error:
            if len(jobs) > 1:
                return [admitted for job in jobs for admitted in self.admit([job])]
            self._finish(jobs[0], error.copy())
            return []
        admitted = []
        for job in jobs:
            if job.deadline <= now:
                self._finish(job, expired_on_arrival() if job.deadline <= job.received else _late(job))
            elif caller.executions >= self._max_queued:
                message = f"the caller has {caller.executions} executions waiting, the limit (--max-queued)"
                self._finish(job, HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message))
            else:
                job.lease, job.admitted_output_bytes = lease, job.form.output_bytes
                caller.executions += 1
                self.waiting += 1
                self.set_deadline(job, job.deadline)
                admitted.append(job)
        return admitted

    def set_deadline(self, job: Job, deadline: float) -> None:
        if job.timer:
            job.timer.cancel()
        job.deadline = deadline
        if deadline < math.inf:
            job.timer = call_at(deadline, self._expire, job)

    def start(self, job: Job) -> None:
        if not (job.form.quick and self._run_inline([job])):
            self._enqueue([job])

    def abort(self, job: Job, error: HalError) -> None:
        """Answers now. A queued job never runs; a running one keeps its instance until it ends."""
        if not job.done:
            job.aborted = True
            self.workers.withdraw(job)
            if interrupt := job.interrupt:
                interrupt()
            self._finish(job, error)

    def _has_device_to_itself(self, job: Job) -> bool:
        """Its threads will take every processor, so the loop could do little meanwhile anyway."""
        workers = self.workers
        return (
            job.model.loaded.program.steady
            and job.form.seconds < _WIDE_INLINE_SECONDS
            and not (self.waiting or workers.busy or workers.has_company())
            and workers.is_alone(job)
            and job.received < workers.uncontended_until
        )

    def _run_inline(self, jobs: Sequence[Job], *, wide: bool = False) -> int:
        """Runs jobs while this turn of the loop has time for them, and says how many that was."""
        loaded = jobs[0].model.loaded
        pool = loaded.wide if wide else loaded.idle
        try:
            instance = pool.pop()
        except IndexError:
            return 0
        start = now = time.monotonic()
        if not self._inline_until:
            self._inline_until = now + _INLINE_SECONDS
            self._loop.call_soon(self._end_turn)
        until = self._inline_until + (_TINY_OVERRUN if jobs[0].form.fastest < _TINY_SECONDS else 0.0)
        errors = []
        for job in jobs:
            if now > until or now >= job.deadline:
                break
            job.started = now
            errors.append(job.run_on(instance))
            job.finished = now = time.monotonic()
        pool.append(instance)
        if errors and not wide and not any(errors):
            jobs[0].form.observe((now - start) / len(errors), jobs[0].outputs)
        for job, error in zip(jobs, errors):  # noqa: B905
            self._finish(job, error)
        return len(errors)

    def _end_turn(self) -> None:
        self._inline_until = 0.0

    def _enqueue(self, jobs: Sequence[Job]) -> None:
        if not jobs:
            return
        workers, now = self.workers, time.monotonic()
        # Only a steady model's past says how long its next execution will take.
        cost = jobs[0].form.seconds if jobs[0].model.loaded.program.steady else 0.0
        ahead = workers.seconds_ahead_of(jobs[0])
        queued, hopeless = [], []
        for job in jobs:
            if ahead > cost and ahead + cost > (job.deadline - now) * _USABLE_SHARE:
                hopeless.append(job)
            else:
                job.cost = cost
                ahead += cost / workers.count
                queued.append(job)
        workers.push(queued)
        for job in hopeless:
            message = f"the deadline cannot be met behind {ahead * 1e3:.1f} ms of queued work"
            self._finish(job, HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, message))

    def _expire(self, job: Job) -> None:
        self.abort(job, _late(job))

    def _report(self, outcomes: Outcomes) -> None:
        for job, error in outcomes:
            if not job.done:
                self._finish(job, error or _claim_outputs(job))

    def _finish(self, job: Job, error: HalError | None) -> None:
        job.done = True
        if job.lease:
            job.model.caller.executions -= 1
            self.waiting -= 1
            if job.timer:
                job.timer.cancel()
                job.timer = None
        statistics = job.model.loaded.statistics
        if error or job.finished > job.deadline:
            job.error = error = error or _late(job)
            statistics.failures[error.status] += 1
        else:
            statistics.succeeded(job.received, job.started, job.finished)
        job.on_done(job)


def _claim_outputs(job: Job) -> HalError | None:
    """Outputs of open shape were admitted on a guess, and large ones are copied on their way out."""
    if (nbytes := sum([array.nbytes for array in job.outputs])) > _LARGE_OUTPUT_BYTES:
        account = job.model.caller.account
        try:
            account.reserve(REPLY_COPIES * nbytes, "delivering the outputs")
            if nbytes > job.admitted_output_bytes:
                job.lease = job.lease, account.reserve(nbytes - job.admitted_output_bytes, "the outputs")
        except HalError as error:
            job.outputs = ()
            return error.copy()
    return None


def _late(job: Job) -> HalError:
    stage = "during the execution" if job.started else "before the execution could start"
    return HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, f"the deadline passed {stage}")


def cancelled() -> HalError:
    return HalError(ErrorStatus.GENERAL_FAILURE, "the caller cancelled the execution")
