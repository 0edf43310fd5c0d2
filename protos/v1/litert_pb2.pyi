from nnhal.protos.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LiteRtOperation(_message.Message):
    __slots__ = ("builtin_code", "custom_name", "options", "intermediates")
    BUILTIN_CODE_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    INTERMEDIATES_FIELD_NUMBER: _ClassVar[int]
    builtin_code: int
    custom_name: str
    options: _containers.RepeatedCompositeFieldContainer[LiteRtOption]
    intermediates: _containers.RepeatedCompositeFieldContainer[_model_pb2.TensorSpec]
    def __init__(self, builtin_code: _Optional[int] = ..., custom_name: _Optional[str] = ..., options: _Optional[_Iterable[_Union[LiteRtOption, _Mapping]]] = ..., intermediates: _Optional[_Iterable[_Union[_model_pb2.TensorSpec, _Mapping]]] = ...) -> None: ...

class LiteRtOption(_message.Message):
    __slots__ = ("name", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...
