"""Starting and stopping the private server behind `embedded`."""

import contextlib
import json
import os
import subprocess
import sys
import weakref
from typing import Any

from nnhal.client._runtime.promise import unavailable

_running: "weakref.WeakSet[ChildServer]" = weakref.WeakSet()


class ChildServer:
    """The server ends when its standard input does, and so with this process, even after SIGKILL."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "nnhal.server.embedded"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        _running.add(self)
        assert self._process.stdin
        assert self._process.stdout
        self._lifeline = self._process.stdin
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


def _let_go() -> None:
    """A forked child must not keep its parent's servers alive."""
    for server in _running:
        server._lifeline.close()


os.register_at_fork(after_in_child=_let_go)
