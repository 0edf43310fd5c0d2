from google.protobuf import empty_pb2 as _empty_pb2
from nnhal.protos.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CopyFromRequest(_message.Message):
    __slots__ = ("buffer", "src", "dimensions")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    SRC_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    buffer: str
    src: _model_pb2.Memory
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, buffer: _Optional[str] = ..., src: _Optional[_Union[_model_pb2.Memory, _Mapping]] = ..., dimensions: _Optional[_Iterable[int]] = ...) -> None: ...

class CopyToRequest(_message.Message):
    __slots__ = ("buffer", "dst")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    DST_FIELD_NUMBER: _ClassVar[int]
    buffer: str
    dst: _model_pb2.Memory
    def __init__(self, buffer: _Optional[str] = ..., dst: _Optional[_Union[_model_pb2.Memory, _Mapping]] = ...) -> None: ...

class CopyToReply(_message.Message):
    __slots__ = ("data", "dimensions")
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, data: _Optional[bytes] = ..., dimensions: _Optional[_Iterable[int]] = ...) -> None: ...
