import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

from nnhal.hal import HalError, ModelBuilder
from nnhal.server.kernels.ev import jit
from tests.data import ROOT
from tests.programs import execute, fails
from tests.server.kernels.ev.running import instantiate, run_op


def there_and_back(**attributes):
    builder = ModelBuilder()
    scale = {"q_scale": 4, "q_zp": 3, "tile_sizes": (2, 2, 2)}
    tiled = builder.op("ev.quanttess", builder.input("x", (2, 3, 2)), **scale, **attributes)
    return builder.build(builder.neg(builder.op("ev.detessdequant", tiled, shape=(2, 3, 2), **scale)))


def test_the_client_learns_each_target_and_its_reason(device):
    assert {"nnhal.ev", "nnhal.cvu", "nnhal.image"} <= {
        each.name for each in device.get_supported_extensions()
    }
    model = device.prepare(there_and_back(requested_run_target="EV74"))
    assert [(each.engine, each.note) for each in model.partitions[:2]] == [
        ("ev", "EV74 (EVXX): requested_ev74_supported:payload_stage"),
        ("ev", "A65 (A65): a65_preferred_auto_post:legacy_or_env"),
    ]
    x = np.arange(12, dtype=np.float32).reshape(2, 3, 2) / 4
    np.testing.assert_array_equal(model.run(x)[0], -x)
    with pytest.raises(HalError, match="omitted"):
        model.run(None)


def test_an_unsupported_target_is_never_replaced(monkeypatch):
    with pytest.raises(HalError, match="run_target is 'A65'"):
        instantiate(there_and_back(run_target="A65"))
    monkeypatch.setenv("NNHAL_EV_RUN_TARGET", "EV74")
    monkeypatch.setenv("SIMA_PROCESSCVU_RUN_TARGET", "A65")
    with pytest.raises(HalError, match=r"A65 \(from legacy_or_env\)"):
        run_op("cvu.feature_histogram", [np.zeros((4, 4), np.uint8)])


def test_results_are_never_overwritten():
    builder = ModelBuilder()
    frame = builder.input("frame", (4, 4, 3), "uint8")
    attributes = {"input_img_type": "RGB", "shape": (4, 4, 3), "normalize": 0, "output_dtype": "INT8"}
    run = instantiate(builder.build(builder.op("cvu.preproc", frame, **attributes)))
    results = [run(np.full((4, 4, 3), value, np.uint8))[0] for value in (1, 2)]
    assert [np.unique(each).tolist() for each in results] == [[1], [2]]


def test_sizes_that_only_an_execution_knows_are_held_to_the_limit():
    image = cv2.imencode(".png", np.zeros((1000, 1000), np.uint8))[1]
    sparse = {"tile_sizes": (1,), "tile_align_bytes": 2**16}
    for name, data, attributes in [("image.decode", image, {}), ("ev.tessellate", image[:100], sparse)]:
        builder = ModelBuilder()
        model = builder.build(builder.op(name, builder.input("x", (None,), "uint8"), **attributes))
        with fails("RESOURCE_EXHAUSTED_PERSISTENT", "the limit is 1,048,576"):
            execute(model, data, max_tensor_bytes=2**20)


def test_a_cache_folder_that_others_may_write_is_passed_over(monkeypatch, tmp_path):
    monkeypatch.setattr(jit.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(jit.tempfile, "gettempdir", lambda: "/dev/null")
    assert jit._cache_folder() == str(tmp_path / "kernels")
    (tmp_path / "kernels").chmod(0o777)
    assert jit._cache_folder() == ""


COLD_START = """
import sys, tempfile
import numpy as np
from tests.server.kernels.ev.running import instantiate, run_op
from nnhal.hal import ModelBuilder

tempfile.tempdir = "/dev/null"
run_op("ev.dequantize", [np.int8([1])], q_scale=1, q_zp=0)
assert not {"numba", "cv2", "PIL"} & set(sys.modules)

builder = ModelBuilder()
run = instantiate(builder.build(builder.op("ev.quantize", builder.input("x", None), q_scale=2, q_zp=0)))
from numba.core import event
with event.install_recorder("numba:compile") as compilations:
    unaligned = np.frombuffer(b"." + np.float32([1, 2, 3]).tobytes(), np.float32, offset=1)
    assert run(unaligned)[0].tolist() == [2, 4, 6] and run(np.ones((2, 2), np.float32))[0].sum() == 8
assert not compilations.buffer
assert not sys.modules["nnhal.server.kernels.ev.jit"]._CACHE
"""


def test_kernels_are_built_at_preparation_with_nowhere_to_write():
    nowhere = {"HOME": "/dev/null", "XDG_CACHE_HOME": "/dev/null", "NUMBA_CACHE_DIR": ""}
    subprocess.run([sys.executable, "-c", COLD_START], env=os.environ | nowhere, cwd=ROOT, check=True)
