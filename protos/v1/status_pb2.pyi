from nnhal.protos.v1 import enums_pb2 as _enums_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HalStatus(_message.Message):
    __slots__ = ("status", "message")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    status: _enums_pb2.ErrorStatus
    message: str
    def __init__(self, status: _Optional[_Union[_enums_pb2.ErrorStatus, str]] = ..., message: _Optional[str] = ...) -> None: ...
