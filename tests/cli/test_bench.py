import contextlib
import json
import re
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from nnhal.cli.main import main
from nnhal.hal import ErrorStatus, HalError
from tests.client.load.simulation import queueing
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


@pytest.fixture
def simulated(monkeypatch):
    """Runs the command against a simulated server that takes 2 ms, with no clock."""
    tester = SimpleNamespace(
        request_bytes=4, transports={"grpc"}, interrupted=False, interrupt=None, serve=queueing(0.002)
    )
    tester.run = lambda load, progress: tester.serve(load)
    monkeypatch.setattr("nnhal.cli.bench.LoadTester", lambda *_: contextlib.nullcontext(tester))
    reports = ["-d", "5s", "--json", "out.json", "--html", "out.html"]
    tester.bench = lambda *words: bench("m", *reports, *words, target="127.0.0.1:1")
    return tester


def page_text():
    return " ".join(re.sub(r"(?s)<script.*?</script>|<.*?>", " ", Path("out.html").read_text()).split())


def rows(result):
    return [line.split() for line in result.stdout.splitlines() if re.match(r"[\d,.]+(/s| in flight)", line)]


def test_a_sweep_with_both_reports(device):
    adder(shape=(None, None)).save(name := "<img src=x onerror=alert(1)>.nnhal")
    loads = ["-n", "1,4", "-r", "50", "--poisson", "--shape", "2x8", "--priority", "high"]
    result = bench(
        name, *loads, "--max-errors", "0", "--json", "out.json", "--html", "out.html", target=device.target
    )
    assert result.exit_code == 0, result.output
    assert [(row[0], row[-1]) for row in rows(result)] == [("1", "pass"), ("4", "pass"), ("50/s", "pass")]
    assert saved()["settings"]["request_bytes"] == 64
    assert [each["load"]["in_flight"] for each in saved()["results"]] == [1, 4, 0]
    page = Path("out.html").read_text()
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page
    assert page.count("Plotly.newPlot(  ") == 3
    assert not re.search(r"src=\"|href=", re.sub(r"(?s)<script>.*?</script>", "", page))


@pytest.mark.parametrize(
    ("words", "used"),
    [
        ([], "shm"),
        (["--transport", "tcp"], "tcp"),
        (["--transport", "grpc", "--protocol", "single"], "grpc"),
        (["--protocol", "kserve"], "grpc"),
    ],
)
def test_the_reports_name_the_transport_that_was_used(words, used):
    result = bench("adder.nnhal", "-n", "1", "--json", "out.json", "--html", "out.html", *words)
    assert f"Requests went by {used}." in result.stdout
    assert saved()["settings"]["transport"] == used
    assert f"transport {used}" in page_text()


def test_a_transport_that_cannot_be_had_is_an_error():
    with Served(direct_listen="off") as server:
        result = bench("adder.nnhal", target=server.target, NNHAL_TRANSPORT="tcp")
    assert (result.exit_code, "no tcp channel" in result.stderr) == (1, True)
    result = bench("adder.nnhal", "--protocol", "kserve", "--transport", "shm")
    assert (result.exit_code, "KServe goes by grpc" in result.stderr) == (2, True)


def test_a_missed_bound_fails_the_command(device):
    np.save("row.npy", row(1))
    result = bench("open.nnhal", "--input", "row.npy", "-n", "1", "--max-p99", "1us", target=device.target)
    assert result.exit_code == 3
    assert re.match(r"Missed: 1 in flight: p99 is \S+ ms, over 0.001 ms", result.stderr)


def test_the_search_starts_from_the_peak_and_headlines_the_latency_at_its_answer(simulated):
    result = simulated.bench("--find-rate", "--poisson", "--max-p99", "20ms")
    assert result.exit_code == 0
    probe, *trials = saved()["results"]
    assert (trials[0]["load"]["rate"], probe["verdict"]) == (probe["throughput"], None)
    found = [each for each in trials if each["load"]["rate"] == saved()["highest_rate"]]
    assert [each["verdict"]["outcome"] for each in found] == ["pass", "pass"]
    p99 = saved()["highest_rate_latency_ms"]["p99"]
    assert p99 == max(each["latency_ms"]["p99"] for each in found) <= 20 < probe["latency_ms"]["p99"]
    assert result.stdout.endswith(f"and p99 at {p99:.1f} ms.\n")
    assert f"{p99:.1f} ms p99 at that rate" in page_text()
    assert "at the peak" not in page_text()


def test_a_search_that_finds_nothing_says_how_low_it_went(simulated):
    result = simulated.bench("--find-rate", "--max-p99", "1ms")
    assert (result.exit_code, saved()["highest_rate"]) == (3, None)
    assert "one under 7.67/s would not reach 459 requests" in result.stderr


def test_a_row_has_its_count_offered_rate_and_verdict_with_the_reason(simulated):
    result = simulated.bench("-r", "2,200,1000", "--max-p99", "20ms")
    assert result.exit_code == 3
    assert [(*row[:3], row[-1]) for row in rows(result)] == [
        ("2/s", "10", "2.00", "unproven"),
        ("200/s", "1,000", "200", "pass"),
        ("1,000/s", "5,000", "1,000", "fail"),
    ]
    for text in (result.stdout, page_text()):
        assert "0 of 10 requests missed 20 ms, but p99 needs at least 459 requests" in text
        assert "p99 is 2.00 ms, within 20 ms" in text
        assert "the server fell behind" in text
        assert "raise --max-duration" in text
    assert [miss.split(":")[0] for miss in saved()["misses"]] == ["2/s", "1,000/s"]


def test_a_load_that_was_run_again_for_longer_is_one_result(simulated):
    result = simulated.bench("-n", "1", "-d", "100ms", "--max-p99", "20ms")
    assert (result.exit_code, [row[-1] for row in rows(result)]) == (0, ["unproven", "pass"])
    [kept], [superseded] = saved()["results"], saved()["superseded"]
    assert superseded["requests"] == 50
    assert kept["requests"] >= 459


@pytest.mark.parametrize("loads_run", [0, 1])
def test_a_test_that_breaks_off_leaves_no_report_that_passes(simulated, loads_run):
    words = ["-r", "100,200", "--max-errors", "0"]
    assert simulated.bench(*words).exit_code == 0
    assert "Every bound was met" in page_text()

    def serve(load):
        if load.rate > 100 * loads_run:
            raise HalError(ErrorStatus.DEVICE_UNAVAILABLE, "the server has gone")
        return queueing(0.002)(load)

    simulated.serve = serve
    assert simulated.bench(*words).exit_code == 1
    assert (len(saved()["results"]), saved()["misses"]) == (loads_run, ["the test did not run to its end"])
    assert "Every bound was met" not in page_text()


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
        assert saved()["misses"] == ["the test did not run to its end"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["adder.nnhal", "--max-p99", "5"], "expected a time such as 20ms"),
        (["adder.nnhal", "--find-rate"], "needs --max-p99"),
        (["adder.nnhal", "--max-errors", "nan"], "must be 0 or more, got nan"),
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
