"""Clients that are killed mid-burst, holding buffers and fences, leave nothing behind."""

import subprocess
import sys
import time

import pytest

from tests.data import ROOT
from tests.server.watching import Watched
from tests.servers import eventually

# Each client is forked before gRPC starts in it, which saves importing everything again.
CLIENTS = """
import itertools, os, signal, sys
import numpy as np
from nnhal.client import connect
from tests.networks import adder

target, count = sys.argv[1], int(sys.argv[2])
network, x = adder(shape=(64, 1024)), np.ones((64, 1024), np.float32)

def live_and_die():
    device = connect(target)
    model = device.prepare(network)
    buffers = [device.create_buffer(input_of=[model], output_of=[model]) for _ in range(2)]
    buffers[0].write(x)
    gate, memory = device.create_fence(), device.upload(x)
    fence = model.submit(buffers[0], outputs=buffers[1:], wait_for=[gate])
    for number, _ in enumerate(model.map(itertools.repeat(x))):
        if number == 20:
            os.kill(os.getpid(), signal.SIGKILL)

for _ in range(count // 4):
    for pid in [os.fork() or live_and_die() for _ in range(4)]:
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
"""


def kill_clients(server, count):
    subprocess.run([sys.executable, "-c", CLIENTS, server.target, str(count)], cwd=ROOT, check=True)
    eventually(lambda: not any(value for key, value in server.metrics().items() if key[0] == "nnhal_objects"))


def test_their_objects_and_bytes_are_freed(tmp_path):
    with Watched(tmp_path, session_grace=0.1, memory_cache_mb=0) as server:
        kill_clients(server, 8)
        eventually(lambda: server.metrics()["nnhal_memory_used_bytes",] == 0)
        assert not server.records("error")


@pytest.mark.slow
def test_two_hundred_leave_memory_where_it_was(tmp_path):
    def resident_after(count):
        kill_clients(server, count)
        time.sleep(5)  # in which free memory goes back to the system
        return server.processes[1].memory_info().rss

    with Watched(tmp_path) as server:
        warm, after = resident_after(20), resident_after(200)
    print(f"bytes in the serving process: {warm:,} warm, {after:,} after 200 clients")
    assert after <= 1.1 * warm
