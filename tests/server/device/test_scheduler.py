import asyncio
import itertools
import math
import socket
import time

import numpy as np

from nnhal.hal import ErrorStatus, ExecutionConfig, ExecutionPreference, ModelBuilder, Priority
from nnhal.server.device.scheduling.fair_queue import FairQueue
from nnhal.server.device.scheduling.job import cancelled
from nnhal.server.device.scheduling.turn import Turn
from tests.networks import ENDLESS, adder, counter, floats, heavy, row

PATIENT = ExecutionConfig(loop_timeout_duration_ns=15 * 10**9)
IMAGE = np.ones((1, 96, 96, 64), np.float32)


def submit(model, array, timeout=math.inf, client=""):
    """The job, with `ended` to await."""
    ended, array = asyncio.Event(), np.float32(array)
    profile, deadline = model.loaded.profile((array.shape,)), time.monotonic() + timeout
    job = model.job(model.caller.client(client), profile, [array.tobytes()], PATIENT, deadline)
    job.on_done, job.ended = lambda _: (job.release(), ended.set()), ended.wait
    model.queue.submit([job])
    return job


async def block(model):
    job = submit(model, ENDLESS)
    while not any(turn.has_begun(job) for turn in model.scheduler.turns):
        await asyncio.sleep(0.001)
    return job


async def finish(jobs):
    await asyncio.gather(*(job.ended() for job in jobs))
    return sorted(jobs, key=lambda job: job.started)


async def warm(model, array):
    for _ in range(4):
        await submit(model, array).ended()
    return model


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


async def test_priorities_order_one_callers_work(start, monkeypatch):
    device, sent = start(threads=1), []
    models = [await device.load(counter(), priority=priority) for priority in Priority]
    blocker = await block(models[0])
    monkeypatch.setattr(
        Turn, "send", lambda turn, poll, send=Turn.send: (sent.extend(turn._jobs), send(turn, poll))
    )
    jobs = [submit(model, [1]) for _ in range(3) for model in models]
    device.scheduler.abort(blocker, cancelled())
    await finish(jobs)
    # The first of another priority may start beside the blocker, before the rest have come.
    assert [job for job in dict.fromkeys(sent) if job is not jobs[1]] == [
        *jobs[2::3],
        *jobs[4::3],
        *jobs[::3],
    ]


async def test_callers_get_fair_shares_whatever_their_priorities(start):
    device = start(threads=1)
    greedy = await warm(await device.load(counter(), "greedy", priority=Priority.HIGH), [300])
    modest = await warm(await device.load(counter(), "modest", priority=Priority.LOW), [300])
    many, few = [submit(greedy, [300]) for _ in range(60)], [submit(modest, [300]) for _ in range(3)]
    order = await finish(many + few)
    assert max(map(order.index, few)) < 40


async def test_one_callers_clients_share_by_time_and_not_by_count(start):
    device = start(threads=1)
    model = await warm(await device.load(counter()), [300])
    long = [submit(model, [1200], client="long") for _ in range(40)]
    short = [submit(model, [300], client="short") for _ in range(40)]
    order = await finish(long + short)
    assert 4 <= sum(job in long for job in order[: order.index(short[-1])]) <= 25  # 10 is exactly fair


async def test_a_client_who_is_far_ahead_does_not_join_anothers_turn(start):
    model, queue = await start().load(adder()), FairQueue()
    clients = [model.caller.client(name) for name in "abc"]
    for client, spent in zip(clients, (0, 0.001, 1), strict=True):
        client.spent = spent
        queue.push([model.job(client, model.loaded.own_profile(), [], PATIENT, math.inf) for _ in range(9)])
    [lane], _ = queue.in_order()
    assert {job.client for job in queue.take(lane, 6, in_order=True)} == set(clients[:2])


async def test_a_client_is_not_charged_for_anothers_job_in_its_turn(start):
    device = start(threads=1)
    model = await warm(await device.load(counter()), [0])
    model.loaded.own_profile().seconds = 1e-6
    _, endless, quick = (submit(model, x, client=str(n)) for n, x in enumerate([[0], ENDLESS, [0]]))
    await quick.ended()
    before = quick.client.spent, endless.client.spent
    await asyncio.sleep(0.2)
    assert quick.client.spent == before[0]
    assert endless.client.spent > before[1]


async def test_a_quick_model_does_not_wait_out_a_slow_one(start):
    device = start(threads=1)
    blocker = await block(await device.load(counter()))
    await (job := submit(await device.load(adder()), row(1))).ended()
    assert (floats(job.outputs[0]), blocker.done) == ([2] * 4, False)


