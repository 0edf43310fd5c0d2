"""Clients that are not Python, against a real server: `make interop`."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
import tritonclient.grpc

from benchmarks import triton
from nnhal.hal import ModelBuilder
from tests.data import ROOT
from tests.servers import Served

pytestmark = pytest.mark.slow

# More than one chunk of an upload.
WEIGHTS = np.random.default_rng(0).integers(-3, 4, (600, 512)).astype(np.float32)


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    b = ModelBuilder()
    y = b.fully_connected(x := b.input("x", (None, 512)), WEIGHTS, np.zeros(600, np.float32))
    b.build(y=y, positive=b.relu(x)).save(path := tmp_path_factory.mktemp("models") / "dense.nnhal")
    return path


@pytest.fixture(scope="module")
def server(model_file):
    with Served(models_dir=model_file.parent) as served:
        yield served


def output_of(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


@pytest.mark.parametrize("flags", [[], ["--streaming"], ["-b", "4"]], ids=str)
def test_perf_analyzer(server, flags):
    with tritonclient.grpc.InferenceServerClient(server.target) as client:
        [before] = client.get_inference_statistics().model_stats
        assert triton.perf_analyzer(server.target, "dense", *flags, in_flight=8) > 0
        [after] = client.get_inference_statistics().model_stats
    assert after.inference_count > before.inference_count


def test_the_manuals_grpcurl_script(server):
    [script] = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/other-languages.md").read_text(), re.DOTALL)
    printed = output_of("sh", "-ec", script, env=os.environ | {"NNHAL_TARGET": server.target})
    services, _, reply = printed.partition("{")
    assert {"nnhal.v1.IDevice", "inference.GRPCInferenceService"} <= set(services.split())
    assert json.loads("{" + reply)["outputs"] == ["AAAAAAAAAEA="]


def test_grpcurl_with_typed_contents(server):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 512], "contents": {"fp32_contents": [-1] * 512}}
    request = json.dumps({"model_name": "dense", "inputs": [x], "outputs": [{"name": "positive"}]})
    method = "inference.GRPCInferenceService/ModelInfer"
    reply = json.loads(output_of("grpcurl", "-plaintext", "-d", request, server.target, method))
    assert reply["outputs"] == [{"name": "positive", "datatype": "FP32", "shape": ["1", "512"]}]
    assert reply["raw_output_contents"] == ["A" * 2731 + "="]  # 2,048 zero bytes


def test_the_node_client(server, model_file, tmp_path):
    inputs = np.random.default_rng(1).integers(-3, 4, (40, 1, 512)).astype(np.float32)
    paths = [tmp_path / f"{i}.bin" for i in range(len(inputs))]
    for x, path in zip(inputs, paths, strict=True):
        x.tofile(path)
    paths[20].write_bytes(b"short")

    for cached in (False, True):
        printed = output_of("node", ROOT / "examples/node/run.js", server.target, model_file, *paths)
        prepared, single, *burst = map(json.loads, printed.splitlines())
        assert prepared == {"fromCache": cached}
        assert "expected 2048 bytes" in burst.pop(20)["error"]
        for x, result in zip([inputs[0], *np.delete(inputs, 20, 0)], [single, *burst], strict=True):
            y, positive = (
                np.frombuffer(bytes.fromhex(t["hex"]), "f").reshape(t["shape"]) for t in result["outputs"]
            )
            np.testing.assert_array_equal(y, x @ WEIGHTS.T, strict=True)
            np.testing.assert_array_equal(positive, x.clip(0), strict=True)
