from google.protobuf import empty_pb2 as _empty_pb2
from nnhal.protos.v1 import enums_pb2 as _enums_pb2
from nnhal.protos.v1 import model_pb2 as _model_pb2
from nnhal.protos.v1 import prepared_model_callback_pb2 as _prepared_model_callback_pb2
from nnhal.protos.v1 import request_pb2 as _request_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Capabilities(_message.Message):
    __slots__ = ("relaxed_float32to_float16_performance_scalar", "relaxed_float32to_float16_performance_tensor", "operand_performance", "if_performance", "while_performance")
    RELAXED_FLOAT32TO_FLOAT16_PERFORMANCE_SCALAR_FIELD_NUMBER: _ClassVar[int]
    RELAXED_FLOAT32TO_FLOAT16_PERFORMANCE_TENSOR_FIELD_NUMBER: _ClassVar[int]
    OPERAND_PERFORMANCE_FIELD_NUMBER: _ClassVar[int]
    IF_PERFORMANCE_FIELD_NUMBER: _ClassVar[int]
    WHILE_PERFORMANCE_FIELD_NUMBER: _ClassVar[int]
    relaxed_float32to_float16_performance_scalar: PerformanceInfo
    relaxed_float32to_float16_performance_tensor: PerformanceInfo
    operand_performance: _containers.RepeatedCompositeFieldContainer[OperandPerformance]
    if_performance: PerformanceInfo
    while_performance: PerformanceInfo
    def __init__(self, relaxed_float32to_float16_performance_scalar: _Optional[_Union[PerformanceInfo, _Mapping]] = ..., relaxed_float32to_float16_performance_tensor: _Optional[_Union[PerformanceInfo, _Mapping]] = ..., operand_performance: _Optional[_Iterable[_Union[OperandPerformance, _Mapping]]] = ..., if_performance: _Optional[_Union[PerformanceInfo, _Mapping]] = ..., while_performance: _Optional[_Union[PerformanceInfo, _Mapping]] = ...) -> None: ...

class PerformanceInfo(_message.Message):
    __slots__ = ("exec_time", "power_usage")
    EXEC_TIME_FIELD_NUMBER: _ClassVar[int]
    POWER_USAGE_FIELD_NUMBER: _ClassVar[int]
    exec_time: float
    power_usage: float
    def __init__(self, exec_time: _Optional[float] = ..., power_usage: _Optional[float] = ...) -> None: ...

class OperandPerformance(_message.Message):
    __slots__ = ("type", "info")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    type: _enums_pb2.OperandType
    info: PerformanceInfo
    def __init__(self, type: _Optional[_Union[_enums_pb2.OperandType, str]] = ..., info: _Optional[_Union[PerformanceInfo, _Mapping]] = ...) -> None: ...

class NumberOfCacheFiles(_message.Message):
    __slots__ = ("num_model_cache", "num_data_cache")
    NUM_MODEL_CACHE_FIELD_NUMBER: _ClassVar[int]
    NUM_DATA_CACHE_FIELD_NUMBER: _ClassVar[int]
    num_model_cache: int
    num_data_cache: int
    def __init__(self, num_model_cache: _Optional[int] = ..., num_data_cache: _Optional[int] = ...) -> None: ...

class SupportedExtensions(_message.Message):
    __slots__ = ("extensions",)
    EXTENSIONS_FIELD_NUMBER: _ClassVar[int]
    extensions: _containers.RepeatedCompositeFieldContainer[Extension]
    def __init__(self, extensions: _Optional[_Iterable[_Union[Extension, _Mapping]]] = ...) -> None: ...

class Extension(_message.Message):
    __slots__ = ("name", "operand_types")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPERAND_TYPES_FIELD_NUMBER: _ClassVar[int]
    name: str
    operand_types: _containers.RepeatedCompositeFieldContainer[ExtensionOperandTypeInformation]
    def __init__(self, name: _Optional[str] = ..., operand_types: _Optional[_Iterable[_Union[ExtensionOperandTypeInformation, _Mapping]]] = ...) -> None: ...

class ExtensionOperandTypeInformation(_message.Message):
    __slots__ = ("type", "is_tensor", "byte_size")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    IS_TENSOR_FIELD_NUMBER: _ClassVar[int]
    BYTE_SIZE_FIELD_NUMBER: _ClassVar[int]
    type: int
    is_tensor: bool
    byte_size: int
    def __init__(self, type: _Optional[int] = ..., is_tensor: _Optional[bool] = ..., byte_size: _Optional[int] = ...) -> None: ...

class GetTypeReply(_message.Message):
    __slots__ = ("type",)
    TYPE_FIELD_NUMBER: _ClassVar[int]
    type: _enums_pb2.DeviceType
    def __init__(self, type: _Optional[_Union[_enums_pb2.DeviceType, str]] = ...) -> None: ...

