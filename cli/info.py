"""`nnhal info`."""

import collections
from collections.abc import Iterator

import click

from nnhal.cli.inputs import describe_normalization
from nnhal.cli.main import printable
from nnhal.cli.models import prepare
from nnhal.cli.options import ServerOptions, server_options
from nnhal.client import Blocking, Device, PreparedModel
from nnhal.hal import Partition, TensorInfo

_SHOWN_LABELS = 3


@click.command()
@click.argument("model", required=False)
@click.option("--signature", help="Which of a .tflite file's signatures to show.")
@server_options
def info(server: ServerOptions, model: str | None, signature: str | None) -> None:
    """Describe a device, or MODEL as a device compiles it."""
    with server.open() as device:
        rows = _of_model(prepare(device, model, signature)) if model else _of_device(device)
    for heading, lines in rows.items():
        for number, line in enumerate(lines):
            click.echo(f"{'' if number else heading:12}{printable(line)}")


def _of_device(device: Device[Blocking]) -> dict[str, list[str]]:
    on_disk = device.get_number_of_cache_files_needed().num_model_cache
    return {
        "version": [device.get_version_string()],
        "type": [device.get_type().name],
        "cache": ["on disk" if on_disk else "in memory"],
        "extensions": [extension.name for extension in device.get_supported_extensions()],
        "models": device.list_models(),
    }


def _of_model(model: PreparedModel[Blocking]) -> dict[str, list[str]]:
    return {
        "inputs": [line for each in model.inputs for line in (_tensor(each), *_metadata(each))],
        "outputs": [line for each in model.outputs for line in (_tensor(each), *_metadata(each))],
        "signatures": [
            f"{each.key}({', '.join(each.input_names)}) -> {', '.join(each.output_names)}"
            for each in model.signatures
        ],
        "stateful": [
            "yes: a stateful burst carries its state between executions" if model.stateful else "no"
        ],
        "batching": [f"no: {model.batching_obstacle}" if model.batching_obstacle else "yes, with max_batch"],
        "engines": [_partition(each) for each in model.partitions],
    }


def _tensor(info: TensorInfo) -> str:
    line = f"{info.name}: {info}"
    if (quantization := info.quantization) and quantization.axis is not None:
        return f"{line}, quantized along axis {quantization.axis}"
    return (
        f"{line}, scale {quantization.scale:.6g}, zero point {quantization.zero_point}"
        if quantization
        else line
    )


def _metadata(info: TensorInfo) -> Iterator[str]:
    if not (metadata := info.metadata):
        return
    if metadata.mean or metadata.stddev:
        yield f"  normalized by {describe_normalization(metadata.mean, metadata.stddev)}"
    for labels, what in ((metadata.axis_labels, "an axis"), (metadata.value_labels, "its values")):
        if labels:
            shown = [repr(each) for each in labels[:_SHOWN_LABELS]] + ["..."] * (len(labels) > _SHOWN_LABELS)
            yield f"  {len(labels):,} labels for {what}: {', '.join(shown)}"
    if metadata.problem:
        yield f"  {metadata.problem}"


def _partition(partition: Partition) -> str:
    counts = collections.Counter(partition.operators)
    operators = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())
    place = f" (subgraph {partition.subgraph})" if partition.subgraph else ""
    return f"{partition.engine}{place}: {operators}" + (f" [{partition.note}]" if partition.note else "")
