"""Which job runs next: the caller who has had the least device time, and of theirs the highest priority."""

import collections
from collections.abc import Collection

from nnhal.hal import Priority
from nnhal.server.device.caller import Caller
from nnhal.server.device.job import Job


class _Share:
    def __init__(self, spent: float) -> None:
        self.spent = spent
        self.lanes = [collections.OrderedDict[Job, None]() for _ in Priority]
        self.backlog = [0.0] * len(Priority)  # expected seconds of work in each lane


class FairQueue:
    """Not thread-safe: the scheduler locks it."""

    def __init__(self) -> None:
        self._shares: dict[Caller, _Share] = {}
        self._waiting: dict[Caller, _Share] = {}
        self._clock = 0.0  # what the caller served last had spent

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def push(self, job: Job) -> None:
        caller, priority = job.model.caller, job.model.priority
        if (share := self._waiting.get(caller)) is None:
            share = self._waiting[caller] = self._shares.setdefault(caller, _Share(self._clock))
            share.spent = max(share.spent, self._clock)  # time spent idle earns no credit
        share.lanes[priority][job] = None
        share.backlog[priority] += job.cost

    def remove(self, job: Job) -> None:
        """Passes over a job that is not queued."""
        caller, priority = job.model.caller, job.model.priority
        share = self._waiting.get(caller)
        if share and job in (lane := share.lanes[priority]):
            del lane[job]
            share.backlog[priority] = share.backlog[priority] - job.cost if lane else 0.0
            if not lane and not any(share.lanes):
                del self._waiting[caller]

    def next_up(self) -> Collection[Job]:
        """The lane whose turn it is, oldest first."""
        share = min(self._waiting.values(), key=lambda share: share.spent)
        self._clock = share.spent
        return next(lane for lane in reversed(share.lanes) if lane)

    def charge(self, caller: Caller, seconds: float) -> None:
        self._shares[caller].spent += seconds

    def seconds_ahead_of(self, job: Job) -> float:
        """The caller's own queued work that would start first."""
        share = self._waiting.get(job.model.caller)
        return sum(share.backlog[job.model.priority :]) if share else 0.0
