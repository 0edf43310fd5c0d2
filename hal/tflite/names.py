"""What a subgraph's inputs and outputs are called. A file's names may be empty, repeated or at odds."""

from collections.abc import Sequence

from nnhal.hal.errors import require
from nnhal.hal.model import ModelInterface, ModelSignature
from nnhal.hal.tflite.reader import Signature, Subgraph


def interface_of(subgraph: Subgraph, signatures: Sequence[Signature]) -> ModelInterface:
    """Each name means one tensor. An earlier signature has first claim to it, and a tensor's own is last."""
    inputs, outputs = _Side("input", subgraph.inputs), _Side("output", subgraph.outputs)
    kept = []
    for signature in signatures:
        input_names, output_names = inputs.in_order(signature.inputs), outputs.in_order(signature.outputs)
        if inputs.agrees_with(input_names) and outputs.agrees_with(output_names):
            inputs.claim(input_names)
            outputs.claim(output_names)
            kept.append(ModelSignature(key=signature.key, input_names=input_names, output_names=output_names))
    return ModelInterface(
        input_names=inputs.own_names(subgraph), output_names=outputs.own_names(subgraph), signatures=kept
    )


def check_signature(signature: Signature, subgraph: Subgraph) -> None:
    """LiteRT lets a signature name any tensor, and a Model has only its subgraph's inputs and outputs."""
    sides = ("input", signature.inputs, subgraph.inputs), ("output", signature.outputs, subgraph.outputs)
    for side, entries, tensors in sides:
        require(len(dict(entries)) == len(entries), f"signature {signature.key!r} repeats an {side}'s name")
        listed = set(tensors)
        for name, tensor in entries:
            require(tensor in listed, f"{name!r} of signature {signature.key!r} is no {side} of its subgraph")


class _Side:
    def __init__(self, word: str, tensors: tuple[int, ...]) -> None:
        self.word, self.tensors = word, tensors
        self.positions: dict[str, int] = {}

    def in_order(self, entries: list[tuple[str, int]]) -> list[str]:
        unused: dict[int, list[str]] = {}
        for name, tensor in reversed(entries):
            unused.setdefault(tensor, []).append(name)
        return [unused[tensor].pop() if unused.get(tensor) else "" for tensor in self.tensors]

    def agrees_with(self, names: Sequence[str]) -> bool:
        given = [(name, position) for position, name in enumerate(names) if name]
        return len(dict(given)) == len(given) and all(
            self.positions.get(name, at) == at for name, at in given
        )

    def claim(self, names: Sequence[str]) -> None:
        for position, name in enumerate(names):
            if name:
                self.positions.setdefault(name, position)

    def own_names(self, subgraph: Subgraph) -> list[str]:
        names = [subgraph.tensor(tensor).text(3) for tensor in self.tensors]
        self.claim(names)
        for position, name in enumerate(names):
            name = name or f"{self.word}_{position}"
            while self.positions.setdefault(name, position) != position:
                name = f"{name}_{position}"
            names[position] = name
        return names
