"""Reads a .tflite file into a Model that means the same, or names what stands in the way.

flatbuffer -> reader -> translation (control flow, variables) -> matching (by `table`) -> Model
"""

import dataclasses
import struct

from nnhal.hal.errors import invalid
from nnhal.hal.graph.export import to_model
from nnhal.hal.model import Bytes, Model
from nnhal.hal.tflite.flatbuffer import damaged
from nnhal.hal.tflite.metadata import read_metadata
from nnhal.hal.tflite.names import check_signature, interface_of
from nnhal.hal.tflite.reader import File, Signature
from nnhal.hal.tflite.translation import translate


def import_tflite(data: Bytes, *, signature: str | None = None) -> Model:
    """The file's first subgraph, or the one that `signature` names. Large weights are views of `data`."""
    try:
        file = File(data)
        chosen = None if signature is None else _find(file, signature)
        index = chosen.subgraph if chosen else 0
        graph = translate(file, index)
        signatures = [each for each in file.signatures if each.subgraph == index]
        interface = interface_of(
            file.subgraph(index), sorted(signatures, key=lambda each: each is not chosen)
        )
    except struct.error:
        raise damaged("an offset leads outside it") from None
    interface.input_metadata, interface.output_metadata = read_metadata(file, data, index)
    return dataclasses.replace(to_model(graph), interface=interface)


def _find(file: File, key: str) -> Signature:
    for signature in file.signatures:
        if signature.key == key:
            check_signature(signature, file.subgraph(signature.subgraph))
            return signature
    raise invalid(f"there is no signature {key!r}; the file has {[each.key for each in file.signatures]}")
