"""Reads a .tflite file into a Model.

flatbuffer -> reader -> translation (control flow, variables) -> matching (by `table`) -> Model
"""

import struct

from nnhal.hal.errors import invalid
from nnhal.hal.graph.export import to_model
from nnhal.hal.model import Bytes, Model, ModelSignature
from nnhal.hal.tflite.flatbuffer import damaged
from nnhal.hal.tflite.reader import File, Signature
from nnhal.hal.tflite.translation import translate


def import_tflite(data: Bytes, *, signature: str | None = None) -> Model:
    """The file's first subgraph, or the one that `signature` names. Large weights are views of `data`."""
    try:
        file = File(data)
        index = 0 if signature is None else _find(file, signature).subgraph
        graph = translate(file, index)
    except struct.error:
        raise damaged("an offset leads outside it") from None
    signatures = [_aliases(file, each) for each in file.signatures if each.subgraph == index]
    return to_model(graph, signatures=signatures)


def _find(file: File, key: str) -> Signature:
    for signature in file.signatures:
        if signature.key == key:
            return signature
    raise invalid(f"there is no signature {key!r}; the file has {[each.key for each in file.signatures]}")


def _aliases(file: File, signature: Signature) -> ModelSignature:
    """The signature's names, in the order of the subgraph's inputs and outputs."""
    subgraph = file.subgraph(signature.subgraph)
    return ModelSignature(
        key=signature.key,
        input_names=_in_order(signature.inputs, subgraph.inputs),
        output_names=_in_order(signature.outputs, subgraph.outputs),
    )


def _in_order(names: list[tuple[str, int]], tensors: tuple[int, ...]) -> list[str]:
    unused: dict[int, list[str]] = {}
    for name, tensor in reversed(names):
        unused.setdefault(tensor, []).append(name)
    return [unused[tensor].pop() if unused.get(tensor) else "" for tensor in tensors]
