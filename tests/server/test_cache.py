"""Cache tokens, as the vendor suite checks cache files."""

import itertools
import threading

import numpy as np
import pytest

from benchmarks.proxy import Proxy
from nnhal.client import connect, embedded
from nnhal.hal import HalError, ModelBuilder, PrepareModelConfig
from tests.networks import adder, row, status_of
from tests.servers import Served

TOKEN, OTHER = bytes(range(32)), bytes(range(1, 33))


def large(seed, rows=600):
    b = ModelBuilder()
    weights = np.random.default_rng(seed).random((rows, 1000), np.float32)
    return b.build(b.fully_connected(b.input("x", (1, 1000)), weights, np.zeros(rows, np.float32)))


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    """A server that keeps nothing in memory, so that every reload reads its cache directory."""
    folder = tmp_path_factory.mktemp("cache")
    with embedded(cache_dir=folder, memory_cache_mb=0, disk_cache_mb=8, log_level="error") as device:
        yield device, folder


@pytest.fixture
def saved(on_disk):
    device, folder = on_disk
    for file in folder.glob("*/*/*"):
        file.unlink()
    device.prepare_model(adder(5), token=TOKEN).release()
    [model_file], [token_file] = folder.rglob("*.model"), folder.rglob("*.token")
    return device, model_file, token_file


def test_after_a_restart_a_prepare_uploads_nothing(tmp_path):
    x = np.ones((1, 1000), np.float32)
    with Served(cache_dir=tmp_path) as server:
        with connect(server.target) as device:
            first = device.prepare(large(0))
            expected = first.run(x)
        server.restart()
        with Proxy(server.target) as proxy, connect(proxy.target, transport="grpc") as device:
            second = device.prepare(large(0))
            assert proxy.bytes_to_server < 5000
            np.testing.assert_array_equal(second.run(x), expected)
            assert (first.from_cache, second.from_cache, device.prepare(large(1)).from_cache) == (
                False,
                True,
                False,
            )
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))


def test_save_reload_and_run(saved):
    device, *_ = saved
    assert device.get_number_of_cache_files_needed().num_model_cache == 1
    with device.prepare_model_from_cache(TOKEN) as model:
        np.testing.assert_array_equal(model.run(row(1)), [row(6)])
    with device.prepare_model_from_cache(TOKEN, config=PrepareModelConfig(reference_kernels=True)) as model:
        assert [partition.engine for partition in model.partitions] == ["numpy"]


def test_tokens_that_name_nothing(saved):
    device, *_ = saved
    device.prepare_model(adder(), token=bytes(32)).release()
    for token in (bytes([1]) + TOKEN[1:], bytes(32), b""):
        assert status_of(device.prepare_model_from_cache, token) == "GENERAL_FAILURE"
    assert status_of(device.prepare_model_from_cache, b"short") == "INVALID_ARGUMENT"
    assert status_of(device.prepare_model, adder(), token=TOKEN + b"!") == "INVALID_ARGUMENT"


SPOILERS = {
    "a bit flipped": lambda data: data[:3] + bytes([data[3] ^ 1]) + data[4:],
    "bytes appended": lambda data: data + b"\0\0",
    "truncated": lambda data: data[:-1],
    "emptied": lambda data: b"",
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_corrupt_entry_is_a_miss_and_heals(saved, spoil):
    device, model_file, token_file = saved
    model_file.write_bytes(spoil(model_file.read_bytes()))
    with pytest.raises(HalError, match="GENERAL_FAILURE: no intact model"):
        device.prepare_model_from_cache(TOKEN)
    with device.prepare(adder(5), cache_token=TOKEN) as model:
        assert not model.from_cache
    device.prepare_model_from_cache(TOKEN).release()

    unseen = np.random.default_rng().bytes(32)
    token_file.with_stem(unseen.hex()).write_bytes(spoil(token_file.read_bytes()))
    assert status_of(device.prepare_model_from_cache, unseen) == "GENERAL_FAILURE"


def test_another_models_files_do_not_pass(saved):
    device, model_file, token_file = saved
    token_file.with_stem(OTHER.hex()).write_bytes(token_file.read_bytes())
    adder(9).save(model_file)
    for token in (TOKEN, OTHER):
        assert status_of(device.prepare_model_from_cache, token) == "GENERAL_FAILURE"


def test_overwriting_during_reloads_never_gives_a_wrong_model(saved, tmp_path):
    device, model_file, _ = saved
    adder(9).save(tmp_path / "impostor")
    contents, stop = [model_file.read_bytes(), (tmp_path / "impostor").read_bytes()], threading.Event()

    def overwrite():
        for data in itertools.takewhile(lambda _: not stop.wait(0.0005), itertools.cycle(contents)):
            model_file.write_bytes(data)

    (thread := threading.Thread(target=overwrite)).start()
    outcomes = set()
    try:
        for _ in range(100):
            try:
                with device.prepare_model_from_cache(TOKEN) as model:
                    outcomes.add(model.run(row(1))[0][0, 0])
            except HalError as error:
                outcomes.add(error.status.name)
    finally:
        stop.set()
        thread.join()
    assert outcomes <= {6, "GENERAL_FAILURE"}


def test_the_directory_keeps_to_its_budget(on_disk):
    device, folder = on_disk
    for seed in range(5):
        device.prepare(large(seed)).release()
    assert sum(file.stat().st_size for file in folder.glob("*/*/*")) <= 8 * 2**20
    assert [device.prepare(large(seed)).from_cache for seed in (4, 0)] == [True, False]
