"""Engine processes are killed, stopped, crashed and run out of memory at random, under mixed load."""

import collections
import contextlib
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import psutil
import pytest

from nnhal.client import connect
from nnhal.hal import HalError
from tests.networks import ENDLESS, accumulator, adder, counter, heavy, row, status_of
from tests.onnx_models import saved
from tests.server.hazards import HARMFUL, HARMLESS, hazard, with_hazards
from tests.server.watching import Watched
from tests.servers import admit, eventually

DOUBLE = """<ir_version: 10, opset_import: ["" : 21]> g (float[n] x) => (float[n] y) { y = Add(x, x) }"""


def keep_state(device, chance, folder):
    total, expected = device.prepare(accumulator()).burst(stateful=True), 0
    while True:
        expected += (step := chance.choice([-1, 1, 2]))
        assert total.run(np.float32([step])) == [expected]
        yield


def keep_a_buffer(device, chance, folder):
    model, count = device.prepare(adder()), 0
    here, there = (device.create_buffer(input_of=[model], output_of=[model]) for _ in range(2))
    here.write(row(0))
    while True:
        model.submit(there, outputs=[here], wait_for=[model.submit(here, outputs=[there])]).wait()
        np.testing.assert_array_equal(here.read(), row(count := count + 2))
        yield


def stack_rows(device, chance, folder):
    model = device.prepare(saved(onnx.parser.parse_model(DOUBLE), folder), max_batch=8)
    while True:
        inputs = [np.full(chance.randint(1, 5), chance.random(), np.float32) for _ in range(50)]
        for x, [y] in zip(inputs, model.map(inputs), strict=True):
            np.testing.assert_array_equal(y, 2 * x)
        yield


def run_wide(device, chance, folder):
    model = device.prepare(heavy(2))
    while True:
        x = np.full((1, 96, 96, 64), chance.randrange(100), np.float32)
        np.testing.assert_array_equal(model.run(x), [x])
        yield


def prepare_anew(device, chance, folder):
    while True:
        addend, rows = chance.randrange(10**6), chance.randint(1, 9)
        with device.prepare(adder(addend, (None, 4)), cache_token=b"") as model:
            assert (model.run(np.zeros((rows, 4), np.float32))[0] == addend).all()
        yield


def misbehave(device, chance, folder):
    crash, swell, freeze = (device.prepare(hazard(fault)) for fault in ("crash", "swell", "freeze"))
    looping = device.prepare(counter())
    while True:
        assert status_of(crash.run, HARMFUL) == "GENERAL_FAILURE"
        # It runs for so long that the killer may get it on every one of its tries.
        with pytest.raises(HalError, match=r"^RESOURCE_EXHAUSTED|\(SIGKILL\)$"):
            swell.run(HARMFUL)
        assert status_of(freeze.run, HARMFUL, timeout=0.05).startswith("MISSED_DEADLINE")
        assert status_of(looping.run, ENDLESS, timeout=0.05).startswith("MISSED_DEADLINE")
        assert swell.run(HARMLESS) == [1]
        yield


WORK = {"ann": [keep_state, stack_rows], "bob": [keep_a_buffer, run_wide, prepare_anew], "eve": [misbehave]}


def descriptors_and_mappings(front):
    """Those that belong to models and workers."""
    held = [path.readlink().name for path in Path(f"/proc/{front.pid}/fd").iterdir()] + [
        each.path for each in front.memory_maps()
    ]
    return [name for name in held if "memfd:nnhal" in name]


@pytest.mark.parametrize(("seed", "seconds"), [(0, 4), pytest.param(1, 150, marks=pytest.mark.slow)])
@pytest.mark.timeout(400)
def test_no_wrong_answer_lost_state_hang_or_leftover(tmp_path, seed, seconds):
    tokens = admit(tmp_path / "tokens", *WORK)
    flags = {"memory_mb": 1000, "caller_memory_mb": 300, "memory_cache_mb": 0, "tokens": tmp_path / "tokens"}
    rounds, end = collections.Counter(), time.monotonic() + seconds

    def work(name, job):
        with connect(server.target, token=tokens[name]) as device:
            for _ in job(device, random.Random(f"{seed} {job.__name__}"), tmp_path):
                rounds[job.__name__] += 1
                if time.monotonic() > end:
                    break

    with (
        Watched(tmp_path, with_hazards(tmp_path), threads=2, **flags) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        front, chance = server.processes[1], random.Random(seed)
        clients = [pool.submit(work, name, job) for name, jobs in WORK.items() for job in jobs]
        while time.monotonic() < end:
            time.sleep(chance.uniform(0.02, 0.2))
            victims = server.engines if chance.random() < 0.98 else server.processes[2:3]
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                chance.choice(victims).send_signal(chance.choice([signal.SIGKILL, signal.SIGSTOP]))
                rounds["signals"] += 1
        for client in clients:
            client.result(60)
        print(dict(rounds))
        eventually(lambda: len(server.processes) <= 3)
        eventually(lambda: not server.metric("nnhal_memory_used_bytes"))
        assert (server.processes[1], descriptors_and_mappings(front)) == (front, [])
        assert {record["message"] for record in server.records("error")} <= {
            "the fork server has ended; starting another"
        }
