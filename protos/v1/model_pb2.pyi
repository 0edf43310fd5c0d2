from nnhal.protos.v1 import enums_pb2 as _enums_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Model(_message.Message):
    __slots__ = ("main", "referenced", "operand_values", "pools", "relax_computation_float32to_float16", "extension_name_to_prefix", "interface")
    MAIN_FIELD_NUMBER: _ClassVar[int]
    REFERENCED_FIELD_NUMBER: _ClassVar[int]
    OPERAND_VALUES_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    RELAX_COMPUTATION_FLOAT32TO_FLOAT16_FIELD_NUMBER: _ClassVar[int]
    EXTENSION_NAME_TO_PREFIX_FIELD_NUMBER: _ClassVar[int]
    INTERFACE_FIELD_NUMBER: _ClassVar[int]
    main: Subgraph
    referenced: _containers.RepeatedCompositeFieldContainer[Subgraph]
    operand_values: bytes
    pools: _containers.RepeatedCompositeFieldContainer[Memory]
    relax_computation_float32to_float16: bool
    extension_name_to_prefix: _containers.RepeatedCompositeFieldContainer[ExtensionNameAndPrefix]
    interface: ModelInterface
    def __init__(self, main: _Optional[_Union[Subgraph, _Mapping]] = ..., referenced: _Optional[_Iterable[_Union[Subgraph, _Mapping]]] = ..., operand_values: _Optional[bytes] = ..., pools: _Optional[_Iterable[_Union[Memory, _Mapping]]] = ..., relax_computation_float32to_float16: _Optional[bool] = ..., extension_name_to_prefix: _Optional[_Iterable[_Union[ExtensionNameAndPrefix, _Mapping]]] = ..., interface: _Optional[_Union[ModelInterface, _Mapping]] = ...) -> None: ...

class Subgraph(_message.Message):
    __slots__ = ("operands", "operations", "input_indexes", "output_indexes")
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    INPUT_INDEXES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_INDEXES_FIELD_NUMBER: _ClassVar[int]
    operands: _containers.RepeatedCompositeFieldContainer[Operand]
    operations: _containers.RepeatedCompositeFieldContainer[Operation]
    input_indexes: _containers.RepeatedScalarFieldContainer[int]
    output_indexes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, operands: _Optional[_Iterable[_Union[Operand, _Mapping]]] = ..., operations: _Optional[_Iterable[_Union[Operation, _Mapping]]] = ..., input_indexes: _Optional[_Iterable[int]] = ..., output_indexes: _Optional[_Iterable[int]] = ...) -> None: ...

class Operand(_message.Message):
    __slots__ = ("type", "dimensions", "scale", "zero_point", "lifetime", "location", "channel_quant", "extension")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    ZERO_POINT_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_QUANT_FIELD_NUMBER: _ClassVar[int]
    EXTENSION_FIELD_NUMBER: _ClassVar[int]
    type: _enums_pb2.OperandType
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    scale: float
    zero_point: int
    lifetime: _enums_pb2.OperandLifeTime
    location: DataLocation
    channel_quant: SymmPerChannelQuantParams
    extension: bytes
    def __init__(self, type: _Optional[_Union[_enums_pb2.OperandType, str]] = ..., dimensions: _Optional[_Iterable[int]] = ..., scale: _Optional[float] = ..., zero_point: _Optional[int] = ..., lifetime: _Optional[_Union[_enums_pb2.OperandLifeTime, str]] = ..., location: _Optional[_Union[DataLocation, _Mapping]] = ..., channel_quant: _Optional[_Union[SymmPerChannelQuantParams, _Mapping]] = ..., extension: _Optional[bytes] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("type", "inputs", "outputs")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    type: _enums_pb2.OperationType
    inputs: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, type: _Optional[_Union[_enums_pb2.OperationType, str]] = ..., inputs: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[int]] = ...) -> None: ...

class DataLocation(_message.Message):
    __slots__ = ("pool_index", "offset", "length", "padding")
    POOL_INDEX_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    pool_index: int
    offset: int
    length: int
    padding: int
    def __init__(self, pool_index: _Optional[int] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ..., padding: _Optional[int] = ...) -> None: ...

