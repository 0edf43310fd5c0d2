from nnhal.protos.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PrepareModelReply(_message.Message):
    __slots__ = ("prepared_model", "inputs", "outputs", "signatures", "partitions", "stateful", "batching_obstacle", "digest")
    PREPARED_MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    STATEFUL_FIELD_NUMBER: _ClassVar[int]
    BATCHING_OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    prepared_model: str
    inputs: _containers.RepeatedCompositeFieldContainer[_model_pb2.TensorSpec]
    outputs: _containers.RepeatedCompositeFieldContainer[_model_pb2.TensorSpec]
    signatures: _containers.RepeatedCompositeFieldContainer[_model_pb2.ModelSignature]
    partitions: _containers.RepeatedCompositeFieldContainer[Partition]
    stateful: bool
    batching_obstacle: str
    digest: bytes
    def __init__(self, prepared_model: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[_model_pb2.TensorSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[_model_pb2.TensorSpec, _Mapping]]] = ..., signatures: _Optional[_Iterable[_Union[_model_pb2.ModelSignature, _Mapping]]] = ..., partitions: _Optional[_Iterable[_Union[Partition, _Mapping]]] = ..., stateful: _Optional[bool] = ..., batching_obstacle: _Optional[str] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Partition(_message.Message):
    __slots__ = ("engine", "operators", "operations", "subgraph", "note")
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    OPERATORS_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    SUBGRAPH_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    engine: str
    operators: _containers.RepeatedScalarFieldContainer[str]
    operations: _containers.RepeatedScalarFieldContainer[int]
    subgraph: int
    note: str
    def __init__(self, engine: _Optional[str] = ..., operators: _Optional[_Iterable[str]] = ..., operations: _Optional[_Iterable[int]] = ..., subgraph: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...
