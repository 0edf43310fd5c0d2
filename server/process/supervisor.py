"""Keeps the front alive. It imports nothing heavy, so little in it can go wrong."""

import contextlib
import dataclasses
import json
import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from nnhal.server.process.launch import environment_for_engines
from nnhal.server.process.logs import configure_logs
from nnhal.server.settings import Settings
from nnhal.server.tokens import TokensFile

log = logging.getLogger("nnhal")

_STARTUP_SECONDS = 60.0
_LONGEST_PAUSE = 5.0
_ENVIRONMENT = {
    "GRPC_VERBOSITY": "NONE",
    # glibc would hand each tensor's pages back to the kernel, and faulting them in again costs more than
    # sending them. Each process trims its heap when it is quiet, which only the main arena allows.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
    "MALLOC_ARENA_MAX": "1",
}


class StartError(Exception):
    """The server never became ready."""


class Supervisor:
    def __init__(self, settings: Settings, on_ready: Callable[[str], None]) -> None:
        self._settings = settings
        self._on_ready: Callable[[str], None] | None = on_ready
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = False
        self._error = ""

    def run(self) -> None:
        """Serves until SIGTERM or SIGINT has drained the server. A second signal does not wait."""
        configure_logs(self._settings.log_level, self._settings.log_format)
        # Checked here, so that a typo stops the server's start but not a replacement's.
        if (tokens := self._settings.tokens) and (faults := TokensFile(Path(tokens)).faults):
            raise StartError(f"cannot use {tokens}: {faults[0]}")
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.stop(at_once=self._stopping))
        pause = 0.0
        while not self._stopping:
            started = time.monotonic()
            code = self._run_process()
            self._clear_away()
            if self._stopping:
                break
            cause = self._error or f"the serving process ended with code {code}"
            if self._on_ready:
                raise StartError(cause)
            pause = (
                min(2 * pause + 0.05, _LONGEST_PAUSE) if time.monotonic() - started < _LONGEST_PAUSE else 0.0
            )
            log.error("%s; starting another", cause)
            time.sleep(pause)

    def stop(self, *, at_once: bool = False) -> None:
        self._stopping = True
        if self._process:
            self._process.send_signal(signal.SIGKILL if at_once else signal.SIGTERM)

    def _run_process(self) -> int:
        reports, theirs = os.pipe()
        command = [sys.executable, "-P", "-m", "nnhal.server.process.front", str(theirs)]
        environment = _ENVIRONMENT | environment_for_engines()
        self._error = ""
        with (
            os.fdopen(reports, "rb", buffering=0) as lines,
            subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[theirs], env=environment, process_group=0
            ) as process,
        ):
            self._process = process
            os.close(theirs)
            assert process.stdin
            process.stdin.write(self._settings.to_json().encode() + b"\n")
            if self._stopping:
                process.terminate()
            patience = max(_STARTUP_SECONDS, self._settings.stuck_timeout)
            while select.select([lines], [], [], patience)[0]:
                if not (line := lines.readline()):
                    return process.wait()
                if self._hear(json.loads(line)):
                    patience = self._settings.stuck_timeout
            self._error = f"the serving process was silent for {patience:g} s"
            process.kill()
            return process.wait()

    def _clear_away(self) -> None:
        """Engine processes end with the front, and in a container they become our children."""
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    def _hear(self, news: dict[str, str]) -> bool:
        """Says whether the process is now ready."""
        self._error = news.get("error", self._error)
        if address := news.get("ready"):
            # A replacement must listen where this one does, even if the port was left to chance.
            self._settings = dataclasses.replace(self._settings, listen=address)
            if self._on_ready:
                self._on_ready(address)
                self._on_ready = None
        return bool(address)