class SymmPerChannelQuantParams(_message.Message):
    __slots__ = ("scales", "channel_dim")
    SCALES_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_DIM_FIELD_NUMBER: _ClassVar[int]
    scales: _containers.RepeatedScalarFieldContainer[float]
    channel_dim: int
    def __init__(self, scales: _Optional[_Iterable[float]] = ..., channel_dim: _Optional[int] = ...) -> None: ...

class ExtensionNameAndPrefix(_message.Message):
    __slots__ = ("name", "prefix")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    name: str
    prefix: int
    def __init__(self, name: _Optional[str] = ..., prefix: _Optional[int] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("data", "size", "handle")
    DATA_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    size: int
    handle: str
    def __init__(self, data: _Optional[bytes] = ..., size: _Optional[int] = ..., handle: _Optional[str] = ...) -> None: ...

class ModelInterface(_message.Message):
    __slots__ = ("input_names", "output_names", "signatures", "input_metadata", "output_metadata")
    INPUT_NAMES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_NAMES_FIELD_NUMBER: _ClassVar[int]
    SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    INPUT_METADATA_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_METADATA_FIELD_NUMBER: _ClassVar[int]
    input_names: _containers.RepeatedScalarFieldContainer[str]
    output_names: _containers.RepeatedScalarFieldContainer[str]
    signatures: _containers.RepeatedCompositeFieldContainer[ModelSignature]
    input_metadata: _containers.RepeatedCompositeFieldContainer[TensorMetadata]
    output_metadata: _containers.RepeatedCompositeFieldContainer[TensorMetadata]
    def __init__(self, input_names: _Optional[_Iterable[str]] = ..., output_names: _Optional[_Iterable[str]] = ..., signatures: _Optional[_Iterable[_Union[ModelSignature, _Mapping]]] = ..., input_metadata: _Optional[_Iterable[_Union[TensorMetadata, _Mapping]]] = ..., output_metadata: _Optional[_Iterable[_Union[TensorMetadata, _Mapping]]] = ...) -> None: ...

class TensorMetadata(_message.Message):
    __slots__ = ("mean", "stddev", "axis_labels", "value_labels", "problem")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STDDEV_FIELD_NUMBER: _ClassVar[int]
    AXIS_LABELS_FIELD_NUMBER: _ClassVar[int]
    VALUE_LABELS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    mean: _containers.RepeatedScalarFieldContainer[float]
    stddev: _containers.RepeatedScalarFieldContainer[float]
    axis_labels: _containers.RepeatedScalarFieldContainer[str]
    value_labels: _containers.RepeatedScalarFieldContainer[str]
    problem: str
    def __init__(self, mean: _Optional[_Iterable[float]] = ..., stddev: _Optional[_Iterable[float]] = ..., axis_labels: _Optional[_Iterable[str]] = ..., value_labels: _Optional[_Iterable[str]] = ..., problem: _Optional[str] = ...) -> None: ...

class ModelSignature(_message.Message):
    __slots__ = ("key", "input_names", "output_names")
    KEY_FIELD_NUMBER: _ClassVar[int]
    INPUT_NAMES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_NAMES_FIELD_NUMBER: _ClassVar[int]
    key: str
    input_names: _containers.RepeatedScalarFieldContainer[str]
    output_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, key: _Optional[str] = ..., input_names: _Optional[_Iterable[str]] = ..., output_names: _Optional[_Iterable[str]] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "dimensions", "unknown_rank", "scales", "zero_points", "channel_dim", "is_state", "metadata")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    ZERO_POINTS_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_DIM_FIELD_NUMBER: _ClassVar[int]
    IS_STATE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    unknown_rank: bool
    scales: _containers.RepeatedScalarFieldContainer[float]
    zero_points: _containers.RepeatedScalarFieldContainer[int]
    channel_dim: int
    is_state: bool
    metadata: TensorMetadata
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., dimensions: _Optional[_Iterable[int]] = ..., unknown_rank: _Optional[bool] = ..., scales: _Optional[_Iterable[float]] = ..., zero_points: _Optional[_Iterable[int]] = ..., channel_dim: _Optional[int] = ..., is_state: _Optional[bool] = ..., metadata: _Optional[_Union[TensorMetadata, _Mapping]] = ...) -> None: ...
