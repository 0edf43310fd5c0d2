"""`nnhal serve`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import click
import platformdirs

from nnhal.server.process.supervisor import StartError, Supervisor
from nnhal.server.settings import Settings, SettingsError, flag

_DEFAULTS = {"cache_dir": platformdirs.user_cache_dir("nnhal")}


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    for field in reversed(dataclasses.fields(Settings)):
        default, choices = _DEFAULTS.get(field.name, field.default), field.metadata["choices"]
        command = click.option(
            flag(field.name),
            type=click.Choice(choices, case_sensitive=False) if choices else None,
            default=default,
            multiple=isinstance(default, tuple),
            is_flag=isinstance(default, bool),
            envvar=f"NNHAL_{field.name.upper()}",
            help=field.metadata["help"],
        )(command)
    return command


@click.command()
@_with_settings
def serve(**settings: Any) -> None:
    """Run a server. Every flag has a variable too: --cache-dir is NNHAL_CACHE_DIR."""
    try:
        Supervisor(Settings(**settings), lambda address: click.echo(f"nnhal is listening on {address}")).run()
    except SettingsError as error:
        raise click.UsageError(str(error)) from None
    except StartError as error:
        raise click.ClickException(str(error)) from None
