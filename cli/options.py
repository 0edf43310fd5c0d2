"""The options of every command that needs a server."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from nnhal.client import Blocking, Device, Tls, connect, embedded
from nnhal.client.endpoint import TRANSPORTS, Endpoint

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
# The server has flags of the same names, so these variables say CLIENT: one shell can hold both sets.
_OPTIONS = [
    click.option(
        "--target",
        metavar="HOST:PORT",
        envvar="NNHAL_TARGET",
        help="Without it, a private server is started.",
    ),
    click.option(
        "--transport",
        type=click.Choice(TRANSPORTS),
        default="auto",
        envvar="NNHAL_TRANSPORT",
        help="What carries executions. auto takes the quickest that can be had.",
    ),
    click.option(
        "--token-file",
        type=_FILE,
        envvar="NNHAL_CLIENT_TOKEN_FILE",
        help="Holds the bearer token. NNHAL_TOKEN may hold it instead.",
    ),
    click.option(
        "--tls/--no-tls",
        default=None,
        envvar="NNHAL_CLIENT_TLS",
        help="By default, TLS is used with any --tls-* option, and for a token that leaves this machine.",
    ),
    click.option(
        "--tls-ca", type=_FILE, envvar="NNHAL_CLIENT_TLS_CA", help="Signs the server's certificate."
    ),
    click.option("--tls-cert", type=_FILE, envvar="NNHAL_CLIENT_TLS_CERT", help="For mutual TLS."),
    click.option("--tls-key", type=_FILE, envvar="NNHAL_CLIENT_TLS_KEY", help="The key of --tls-cert."),
    click.option(
        "--tls-server-name",
        metavar="NAME",
        envvar="NNHAL_CLIENT_TLS_SERVER_NAME",
        help="The name in the server's certificate, if it is not the target's host.",
    ),
]


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    target: str | None
    token: str | None = dataclasses.field(default=None, repr=False)
    tls: Tls | bool | None = None
    transport: str = "auto"

    def open(self, **settings: object) -> Device[Blocking]:
        """The server at `--target`, or else a private one with these settings."""
        if self.target:
            return connect(self.target, token=self.token, tls=self.tls, transport=self.transport)
        return embedded(transport=self.transport, **settings)

    def endpoint(self, fallback: str) -> Endpoint:
        """The server at `--target`, or else the one at `fallback`."""
        return Endpoint(self.target or fallback, self.token, self.tls, self.transport)


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them to the command as `server`."""

    @functools.wraps(command)
    def with_server(
        target: str | None, token_file: Path | None, tls: bool | None, transport: str, **others: Any
    ) -> None:
        token = (
            token_file.read_text(errors="replace") if token_file else os.environ.get("NNHAL_TOKEN") or None
        )
        details = Tls(**{field.name: others.pop(f"tls_{field.name}") for field in dataclasses.fields(Tls)})
        detailed = details != Tls() and tls is not False
        command(server=ServerOptions(target, token, details if detailed else tls, transport), **others)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), with_server)
