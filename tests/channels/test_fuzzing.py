"""Seeded noise, for the reader of frames and for a live channel."""

import contextlib
import random

import pytest

from nnhal.hal.wire.frames import END, PREFIX, FrameReader
from nnhal.protos.v1 import burst_pb2 as pb
from tests.channels.rig import RawChannel, framed
from tests.networks import adder
from tests.server.specimens import X, request_of

SIZES = [0, 1, 3, 4, 5, 1000, *range(65_527, 65_541), 200_000]  # many are about its staging buffer's


def frames_of(reader, data, rng):
    data = memoryview(data)
    while data:
        space = reader.space()
        count = min(len(space), len(data), rng.choice([1, 2, 5, 4096, 65_535, 10**6]))
        assert count
        space[:count], data = data[:count], data[count:]
        reader.received(count)
        yield from iter(reader.take, None)


@pytest.mark.parametrize("seed", range(20))
def test_frames_come_out_whole_however_the_bytes_arrive(seed):
    rng, admitted = random.Random(seed), []
    frames = [rng.randbytes(rng.choice(SIZES)) for _ in range(40)]
    reader, data = FrameReader(admitted.append), b"".join(PREFIX.pack(len(each)) + each for each in frames)
    assert list(map(bytes, list(frames_of(reader, data, rng)))) == frames
    assert admitted == [len(each) for each in frames if len(each) > 65_532]


def test_noise_never_gets_a_large_frame_that_was_not_admitted():
    def refuse(length):
        raise OverflowError(length)

    rng = random.Random(0)
    for _ in range(200):
        noise = bytes(rng.choices([0, 0, 0, 0, 0, 0, 1, 9, 255], k=500))
        with contextlib.suppress(OverflowError):
            for frame in frames_of(FrameReader(refuse), noise, rng):
                assert PREFIX.pack(len(frame)) + frame in noise


def mutated(frames, rng):
    """Two frames merge as protobuf does, which mixes their fields. Then some bytes are spoilt."""
    data = bytearray(b"".join(rng.sample(frames, rng.choice([1, 1, 2]))))
    for _ in range(rng.choice([0, 1, 1, 3])):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 0, 4])] = rng.choice([b"\0", b"\x7f", b"\xff", rng.randbytes(1)])
    return bytes(data)


def test_no_frame_harms_the_server(wire, direct):
    """Each is answered or ends its channel. The `server` fixture then looks for bugs and leaks."""
    rng, outcomes = random.Random(direct), set()
    with wire.session() as session:
        model, x = wire.prepare(adder()), X.tobytes()
        burst = wire.call("IPreparedModel/configureExecutionBurst", prepared_model=model).burst
        request = {
            "inputs": [{"location": {"pool_index": 0, "length": 16}}],
            "outputs": [{"location": {"pool_index": 1, "length": 16}}],
            "pools": [{"pool": {"data": x}}, {"pool": {"size": 16}}],
        }
        execute = {"prepared_model": model, "request": request}
        method = "IPreparedModel/executeSynchronously"
        specimens = [
            {"burst": model, "ids": [1, 2], "inputs": [x, x], "deadlines_ns": [-1, 10**9]},
            {"burst": burst, "ids": [3], "inputs": [x], "input_shapes": {"ranks_and_extents": [2, 1, 4]}},
            {"burst": model, "ids": [4], "input_places": [0, 16], "output_places": [64, 16]},
            {
                "burst": burst,
                "calls": [{"execute": {"request": request, "memory_identifier_tokens": [1, -1]}}],
            },
            {"burst": burst, "calls": [{"id": 5, "release_memory_resource": 1}], "cancel": [1, 6]},
            {"method": method, "ids": [6], "inputs": [request_of(method, **execute).SerializeToString()]},
            {"commands": [{"submit": {"fence": f"{session}/1", "execute": execute}}]},
            {"commands": [{"release": {"handles": [f"{session}/1"]}}]},
        ]
        frames, channel = [pb.BurstFrame(**each).SerializeToString() for each in specimens], None
        for _ in range(500):
            channel = channel or RawChannel(wire.call("ISession/openChannel"), direct)
            channel.socket.sendall(framed(mutated(frames, rng)) + END)
            while (reply := channel.receive()).ByteSize() and not reply.HasField("failure"):
                outcomes.update(field.name for field, _ in reply.ListFields())
            if reply.HasField("failure"):
                outcomes.add("failure")
                channel = channel.close()
        if channel:
            channel.close()
        with RawChannel(wire.call("ISession/openChannel"), direct) as channel:
            channel.send(burst=model, ids=[1], inputs=[x])
            assert channel.receive().outputs == [(X + 1).tobytes()]
    assert outcomes >= {"ids", "replies", "events", "failure"}
