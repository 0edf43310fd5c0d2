"""Starting and stopping the private server behind `embedded`."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping

from nnhal.client._runtime import fork
from nnhal.client._runtime.errors import unavailable


class ChildServer:
    """The server ends when its standard input does, and so with this process, even after SIGKILL."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "nnhal.server.process.embedded"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        assert self._process.stdin
        assert self._process.stdout
        self._lifeline = self._process.stdin
        fork.register(self)
        self._lifeline.write(json.dumps(settings, default=os.fspath).encode() + b"\n")
        with self._process.stdout as news:
            report = json.loads(news.readline() or '{"error": "it exited"}')
        if "error" in report:
            self.stop()
            raise unavailable(f"the embedded server did not start: {report['error']}")
        self.address: str = report["address"]

    def stop(self) -> None:
        self._lifeline.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)

    def after_fork(self) -> None:
        """A forked child must not keep its parent's server alive."""
        self._lifeline.close()
