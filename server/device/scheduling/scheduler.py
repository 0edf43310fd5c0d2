"""Admits jobs, hands them to workers as the policy says, and answers each exactly once."""

import asyncio
import bisect
import itertools
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from nnhal.hal import ErrorStatus, HalError
from nnhal.server.device.caller import Client, expired_on_arrival
from nnhal.server.device.pool.pool import Pool
from nnhal.server.device.scheduling import policy
from nnhal.server.device.scheduling.fair_queue import FairQueue
from nnhal.server.device.scheduling.job import Job
from nnhal.server.device.scheduling.stacking import stack_key
from nnhal.server.device.scheduling.turn import Answers, Turn
from nnhal.server.device.timers import Ticker, call_at
from nnhal.server.engine.messages import cannot_start
from nnhal.server.settings import MB, Settings

log = logging.getLogger("nnhal")

_JOB_BYTES = 1024
_TURN_BYTES = 4 * MB
_WATCH_SECONDS = 0.01
# After turns last overlapped, each keeps to one thread for this long.
_CROWDED_SECONDS = 0.02
# A job is refused if the queue would use up more of its time than this, since the reply has to travel too.
_USABLE_SHARE = 0.85
# Where refusals keep coming, a queue that full would make all that it admits nearly late, and gain nothing.
_OVERLOADED_SHARE, _OVERLOADED_SECONDS = 0.3, 0.5
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS, _FORGIVEN_SECONDS = 0.005, 2.0, 10.0


@dataclass
class _Backoff:
    """Holds back a client's jobs for a model that they have crashed. Other clients' go on."""

    seconds: float = 0.0
    held: dict[Job, None] | None = None  # None between pauses
    timer: asyncio.TimerHandle | None = None


_Culprit = tuple[Client, int]


def _culprit(job: Job) -> _Culprit:
    """It names the model by its key, so that remembering a crash does not keep the model loaded."""
    return job.client, job.terms.model.resident.key


