import signal
import subprocess

import pytest

from nnhal.client import connect
from tests.servers import NNHAL, Served


@pytest.fixture
def path(tmp_path):
    return tmp_path / "socket"


def refusal(path):
    command = [NNHAL, "serve", f"--listen=unix:{path}", "--cache-dir="]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode
    return result.stderr


def answers(server):
    with connect(server.target) as device:
        return device.list_models() == []


def test_a_live_socket_is_refused_and_a_dead_one_replaced(path):
    with Served(listen=f"unix://{path}") as server:
        assert "Address already in use" in refusal(path)
        assert answers(server)
        server.restart(signal.SIGKILL)
        assert answers(server)
        assert server.stop() == 0
    assert not list(path.parent.iterdir())


def test_a_server_leaves_a_socket_that_is_no_longer_its_own(path):
    with Served(listen=f"unix:{path}") as first:
        path.unlink()
        with Served(listen=f"unix:{path}") as second:
            assert first.stop() == 0
            assert answers(second)


def test_a_file_at_the_path_is_kept(path):
    path.write_text("notes")
    assert "File exists" in refusal(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["notes"]
