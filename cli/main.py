"""The `nnhal` command. Each subcommand is the function of the same name in the module of the same name."""

import importlib
import os

import click

COMMANDS = ["serve", "run", "info", "convert", "bench", "conformance", "demo", "token", "health"]


class _Commands(click.Group):
    """Imports only the subcommand that runs, and shows a HalError as one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"nnhal.cli.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except Exception as error:
            from nnhal.hal import HalError  # late, because the supervisor has no other use for numpy

            if isinstance(error, HalError):
                raise click.ClickException(printable(str(error))) from None
            if isinstance(error, OSError) and error.filename:
                raise click.ClickException(printable(f"{error.filename}: {error.strerror}")) from None
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="nnhal", message="nnhal %(version)s")
def main() -> None:
    """Serve and run neural networks over gRPC, behind Android's NNAPI HAL."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # failures reach the user as HalError


def printable(text: str) -> str:
    """Names come from model files, and must not drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)
