"""No model, buffer or array is taken for another."""

import asyncio
import signal

import numpy as np
import pytest

from benchmarks.proxy import Proxy
from nnhal.client import aio, connect, embedded
from nnhal.hal import DataLocation, HalError, Memory, ModelBuilder, OperandLifeTime, Quantization
from tests.client.either import error_of, value_of
from tests.networks import adder, floats, request_for, row, status_of
from tests.servers import Served


@pytest.fixture(scope="module")
def other_server():
    with embedded(listen="127.0.0.1:0") as device:
        yield device


def difference(*order):
    b = ModelBuilder()
    inputs = {name: b.input(name, (1,)) for name in order}
    return b.build(b.sub(inputs["a"], inputs["b"]))


def dequantizer(scale):
    b = ModelBuilder()
    return b.build(b.dequantize(b.input("x", (1,), "int8", Quantization(scale))))


def adder_with_constant_in(memory):
    network = adder()
    constant = next(each for each in network.main.operands if each.dimensions == [1])
    constant.lifetime = OperandLifeTime.CONSTANT_POOL
    constant.location = DataLocation(pool_index=len(network.pools), length=4)
    network.pools.append(memory.memory)
    return network


async def new_buffer(device, model, value):
    buffer = await value_of(device.create_buffer(input_of=[model], output_of=[model]))
    await value_of(buffer.write(row(value)))
    return buffer


async def test_a_new_version_takes_over_only_if_it_is_called_alike(client, tmp_path):
    def publish(**models):
        for name, model in models.items():
            model.save(tmp_path / f"{name}.nnhal")

    publish(weights=adder(1), order=difference("a", "b"), scale=dequantizer(0.5), removed=adder())
    with Served(models_dir=tmp_path) as server:
        async with client.connect(server.target) as device:
            weights, order, scale, removed = [
                await value_of(device.open(name)) for name in ("weights", "order", "scale", "removed")
            ]
            burst = await value_of(order.burst())
            publish(weights=adder(2), order=difference("b", "a"), scale=dequantizer(0.25))
            (tmp_path / "removed.nnhal").unlink()
            server.restart(signal.SIGKILL)

            assert (await value_of(weights.run(row(1))))[0][0, 0] == 3
            bystander = await new_buffer(device, weights, 5)
            for run, inputs in ((order.run, ([9], [2])), (burst.run, ([9], [2])), (scale.run, ([4],))):
                assert "differs in its inputs: open it again" in await error_of(run, *inputs)
            assert "open it again" in await error_of(device.create_buffer, input_of=[order])
            assert "no model is called 'removed'" in await error_of(removed.run, row(1))
            assert (await value_of(bystander.read()))[0, 0] == 5
            reopened = await value_of(device.open("order"))
            assert (await value_of(reopened.run(a=[9], b=[2])))[0] == 7


async def test_a_cache_token_never_stands_in_for_the_model_in_hand(remote):
    token = np.random.default_rng().bytes(32)
    for addend, cached in ((2, False), (2, True), (3, False), (3, True), (2, False)):
        model = await value_of(remote.prepare(adder(addend), cache_token=token))
        by_token = await value_of(remote.prepare_model_from_cache(token))
        assert model.from_cache == cached
        assert [(await value_of(each.run(row(0))))[0][0, 0] for each in (model, by_token)] == [addend] * 2


def test_a_token_does_not_hide_what_server_memory_now_holds(device):
    weights, token = device.upload(np.float32([1])), np.random.default_rng().bytes(32)
    for addend in (4, 5):
        weights.write(np.float32([addend]))
        assert (
            device.prepare(adder_with_constant_in(weights), cache_token=token).run(row(0))[0][0, 0] == addend
        )


async def test_a_renewed_model_is_the_one_that_was_prepared(client, other_server):
    token = np.random.default_rng().bytes(32)
    with Proxy(other_server.target) as proxy:
        async with client.connect(proxy.target, transport="grpc") as device:
            held = await value_of(device.prepare(adder(1), cache_token=token))
            by_token = await value_of(device.prepare_model_from_cache(token))
            weights = await value_of(device.upload(np.float32([7])))
            pooled = await value_of(device.prepare(adder_with_constant_in(weights)))
            await value_of(weights.write(np.float32([8])))
            other_server.prepare_model(adder(100), token=token)
            proxy.reset()

            assert "now stands for another model" in await error_of(by_token.run, row(0))
            assert (await value_of(held.run(row(0))))[0][0, 0] == 1
            bystander = await new_buffer(device, held, 5)
            assert "server memory that held its constants" in await error_of(pooled.run, row(0))
            assert (await value_of(bystander.read()))[0, 0] == 5


async def test_another_servers_objects_are_refused_and_harm_nothing(client, remote, other_server):
    async with client.connect(other_server.target) as other:
        model, their_model = [await value_of(each.prepare(adder())) for each in (remote, other)]
        ours, theirs = await new_buffer(remote, model, 1), await new_buffer(other, their_model, 2)
        memory, burst = await value_of(other.upload(row(3))), await value_of(model.burst())

        for run in (model.run, model.submit, burst.run):
            assert "belongs to another device" in await error_of(run, theirs)
        assert "belongs to another device" in await error_of(model.run, row(7), outputs=[theirs])
        assert "live buffer" in await error_of(model.execute_synchronously, request_for([row(7)], [theirs]))
        for run in (model.run, burst.run):
            assert "from another server" in await error_of(run, memory)
        for call in (remote.prepare, remote.get_supported_operations):
            assert "from another server" in await error_of(call, adder_with_constant_in(memory))
        assert [(await value_of(each.read()))[0, 0] for each in (ours, theirs)] == [1, 2]


