"""Jobs that run one at a time, in order."""

import collections
from collections.abc import Callable, Sequence

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.tensor import Array
from nnhal.server.device.job import Job
from nnhal.server.device.scheduler import Scheduler


class Series:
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

    def start(self, job: Job) -> None:
        """Takes a job that the scheduler has already admitted."""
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
        if self._advancing:  # a job that ran inline must not start the next from within its own callback
            return
        self._advancing = True
        while self._waiting and not self._current:
            self._current, _ = self._waiting.popitem(last=False)
            self._begin(self._current)
        self._advancing = False

    def _begin(self, job: Job) -> None:
        self._scheduler.start(job)


class StatefulSeries(Series):
    """Hands the model's state from each job to the next. After one failure the state is lost for good."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._state: list[Array] = []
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
        job.state = self._state
        on_done = job.on_done

        def keep_count(job: Job) -> None:
            del self._places[job]
            if job.error:
                self._cause = self._cause or str(job.error)
            else:
                self._next_place += 1
            on_done(job)

        job.on_done = keep_count
        super()._follow(job)

    def _begin(self, job: Job) -> None:
        if self._places[job] == self._next_place:
            super()._begin(job)
        else:
            message = f"the burst's state was lost when an earlier execution failed ({self._cause})"
            self._scheduler.abort(job, HalError(ErrorStatus.GENERAL_FAILURE, message))
