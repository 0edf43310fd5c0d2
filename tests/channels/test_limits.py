"""A client that breaks the rules, or does not read, harms only itself."""

import mmap
import os
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnhal.client import connect
from tests.channels.rig import LARGE, MB, RawChannel, dial, framed, large
from tests.networks import adder, row
from tests.server.specimens import X, request_of
from tests.servers import eventually


@pytest.mark.parametrize("length", [8 * MB + 1, 2**32 - 1])
def test_a_frame_over_the_limit_is_refused_from_its_prefix(channel, length):
    channel.socket.sendall(struct.pack("<I", length))
    assert "--max-message-mb" in channel.receive().failure.message
    assert channel.receive() is None


def test_a_frame_is_on_the_ledger_from_its_prefix_until_its_channel_goes(server, channel):
    before = server.front_bytes()
    channel.socket.sendall(struct.pack("<I", 8 * MB) + b"half")
    eventually(lambda: server.front_bytes() == before + 8 * MB)
    channel.close()
    eventually(lambda: server.front_bytes() < before)


def test_a_stranger_who_speaks_another_protocol_is_dropped(wire, direct):
    with wire.session(), dial(wire.call("ISession/openChannel"), direct) as connection:
        connection.sendall(b"GET /")
        connection.settimeout(4)  # less than a silent one gets
        assert connection.recv(1) == b""


def test_a_client_that_does_not_read_is_held_back_and_loses_nothing(server, wire, channel):
    frame = framed(burst=wire.prepare(adder(shape=LARGE)), ids=[7], inputs=[large(0).tobytes()])
    sent = channel.send_until_held_back(frame, 400 * MB)
    assert sent < 100 * MB
    assert server.front_bytes() < 150 * MB
    with connect(server.target, token=server.tokens["bob"]) as other:
        assert_array_equal(other.prepare(adder()).run(row(1)), [row(2)])
    outputs = []
    while len(outputs) < sent // len(frame):
        outputs += channel.receive().outputs
    assert set(outputs) == {large(1).tobytes()}


def test_a_client_that_only_says_it_has_finished_is_held_back_too(wire):
    with wire.session(), RawChannel(wire.call("ISession/openChannel"), "shm") as channel:
        assert channel.send_until_held_back(bytes(4096), 2 * MB) < 2 * MB


def test_replies_that_nobody_reads_stay_within_the_callers_memory(server, wire, channel):
    memory = wire.call("IMemory/create", size=4 * MB).memory
    read = request_of("IMemory/read", memory=memory, length=4 * MB).SerializeToString()
    channel.socket.sendall(framed(method="IMemory/read", ids=[1], inputs=[read]) * 150)
    eventually(lambda: server.front_bytes() > 100 * MB)
    assert server.front_bytes() < 512 * MB


def test_a_client_that_is_over_its_memory_can_still_release_some(server, wire, channel):
    spare = wire.call("IMemory/create", size=506 * MB).memory  # of 512
    before = server.front_bytes()
    with RawChannel(wire.call("ISession/openChannel"), "tcp") as other:
        other.socket.sendall(struct.pack("<I", 8 * MB))
        eventually(lambda: server.front_bytes() > before + 8 * MB)
        release = request_of("ISession/release", handles=[spare]).SerializeToString()
        channel.send(method="ISession/release", ids=[1], inputs=[release])
        assert channel.receive().ids == [1]


@pytest.fixture
def shared(wire):
    with wire.session(), RawChannel(wire.call("ISession/openChannel"), "shm") as channel:
        yield channel, channel.enter_context(mmap.mmap(channel.memory, 0))


def test_shared_memory_cannot_be_resized_and_places_stay_inside_it(wire, shared):
    (channel, memory), model = shared, wire.prepare(adder())
    for size in (0, 2 * len(memory)):
        with pytest.raises(PermissionError):
            os.ftruncate(channel.memory, size)
    memory[:16] = X.tobytes()
    for inputs, outputs in [
        ([len(memory) - 8, 16], [64, 16]),
        ([0, 16], [2**64 - 1, 2**64 - 1]),
        ([0, 15], [64, 16]),
        ([0], [64, 16]),
        ([0, 16], []),
    ]:
        channel.send(burst=model, ids=[1], input_places=inputs, output_places=outputs)
        assert channel.receive().replies[0].HasField("error"), (inputs, outputs)
    channel.send(burst=model, ids=[1], input_places=[0, 16], output_places=[64, 15])
    assert channel.receive().outputs == [(X + 1).tobytes()]
    assert memory[64:96] == bytes(32)
    channel.send(burst=model, ids=[1], input_places=[0, 16], output_places=[64, 16])
    assert channel.receive().outputs_placed
    assert memory[64:96] == (X + 1).tobytes() + bytes(16)


def test_places_are_refused_where_no_memory_is_shared(wire):
    with wire.session(), RawChannel(wire.call("ISession/openChannel"), "tcp") as channel:
        channel.send(burst=wire.prepare(adder()), ids=[1], input_places=[0, 16], output_places=[0, 16])
        assert "need a channel with shared memory" in channel.receive().replies[0].error.message


def test_rewriting_an_input_changes_only_ones_own_results(server, wire, shared):
    (channel, memory), size = shared, large(0).nbytes
    model = wire.prepare(adder(shape=LARGE))
    with connect(server.target, token=server.token, transport="shm") as device:
        burst = device.prepare(adder(shape=LARGE)).burst()
        for number in range(20):
            channel.send(burst=model, ids=[number], input_places=[0, size], output_places=[size, 0])
            pending = burst.submit(large(number))
            for value in (1, 2) * 10:
                memory[:size] = np.full(LARGE, value, np.float32).tobytes()
            assert_array_equal(pending.result(), [large(number + 1)])
            assert len(channel.receive().outputs[0]) == size