class GetVersionStringReply(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    def __init__(self, version: _Optional[str] = ...) -> None: ...

class ModelChunk(_message.Message):
    __slots__ = ("size", "data")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    size: int
    data: bytes
    def __init__(self, size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class ModelUpload(_message.Message):
    __slots__ = ("upload",)
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    upload: str
    def __init__(self, upload: _Optional[str] = ...) -> None: ...

class GetSupportedOperationsRequest(_message.Message):
    __slots__ = ("model", "upload")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.Model
    upload: str
    def __init__(self, model: _Optional[_Union[_model_pb2.Model, _Mapping]] = ..., upload: _Optional[str] = ...) -> None: ...

class SupportedOperations(_message.Message):
    __slots__ = ("supported", "reasons")
    SUPPORTED_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    supported: _containers.RepeatedScalarFieldContainer[bool]
    reasons: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, supported: _Optional[_Iterable[bool]] = ..., reasons: _Optional[_Iterable[str]] = ...) -> None: ...

class PrepareModelRequest(_message.Message):
    __slots__ = ("model", "upload", "preference", "priority", "deadline_ns", "token")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    PREFERENCE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.Model
    upload: str
    preference: _enums_pb2.ExecutionPreference
    priority: _enums_pb2.Priority
    deadline_ns: int
    token: bytes
    def __init__(self, model: _Optional[_Union[_model_pb2.Model, _Mapping]] = ..., upload: _Optional[str] = ..., preference: _Optional[_Union[_enums_pb2.ExecutionPreference, str]] = ..., priority: _Optional[_Union[_enums_pb2.Priority, str]] = ..., deadline_ns: _Optional[int] = ..., token: _Optional[bytes] = ...) -> None: ...

class PrepareModelWithConfigRequest(_message.Message):
    __slots__ = ("model", "upload", "config")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.Model
    upload: str
    config: PrepareModelConfig
    def __init__(self, model: _Optional[_Union[_model_pb2.Model, _Mapping]] = ..., upload: _Optional[str] = ..., config: _Optional[_Union[PrepareModelConfig, _Mapping]] = ...) -> None: ...

class PrepareModelFromCacheRequest(_message.Message):
    __slots__ = ("deadline_ns", "token", "config")
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    deadline_ns: int
    token: bytes
    config: PrepareModelConfig
    def __init__(self, deadline_ns: _Optional[int] = ..., token: _Optional[bytes] = ..., config: _Optional[_Union[PrepareModelConfig, _Mapping]] = ...) -> None: ...

class PrepareModelConfig(_message.Message):
    __slots__ = ("preference", "priority", "deadline_ns", "cache_token", "compilation_hints", "extension_name_to_prefix", "max_batch", "reference_kernels")
    PREFERENCE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    COMPILATION_HINTS_FIELD_NUMBER: _ClassVar[int]
    EXTENSION_NAME_TO_PREFIX_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_KERNELS_FIELD_NUMBER: _ClassVar[int]
    preference: _enums_pb2.ExecutionPreference
    priority: _enums_pb2.Priority
    deadline_ns: int
    cache_token: bytes
    compilation_hints: _containers.RepeatedCompositeFieldContainer[_request_pb2.TokenValuePair]
    extension_name_to_prefix: _containers.RepeatedCompositeFieldContainer[_model_pb2.ExtensionNameAndPrefix]
    max_batch: int
    reference_kernels: bool
    def __init__(self, preference: _Optional[_Union[_enums_pb2.ExecutionPreference, str]] = ..., priority: _Optional[_Union[_enums_pb2.Priority, str]] = ..., deadline_ns: _Optional[int] = ..., cache_token: _Optional[bytes] = ..., compilation_hints: _Optional[_Iterable[_Union[_request_pb2.TokenValuePair, _Mapping]]] = ..., extension_name_to_prefix: _Optional[_Iterable[_Union[_model_pb2.ExtensionNameAndPrefix, _Mapping]]] = ..., max_batch: _Optional[int] = ..., reference_kernels: _Optional[bool] = ...) -> None: ...

class ModelNames(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class OpenModelRequest(_message.Message):
    __slots__ = ("name", "config")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    name: str
    config: PrepareModelConfig
    def __init__(self, name: _Optional[str] = ..., config: _Optional[_Union[PrepareModelConfig, _Mapping]] = ...) -> None: ...

class AllocateRequest(_message.Message):
    __slots__ = ("desc", "prepared_models", "input_roles", "output_roles")
    DESC_FIELD_NUMBER: _ClassVar[int]
    PREPARED_MODELS_FIELD_NUMBER: _ClassVar[int]
    INPUT_ROLES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_ROLES_FIELD_NUMBER: _ClassVar[int]
    desc: BufferDesc
    prepared_models: _containers.RepeatedCompositeFieldContainer[IPreparedModelParcel]
    input_roles: _containers.RepeatedCompositeFieldContainer[BufferRole]
    output_roles: _containers.RepeatedCompositeFieldContainer[BufferRole]
    def __init__(self, desc: _Optional[_Union[BufferDesc, _Mapping]] = ..., prepared_models: _Optional[_Iterable[_Union[IPreparedModelParcel, _Mapping]]] = ..., input_roles: _Optional[_Iterable[_Union[BufferRole, _Mapping]]] = ..., output_roles: _Optional[_Iterable[_Union[BufferRole, _Mapping]]] = ...) -> None: ...

class BufferDesc(_message.Message):
    __slots__ = ("dimensions",)
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dimensions: _Optional[_Iterable[int]] = ...) -> None: ...

class IPreparedModelParcel(_message.Message):
    __slots__ = ("prepared_model",)
    PREPARED_MODEL_FIELD_NUMBER: _ClassVar[int]
    prepared_model: str
    def __init__(self, prepared_model: _Optional[str] = ...) -> None: ...

class BufferRole(_message.Message):
    __slots__ = ("model_index", "io_index", "probability")
    MODEL_INDEX_FIELD_NUMBER: _ClassVar[int]
    IO_INDEX_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    model_index: int
    io_index: int
    probability: float
    def __init__(self, model_index: _Optional[int] = ..., io_index: _Optional[int] = ..., probability: _Optional[float] = ...) -> None: ...

class DeviceBuffer(_message.Message):
    __slots__ = ("buffer", "token")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    buffer: str
    token: int
    def __init__(self, buffer: _Optional[str] = ..., token: _Optional[int] = ...) -> None: ...
