"""Conformance cases, read from JSON Lines. docs/conformance.md describes the format."""

import base64
import json
import lzma
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnhal.hal.enums import OperandLifeTime, OperandType, OperationType
from nnhal.hal.errors import invalid, require
from nnhal.hal.model import (
    DataLocation,
    Memory,
    Model,
    Operand,
    Operation,
    Subgraph,
    SymmPerChannelQuantParams,
)
from nnhal.hal.tensor import OPERAND_DTYPES, Array

ALIGNMENT = 64


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    model: Model
    inputs: list[Array | None]  # None is sent as omitted
    expected: list[Array]
    ignored: list[bool]  # the outputs whose values are not compared
    expect_failure: bool = False
    multinomial_tolerance: float = 0.0

    @property
    def subgraphs(self) -> list[Subgraph]:
        return [self.model.main, *self.model.referenced]

    @property
    def operations(self) -> set[str]:
        return {OperationType(each.type).name for graph in self.subgraphs for each in graph.operations}

    @property
    def loops_forever(self) -> bool:
        return self.name.startswith("while_infinite_loop")

    @staticmethod
    def from_record(record: dict[str, Any]) -> "Case":
        storage = {OperandLifeTime.CONSTANT_COPY: bytearray(), OperandLifeTime.CONSTANT_POOL: bytearray()}
        main, *referenced = (_subgraph(each, storage) for each in [record["main"], *record["referenced"]])
        pool = bytes(storage[OperandLifeTime.CONSTANT_POOL])
        inputs = [record["main"]["operands"][index] for index in main.input_indexes]
        outputs = [record["main"]["operands"][index] for index in main.output_indexes]
        return Case(
            name=record["name"],
            model=Model(
                main=main,
                referenced=referenced,
                operand_values=bytes(storage[OperandLifeTime.CONSTANT_COPY]),
                pools=[Memory(data=pool)] if pool else [],
                relax_computation_float32to_float16=record["isRelaxed"],
            ),
            inputs=[_array(operand) if operand["data"] else None for operand in inputs],
            expected=[_array(operand) for operand in outputs],
            ignored=[operand["isIgnored"] for operand in outputs],
            expect_failure=record["expectFailure"],
            multinomial_tolerance=record["expectedMultinomialDistributionTolerance"],
        )


def load_cases(path: str | os.PathLike[str]) -> Iterator[Case]:
    """The cases of a .jsonl or .jsonl.xz file, or of all such files in a folder."""
    path = Path(path)
    files = sorted([*path.glob("*.jsonl"), *path.glob("*.jsonl.xz")]) if path.is_dir() else [path]
    require(files, f"{path} holds no .jsonl or .jsonl.xz file")
    for file in files:
        count = 0
        try:
            with (lzma.open if file.suffix == ".xz" else open)(file, "rb") as lines:
                for line in lines:
                    if line.strip():
                        yield Case.from_record(json.loads(line))
                    count += 1
        except (OSError, EOFError, lzma.LZMAError, LookupError, TypeError, ValueError) as error:
            raise invalid(f"{file}, line {count + 1}: expected a case, got {error!r}") from error


def append_aligned(pool: bytearray, data: bytes) -> int:
    """Adds `data` and padding to the pool, and returns its offset."""
    offset = len(pool)
    pool += data + bytes(-len(data) % ALIGNMENT)
    return offset


def _subgraph(record: dict[str, Any], storage: dict[OperandLifeTime, bytearray]) -> Subgraph:
    return Subgraph(
        operands=[_operand(operand, storage) for operand in record["operands"]],
        operations=[
            Operation(type=OperationType[each["type"]], inputs=each["inputs"], outputs=each["outputs"])
            for each in record["operations"]
        ],
        input_indexes=record["inputIndexes"],
        output_indexes=record["outputIndexes"],
    )


def _operand(record: dict[str, Any], storage: dict[OperandLifeTime, bytearray]) -> Operand:
    operand = Operand(
        type=OperandType[record["type"]],
        dimensions=record["dimensions"],
        scale=record["scale"],
        zero_point=record["zeroPoint"],
        lifetime=OperandLifeTime[record["lifetime"]],
    )
    if channels := record["channelQuant"]:
        operand.extra_params = SymmPerChannelQuantParams(
            scales=channels["scales"], channel_dim=channels["channelDim"]
        )
    if operand.lifetime in storage:
        data = base64.b64decode(record["data"])
        offset = append_aligned(storage[operand.lifetime], data)
        operand.location = DataLocation(offset=offset, length=len(data))
    elif operand.lifetime == OperandLifeTime.SUBGRAPH:
        operand.location = DataLocation(offset=_array(record).item())
    return operand


def _array(record: dict[str, Any]) -> Array:
    elements = np.frombuffer(base64.b64decode(record["data"]), OPERAND_DTYPES[OperandType[record["type"]]])
    return elements.reshape(record["dimensions"])
