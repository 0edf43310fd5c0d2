"""`nnhal token`."""

from pathlib import Path

import click

from nnhal.server.tokens import NAME, new_token


@click.command()
@click.argument("name")
@click.option(
    "--tokens",
    type=click.Path(dir_okay=False, path_type=Path),
    default="tokens",
    envvar="NNHAL_TOKENS",
    help="The server's tokens file.",
)
def token(name: str, tokens: Path) -> None:
    """Print a new bearer token for the caller NAME, and add its hash to the server's tokens file."""
    if not NAME.fullmatch(name):
        raise click.BadParameter("use up to 128 letters, digits and _.@:/-", param_hint="NAME")
    secret, line = new_token(name)
    unfinished = tokens.exists() and tokens.read_bytes().rpartition(b"\n")[2]
    with tokens.open("a") as file:
        file.write("\n" + line if unfinished else line)
    click.echo(secret)
