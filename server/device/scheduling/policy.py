"""What runs next, how much of it, and on how many threads. It is a pure function of what runs and waits.

A turn is some jobs of one model, sent to one worker together. The device runs a turn for each core. But the
kernel preempts, so a job need not wait for turns that are far longer than itself: it starts beside them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# A turn takes waiting jobs until it is this long, so that they share the message and the pause after it.
# Behind a deep queue, where they would wait anyway, it takes this share of each core's part, up to a bound.
QUANTUM_SECONDS, _DEEP_SHARE, LONGEST_TURN_SECONDS = 1e-3, 1 / 4, 8e-3
# Threads within one execution gain nothing on less work than this.
WORTH_THREADS_SECONDS = 400e-6
MOST_THREADS = 8
# Turns at once for each core, counting those that run beside longer ones.
_MOST_OF_CLIENT, _MOST_OF_CALLER = 2, 8


class Flow(NamedTuple):
    """Whose work it is, and for which model. The parts are only compared."""

    caller: object
    client: object
    lane: object


class Running(NamedTuple):
    flow: Flow
    seconds: float  # expected, or so far if it is overdue


class Waiting(NamedTuple):
    """A lane, as seen by its next job."""

    flow: Flow
    seconds: float  # expected of that job; 0 is unknown
    jobs: int
    max_batch: int = 0
    multithreaded: bool = False  # the model gains from threads, and its caller prefers latency


class Start(NamedTuple):
    position: int  # among those waiting
    jobs: int
    threads: int = 1


def next_turn(
    waiting: Sequence[Waiting], running: Sequence[Running], cores: int, *, crowded: bool
) -> Start | None:
    """`waiting` has the most deserving first. `crowded` is whether turns have overlapped lately."""
    if len(running) < cores:
        first = waiting[0]
        alone = not (running or crowded) and len(waiting) == 1 and first.jobs == 1
        if alone and first.multithreaded and first.seconds > WORTH_THREADS_SECONDS:
            return Start(0, 1, min(cores, MOST_THREADS))
        return Start(0, _jobs_in_turn(first, cores, free_cores=cores - len(running)))
    for position, lane in enumerate(waiting):
        if _may_start_beside(lane, running, cores, most_deserving=position == 0):
            return Start(position, _jobs_in_turn(lane, cores, free_cores=1))
    return None


def _may_start_beside(lane: Waiting, running: Sequence[Running], cores: int, *, most_deserving: bool) -> bool:
    flow, patience = lane.flow, 2 * max(lane.seconds, _turn_seconds(lane, cores))
    ending_soon = [
        turn.seconds <= patience or (turn.flow.lane == flow.lane and turn.seconds <= 2 * LONGEST_TURN_SECONDS)
        for turn in running
    ]
    if sum([soon or turn.flow == flow for soon, turn in zip(ending_soon, running, strict=True)]) >= cores:
        return False  # one of those will end soon, or they are its own
    return (
        (most_deserving or all(turn.flow != flow for turn in running))
        and sum(turn.flow.client == flow.client for turn in running) < _MOST_OF_CLIENT * cores
        and sum(turn.flow.caller == flow.caller for turn in running) < _MOST_OF_CALLER * cores
    )


def _turn_seconds(lane: Waiting, cores: int) -> float:
    return min(max(_DEEP_SHARE * lane.jobs * lane.seconds / cores, QUANTUM_SECONDS), LONGEST_TURN_SECONDS)


def _jobs_in_turn(lane: Waiting, cores: int, free_cores: int) -> int:
    fitting = lane.max_batch or (int(_turn_seconds(lane, cores) / lane.seconds) if lane.seconds else 1)
    return min(max(fitting, 1), math.ceil(lane.jobs / free_cores))
