import asyncio
import gc
import math

import pytest

from nnhal.hal import ErrorStatus, ExecutionConfig, HalError, PrepareModelConfig
from nnhal.server.device.burst import Burst
from nnhal.server.device.memory import ServerMemory
from nnhal.server.device.prepared_model import PreparedModel
from tests.networks import adder, floats, heavy, row


@pytest.fixture
def no_collector():
    """Memory must come back at once, and not whenever cycles are next collected."""
    gc.disable()
    yield
    gc.enable()


async def test_many_callers_cause_one_compile(start):
    device = start()
    impatient = asyncio.create_task(device.load(adder(), deadline_ns=1_000_000))
    models = await asyncio.gather(*(device.load(adder()) for _ in range(20)))
    with pytest.raises(HalError, match="deadline"):
        await impatient
    assert device.statistics.compiles == 1
    assert len({id(model.loaded) for model in models}) == 1


async def test_an_object_keeps_what_it_needs_and_no_more(start, no_collector):
    device = start()
    origin = device.registry.open_session(device.origin())
    model = device.registry.add(await device.load(adder()), origin)
    burst = device.registry.add(
        Burst(device.registry.get(PreparedModel, model, origin.caller), stateful=False), origin
    )
    device.registry.release(model, origin.caller)
    model = device.registry.get(Burst, burst, origin.caller).model
    job = model.job(
        origin.client, model.loaded.own_profile(), [row(1).tobytes()], ExecutionConfig(), math.inf
    )
    await model.run(job)
    assert floats(job.outputs[0]) == [2] * 4
    del job, model
    device.registry.release(origin.session, origin.caller)
    await asyncio.sleep(0.05)
    assert (device.registry.census(), origin.caller.objects, device.engines.workers) == ({}, 0, set())
    while device.engines.loaders.all:  # an empty one waits a little for another model
        await asyncio.sleep(0.05)
    assert device.ledger.used == 0


async def test_objects_outside_a_session_expire_when_idle(start):
    device = start(idle_timeout=0.3)
    origin = device.origin()
    used, unused = (device.registry.add(ServerMemory(8, origin.caller.account), origin) for _ in range(2))
    while device.registry.census()["ServerMemory"] == 2:
        device.registry.get(ServerMemory, used, origin.caller)
        await asyncio.sleep(0.01)
    device.registry.get(ServerMemory, used, origin.caller)
    with pytest.raises(HalError, match="released or expired"):
        device.registry.get(ServerMemory, unused, origin.caller)


async def test_the_memory_cache_gives_way(start):
    device = start(memory_mb=64)
    origin, token = device.origin(), b"t" * 32
    await device.load(heavy(1), cache_token=token)
    await device.prepare_from_cache(origin, token, PrepareModelConfig())
    await asyncio.sleep(0.05)
    ServerMemory(64 * 2**20, origin.caller.account)
    with pytest.raises(HalError) as raised:
        await device.prepare_from_cache(origin, token, PrepareModelConfig())
    assert raised.value.status == ErrorStatus.GENERAL_FAILURE


async def test_the_memory_cache_has_a_budget(start):
    device = start(memory_cache_mb=0)
    await device.load(heavy(1), cache_token=b"t" * 32)
    await asyncio.sleep(0.05)
    assert [loader.models for loader in device.engines.loaders.all] == [{}]
