import numpy as np
import pytest

from nnhal.client import connect
from nnhal.hal import Model
from tests.data import data_file
from tests.server.excesses import ONE_GIGABYTE
from tests.server.fuzzing import BATCHES, Fuzzer
from tests.server.specimens import Wire
from tests.server.watching import Watched


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Watched(tmp_path_factory.mktemp("mutants"), log_level="warning", **ONE_GIGABYTE) as server:
        yield server


def check(server, send, seed):
    with Wire(server.target) as wire:
        send(fuzzer := Fuzzer(wire, seed))
    assert fuzzer.faults == []
    assert server.records("error") == []
    assert server.peak_bytes() < 2**30
    codes = {code for _, code in fuzzer.outcomes}
    assert codes >= {"OK", "INVALID_ARGUMENT"}, "the mutants must reach past the first checks"
    print(dict(fuzzer.outcomes))


def test_a_sample_of_mutants(server):
    check(server, lambda f: (f.models(150, "V1_0.jsonl.xz"), f.requests(140), f.commands(60)), seed=-1)


def test_a_subnormal_scale_does_not_reach_xnnpack(server):
    model = Model.load(data_file("models/tiny_kws_dscnn_int8.tflite"))
    model.main.operands[model.main.operations[7].outputs[0]].scale = 1e-38
    with connect(server.target) as device:
        assert device.prepare(model).run(np.zeros((1, 49, 10, 1), np.int8))[0].shape == (1, 12)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seed", "count"), BATCHES)
def test_mutants_cause_no_crash_hang_or_unhandled_exception(server, kind, seed, count):
    check(server, lambda fuzzer: getattr(fuzzer, kind)(count), seed)
