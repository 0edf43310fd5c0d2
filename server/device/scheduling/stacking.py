"""Several executions run as one, stacked along the first axis."""

import itertools
from collections.abc import Sequence

from nnhal.server.device.scheduling.job import Job


def stack_key(job: Job) -> object:
    """Jobs with equal keys differ only in their number of rows."""
    shapes = [shape or () for shape in job.profile.shapes]
    if job.stackable and all(shapes) and len({shape[0] for shape in shapes}) == 1 and shapes[0][0]:
        return job.loop_timeout, *(shape[1:] for shape in shapes)
    return job


def stack(jobs: Sequence[Job]) -> Job:
    first, rows = jobs[0], sum(map(_rows, jobs))
    profile = first.terms.model.profile(tuple((rows, *(shape or ())[1:]) for shape in first.profile.shapes))
    inputs = [b"".join(column) for column in zip(*(job.inputs for job in jobs), strict=True)]
    deadline = max(job.deadline for job in jobs)
    stacked = Job(first.terms, first.client, profile, inputs, first.received, deadline, lambda _: None)
    stacked.loop_timeout = first.loop_timeout
    return stacked


def unstack(stacked: Job, jobs: Sequence[Job]) -> bool:
    """Gives each job its rows of the outputs. False if an output has other rows than the inputs had."""
    bounds = [0, *itertools.accumulate(map(_rows, jobs))]
    if any(shape[:1] != (bounds[-1],) for shape in stacked.output_shapes):
        return False
    row_sizes = [len(data) // bounds[-1] for data in stacked.outputs]
    for job, (start, stop) in zip(jobs, itertools.pairwise(bounds), strict=True):
        pairs = zip(stacked.outputs, row_sizes, strict=True)
        job.outputs = [data[start * size : stop * size] for data, size in pairs]
        job.output_shapes = [(stop - start, *shape[1:]) for shape in stacked.output_shapes]
        job.started, job.finished = stacked.started, stacked.finished
    return True


def _rows(job: Job) -> int:
    return (job.profile.shapes[0] or (0,))[0]
