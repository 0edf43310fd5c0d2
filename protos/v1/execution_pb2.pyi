from nnhal.protos.v1 import request_pb2 as _request_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class RunExecutionRequest(_message.Message):
    __slots__ = ("execution", "pools", "deadline_ns")
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    execution: str
    pools: _containers.ScalarMap[int, bytes]
    deadline_ns: int
    def __init__(self, execution: _Optional[str] = ..., pools: _Optional[_Mapping[int, bytes]] = ..., deadline_ns: _Optional[int] = ...) -> None: ...

class RunExecutionFencedRequest(_message.Message):
    __slots__ = ("execution", "pools", "deadline_ns", "wait_for", "duration_ns")
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_NS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_FIELD_NUMBER: _ClassVar[int]
    DURATION_NS_FIELD_NUMBER: _ClassVar[int]
    execution: str
    pools: _containers.ScalarMap[int, bytes]
    deadline_ns: int
    wait_for: _containers.RepeatedScalarFieldContainer[str]
    duration_ns: int
    def __init__(self, execution: _Optional[str] = ..., pools: _Optional[_Mapping[int, bytes]] = ..., deadline_ns: _Optional[int] = ..., wait_for: _Optional[_Iterable[str]] = ..., duration_ns: _Optional[int] = ...) -> None: ...
