import pytest
from click.testing import CliRunner

from nnhal.cli.main import main
from tests.client.conformance.records import addition, lines


@pytest.fixture
def conformance(device, tmp_path):
    (tmp_path / "cases.jsonl").write_bytes(lines(addition("right"), addition("wrong\x1b[2J", (11, 23))))
    return lambda *flags: CliRunner().invoke(
        main, ["conformance", str(tmp_path), "--target", device.target, *flags]
    )


def test_a_failure_is_listed_counted_and_sets_the_exit_code(conformance):
    result = conformance("--reference-kernels")
    failure, heading, row, _, total = result.stdout.splitlines()
    assert failure.startswith(r"FAILED wrong\x1b[2J, run: output 0")
    assert dict(zip(heading.split(), row.split(), strict=True)) == {
        "operation": "ADD",
        "passed": "1",
        "failed": "1",
        "numpy": "2",
    }
    assert (total, result.exit_code) == ("1 passed, 1 failed", 1)


def test_a_filtered_run_in_all_modes(conformance):
    result = conformance("--filter", "^right$", "--modes", "all")
    assert (result.stdout.splitlines()[-1], result.exit_code) == ("1 passed, 0 failed", 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--filter", "nothing"], "no case"),
        (["--filter", "("], "unterminated"),
        (["--modes", "x"], "expected all"),
    ],
)
def test_a_run_of_nothing_is_no_success(conformance, flags, message):
    result = conformance(*flags)
    assert result.exit_code
    assert message in result.output
