"""ONNX's own node tests, and a real transformer, through a real server."""

import importlib
import pkgutil
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from nnhal.hal import HalError
from tests.onnx_models import reference_session, saved

MODULES = [module.name for module in pkgutil.iter_modules(node_cases.__path__) if not module.ispkg]


def cases_of(modules):
    """Importing a module of the suite adds its cases to one list."""
    with warnings.catch_warnings(action="ignore"):
        for module in modules:
            importlib.import_module(f"{node_cases.__name__}.{module}")
    return node_cases._NodeTestCases


def numeric(items):
    """The items as arrays, or None if one is text, a sequence, or packed several to a byte."""
    items = [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]
    if all(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biufcV" for x in items):
        return [np.asarray(x) for x in items]
    return None


def check(case, outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(output, wanted)
        else:
            np.testing.assert_allclose(output.astype(complex), wanted.astype(complex), case.rtol, case.atol)


def passes_in_process(case, inputs, expected):
    graph = case.model.graph
    if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
        return False
    try:
        session = reference_session(case.model.SerializeToString())
        feed = {value.name: array for value, array in zip(graph.input, inputs, strict=True)}
        check(case, session.run(None, feed), expected)
    except Exception:
        return False
    return True


def run_suite(device, modules, folder):
    passed, failures = 0, []
    for case in cases_of(modules):
        [(inputs, expected)] = [map(numeric, data) for data in case.data_sets]
        if inputs is None or expected is None or not passes_in_process(case, inputs, expected):
            continue
        try:
            with device.prepare(saved(case.model, folder)) as model:
                check(case, model.run(*inputs), expected)
            passed += 1
        except (HalError, AssertionError) as error:
            failures.append(f"{case.name}: {error}")
    print(f"{passed} passed, {len(failures)} failed")
    assert not failures, "\n".join(failures)
    return passed


def test_a_sample_of_the_node_tests(device, tmp_path):
    assert run_suite(device, random.Random(0).sample(MODULES, 25), tmp_path) > 50


@pytest.mark.slow
def test_all_the_node_tests(device, tmp_path):
    assert run_suite(device, MODULES, tmp_path) > 1000


@pytest.mark.slow
def test_minilm_gives_what_onnx_runtime_gives(device):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    reference, rng = reference_session(path), np.random.default_rng(0)
    with device.prepare(path) as model:
        for shape in [(1, 1), (1, 16), (3, 7), (8, 128)]:
            feed = {
                "input_ids": rng.integers(0, 30522, shape),
                "attention_mask": np.ones(shape, np.int64),
                "token_type_ids": np.zeros(shape, np.int64),
            }
            np.testing.assert_allclose(model.run(**feed)[0], reference.run(None, feed)[0], atol=1e-5)
