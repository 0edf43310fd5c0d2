"""Who deserves the device most: the caller who has had the least of its time, then that caller's highest
priority, then the client who has had the least, then the oldest job. Time spent idle earns no credit.
"""

import bisect
import collections
from collections.abc import Sequence
from operator import attrgetter

from nnhal.hal import ExecutionPreference
from nnhal.server.device.caller import Client
from nnhal.server.device.scheduling.job import Job, Terms
from nnhal.server.device.scheduling.policy import LONGEST_TURN_SECONDS, Flow, Waiting

_spent = attrgetter("spent")


class _Backlog(collections.OrderedDict[Job, None]):
    seconds = 0.0


class Lane:
    """The waiting jobs that are on the same terms, by client."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.backlogs: dict[Client, _Backlog] = {}
        self.jobs = 0
        self.seconds = 0.0

    def standing(self) -> tuple[tuple[float, int, float, float], Waiting]:
        """Its place in the order, lowest first, and how it looks to the policy."""
        terms, client = self.terms, min(self.backlogs, key=_spent)
        job = next(iter(self.backlogs[client]))
        prefers_latency = terms.preference == ExecutionPreference.FAST_SINGLE_ANSWER
        return (terms.caller.spent, -terms.priority, client.spent, job.received), Waiting(
            Flow(terms.caller, client, terms),
            job.cost or job.profile.seconds,
            self.jobs,
            terms.max_batch,
            prefers_latency and terms.model.info.multithreaded,
        )


class FairQueue:
    def __init__(self) -> None:
        self._lanes: dict[Terms, Lane] = {}
        self._clock = 0.0  # what the caller served last had spent

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def push(self, jobs: Sequence[Job], *, first: bool = False) -> None:
        """They are of one client, on the same terms. `first` puts them ahead of that client's others."""
        terms, client = jobs[0].terms, jobs[0].client
        if (lane := self._lanes.get(terms)) is None:
            lane = self._lanes[terms] = Lane(terms)
        if (backlog := lane.backlogs.get(client)) is None:
            backlog = lane.backlogs[client] = _Backlog()
            caller = terms.caller
            caller.spent, client.spent = (
                max(caller.spent, self._clock),
                max(client.spent, caller.client_clock),
            )
        seconds = 0.0
        for job in jobs:
            backlog[job] = None
            seconds += job.cost
        if first:
            for job in reversed(jobs):
                backlog.move_to_end(job, last=False)
        lane.jobs += len(jobs)
        lane.seconds += seconds
        backlog.seconds += seconds

    def remove(self, job: Job) -> None:
        """Passes over a job that is not queued."""
        if (lane := self._lanes.get(job.terms)) and job in lane.backlogs.get(job.client, ()):
            del lane.backlogs[job.client][job]
            self._note_taken(lane, job.client, 1, job.cost)

    def remove_all(self, terms: Terms, client: Client) -> list[Job]:
        jobs = list(self._lanes[terms].backlogs.get(client, ())) if terms in self._lanes else []
        for job in jobs:
            self.remove(job)
        return jobs

    def in_order(self) -> tuple[list[Lane], list[Waiting]]:
        standings = [(*lane.standing(), lane) for lane in self._lanes.values()]
        standings.sort(key=lambda standing: standing[0])
        return [lane for _, _, lane in standings], [waiting for _, waiting, _ in standings]

    def take(self, lane: Lane, count: int, *, in_order: bool) -> list[Job]:
        """Up to `count` jobs, in equal parts from the clients who deserve them most.

        One who is more than a turn ahead of the first gets none, or all would share by count and not by time.

        `in_order` is whether nobody more deserving was passed over, for only then do the clocks move on.
        """
        clients = sorted(lane.backlogs, key=_spent)[:count]
        if len(clients) > 1:
            turn_seconds = max(count * next(iter(lane.backlogs[clients[0]])).cost, LONGEST_TURN_SECONDS)
            del clients[bisect.bisect(clients, clients[0].spent + turn_seconds, key=_spent) :]
        if in_order:
            caller = lane.terms.caller
            self._clock = max(self._clock, caller.spent)
            caller.client_clock = max(caller.client_clock, clients[0].spent)
        jobs: list[Job] = []
        for position, client in enumerate(clients):
            backlog = lane.backlogs[client]
            share = min(len(backlog), -((len(jobs) - count) // (len(clients) - position)))
            taken = [backlog.popitem(last=False)[0] for _ in range(share)]
            self._note_taken(lane, client, share, sum([job.cost for job in taken]))
            jobs += taken
        return jobs

    def seconds_ahead_of(self, job: Job) -> float:
        """Of its own lane: the others may well run beside it."""
        if (lane := self._lanes.get(job.terms)) is None:
            return 0.0
        own = backlog.seconds if (backlog := lane.backlogs.get(job.client)) else 0.0
        return min(lane.seconds, (own + job.profile.seconds) * len(lane.backlogs))

    def _note_taken(self, lane: Lane, client: Client, count: int, seconds: float) -> None:
        lane.jobs -= count
        lane.seconds -= seconds
        lane.backlogs[client].seconds -= seconds
        if not lane.backlogs[client]:
            del lane.backlogs[client]
            if not lane.backlogs:
                del self._lanes[lane.terms]
