"""Jobs that run one at a time, in order."""

import collections
from collections.abc import Callable, Sequence

from nnhal.hal import ErrorStatus, HalError
from nnhal.server.device.ledger import Account
from nnhal.server.device.scheduling.job import Job
from nnhal.server.device.scheduling.scheduler import Scheduler


class SerialQueue:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._waiting: collections.OrderedDict[Job, None] = collections.OrderedDict()
        self._current: Job | None = None
        self._advancing = False

    def submit(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._follow(job)
        self._waiting.update(dict.fromkeys(self._scheduler.admit(jobs)))
        self._advance()

    def start(self, jobs: Sequence[Job]) -> None:
        """Takes jobs that the scheduler has already admitted."""
        for job in jobs:
            self._follow(job)
            self._waiting[job] = None
        self._advance()

    def _follow(self, job: Job) -> None:
        on_done: Callable[[Job], None] = job.on_done

        def then_next(job: Job) -> None:
            self._waiting.pop(job, None)
            on_done(job)
            if job is self._current:
                self._current = None
                self._advance()

        job.on_done = then_next

    def _advance(self) -> None:
        if self._advancing:  # a job that is refused at once must not start the next from its own callback
            return
        self._advancing = True
        while self._waiting and not self._current:
            self._current, _ = self._waiting.popitem(last=False)
            self._begin(self._current)
        self._advancing = False

    def _begin(self, job: Job) -> None:
        self._scheduler.start([job])


class StatefulQueue(SerialQueue):
    """Keeps the model's state, and lends it to each job in turn. After one failure it is lost for good."""

    def __init__(self, scheduler: Scheduler, account: Account) -> None:
        super().__init__(scheduler)
        self._state: bytes | None = b""
        self._lease = account.charge(0).release_with(self)
        self._submitted = 0
        self._places: dict[Job, int] = {}
        self._next_place = 0
        self._cause = ""

    def skip(self, error: HalError) -> None:
        """Notes an execution that was refused before it became a job."""
        self._submitted += 1
        self._cause = self._cause or str(error)

    def _follow(self, job: Job) -> None:
        self._places[job] = self._submitted
        self._submitted += 1
        on_done = job.on_done

        def keep_state(job: Job) -> None:
            del self._places[job]
            if job.error:
                self._cause = self._cause or str(job.error)
            else:
                self._state, job.state = job.state, None
                self._lease.add(len(self._state or b"") - self._lease.nbytes)
                self._next_place += 1
            on_done(job)

        job.on_done = keep_state
        super()._follow(job)

    def _begin(self, job: Job) -> None:
        if self._places[job] == self._next_place:
            job.state = self._state
            super()._begin(job)
        else:
            message = f"the burst's state was lost when an earlier execution failed ({self._cause})"
            self._scheduler.abort(job, HalError(ErrorStatus.GENERAL_FAILURE, message))
