"""Several executions run as one, stacked along the first axis."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np

from nnhal.hal import HalError
from nnhal.server.device.job import Job
from nnhal.server.kernels.contract import Instance


def stacks(jobs: Sequence[Job]) -> list[list[Job]]:
    """Groups jobs whose inputs differ only in their number of rows."""
    groups: dict[object, list[Job]] = collections.defaultdict(list)
    for job in jobs:
        shapes = [() if array is None else array.shape for array in job.inputs]
        stackable = all(shapes) and len({shape[0] for shape in shapes}) == 1
        groups[(job.loop_timeout, *(shape[1:] for shape in shapes)) if stackable else job].append(job)
    return list(groups.values())


class _Stack(Job):
    """Is aborted only once all of its jobs are."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        inputs = [np.concatenate(arrays) for arrays in zip(*(job.inputs for job in jobs), strict=True)]
        deadline = max(job.deadline for job in jobs)
        super().__init__(jobs[0].model, jobs[0].form, inputs, 0.0, deadline, lambda _: None)
        self.loop_timeout = jobs[0].loop_timeout
        self._jobs = jobs

    def abort_if_unwanted(self) -> None:
        self.aborted = all(job.aborted for job in self._jobs)
        if self.aborted and (interrupt := self.interrupt):
            interrupt()


def run_stacked(jobs: Sequence[Job], instance: Instance) -> list[HalError | None]:
    """If the stack fails or its outputs have other rows, each job runs alone, so none suffers for another."""
    if len(jobs) > 1:
        stack = _Stack(jobs)
        for job in jobs:
            job.interrupt = stack.abort_if_unwanted
        error = stack.run_on(instance)
        for job in jobs:
            job.interrupt = None
        bounds = [0, *itertools.accumulate(len(job.inputs[0]) for job in jobs)]  # type: ignore[arg-type]
        if not error and all(output.shape[:1] == (bounds[-1],) for output in stack.outputs):
            for job, (start, stop) in zip(jobs, itertools.pairwise(bounds), strict=True):
                job.outputs = [output[start:stop] for output in stack.outputs]
            return [None] * len(jobs)
    return [None if job.aborted else job.run_on(instance) for job in jobs]
