"""`nnhal convert`."""

from pathlib import Path

import click

from nnhal.cli.main import printable
from nnhal.hal.loading import load_model
from nnhal.hal.wire.model_file import digest, encode_model


@click.command()
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("destination", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.option("--signature", help="Which of a .tflite file's signatures to keep.")
def convert(source: Path, destination: Path | None, signature: str | None) -> None:
    """Write a .tflite or .onnx file as a serialized Model, which a client in any language can upload.

    DESTINATION is SOURCE with the suffix .nnhal unless it is given.
    """
    model = load_model(source, signature=signature)
    destination = destination or source.with_suffix(".nnhal")
    if destination.exists() and destination.samefile(source):
        raise click.ClickException(printable(f"{destination} is the source itself: name another destination"))
    model.save(destination)
    click.echo(printable(f"wrote {destination} ({destination.stat().st_size:,} bytes)"))
    click.echo(f"cache token {digest(encode_model(model)).hex()}")