def test_a_token_from_before_a_restart_names_no_new_buffer():
    with Served() as server, connect(server.target) as device:
        model = device.prepare(adder())
        old = device.create_buffer(input_of=[model])
        request = request_for([old], [16])
        server.restart(signal.SIGKILL)
        (new := device.create_buffer(input_of=[model])).write(row(1))
        assert status_of(model.execute_synchronously, request) == "INVALID_ARGUMENT"
        assert model.run(new)[0][0, 0] == 2


def test_a_memory_identifier_does_not_stand_for_older_data(device):
    burst, reuse = device.prepare(adder()).burst(), request_for([row(0)], [16])
    reuse.pools[0].pool = Memory()
    burst.execute_synchronously(request_for([row(1)], [16]), [5, -1])
    assert floats(burst.execute_synchronously(reuse, [5, -1]).outputs[0]) == [2] * 4
    assert (
        status_of(burst.execute_synchronously, request_for([row(8)], [16]), [5, -1], deadline_ns=0) != "NONE"
    )
    with pytest.raises(HalError, match="memory identifier 5 was not sent"):
        burst.execute_synchronously(reuse, [5, -1])


async def test_run_op_answers_each_call_as_if_it_were_the_first(remote):
    async def run(name, *operands, **attributes):
        return [each.tolist() for each in await value_of(remote.run_op(name, operands, **attributes))]

    for _ in range(2):
        assert await run("ADD", np.int64([1]), np.int64([2])) == [[3]]
        assert "holds the integer 4294967301" in await error_of(
            run, "ADD", np.int64([2**32 + 5]), np.int64([1])
        )
        assert await run("ADD", np.int64([2**31 - 2]), np.int64([1])) == [[2**31 - 1]]
        assert await run("ADD", np.float32([1, 2]), np.array(3, np.float32)) == [[4, 5]]
        for count in (2, 4):
            parts = await run(
                "SPLIT", np.arange(4, dtype=np.float32), np.array(0, np.int32), np.array(count, np.int32)
            )
            assert parts == np.arange(4).reshape(count, -1).tolist()
        for axis, means in ((0, [2, 3]), (1, [1.5, 3.5])):
            assert await run("MEAN", np.float32([[1, 2], [3, 4]]), axes=[axis]) == [means]


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
async def test_a_finite_number_never_becomes_infinite(remote):
    assert "100001, which is beyond the range of float16" in await error_of(
        remote.run_op, "ADD", [np.float16([1]), np.int32([100001])]
    )
    assert "beyond the range of float32" in await error_of(remote.run_op, "NEG", [np.float64([1e300])])
    assert (await value_of(remote.run_op("NEG", [np.float64([np.inf])])))[0] == -np.inf
    memory = await value_of(remote.upload(np.zeros(2, np.float32)))
    assert "1e+300, which is beyond the range of float32" in await error_of(memory.write, [0.1, 1e300])
    await value_of(memory.write([0.5, np.inf]))
    assert floats(await value_of(memory.read())) == [0.5, np.inf]


async def test_server_memory_keeps_its_arrays_type(remote):
    memory = await value_of(remote.upload(np.zeros((1, 2, 3), np.float32)))
    for data, offset in [
        (np.ones((2, 3), np.int32), 0),
        (np.ones(24, np.uint8), 0),
        (np.ones(3), 0),
        (np.ones(3, ">f4"), 0),
        (np.ones((3, 2), np.float32), 0),
        (np.ones(2, np.float32), 1),
        (np.ones(6, np.float32), 4),
        (b"1234", -4),
        ("text", 0),
    ]:
        assert "INVALID_ARGUMENT" in await error_of(memory.write, data, offset)
    assert floats(await value_of(memory.read())) == [0] * 6
    assert "outside" in await error_of(memory.read, 8, -4)

    for data, offset in [(np.ones((2, 3), np.float32), 0), ([2, 3], 4), (np.float32(4).tobytes(), 20)]:
        await value_of(memory.write(data, offset))
    assert floats(await value_of(memory.read())) == [1, 2, 3, 1, 1, 4]


def test_plain_memory_takes_any_arrays_bytes_in_any_number_of_chunks():
    data = np.arange(3_000_000, dtype=np.float32)
    with embedded(max_message_mb=4) as device:
        for memory in (device.create_memory(data.nbytes + 4), device.upload(bytes(data.nbytes + 4))):
            memory.write(data[::-1], offset=4)
            assert memory.read(4) == data[::-1].tobytes()
            assert status_of(memory.write, [1.0]) == "INVALID_ARGUMENT"


async def test_arrays_are_copied_at_the_call_and_not_when_it_is_awaited(device):
    async with aio.connect(device.target) as remote:
        model, array = await remote.prepare(adder()), row(1)
        buffer, memory = await new_buffer(remote, model, 0), await remote.upload(row(0))
        request = request_for([array], [16])
        calls = [
            remote.run_op("ADD", [array, array]),
            remote.upload(array),
            buffer.write(array),
            memory.write(array),
        ]
        creating = model.create_reusable_execution(request)
        array[:], request.pools[0].pool.data = 9, row(5).tobytes()
        [total], uploaded, *_ = await asyncio.gather(*calls)
        assert [total[0, 0], floats(await uploaded.read())[0]] == [2, 1]
        assert [(await buffer.read())[0, 0], floats(await memory.read())[0]] == [1, 1]
        assert floats((await (await creating).execute_synchronously()).outputs[0]) == [6] * 4
