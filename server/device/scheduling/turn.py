"""Some jobs on one worker, from when they are sent until each is answered or queued again."""

import math
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.enums import DEFAULT_LOOP_TIMEOUT_DURATION_NS
from nnhal.server.device.ledger import REPLY_COPIES
from nnhal.server.device.pool.loaders import ATTEMPTS
from nnhal.server.device.pool.worker import Loss, Worker
from nnhal.server.device.scheduling import stacking
from nnhal.server.device.scheduling.job import Job, cancelled
from nnhal.server.device.scheduling.policy import Flow, Running
from nnhal.server.engine.messages import TURN_LIMIT_SECONDS, Report, Result

_DEFAULT_LOOP_TIMEOUT = DEFAULT_LOOP_TIMEOUT_DURATION_NS / 1e9
_OVERDUE_SECONDS = TURN_LIMIT_SECONDS + 0.005
_LARGE_OUTPUT_BYTES = 16 * 1024
# An execution that nobody waits for gets a moment to end, and longer if killing it would waste a compile.
_SHORTEST_GRACE_SECONDS, _LONGEST_GRACE_SECONDS = 0.02, 1.0

Answers = list[tuple[Job, HalError | None]]


class Dispatcher(Protocol):
    def requeue(self, jobs: Sequence[Job]) -> None: ...
    def crashed(self, job: Job, error: HalError) -> None: ...
    def turn_ended(self, turn: "Turn", answers: Answers) -> None: ...


