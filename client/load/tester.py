"""Runs loads through client processes, which statistics and printing therefore never hold up."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

from nnhal.client.endpoint import Endpoint
from nnhal.client.load.plan import Load, Workload
from nnhal.client.load.records import Finished, Start, Stop
from nnhal.client.load.results import Result
from nnhal.client.load.tally import Tally
from nnhal.hal import ErrorStatus, HalError

_POLL_SECONDS = 0.1
_LEAD_SECONDS = 0.02  # for every process to hear of a start


class LoadTester:
    def __init__(self, target: Endpoint | str, workload: Workload) -> None:
        self.endpoint = target if isinstance(target, Endpoint) else Endpoint(target)
        self.workload = workload
        self.request_bytes = 0
        self.transports: set[str] = set()  # that have carried its requests
        self.interrupted = False
        self._workers: dict[Connection, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._start_workers()
        return self

    def __exit__(self, *failure: object) -> None:
        self._stop_workers()

    def run(self, load: Load, progress: Callable[[Tally], None] = lambda _: None) -> Result:
        if not self._workers:
            self._start_workers()
        tally = Tally(load, time.monotonic() + _LEAD_SECONDS, self.workload.timeout)
        self._tell(Start(load, tally.begin))
        finished: list[Finished] = []
        stopped = False
        while len(finished) < len(self._workers):
            for message in self._messages():
                if isinstance(message, Finished):
                    finished.append(message)
                    self.transports |= message.transports
                else:
                    tally.add(message)
            if self.interrupted and not stopped:
                stopped, now = True, time.monotonic()
                tally.end = min(tally.end, now)
                self._tell(Stop(now))
            progress(tally)
        if any(each.abandoned for each in finished):
            self._stop_workers()  # or what they left behind would weigh on the next run
        return tally.result(finished, stopped)

    def interrupt(self) -> None:
        """Makes `run` return what it has. For a signal handler or another thread."""
        self.interrupted = True

    def _start_workers(self) -> None:
        try:
            for _ in range(self.workload.processes):
                ours, theirs = Pipe()
                with theirs:
                    self._workers[ours] = subprocess.Popen(
                        [sys.executable, "-P", "-m", "nnhal.client.load.worker"],
                        stdin=theirs.fileno(),
                        start_new_session=True,  # Ctrl-C is for the parent
                    )
            for index, pipe in enumerate(self._workers):
                pipe.send((self.endpoint, self.workload, index))
            ready: list[int] = []
            while len(ready) < len(self._workers):
                ready += self._messages()
            self.request_bytes = ready[0]
        except BaseException:
            self._stop_workers()
            raise

    def _stop_workers(self) -> None:
        while self._workers:
            pipe, process = self._workers.popitem()
            process.kill()
            process.wait()
            pipe.close()

    def _tell(self, command: Start | Stop) -> None:
        for pipe in self._workers:
            pipe.send(command)

    def _messages(self) -> Iterator[Any]:
        for pipe in wait(self._workers, _POLL_SECONDS):
            assert isinstance(pipe, Connection)
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                message = HalError(ErrorStatus.GENERAL_FAILURE, "a client process ended unexpectedly")
            if isinstance(message, Exception):
                raise message
            yield message
