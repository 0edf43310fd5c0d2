import json
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from nnhal.cli.main import main
from tests.networks import adder, row
from tests.servers import NNHAL, Served, eventually, is_running

BRIEF = ["--duration", "200ms", "--warmup", "0"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adder(shape=(None, None)).save("open.nnhal")
    adder().save("adder.nnhal")


def bench(*words, target=None, **env):
    runner = CliRunner(env={"NNHAL_TARGET": target, **env})
    return runner.invoke(main, ["bench", *BRIEF, *words], catch_exceptions=False)


def saved():
    return json.loads(Path("out.json").read_text())


def test_a_sweep_with_both_reports(device):
    adder(shape=(None, None)).save(name := "<img src=x onerror=alert(1)>.nnhal")
    loads = ["-n", "1,4", "-r", "50", "--poisson", "--shape", "2x8", "--priority", "high"]
    result = bench(
        name, *loads, "--max-p99", "1h", "--json", "out.json", "--html", "out.html", target=device.target
    )
    assert result.exit_code == 0, result.output
    assert [line[:15].strip() for line in result.stdout.splitlines()[3:] if line[0] != " "] == [
        "1 in flight",
        "4 in flight",
        "50/s",
    ]
    assert saved()["settings"]["request_bytes"] == 64
    assert [each["load"]["in_flight"] for each in saved()["results"]] == [1, 4, 0]
    page = Path("out.html").read_text()
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page
    assert page.count("Plotly.newPlot(  ") == 3
    assert not re.search(r"src=\"|href=", re.sub(r"(?s)<script>.*?</script>", "", page))


def test_a_missed_bound_fails_the_command(device):
    np.save("row.npy", row(1))
    result = bench("open.nnhal", "--input", "row.npy", "-n", "1", "--max-p99", "1us", target=device.target)
    assert result.exit_code == 3
    assert re.match(r"Missed: 1 in flight: p99 is \S+ ms, over 0.001 ms", result.stderr)


def test_the_search_starts_from_the_peak(device):
    words = ["-n", "1", "--find-rate", "--max-p99", "1s", "--patience", "300ms", "--json", "out.json"]
    result = bench("adder.nnhal", *words, "-d", "100ms", target=device.target)
    assert "The highest rate within bounds is" in result.stdout
    probe, *trials = saved()["results"]
    assert trials[0]["load"]["rate"] == probe["throughput"]
    assert saved()["highest_rate"] in [each["load"]["rate"] for each in trials]


def test_a_private_server_serves_a_file_over_kserve():
    assert bench("adder.nnhal", "--protocol", "kserve", "-n", "2", "--max-errors", "0").exit_code == 0


def test_client_processes_carry_the_token():
    token = CliRunner().invoke(main, ["token", "ci", "--tokens", "tokens"]).stdout.split()[-1]
    with Served(tokens="tokens") as server:
        assert "token" in bench("adder.nnhal", "-n", "1", target=server.target).stderr
        result = bench(
            "adder.nnhal", "-n", "1", "--json", "out.json", target=server.target, NNHAL_TOKEN=token
        )
    assert result.exit_code == 0
    assert token not in result.output + Path("out.json").read_text()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_reports_what_there_is_and_no_process_outlives_the_command(device, how):
    words = ["adder.nnhal", "-r", "100,200", "-d", "60", "--warmup", "0", "--json", "out.json"]
    with subprocess.Popen(
        [NNHAL, "bench", *words, "--target", device.target], stdout=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        [worker] = psutil.Process(process.pid).children()
        time.sleep(0.5)
        process.send_signal(how)
        output = process.communicate(timeout=30)[0]
    eventually(lambda: not is_running(worker))
    if how == signal.SIGINT:
        [result] = saved()["results"]
        assert (process.returncode, result["interrupted"]) == (130, True)
        assert result["requests"] == pytest.approx(100 * result["seconds"], abs=3)
        assert "interrupted after" in output


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["adder.nnhal", "--max-p99", "5"], "expected a time such as 20ms"),
        (["adder.nnhal", "--find-rate"], "needs --max-p99"),
        (["adder.nnhal", "--poisson"], "needs --rate"),
        (["adder.nnhal", "-n", "1,x"], "'x' is not a valid integer"),
        (["adder.nnhal", "-r", "1e9"], "at most 1,000,000"),
        (["adder.nnhal", "--protocol", "kserve"], "the name of a served model"),
        (["adder.nnhal", "--html", "nowhere/out.html"], "no folder nowhere"),
        (["open.nnhal"], "give its shape"),
    ],
)
def test_mistakes_are_explained(device, words, complaint):
    result = bench(*words, target=device.target)
    assert result.exit_code in (1, 2)
    assert complaint in result.stderr
