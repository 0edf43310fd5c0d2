"""The HAL's Model and the structs it is made of. protos/v1/model.proto describes each field."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from nnhal.hal.enums import OperandLifeTime, OperandType, OperationType

Bytes: TypeAlias = bytes | bytearray | memoryview

MAX_METADATA_SIZE = 4 * 2**20  # over all of a model's tensors


@dataclass(frozen=True, slots=True, kw_only=True)
class DataLocation:
    pool_index: int = 0
    offset: int = 0
    length: int = 0
    padding: int = 0


@dataclass(slots=True, kw_only=True)
class Memory:
    """A pool: its contents, only a capacity (for outputs), or the handle of memory on the server."""

    data: Bytes = field(default=b"", repr=False)
    size: int = 0
    handle: str = ""


@dataclass(slots=True, kw_only=True)
class SymmPerChannelQuantParams:
    scales: Sequence[float]
    channel_dim: int = 0


@dataclass(slots=True, kw_only=True)
class Operand:
    type: OperandType | int
    dimensions: Sequence[int] = field(default_factory=list)
    scale: float = 0.0
    zero_point: int = 0
    lifetime: OperandLifeTime = OperandLifeTime.TEMPORARY_VARIABLE
    location: DataLocation = field(default_factory=DataLocation)
    extra_params: SymmPerChannelQuantParams | bytes | None = None


@dataclass(slots=True, kw_only=True)
class Operation:
    type: OperationType | int
    inputs: Sequence[int]
    outputs: Sequence[int]


@dataclass(slots=True, kw_only=True)
class Subgraph:
    operands: list[Operand] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    input_indexes: Sequence[int] = field(default_factory=list)
    output_indexes: Sequence[int] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class ExtensionNameAndPrefix:
    name: str
    prefix: int


@dataclass(slots=True, kw_only=True)
class ModelSignature:
    key: str
    input_names: Sequence[str] = field(default_factory=list)
    output_names: Sequence[str] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class TensorMetadata:
    mean: Sequence[float] = field(default_factory=list)
    stddev: Sequence[float] = field(default_factory=list)
    axis_labels: Sequence[str] = field(default_factory=list)
    value_labels: Sequence[str] = field(default_factory=list)
    problem: str = ""

    @property
    def size(self) -> int:
        """Its numbers, and the characters of its labels as lines of text."""
        labels = [*self.axis_labels, *self.value_labels]
        return len(self.mean) + len(self.stddev) + len(labels) + sum(map(len, labels))


@dataclass(slots=True, kw_only=True)
class ModelInterface:
    input_names: Sequence[str] = field(default_factory=list)
    output_names: Sequence[str] = field(default_factory=list)
    signatures: list[ModelSignature] = field(default_factory=list)
    input_metadata: list[TensorMetadata] = field(default_factory=list)
    output_metadata: list[TensorMetadata] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class TensorSpec:
    """A tensor's description as it travels. Programs work with `TensorInfo`."""

    name: str = ""
    dtype: str
    dimensions: Sequence[int] = field(default_factory=list)
    unknown_rank: bool = False
    scales: Sequence[float] = field(default_factory=list)
    zero_points: Sequence[int] = field(default_factory=list)
    channel_dim: int | None = None
    is_state: bool = False
    metadata: TensorMetadata | None = None


@dataclass(slots=True, kw_only=True)
class Model:
    main: Subgraph
    referenced: list[Subgraph] = field(default_factory=list)
    operand_values: Bytes = field(default=b"", repr=False)
    pools: list[Memory] = field(default_factory=list)
    relax_computation_float32to_float16: bool = False
    extension_name_to_prefix: list[ExtensionNameAndPrefix] = field(default_factory=list)
    interface: ModelInterface = field(default_factory=ModelInterface)

    # The modules behind these two methods build Models, so they can only be imported late.
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model file, which is the wire protobuf."""
        from nnhal.hal.wire.model_file import encode_model

        pieces = encode_model(self)
        with Path(path).open("wb") as file:
            file.writelines(pieces)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Model":
        """Reads a saved model, or imports a .tflite or .onnx file."""
        from nnhal.hal.loading import load_model

        return load_model(path)
