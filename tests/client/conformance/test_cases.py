import lzma
from dataclasses import replace

import numpy as np
import pytest

from nnhal.client.conformance import Case, Mismatch, check_failure, check_outputs, load_cases, select_cases
from nnhal.hal import ErrorStatus, HalError
from tests.client.conformance.records import addition, lines


def test_a_folder_holds_plain_and_compressed_files(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(lines(addition("one")) + b"\n")
    (tmp_path / "b.jsonl.xz").write_bytes(lzma.compress(lines(addition("two"), addition("three"))))
    assert [case.name for case in load_cases(tmp_path)] == ["one", "two", "three"]


@pytest.mark.parametrize("line", [b"{", b"[]", b'{"name": "x"}', b"\xff"])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "a.jsonl").write_bytes(lines(addition("one")) + line)
    with pytest.raises(HalError, match=r"a\.jsonl, line 2: expected a case"):
        list(load_cases(tmp_path))


def test_selection_is_by_name_or_operation_and_repeats_with_its_seed():
    cases = [Case.from_record(addition(f"case_{number}")) for number in range(100)]

    def names(*arguments):
        return [case.name for case in select_cases(cases, *arguments)]

    assert names("_99$") == ["case_99"]
    assert len(names("^ADD$", 0.1, 1)) == 10
    assert names("", 0.1, 1) == names("", 0.1, 1) != names("", 0.1, 2)


@pytest.mark.parametrize(
    ("changes", "near", "far"),
    [
        ({}, 11.00001, 11.00002),
        ({}, 11, np.nan),
        ({"isRelaxed": True}, 11.05, 11.07),
        ({"kind": "TENSOR_FLOAT16"}, 11.05, 11.07),
        ({"kind": "TENSOR_QUANT8_ASYMM"}, 10, 9),
        ({"kind": "TENSOR_QUANT8_ASYMM", "name": "mobilenet_quantized"}, 14, 15),
        ({"kind": "TENSOR_INT32"}, 12, 13),
    ],
)
def test_tolerances(changes, near, far):
    case = Case.from_record(addition(**{"name": "add"} | changes))
    check_outputs(case, [np.array([near, 22], case.expected[0].dtype)])
    with pytest.raises(Mismatch, match="1 of 2 elements differ; at 0 expected 11"):
        check_outputs(case, [np.array([far, 22], case.expected[0].dtype)])


def test_an_ignored_output_must_still_have_its_shape():
    case = Case.from_record(addition("add", output={"isIgnored": True}))
    check_outputs(case, [np.zeros(2, np.float32)])
    with pytest.raises(Mismatch, match=r"expected float32\[2\], got float32\[1, 2\]"):
        check_outputs(case, [np.zeros((1, 2), np.float32)])


def test_samples_are_judged_by_their_frequencies():
    samples = np.array([[0, 1, 1, 1]], np.int32)
    case = Case.from_record(addition("draw", expectedMultinomialDistributionTolerance=0.025))
    case = replace(case, inputs=[np.log([[1, 3]])], expected=[0 * samples])
    check_outputs(case, [samples])
    with pytest.raises(Mismatch, match="class frequencies"):
        check_outputs(case, [1 - samples])


@pytest.mark.parametrize(
    ("name", "due", "undue"),
    [
        ("illegal", ErrorStatus.GENERAL_FAILURE, ErrorStatus.DEVICE_UNAVAILABLE),
        ("while_infinite_loop", ErrorStatus.MISSED_DEADLINE_TRANSIENT, ErrorStatus.GENERAL_FAILURE),
    ],
)
def test_not_every_error_is_the_expected_one(name, due, undue):
    case = Case.from_record(addition(name, expectFailure=True))
    check_failure(case, HalError(due, ""))
    with pytest.raises(Mismatch, match=undue.name):
        check_failure(case, HalError(undue, ""))