async def test_jobs_do_not_wait_for_an_endless_one_in_their_turn(start):
    device = start(threads=2)
    model = await warm(await device.load(counter()), [0])
    model.loaded.own_profile().seconds = 1e-6
    jobs = [submit(model, ENDLESS if number == 5 else [number % 3]) for number in range(20)]
    endless = jobs.pop(5)
    await finish(jobs)
    assert [floats(job.outputs[0]) for job in jobs] == [[n % 3] for n in range(20) if n != 5]
    assert not endless.done


async def test_a_full_queue_refuses_only_its_caller(start):
    device = start(threads=1, max_queued=4)
    model, other = await device.load(counter()), await device.load(counter(), "other")
    blocker = await block(model)
    jobs = [submit(model, [1]) for _ in range(4)] + [submit(other, [1])]
    assert jobs[3].error.status == ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT
    device.scheduler.abort(blocker, cancelled())
    assert sum(job.error is None for job in await finish(jobs)) == 4


async def test_work_that_its_own_queue_makes_hopeless_is_refused_at_once(start):
    device = start(threads=1)
    model = await warm(await device.load(heavy(1)), IMAGE)
    ahead = [submit(model, IMAGE) for _ in range(100)]
    hopeless, other = (submit(model, IMAGE, 50 * ahead[0].cost, client) for client in ("", "other"))
    assert (hopeless.error.status, other.done) == (ErrorStatus.MISSED_DEADLINE_TRANSIENT, False)
    assert all(job.error is None for job in await finish(ahead))


async def test_compiling_a_shape_is_not_taken_for_running_it(start):
    device, b = start(threads=1), ModelBuilder()
    x = b.input("x", (None, 4))
    for number in range(200):
        x = b.add(x, float(number))
    model = await warm(await device.load(b.build(x)), np.ones((1, 4)))
    await (job := submit(model, np.ones((3, 4)))).ended()
    [worker] = device.engines.workers
    assert job.profile.seconds == job.finished - job.started < worker.compile_seconds
    for rows in range(4, 20):
        await submit(model, np.ones((rows, 4))).ended()
    compiled = worker.compile_seconds
    await finish([submit(model, np.ones((rows, 4))) for rows in range(3, 20)])
    assert worker.compile_seconds == compiled


async def test_preference_decides_the_threads(start):
    device = start(threads=2)
    for preference in (ExecutionPreference.LOW_POWER, ExecutionPreference.SUSTAINED_SPEED):
        model = await device.load(heavy(4), preference=preference)
        jobs = await finish([submit(model, IMAGE) for _ in range(8)])
        overlapped = any(later.started < earlier.finished for earlier, later in itertools.pairwise(jobs))
        assert overlapped == (preference == ExecutionPreference.SUSTAINED_SPEED)
        await asyncio.sleep(0.05)
        await submit(model, IMAGE).ended()
        assert not model.loaded.resident.own_workers
    model, threads = await device.load(heavy(4)), 1
    while threads == 1:
        job = submit(model, IMAGE)
        await asyncio.sleep(0)
        threads = device.scheduler.turns[0].threads
        await job.ended()
    assert (threads, job.outputs[0]) == (2, IMAGE.tobytes())


async def test_clients_that_each_prepared_a_model_share_a_stack(start):
    device = start(threads=1)
    models = [await device.load(adder(shape=(None, 4)), max_batch=4) for _ in range(4)]
    _, *jobs = [submit(model, np.full((n + 1, 4), n), client=str(n)) for n, model in enumerate(models)]
    await finish(jobs)
    assert [floats(job.outputs[0]) for job in jobs] == [[n + 1] * 4 * (n + 1) for n in (1, 2, 3)]
    assert len({job.started for job in jobs}) == 1


async def test_a_stack_that_fails_fails_only_the_job_at_fault(start):
    device, b = start(threads=1), ModelBuilder()
    lookup = b.gather(b.constant(np.float32([5, 6, 7])), b.cast(b.input("i", (None,)), dtype="int32"), axis=0)
    model = await device.load(b.build(lookup), max_batch=4)
    assert model.terms.max_batch
    jobs = [submit(model, [index]) for index in (0, 1, 9, 2)]
    await finish(jobs)
    assert [job.error.status.name if job.error else floats(job.outputs[0]) for job in jobs] == [
        [5],
        [6],
        "INVALID_ARGUMENT",
        [7],
    ]


async def test_workers_that_died_while_idle_cost_a_job_no_attempt(start):
    device = start(threads=4)
    model = await device.load(counter(), preference=ExecutionPreference.SUSTAINED_SPEED)
    await finish([submit(model, [300]) for _ in range(4)])
    workers = list(device.engines.workers)
    assert len(workers) == 4
    for worker in workers:  # each is found dead only when it is given the job
        asyncio.get_running_loop().remove_reader(worker.channel.fileno())
        worker.channel.shutdown(socket.SHUT_WR)
    await (job := submit(model, [2])).ended()
    assert (job.error, job.attempts) == (None, 1)
