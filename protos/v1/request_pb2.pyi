from nnhal.protos.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("inputs", "outputs", "pools")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[RequestArgument]
    outputs: _containers.RepeatedCompositeFieldContainer[RequestArgument]
    pools: _containers.RepeatedCompositeFieldContainer[RequestMemoryPool]
    def __init__(self, inputs: _Optional[_Iterable[_Union[RequestArgument, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[RequestArgument, _Mapping]]] = ..., pools: _Optional[_Iterable[_Union[RequestMemoryPool, _Mapping]]] = ...) -> None: ...

class RequestArgument(_message.Message):
    __slots__ = ("has_no_value", "location", "dimensions")
    HAS_NO_VALUE_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    has_no_value: bool
    location: _model_pb2.DataLocation
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, has_no_value: _Optional[bool] = ..., location: _Optional[_Union[_model_pb2.DataLocation, _Mapping]] = ..., dimensions: _Optional[_Iterable[int]] = ...) -> None: ...

class RequestMemoryPool(_message.Message):
    __slots__ = ("pool", "token")
    POOL_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    pool: _model_pb2.Memory
    token: int
    def __init__(self, pool: _Optional[_Union[_model_pb2.Memory, _Mapping]] = ..., token: _Optional[int] = ...) -> None: ...

class Shapes(_message.Message):
    __slots__ = ("ranks_and_extents",)
    RANKS_AND_EXTENTS_FIELD_NUMBER: _ClassVar[int]
    ranks_and_extents: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ranks_and_extents: _Optional[_Iterable[int]] = ...) -> None: ...

class ExecutionConfig(_message.Message):
    __slots__ = ("measure_timing", "loop_timeout_duration_ns", "execution_hints", "extension_name_to_prefix")
    MEASURE_TIMING_FIELD_NUMBER: _ClassVar[int]
    LOOP_TIMEOUT_DURATION_NS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_HINTS_FIELD_NUMBER: _ClassVar[int]
    EXTENSION_NAME_TO_PREFIX_FIELD_NUMBER: _ClassVar[int]
    measure_timing: bool
    loop_timeout_duration_ns: int
    execution_hints: _containers.RepeatedCompositeFieldContainer[TokenValuePair]
    extension_name_to_prefix: _containers.RepeatedCompositeFieldContainer[_model_pb2.ExtensionNameAndPrefix]
    def __init__(self, measure_timing: _Optional[bool] = ..., loop_timeout_duration_ns: _Optional[int] = ..., execution_hints: _Optional[_Iterable[_Union[TokenValuePair, _Mapping]]] = ..., extension_name_to_prefix: _Optional[_Iterable[_Union[_model_pb2.ExtensionNameAndPrefix, _Mapping]]] = ...) -> None: ...

class TokenValuePair(_message.Message):
    __slots__ = ("token", "value")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    token: int
    value: bytes
    def __init__(self, token: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...

class ExecutionResult(_message.Message):
    __slots__ = ("output_sufficient_size", "output_shapes", "timing", "outputs")
    OUTPUT_SUFFICIENT_SIZE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SHAPES_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    output_sufficient_size: bool
    output_shapes: _containers.RepeatedCompositeFieldContainer[OutputShape]
    timing: Timing
    outputs: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, output_sufficient_size: _Optional[bool] = ..., output_shapes: _Optional[_Iterable[_Union[OutputShape, _Mapping]]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., outputs: _Optional[_Iterable[bytes]] = ...) -> None: ...

class OutputShape(_message.Message):
    __slots__ = ("dimensions", "is_sufficient")
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    IS_SUFFICIENT_FIELD_NUMBER: _ClassVar[int]
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    is_sufficient: bool
    def __init__(self, dimensions: _Optional[_Iterable[int]] = ..., is_sufficient: _Optional[bool] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("time_on_device_ns", "time_in_driver_ns")
    TIME_ON_DEVICE_NS_FIELD_NUMBER: _ClassVar[int]
    TIME_IN_DRIVER_NS_FIELD_NUMBER: _ClassVar[int]
    time_on_device_ns: int
    time_in_driver_ns: int
    def __init__(self, time_on_device_ns: _Optional[int] = ..., time_in_driver_ns: _Optional[int] = ...) -> None: ...

class FencedExecutionResult(_message.Message):
    __slots__ = ("callback", "sync_fence")
    CALLBACK_FIELD_NUMBER: _ClassVar[int]
    SYNC_FENCE_FIELD_NUMBER: _ClassVar[int]
    callback: str
    sync_fence: str
    def __init__(self, callback: _Optional[str] = ..., sync_fence: _Optional[str] = ...) -> None: ...
