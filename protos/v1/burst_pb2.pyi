from google.protobuf import empty_pb2 as _empty_pb2
from nnhal.protos.v1 import request_pb2 as _request_pb2
from nnhal.protos.v1 import session_pb2 as _session_pb2
from nnhal.protos.v1 import status_pb2 as _status_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BurstExecuteRequest(_message.Message):
    __slots__ = ("burst", "request", "deadline_ns", "measure_timing", "loop_timeout_duration_ns", "memory_identifier_tokens")
    BURST_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    MEASURE_TIMING_FIELD_NUMBER: _ClassVar[int]
    LOOP_TIMEOUT_DURATION_NS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_IDENTIFIER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    burst: str
    request: _request_pb2.Request
    deadline_ns: int
    measure_timing: bool
    loop_timeout_duration_ns: int
    memory_identifier_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, burst: _Optional[str] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., deadline_ns: _Optional[int] = ..., measure_timing: _Optional[bool] = ..., loop_timeout_duration_ns: _Optional[int] = ..., memory_identifier_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class BurstExecuteWithConfigRequest(_message.Message):
    __slots__ = ("burst", "request", "deadline_ns", "config", "memory_identifier_tokens")
    BURST_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    MEMORY_IDENTIFIER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    burst: str
    request: _request_pb2.Request
    deadline_ns: int
    config: _request_pb2.ExecutionConfig
    memory_identifier_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, burst: _Optional[str] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., deadline_ns: _Optional[int] = ..., config: _Optional[_Union[_request_pb2.ExecutionConfig, _Mapping]] = ..., memory_identifier_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class ReleaseMemoryResourceRequest(_message.Message):
    __slots__ = ("burst", "memory_identifier_token")
    BURST_FIELD_NUMBER: _ClassVar[int]
    MEMORY_IDENTIFIER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    burst: str
    memory_identifier_token: int
    def __init__(self, burst: _Optional[str] = ..., memory_identifier_token: _Optional[int] = ...) -> None: ...

class BurstFrame(_message.Message):
    __slots__ = ("burst", "keep_burst", "calls", "cancel", "ids", "deadlines_ns", "measure_timing", "input_shapes", "inputs", "input_places", "output_places", "method", "commands")
    BURST_FIELD_NUMBER: _ClassVar[int]
    KEEP_BURST_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    DEADLINES_NS_FIELD_NUMBER: _ClassVar[int]
    MEASURE_TIMING_FIELD_NUMBER: _ClassVar[int]
    INPUT_SHAPES_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    INPUT_PLACES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_PLACES_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    burst: str
    keep_burst: bool
    calls: _containers.RepeatedCompositeFieldContainer[BurstCall]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    deadlines_ns: _containers.RepeatedScalarFieldContainer[int]
    measure_timing: bool
    input_shapes: _request_pb2.Shapes
    inputs: _containers.RepeatedScalarFieldContainer[bytes]
    input_places: _containers.RepeatedScalarFieldContainer[int]
    output_places: _containers.RepeatedScalarFieldContainer[int]
    method: str
    commands: _containers.RepeatedCompositeFieldContainer[_session_pb2.SessionCommand]
    def __init__(self, burst: _Optional[str] = ..., keep_burst: _Optional[bool] = ..., calls: _Optional[_Iterable[_Union[BurstCall, _Mapping]]] = ..., cancel: _Optional[_Iterable[int]] = ..., ids: _Optional[_Iterable[int]] = ..., deadlines_ns: _Optional[_Iterable[int]] = ..., measure_timing: _Optional[bool] = ..., input_shapes: _Optional[_Union[_request_pb2.Shapes, _Mapping]] = ..., inputs: _Optional[_Iterable[bytes]] = ..., input_places: _Optional[_Iterable[int]] = ..., output_places: _Optional[_Iterable[int]] = ..., method: _Optional[str] = ..., commands: _Optional[_Iterable[_Union[_session_pb2.SessionCommand, _Mapping]]] = ...) -> None: ...

class BurstCall(_message.Message):
    __slots__ = ("id", "execute", "release_memory_resource")
    ID_FIELD_NUMBER: _ClassVar[int]
    EXECUTE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_MEMORY_RESOURCE_FIELD_NUMBER: _ClassVar[int]
    id: int
    execute: BurstExecuteWithConfigRequest
    release_memory_resource: int
    def __init__(self, id: _Optional[int] = ..., execute: _Optional[_Union[BurstExecuteWithConfigRequest, _Mapping]] = ..., release_memory_resource: _Optional[int] = ...) -> None: ...

class BurstReplyFrame(_message.Message):
    __slots__ = ("replies", "draining", "ids", "timings_ns", "output_shapes", "outputs", "outputs_placed", "events", "failure", "padding")
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_NS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SHAPES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_PLACED_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[BurstReply]
    draining: bool
    ids: _containers.RepeatedScalarFieldContainer[int]
    timings_ns: _containers.RepeatedScalarFieldContainer[int]
    output_shapes: _request_pb2.Shapes
    outputs: _containers.RepeatedScalarFieldContainer[bytes]
    outputs_placed: bool
    events: _containers.RepeatedCompositeFieldContainer[_session_pb2.SessionEvent]
    failure: _status_pb2.HalStatus
    padding: bytes
    def __init__(self, replies: _Optional[_Iterable[_Union[BurstReply, _Mapping]]] = ..., draining: _Optional[bool] = ..., ids: _Optional[_Iterable[int]] = ..., timings_ns: _Optional[_Iterable[int]] = ..., output_shapes: _Optional[_Union[_request_pb2.Shapes, _Mapping]] = ..., outputs: _Optional[_Iterable[bytes]] = ..., outputs_placed: _Optional[bool] = ..., events: _Optional[_Iterable[_Union[_session_pb2.SessionEvent, _Mapping]]] = ..., failure: _Optional[_Union[_status_pb2.HalStatus, _Mapping]] = ..., padding: _Optional[bytes] = ...) -> None: ...

class BurstReply(_message.Message):
    __slots__ = ("id", "result", "error", "not_found")
    ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    NOT_FOUND_FIELD_NUMBER: _ClassVar[int]
    id: int
    result: _request_pb2.ExecutionResult
    error: _status_pb2.HalStatus
    not_found: bool
    def __init__(self, id: _Optional[int] = ..., result: _Optional[_Union[_request_pb2.ExecutionResult, _Mapping]] = ..., error: _Optional[_Union[_status_pb2.HalStatus, _Mapping]] = ..., not_found: _Optional[bool] = ...) -> None: ...
