from nnhal.protos.v1 import request_pb2 as _request_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ExecuteRequest(_message.Message):
    __slots__ = ("prepared_model", "request", "deadline_ns", "measure_timing", "loop_timeout_duration_ns", "input_shapes", "inputs")
    PREPARED_MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    MEASURE_TIMING_FIELD_NUMBER: _ClassVar[int]
    LOOP_TIMEOUT_DURATION_NS_FIELD_NUMBER: _ClassVar[int]
    INPUT_SHAPES_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    prepared_model: str
    request: _request_pb2.Request
    deadline_ns: int
    measure_timing: bool
    loop_timeout_duration_ns: int
    input_shapes: _request_pb2.Shapes
    inputs: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, prepared_model: _Optional[str] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., deadline_ns: _Optional[int] = ..., measure_timing: _Optional[bool] = ..., loop_timeout_duration_ns: _Optional[int] = ..., input_shapes: _Optional[_Union[_request_pb2.Shapes, _Mapping]] = ..., inputs: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ExecuteWithConfigRequest(_message.Message):
    __slots__ = ("prepared_model", "request", "deadline_ns", "config")
    PREPARED_MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    prepared_model: str
    request: _request_pb2.Request
    deadline_ns: int
    config: _request_pb2.ExecutionConfig
    def __init__(self, prepared_model: _Optional[str] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., deadline_ns: _Optional[int] = ..., config: _Optional[_Union[_request_pb2.ExecutionConfig, _Mapping]] = ...) -> None: ...

class ExecuteFencedRequest(_message.Message):
    __slots__ = ("prepared_model", "request", "deadline_ns", "measure_timing", "loop_timeout_duration_ns", "wait_for", "duration_ns")
    PREPARED_MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    MEASURE_TIMING_FIELD_NUMBER: _ClassVar[int]
    LOOP_TIMEOUT_DURATION_NS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_FIELD_NUMBER: _ClassVar[int]
    DURATION_NS_FIELD_NUMBER: _ClassVar[int]
    prepared_model: str
    request: _request_pb2.Request
    deadline_ns: int
    measure_timing: bool
    loop_timeout_duration_ns: int
    wait_for: _containers.RepeatedScalarFieldContainer[str]
    duration_ns: int
    def __init__(self, prepared_model: _Optional[str] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., deadline_ns: _Optional[int] = ..., measure_timing: _Optional[bool] = ..., loop_timeout_duration_ns: _Optional[int] = ..., wait_for: _Optional[_Iterable[str]] = ..., duration_ns: _Optional[int] = ...) -> None: ...

class ExecuteFencedWithConfigRequest(_message.Message):
    __slots__ = ("prepared_model", "request", "deadline_ns", "config", "wait_for", "duration_ns")
    PREPARED_MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_FIELD_NUMBER: _ClassVar[int]
    DURATION_NS_FIELD_NUMBER: _ClassVar[int]
    prepared_model: str
    request: _request_pb2.Request
    deadline_ns: int
    config: _request_pb2.ExecutionConfig
    wait_for: _containers.RepeatedScalarFieldContainer[str]
    duration_ns: int
    def __init__(self, prepared_model: _Optional[str] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., deadline_ns: _Optional[int] = ..., config: _Optional[_Union[_request_pb2.ExecutionConfig, _Mapping]] = ..., wait_for: _Optional[_Iterable[str]] = ..., duration_ns: _Optional[int] = ...) -> None: ...

class ConfigureExecutionBurstRequest(_message.Message):
    __slots__ = ("prepared_model", "stateful")
    PREPARED_MODEL_FIELD_NUMBER: _ClassVar[int]
    STATEFUL_FIELD_NUMBER: _ClassVar[int]
    prepared_model: str
    stateful: bool
    def __init__(self, prepared_model: _Optional[str] = ..., stateful: _Optional[bool] = ...) -> None: ...

class ConfigureExecutionBurstReply(_message.Message):
    __slots__ = ("burst",)
    BURST_FIELD_NUMBER: _ClassVar[int]
    burst: str
    def __init__(self, burst: _Optional[str] = ...) -> None: ...

class CreateReusableExecutionRequest(_message.Message):
    __slots__ = ("prepared_model", "request", "config")
    PREPARED_MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    prepared_model: str
    request: _request_pb2.Request
    config: _request_pb2.ExecutionConfig
    def __init__(self, prepared_model: _Optional[str] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., config: _Optional[_Union[_request_pb2.ExecutionConfig, _Mapping]] = ...) -> None: ...

class CreateReusableExecutionReply(_message.Message):
    __slots__ = ("execution",)
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    execution: str
    def __init__(self, execution: _Optional[str] = ...) -> None: ...
