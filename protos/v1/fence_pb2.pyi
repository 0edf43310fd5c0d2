from google.protobuf import empty_pb2 as _empty_pb2
from nnhal.protos.v1 import request_pb2 as _request_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class CreateFenceRequest(_message.Message):
    __slots__ = ("deadline_ns",)
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    deadline_ns: int
    def __init__(self, deadline_ns: _Optional[int] = ...) -> None: ...

class CreateFenceReply(_message.Message):
    __slots__ = ("fence",)
    FENCE_FIELD_NUMBER: _ClassVar[int]
    fence: str
    def __init__(self, fence: _Optional[str] = ...) -> None: ...

class ActivateFenceRequest(_message.Message):
    __slots__ = ("fence", "failure", "after")
    FENCE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    fence: str
    failure: str
    after: str
    def __init__(self, fence: _Optional[str] = ..., failure: _Optional[str] = ..., after: _Optional[str] = ...) -> None: ...

class WaitOnHostRequest(_message.Message):
    __slots__ = ("fence", "deadline_ns")
    FENCE_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    fence: str
    deadline_ns: int
    def __init__(self, fence: _Optional[str] = ..., deadline_ns: _Optional[int] = ...) -> None: ...
