"""The options of every command that needs a server."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from nnhal.client import Blocking, Device, connect, embedded


@dataclass(frozen=True)
class ServerOptions:
    target: str | None

    def open(self) -> Device[Blocking]:
        """The server at `--target`, or else a private one."""
        return connect(self.target) if self.target else embedded()


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them to the command as `server`."""

    @click.option(
        "--target",
        metavar="HOST:PORT",
        envvar="NNHAL_TARGET",
        help="Without it, a private server is started.",
    )
    @functools.wraps(command)
    def with_server(target: str | None, **others: Any) -> None:
        command(server=ServerOptions(target), **others)

    return with_server
