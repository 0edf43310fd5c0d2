"""Real `nnhal serve` processes, for tests that stop, kill or restart a server."""

import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from nnhal.server.tokens import new_token

NNHAL = str(Path(sys.executable).parent / "nnhal")


class Served:
    """Keywords are flags. The server listens on a free loopback port, and keeps it through `restart`.

    `popen` has further arguments for its process, such as `stderr` or `env`.
    """

    def __init__(self, popen=None, **flags):
        self.popen = popen or {}
        self.flags = {"listen": "127.0.0.1:0", "cache_dir": "", "log_level": "warning", **flags}
        self.start()

    def start(self):
        command = [NNHAL, "serve"]
        for name, value in self.flags.items():
            flag = "--" + name.replace("_", "-")
            for each in value if isinstance(value, list) else [value]:
                command.append(flag if each is True else f"{flag}={each}")
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **self.popen)
        line = self.process.stdout.readline()
        assert "listening on" in line, f"the server did not start: {line!r}"
        self.target = self.flags["listen"] = line.split()[-1]

    @property
    def processes(self):
        """The supervisor, the front, the fork server, then loaders and workers."""
        supervisor = psutil.Process(self.process.pid)
        return [supervisor, *supervisor.children(recursive=True)]

    @property
    def engines(self):
        return [process for process in self.processes[3:] if is_running(process)]

    def resident_bytes(self):
        """Pages that its processes share count once."""
        total = 0
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    def stop(self, how=signal.SIGTERM):
        family = self.processes if self.process.poll() is None else []
        for process in family if how == signal.SIGKILL else family[:1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(how)
        self.process.communicate(timeout=60)
        eventually(lambda: not any(map(is_running, family[:2])))
        return self.process.returncode

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        if self.process.returncode is None:
            self.stop(signal.SIGKILL)


def admit(path, *names):
    """Writes a tokens file, and gives each name's token."""
    tokens, lines = zip(*map(new_token, names), strict=True)
    path.write_text("".join(lines))
    return dict(zip(names, tokens, strict=True))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
