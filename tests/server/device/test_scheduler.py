import asyncio
import itertools
import math
import time

import numpy as np

from nnhal.hal import ErrorStatus, ExecutionConfig, ExecutionPreference, Priority
from nnhal.server.device import host
from nnhal.server.device.scheduler import cancelled
from tests.networks import ENDLESS, counter, heavy

PATIENT = ExecutionConfig(loop_timeout_duration_ns=15 * 10**9)
IMAGE = np.ones((1, 96, 96, 64), np.float32)


def submit(model, array, timeout=math.inf):
    """The job, with `ended` to await."""
    ended = asyncio.Event()
    job = model.job([np.float32(array)], PATIENT, time.monotonic() + timeout, lambda _: ended.set())
    job.ended = ended.wait
    model.lane.submit([job])
    return job


async def block(model):
    job = submit(model, ENDLESS)
    while not job.started:
        await asyncio.sleep(0.001)
    return job


async def finish(jobs):
    await asyncio.gather(*(job.ended() for job in jobs))
    return sorted(jobs, key=lambda job: job.started)


async def test_expired_and_cancelled_work_leaves_the_queue_unrun(start):
    device = start(threads=1)
    model = await device.load(counter())
    blocker = await block(model)
    expiring, unwanted, wanted = submit(model, [1], timeout=0.02), submit(model, [1]), submit(model, [1])
    await expiring.ended()
    assert expiring.error.status == ErrorStatus.MISSED_DEADLINE_TRANSIENT
    assert time.monotonic() >= expiring.deadline
    assert not blocker.done
    for job in (unwanted, blocker):
        device.scheduler.abort(job, cancelled())
    await wanted.ended()
    assert (wanted.error, expiring.started, unwanted.started, device.scheduler.waiting) == (None, 0, 0, 0)


async def test_priorities_order_one_callers_work(start):
    device = start(threads=1)
    models = [await device.load(counter(), priority=priority) for priority in Priority]
    blocker = await block(models[0])
    jobs = [submit(model, [1]) for _ in range(3) for model in models]
    device.scheduler.abort(blocker, cancelled())
    assert await finish(jobs) == jobs[2::3] + jobs[1::3] + jobs[::3]


async def test_callers_get_fair_shares_whatever_their_priorities(start):
    device = start(threads=1)
    greedy = await device.load(counter(), "greedy", priority=Priority.HIGH)
    modest = await device.load(counter(), "modest", priority=Priority.LOW)
    many, few = [submit(greedy, [300]) for _ in range(60)], [submit(modest, [300]) for _ in range(3)]
    order = await finish(many + few)
    assert max(map(order.index, few)) < 40


async def test_a_full_queue_refuses_only_its_caller(start):
    device = start(threads=1, max_queued=4)
    model, other = await device.load(counter()), await device.load(counter(), "other")
    blocker = await block(model)
    jobs = [submit(model, [1]) for _ in range(4)] + [submit(other, [1])]
    assert jobs[3].error.status == ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT
    device.scheduler.abort(blocker, cancelled())
    assert sum(job.error is None for job in await finish(jobs)) == 4


async def test_work_that_the_queue_makes_hopeless_is_refused_at_once(start):
    device = start(threads=1)
    model = await device.load(heavy(1))
    await submit(model, IMAGE).ended()
    ahead = [submit(model, IMAGE) for _ in range(30)]
    hopeless = submit(model, IMAGE, timeout=3 * ahead[0].cost)
    assert hopeless.error.status == ErrorStatus.MISSED_DEADLINE_TRANSIENT
    assert all(job.error is None for job in await finish(ahead))


async def test_preference_decides_the_threads(start):
    device = start(threads=2)
    for preference in (ExecutionPreference.LOW_POWER, ExecutionPreference.SUSTAINED_SPEED):
        model = await device.load(heavy(4), preference=preference)
        jobs = await finish([submit(model, IMAGE) for _ in range(8)])
        overlapped = any(later.started < earlier.finished for earlier, later in itertools.pairwise(jobs))
        assert overlapped == (preference == ExecutionPreference.SUSTAINED_SPEED)
        await asyncio.sleep(0.05)
        await submit(model, IMAGE).ended()
        assert not model.loaded.wide
    model = await device.load(heavy(4))
    while not model.loaded.wide:
        await submit(model, IMAGE).ended()
    await (job := submit(model, IMAGE)).ended()
    np.testing.assert_array_equal(job.outputs[0], IMAGE)


def test_threads_and_memory_follow_the_cgroup(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert (host.cpu_count(tmp_path), host.memory_bytes(tmp_path) > 2**28) == (
        host.cpu_count(tmp_path / "none"),
        True,
    )
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1048576\n")
    assert (host.cpu_count(tmp_path), host.memory_bytes(tmp_path)) == (1, 2**20)