class Scheduler:
    """The jobs of one call are of one client, on the same terms and with the same profile."""

    def __init__(self, pool: Pool, cores: int, settings: Settings) -> None:
        self.cores = cores
        # With one processor, polling would only spend the quota that the work needs.
        self.poll_seconds = settings.poll_us / 1e6 if cores > 1 else 0.0
        self.waiting = 0  # admitted and not yet answered
        self.is_quiet = True  # the latest turn was one job, with none behind or beside it
        self.turns: list[Turn] = []
        self._pool = pool
        self._settings = settings
        self._queue = FairQueue()
        self._backoffs: dict[_Culprit, _Backoff] = {}
        self._crowded_until = 0.0
        self._loop = asyncio.get_running_loop()
        self._dispatch_due = False
        self._watching = Ticker(_WATCH_SECONDS, self._watch)

    def submit(self, jobs: Sequence[Job]) -> None:
        if admitted := self.admit(jobs):
            self.start(admitted)

    def admit(self, jobs: Sequence[Job]) -> list[Job]:
        """Counts jobs against their caller's limits, and starts their timers.

        Returns those that were not refused. Each is then passed to `start`, or to `abort`.
        """
        first, now = jobs[0], time.monotonic()
        caller, resident, profile = first.terms.caller, first.terms.model.resident, first.profile
        nbytes, resident.last_used = profile.input_bytes + profile.output_bytes + _JOB_BYTES, now
        try:
            profile.check_limits()
            lease = first.client.account.reserve(len(jobs) * nbytes, "queueing the execution")
        except HalError as error:
            if len(jobs) > 1:
                return [admitted for job in jobs for admitted in self.admit([job])]
            self._answer(first, error.copy())
            return []
        admitted = []
        for job in jobs:
            if job.deadline <= now:
                lease.add(-nbytes)
                self._answer(job, expired_on_arrival() if job.deadline <= job.received else self._late(job))
            elif caller.executions >= self._settings.max_queued:
                lease.add(-nbytes)
                message = f"the caller has {caller.executions} executions waiting, the limit (--max-queued)"
                self._answer(job, HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message))
            else:
                job.lease, job.leased_bytes = lease, nbytes
                caller.executions += 1
                resident.jobs += 1
                self.waiting += 1
                if job.deadline < math.inf:
                    self.set_deadline(job, job.deadline)
                admitted.append(job)
        return admitted

    def set_deadline(self, job: Job, deadline: float) -> None:
        if job.timer:
            job.timer.cancel()
        job.deadline = deadline
        if deadline < math.inf:
            job.timer = call_at(deadline, self._expire, job)

    def start(self, jobs: Sequence[Job]) -> None:
        """Queues admitted jobs, but for those that the queue would make late."""
        profile, now = jobs[0].profile, time.monotonic()
        cost = profile.seconds
        ahead = self._queue.seconds_ahead_of(jobs[0]) / self.cores
        share = _OVERLOADED_SHARE if now < profile.overloaded_until else _USABLE_SHARE
        queued, hopeless = [], []
        for job in jobs:
            if ahead + cost > (job.deadline - now) * share and ahead > cost and profile.is_predictable:
                hopeless.append(job)
            else:
                job.cost = cost
                ahead += cost / self.cores
                queued.append(job)
        if queued:
            self._push(queued)
            self._dispatch_soon()
        for job in hopeless:
            profile.overloaded_until = now + _OVERLOADED_SECONDS
            message = f"the deadline cannot be met behind {ahead * 1e3:.1f} ms of queued work"
            self._answer(job, HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, message))

    def abort(self, job: Job, error: HalError) -> None:
        """Answers now. A queued job never runs, and a running one is killed unless it ends promptly."""
        if not job.done:
            self._queue.remove(job)
            if self._backoffs and (backoff := self._backoffs.get(_culprit(job))) and backoff.held:
                backoff.held.pop(job, None)
            self._answer(job, error)

    def requeue(self, jobs: Sequence[Job]) -> None:
        for job in reversed(jobs):
            if not job.done:
                self._push([job], first=True)

    def crashed(self, job: Job, error: HalError) -> None:
        log.warning("%s", error.message, extra={"fields": {"caller": job.terms.caller.name}})
        job.terms.model.statistics.crashes += 1
        backoff = self._backoffs.setdefault(key := _culprit(job), _Backoff())
        backoff.seconds = min(max(2 * backoff.seconds, _FIRST_BACKOFF_SECONDS), _LONGEST_BACKOFF_SECONDS)
        backoff.held = (backoff.held or {}) | dict.fromkeys(self._queue.remove_all(job.terms, job.client))
        if backoff.timer:
            backoff.timer.cancel()
        backoff.timer = call_at(time.monotonic() + backoff.seconds, self._end_backoff, key)

    def turn_ended(self, turn: Turn, answers: Answers) -> None:
        self.turns.remove(turn)
        self._pool.give_back(turn.worker)
        self._dispatch()
        for job, error in answers:
            if not job.done:
                self._answer(job, error)

    def _push(self, jobs: Sequence[Job], *, first: bool = False) -> None:
        backoff = self._backoffs.get(_culprit(jobs[0])) if self._backoffs else None
        if backoff and backoff.held is not None:
            backoff.held.update(dict.fromkeys(jobs))
        else:
            self._queue.push(jobs, first=first)

    def _end_backoff(self, key: _Culprit) -> None:
        backoff = self._backoffs[key]
        held, backoff.held = sorted(backoff.held or (), key=lambda job: job.received), None
        backoff.timer = call_at(time.monotonic() + _FORGIVEN_SECONDS, self._backoffs.pop, key)
        self.requeue(held)
        self._dispatch()

    def _dispatch_soon(self) -> None:
        """After whatever else has arrived in this turn of the loop, so that it can share a worker's turn."""
        if not self._dispatch_due:
            self._dispatch_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self._queue:
            now = time.monotonic()
            lanes, waiting = self._queue.in_order()
            running = [turn.running for turn in self.turns]
            start = policy.next_turn(waiting, running, self.cores, crowded=now < self._crowded_until)
            if not start:
                return
            if running:
                self._crowded_until = now + _CROWDED_SECONDS
            jobs = self._queue.take(lanes[start.position], start.jobs, in_order=not start.position)
            self._begin(self._fitting(jobs) if len(jobs) > 1 else jobs, start.threads)

    def _fitting(self, jobs: list[Job]) -> list[Job]:
        """Those that can share a turn with the first. The rest go back."""
        room = _TURN_BYTES
        if jobs[0].terms.max_batch:
            key, room = stack_key(jobs[0]), jobs[0].client.account.limit
            others = {job: None for job in jobs if stack_key(job) != key}
            self.requeue(list(others))
            jobs = [job for job in jobs if job not in others]
        sizes = [job.profile.input_bytes + job.profile.output_bytes + len(job.state or b"") for job in jobs]
        count = max(bisect.bisect(list(itertools.accumulate(sizes)), room), 1)
        self.requeue(jobs[count:])
        return jobs[:count]

    def _begin(self, jobs: list[Job], threads: int) -> None:
        terms = jobs[0].terms
        resident = terms.model.resident
        if threads > 1 and not resident.own_idle[threads]:
            self._pool.widen(resident, threads)
            threads = 1
        try:
            worker = self._pool.take(resident, threads, terms.caller.account)
        except OSError as error:
            for job in jobs:
                self._answer(job, cannot_start(error))
            return
        self.turns.append(turn := Turn(jobs, worker, threads, self))
        self.is_quiet = self.waiting == 1
        turn.send(self.poll_seconds if self.is_quiet and threads == 1 else 0.0)
        self._watching.wake()

    def _watch(self) -> bool:
        now = time.monotonic()
        for turn in list(self.turns):
            turn.watch(now, self._settings.execution_timeout)
        self._dispatch()
        return bool(self.turns)

    def _expire(self, job: Job) -> None:
        job.profile.overloaded_until = time.monotonic() + _OVERLOADED_SECONDS
        self.abort(job, self._late(job))

    def _late(self, job: Job) -> HalError:
        begun = job.started or any(turn.has_begun(job) for turn in self.turns)
        stage = "during the execution" if begun else "before the execution could start"
        return HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, f"the deadline passed {stage}")

    def _answer(self, job: Job, error: HalError | None) -> None:
        job.done = True
        model = job.terms.model
        if job.lease:
            job.terms.caller.executions -= 1
            model.resident.jobs -= 1
            self.waiting -= 1
            if job.timer:
                job.timer.cancel()
                job.timer = None
        if error or job.finished > job.deadline:
            job.error = error = error or self._late(job)
            model.statistics.failures[error.status] += 1
        else:
            model.statistics.succeeded(job.received, job.started, job.finished)
        job.on_done(job)
