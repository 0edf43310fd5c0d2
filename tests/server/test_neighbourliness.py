"""What a server that is left running, and its clients, must not do to the processes around them."""

import os
import shutil
import time

import numpy as np
import pytest
from onnx import helper, numpy_helper

from nnhal.client import connect
from nnhal.hal import HalError
from tests.networks import adder, heavy
from tests.onnx_models import onnx_model, saved, tensor
from tests.server.specimens import X
from tests.servers import Served, eventually, is_running


@pytest.fixture(scope="module")
def server():
    with Served(threads=2, memory_cache_mb=0) as server:
        yield server


def wide_onnx(folder):
    """Its one intermediate tensor takes 64 kB for each row."""
    weights = numpy_helper.from_array(np.ones((8, 2**14), np.float32), "w")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("ReduceSum", ["h"], ["y"])]
    inputs, outputs = [tensor("x", "float32", ["rows", 8])], [tensor("y", "float32", [1, 1])]
    return saved(onnx_model(nodes, inputs, outputs, initializer=[weights]), folder)


def processor_seconds(server):
    return sum(sum(process.cpu_times()[:2]) for process in server.processes)


def test_no_runtime_spins_once_its_work_is_done(server, tmp_path):
    with connect(server.target) as device:
        models = {device.prepare(heavy(1)): (1, 96, 96, 64), device.prepare(wide_onnx(tmp_path)): (256, 8)}
        for _ in range(20):  # enough for both to get their instance with several threads
            for model, shape in models.items():
                model.run(np.ones(shape, np.float32))
        time.sleep(0.5)
        before = processor_seconds(server)
        time.sleep(0.5)
        assert processor_seconds(server) - before < 0.05


def test_releasing_a_model_gives_its_runtimes_memory_back(server, tmp_path):
    with connect(server.target) as device:
        model = device.prepare(wide_onnx(tmp_path))
        before = server.resident_bytes()
        model.run(np.ones((2048, 8), np.float32))
        model.release()
        eventually(lambda: server.resident_bytes() < before + 2**25)


def test_a_model_is_cached_by_content_wherever_its_file_lies(device, tmp_path):
    adder(41).save(tmp_path / "a.nnhal")
    assert not device.prepare(tmp_path / "a.nnhal").from_cache
    assert device.prepare(shutil.move(tmp_path / "a.nnhal", tmp_path / "b.nnhal")).from_cache


def test_the_front_loads_no_runtime_and_engines_hold_no_socket_or_secret(tmp_path):
    environment = {**os.environ, "NNHAL_TOKEN": "secret", "OPENBLAS_NUM_THREADS": "4"}
    with Served({"env": environment}) as server, connect(server.target) as device:
        device.prepare(adder()).run(X)
        device.prepare(wide_onnx(tmp_path)).run(np.ones((1, 8), np.float32))
        device.run_op("ev.quantize", [X], q_scale=2, q_zp=0)
        front, *engines = server.processes[1:]
        mapped = " ".join(each.path for each in front.memory_maps())
        assert not [name for name in ("litert", "onnxruntime", "llvmlite", "cv2") if name in mapped]
        assert len(engines) >= 3
        for engine in filter(is_running, engines):
            assert not engine.net_connections("inet")
            assert "NNHAL_TOKEN" not in engine.environ()
        assert engines[0].num_threads() == 1  # or its forks would lack the others
        assert engines[0].num_fds() == 4  # the standard three and its channel
        assert engines[0].name() == "nnhal-engine" != front.name()
        assert "cygrpc" not in " ".join(each.path for each in engines[0].memory_maps())  # forked before it


@pytest.mark.slow
def test_pings_do_not_end_a_long_quiet_call(server):
    """A server with gRPC's defaults would drop the connection at the third ping."""
    with connect(server.target) as device:
        kept = device.upload(X)
        with pytest.raises(HalError, match="not activated within"):
            device.create_fence(timeout=20).wait()
        np.testing.assert_array_equal(device.prepare(adder()).run(kept), [X + 1])
