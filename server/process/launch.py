"""Starting the fork server: the first as a fork of the new front, and any later one as a new program."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from nnhal.server.settings import Settings

_SECRETS = ("NNHAL_TOKEN", "NNHAL_TLS")

Channels: TypeAlias = tuple[socket.socket, socket.socket]  # our end and the child's


class Launched(NamedTuple):
    pid: int
    channels: Channels
    reap: Callable[[], int]  # gives its exit code


_forked_ahead: list[Launched] = []


def environment_for_engines() -> dict[str, str]:
    """The front has it too, since they descend from it."""
    harmless = {name: value for name, value in os.environ.items() if not name.startswith(_SECRETS)}
    return harmless | {"OPENBLAS_NUM_THREADS": "1"}  # a pool's threads would not survive a fork


def fork_ahead(serve: Callable[[int], None], private: int) -> None:
    """Makes the fork server that `launch_fork_server` gives next. `serve` gets its channel's descriptor.

    This process must have no thread or secret yet, and no descriptor to keep from engines but `private`.
    """
    (ours, theirs), (lifeline, held) = socket.socketpair(), os.pipe()
    if not (pid := os.fork()):
        os.setpgid(0, 0)
        os.dup2(lifeline, sys.stdin.fileno())
        os.dup2(null := os.open(os.devnull, os.O_WRONLY), 1)
        for descriptor in (ours.detach(), lifeline, held, null, private):
            os.close(descriptor)
        serve(theirs.detach())
        sys.exit()
    os.setpgid(pid, pid)  # the child may not have run yet
    os.close(lifeline)

    def reap() -> int:
        os.close(held)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    _forked_ahead.append(Launched(pid, (ours, theirs), reap))


def launch_fork_server(settings: Settings) -> Launched:
    """It leads a process group, and its standard input is a pipe that ends with this process."""
    if _forked_ahead:
        return _forked_ahead.pop()
    ours, theirs = socket.socketpair()
    module = ["-m", "nnhal.server.engine.fork_server"]
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", *module, str(theirs.fileno()), settings.log_level, settings.log_format],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=environment_for_engines(),
            process_group=0,
        )
    except OSError:
        ours.close()
        theirs.close()
        raise

    def reap() -> int:
        process.communicate()
        return process.returncode

    return Launched(process.pid, (ours, theirs), reap)
