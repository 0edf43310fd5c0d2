"""`nnhal run`."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from nnhal.cli.inputs import PixelRange, load_inputs
from nnhal.cli.labels import names_of, read_labels, top_classes
from nnhal.cli.main import printable
from nnhal.cli.models import prepare
from nnhal.cli.options import ServerOptions, server_options
from nnhal.hal import TensorInfo, TensorMetadata
from nnhal.hal.tensor import Array

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MOST_ROWS = 16
_MOST_NAMES = 1000


@click.command()
@click.argument("model")
@click.argument("inputs", nargs=-1, type=_FILE, metavar="INPUT...")
@click.option("--labels", type=_FILE, help="Class names, one a line, in place of the model's own.")
@click.option("--top", default=5, type=click.IntRange(min=1), help="How many of the best classes to print.")
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Saves to .npy or .npz."
)
@click.option(
    "--pixel-range", type=(float, float), metavar="BLACK WHITE", help="What pixels become, such as -1 1."
)
@click.option("--signature", help="Which of a .tflite file's signatures to run.")
@click.option("--timeout", type=float, help="Seconds allowed for the execution.")
@server_options
def run(
    server: ServerOptions,
    model: str,
    inputs: Sequence[Path],
    labels: Path | None,
    top: int,
    output: Path | None,
    pixel_range: PixelRange | None,
    signature: str | None,
    timeout: float | None,
) -> None:
    """Run MODEL once on .npy, .npz or image files."""
    if output and output.suffix.lower() not in (".npy", ".npz"):
        raise click.BadParameter("the name must end in .npy or .npz", param_hint="--output")
    names = read_labels(labels) if labels else None
    with server.open() as device:
        prepared = prepare(device, model, signature)
        arrays = load_inputs(inputs, prepared.inputs, pixel_range, _tell)
        results = list(zip(prepared.outputs, prepared.run(*arrays, timeout=timeout), strict=True))
    if output:
        _save(output, results)
    if names is not None:
        _print_classes(*_scores_for(names, results), names, top)
    else:
        for info, array in results:
            click.echo(printable(f"{info.name}: {array.dtype}{list(array.shape)}"))
            if not _print_labelled(info, array, top) and not output:
                click.echo(np.array2string(array, threshold=64, max_line_width=100))


def _tell(note: str) -> None:
    click.echo(printable(note), err=True)


def _print_labelled(info: TensorInfo, array: Array, top: int) -> bool:
    """With the model's own labels, if it has some and the output is no map of a whole image."""
    metadata = info.metadata or TensorMetadata()
    if metadata.problem:
        _tell(f"{info.name}: {metadata.problem}")
    count = len(metadata.axis_labels)
    if array.shape[-1:] == (count,) and 0 < array.size <= _MOST_ROWS * count:
        _print_classes(info, array, metadata.axis_labels, top)
    elif metadata.value_labels and array.size <= _MOST_NAMES:
        click.echo(printable(", ".join(names_of(array, info, metadata.value_labels))))
    else:
        return False
    return True


def _scores_for(names: list[str], results: list[tuple[TensorInfo, Array]]) -> tuple[TensorInfo, Array]:
    scores = [(info, array) for info, array in results if array.shape[-1:] == (len(names),)]
    if not scores:
        shapes = ", ".join(str(list(array.shape)) for _, array in results)
        raise click.ClickException(
            f"there are {len(names)} labels, but no output has that many classes: {shapes}"
        )
    return scores[0]


def _print_classes(info: TensorInfo, array: Array, names: Sequence[str], top: int) -> None:
    rows = top_classes(array, info, top)
    for number, row in enumerate(rows[:_MOST_ROWS]):
        if len(rows) > 1:
            click.echo(f"row {number} of {len(rows)}")
        for index, score in row:
            click.echo(f"{score:8.4f}  {printable(names[index])}")


def _save(path: Path, results: list[tuple[TensorInfo, Array]]) -> None:
    if path.suffix.lower() == ".npy":
        if len(results) > 1:
            raise click.ClickException(
                f"the model has {len(results)} outputs, so --output needs an .npz file"
            )
        with path.open("wb") as file:
            np.save(file, results[0][1])
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take every name as a keyword
        for position, (info, array) in enumerate(results):
            taken = f"{info.name}.npy" in archive.namelist()
            with archive.open(
                f"{info.name}{f'_{position}' if taken else ''}.npy", "w", force_zip64=True
            ) as member:
                np.save(member, array)
