from nnhal.protos.v1 import enums_pb2 as _enums_pb2
from nnhal.protos.v1 import request_pb2 as _request_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetExecutionInfoRequest(_message.Message):
    __slots__ = ("callback",)
    CALLBACK_FIELD_NUMBER: _ClassVar[int]
    callback: str
    def __init__(self, callback: _Optional[str] = ...) -> None: ...

class ExecutionInfo(_message.Message):
    __slots__ = ("status", "timing_launched", "timing_fenced")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    TIMING_LAUNCHED_FIELD_NUMBER: _ClassVar[int]
    TIMING_FENCED_FIELD_NUMBER: _ClassVar[int]
    status: _enums_pb2.ErrorStatus
    timing_launched: _request_pb2.Timing
    timing_fenced: _request_pb2.Timing
    def __init__(self, status: _Optional[_Union[_enums_pb2.ErrorStatus, str]] = ..., timing_launched: _Optional[_Union[_request_pb2.Timing, _Mapping]] = ..., timing_fenced: _Optional[_Union[_request_pb2.Timing, _Mapping]] = ...) -> None: ...