class Turn:
    def __init__(self, jobs: list[Job], worker: Worker, threads: int, dispatcher: Dispatcher) -> None:
        first = jobs[0]
        self.worker = worker
        self.threads = threads
        self._jobs = jobs
        self._dispatcher = dispatcher
        self._stack = stacking.stack(jobs) if first.terms.max_batch and len(jobs) > 1 else None
        self._kept = range(len(jobs))  # the others have gone back to the queue
        self._sent = time.monotonic()
        self._unwanted_since = math.inf
        self._charged = 0.0
        self._bills = [0.0] * len(jobs)  # each job's part of that, if they are of several clients
        expected = sum([job.profile.seconds for job in jobs])
        self.running = Running(Flow(first.terms.caller, first.client, first.terms), expected)
        self._charge(expected)

    def send(self, poll_seconds: float) -> None:
        """The worker may then stay awake for that long."""
        write = self.worker.write
        orders = [
            (
                job.profile.shapes,
                write(job.inputs),
                job.deadline,
                _DEFAULT_LOOP_TIMEOUT if job.loop_timeout is None else job.loop_timeout,
                job.state,
            )
            for job in ([self._stack] if self._stack else self._jobs)
        ]
        self.worker.run(self._jobs[0].terms.model.resident.key, orders, self, poll_seconds)

    def has_begun(self, job: Job) -> bool:
        progress = self.worker.progress
        return (
            bool(progress.turn_started) and job in self._jobs[: None if self._stack else progress.order + 1]
        )

    def watch(self, now: float, execution_timeout: float) -> None:
        """Called at intervals while it runs."""
        elapsed, progress = now - self._sent, self.worker.progress
        if elapsed < _OVERDUE_SECONDS or not self.worker.alive:
            return
        if progress.turn_started and now - progress.turn_started > _OVERDUE_SECONDS and not self._stack:
            self._keep_only(progress.order)
        if elapsed > self.running.seconds + _OVERDUE_SECONDS:
            self.running = self.running._replace(seconds=elapsed)
            self._charge(elapsed)

        job = self._jobs[progress.order]
        running_for = (
            now - progress.order_started if progress.turn_started and not progress.compiling else 0.0
        )
        bounded = job.loop_timeout is not None and job.terms.model.info.native_loops
        if bounded and running_for > (job.loop_timeout or 0.0):
            message = f"the loop ran past its timeout of {job.loop_timeout:g} s"
            self.worker.stop(HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, message))
        elif elapsed > execution_timeout:
            message = f"the execution took over {execution_timeout:g} s (--execution-timeout)"
            self.worker.stop(HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message))
        elif all(self._jobs[position].done for position in self._kept):
            self._unwanted_since = min(self._unwanted_since, now)
            starting = progress.compiling or not progress.turn_started
            just_compiled = progress.order_started - progress.turn_started
            grace = _LONGEST_GRACE_SECONDS if starting else self.worker.compile_seconds + just_compiled
            if now - self._unwanted_since > min(_SHORTEST_GRACE_SECONDS + grace, _LONGEST_GRACE_SECONDS):
                self.worker.stop(cancelled())

    def reported(self, report: Report) -> None:
        results, processor_seconds, _ = report
        self._charge(processor_seconds, () if self._stack else results)
        answers, unanswered = self._read_stack(results[0]) if self._stack else self._read_each(results)
        if answers and self.threads == 1 and not answers[-1][1]:
            last = answers[-1][0]
            last.profile.observe((last.finished - last.started) / (len(answers) if self._stack else 1))
        self._dispatcher.requeue(unanswered)
        self._dispatcher.turn_ended(self, answers)

    def lost(self, loss: Loss) -> None:
        """Only the execution that was running is to blame, and of a stack nobody can tell which that is."""
        self._charge(time.monotonic() - self._sent)
        kept = [self._jobs[position] for position in self._kept]
        if not (loss.progress.turn_started or loss.may_retry):
            blamed = kept  # the model could not be loaded
        elif self.worker.turns and not loss.progress.turn_started:
            blamed = []  # it had died while idle
        elif self._stack:
            blamed = []
            for job in kept:
                job.stackable = False
        else:
            blamed = [job for job in kept if job is self._jobs[loss.progress.order]]
        for job in blamed:
            job.attempts += 1
        failed = [job for job in blamed if not loss.may_retry or job.attempts > ATTEMPTS]
        if loss.crashed and failed:
            self._dispatcher.crashed(failed[0], loss.error)
        self._dispatcher.requeue([job for job in kept if job not in failed])
        self._dispatcher.turn_ended(self, [(job, loss.error.copy()) for job in failed])

    def _keep_only(self, position: int) -> None:
        """Nothing waits for an overdue execution, not even those whose results are behind it."""
        if len(self._kept) > 1:
            self._kept = range(position, position + 1)
            self._dispatcher.requeue(self._jobs[:position] + self._jobs[position + 1 :])

    def _read_each(self, results: Sequence[Result | HalError]) -> tuple[Answers, list[Job]]:
        answers: Answers = []
        for position in self._kept[: max(len(results) - self._kept.start, 0)]:
            job = self._jobs[position]
            if not job.done:
                answers.append((job, self._read(job, results[position])))
        return answers, self._jobs[max(len(results), self._kept.start) : self._kept.stop]

    def _read_stack(self, result: Result | HalError) -> tuple[Answers, list[Job]]:
        """If it failed, each job runs alone, so that none suffers for another."""
        assert self._stack
        if not self._read(self._stack, result) and stacking.unstack(self._stack, self._jobs):
            return [(job, _claim(job, sum(map(len, job.outputs)))) for job in self._jobs if not job.done], []
        for job in self._jobs:
            job.stackable = False
        return [], self._jobs

    def _read(self, job: Job, result: Result | HalError) -> HalError | None:
        if isinstance(result, HalError):
            self.worker.failures += 1
            return result
        job.started, job.finished, job.output_shapes, bounds, job.state = result
        nbytes = bounds[-1] - bounds[0]
        if (nbytes > _LARGE_OUTPUT_BYTES or nbytes != job.profile.output_bytes) and (
            error := _claim(job, nbytes)
        ):
            return error
        memory = self.worker.slots.memory
        if job.place and nbytes <= len(job.place):
            job.place[:nbytes], job.placed = memoryview(memory)[bounds[0] : bounds[-1]], True
        else:
            job.outputs = [memory[start:end] for start, end in pairwise(bounds)]
        return None

    def _charge(self, seconds: float, results: Sequence[Result | HalError] = ()) -> None:
        """Brings what its clients have been charged for it to this in all, each by the time of its jobs."""
        more, self._charged = seconds - self._charged, seconds
        self._jobs[0].terms.caller.spent += more
        if self._jobs[0].client is self._jobs[-1].client:
            self._jobs[0].client.spent += more
            return
        weights = [each[1] - each[0] for each in results if not isinstance(each, HalError)]
        if len(weights) < len(results) or not any(weights):
            weights = [position in self._kept for position in range(len(self._jobs))]
        rate = seconds / sum(weights)
        bills = [rate * weight for weight in weights] + [0.0] * (len(self._jobs) - len(weights))
        for job, bill, earlier in zip(self._jobs, bills, self._bills, strict=True):
            job.client.spent += bill - earlier
        self._bills = bills


def _claim(job: Job, output_bytes: int) -> HalError | None:
    """Outputs of open shape were admitted on a guess, and large ones are copied on their way out."""
    if job.lease and output_bytes > _LARGE_OUTPUT_BYTES:
        more = max(job.profile.input_bytes + output_bytes - job.leased_bytes, 0)
        try:
            job.lease.resize(job.lease.nbytes + more, "the outputs")
            job.leased_bytes += more
            job.terms.caller.account.require_room(REPLY_COPIES * output_bytes, "delivering the outputs")
        except HalError as error:
            job.outputs = ()
            return error.copy()
    job.profile.output_bytes = output_bytes  # a size that was refused would bar every later job
    return None
