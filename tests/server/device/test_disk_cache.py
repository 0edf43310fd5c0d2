import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from nnhal.client import connect, embedded
from nnhal.hal import HalError, ModelBuilder
from nnhal.hal.errors import NotFoundError
from nnhal.server.device.caller import Caller
from nnhal.server.device.ledger import Account
from nnhal.server.device.model_image import ModelImage
from nnhal.server.device.models.disk_cache import DiskCache
from tests.data import ROOT
from tests.networks import adder
from tests.server.specimens import X
from tests.servers import Served

CALLER = Caller("", Account(2**30))
SIZE = 2**20


def token_of(number):
    return bytes([1 + number % 3]) * 32


def image_of(number):
    image = ModelImage(SIZE, CALLER.account)
    image.append([bytes([number]) * SIZE])
    return image


def stored(cache, token):
    digest = cache.find(CALLER, token)
    image = ModelImage(SIZE, CALLER.account)
    return bytes(image.view()) if digest and cache.load(CALLER, digest, image) else None


def kill_writers(folder):
    """Two at a time, as replicas that share a directory. It forks, so it runs in a process of its own."""
    cache, chance, hits = DiskCache(Path(folder), 8 * SIZE), random.Random(0), 0
    for _ in range(100):
        writers = []
        for first in (chance.randrange(200), chance.randrange(200)):
            if not (pid := os.fork()):
                for number in range(first, first + 50):
                    cache.store(CALLER, token_of(number), image_of(number))
                os._exit(0)
            writers.append(pid)
        time.sleep(chance.uniform(0.002, 0.012))
        for pid in writers:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        for token in map(token_of, range(3)):
            if data := stored(cache, token):
                assert data == data[:1] * SIZE
                assert token_of(data[0]) == token
                hits += 1
    assert hits


def test_writers_killed_at_100_moments_leave_no_wrong_or_torn_entry(tmp_path):
    code = f"from {__name__} import kill_writers; kill_writers({str(tmp_path)!r})"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")  # a torn entry would be logged as corrupt


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_servers_killed_while_they_write_never_give_a_wrong_model(tmp_path, seed):
    def model_of(number):
        b = ModelBuilder()
        return b.build(b.add(b.input("x", (1,)), np.full(SIZE, number, np.float32)))

    def kill_during_a_write(process):
        known = set(tmp_path.rglob("*.partial"))
        while not finished.is_set() and set(tmp_path.rglob("*.partial")) <= known:
            pass
        time.sleep(chance.uniform(0, 0.002))
        process.kill()

    chance, numbers, hits = random.Random(seed), iter(range(10**6)), 0
    with Served(cache_dir=tmp_path) as server:
        for _ in range(10):
            finished = threading.Event()
            with connect(server.target, timeout=0.5) as device:
                for number in (next(numbers), next(numbers)):
                    device.prepare_model(model_of(number), token=token_of(number))
                (killer := threading.Thread(target=kill_during_a_write, args=[server.processes[1]])).start()
                server.process.send_signal(signal.SIGSTOP)  # so that nothing is retried before the check
                with pytest.raises(HalError, match="UNAVAILABLE"):  # noqa: PT012
                    for _, number in zip(range(100), numbers, strict=False):
                        device.prepare_model(model_of(number), token=token_of(number))
                finished.set()
                killer.join()
            server.restart(signal.SIGKILL)
            with connect(server.target) as device:
                for token in map(token_of, range(3)):
                    try:
                        [output] = device.prepare_model_from_cache(token).run(np.zeros(1, np.float32))
                    except NotFoundError:
                        continue
                    assert token_of(int(output[0])) == token
                    assert (output == output[0]).all()
                    hits += 1
    assert hits >= 20  # only the entry being written may be lost


def test_a_full_disk_costs_only_the_entry(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path, 8 * SIZE)
    cache.store(CALLER, token_of(0), image_of(0))
    cache.store(CALLER, token_of(1), image_of(1))
    with monkeypatch.context() as patch, Path("/dev/full").open("wb") as full:
        patch.setattr(os, "fdopen", lambda descriptor, mode: os.close(descriptor) or full)
        cache.store(CALLER, token_of(0), image_of(3))
    assert stored(cache, token_of(0)) is None
    assert stored(cache, token_of(1)) == b"\1" * SIZE
    assert not list(tmp_path.rglob("*.partial"))


def test_a_directory_that_cannot_be_written_costs_only_the_cache(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    with embedded(cache_dir=tmp_path / "file/cache", log_level="error") as device:
        np.testing.assert_array_equal(device.prepare(adder()).run(X), [X + 1])
        assert device.prepare(adder()).from_cache


def test_eviction_takes_only_the_caches_own_files(tmp_path):
    cache = DiskCache(tmp_path, 2 * SIZE)
    cache.store(CALLER, token_of(0), image_of(0))
    [folder] = (tmp_path / "v1").iterdir()
    (other := tmp_path / "v1/data").mkdir()
    entry, abandoned = "0" * 64 + ".model", folder / "tmpabcd_123.partial"
    foreign = [other / entry, other / abandoned.name, folder / "notes.model", folder / "film.partial"]
    for path in (*foreign, abandoned):
        path.write_bytes(bytes(3 * SIZE))
        os.utime(path, (0, 0))
    (folder / entry).mkdir()
    os.utime(foreign[0], (2**32, 2**32))  # if it counted, it would leave room for nothing older
    cache.store(CALLER, token_of(1), image_of(1))
    assert all(path.exists() for path in (*foreign, folder / entry))
    assert not abandoned.exists()
    assert [bool(stored(cache, token_of(number))) for number in (0, 1)] == [False, True]
