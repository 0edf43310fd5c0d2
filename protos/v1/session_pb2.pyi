from google.protobuf import empty_pb2 as _empty_pb2
from nnhal.protos.v1 import prepared_model_pb2 as _prepared_model_pb2
from nnhal.protos.v1 import request_pb2 as _request_pb2
from nnhal.protos.v1 import status_pb2 as _status_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MoveReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MOVE_REASON_UNSPECIFIED: _ClassVar[MoveReason]
    MOVE_REASON_AGE: _ClassVar[MoveReason]
    MOVE_REASON_SHUTDOWN: _ClassVar[MoveReason]
MOVE_REASON_UNSPECIFIED: MoveReason
MOVE_REASON_AGE: MoveReason
MOVE_REASON_SHUTDOWN: MoveReason

class ChannelTicket(_message.Message):
    __slots__ = ("ticket", "proof", "tcp_port", "shm_name")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    TCP_PORT_FIELD_NUMBER: _ClassVar[int]
    SHM_NAME_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    proof: bytes
    tcp_port: int
    shm_name: str
    def __init__(self, ticket: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., tcp_port: _Optional[int] = ..., shm_name: _Optional[str] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("handles",)
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, handles: _Optional[_Iterable[str]] = ...) -> None: ...

class SessionCommand(_message.Message):
    __slots__ = ("submit", "release")
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    submit: Submission
    release: ReleaseRequest
    def __init__(self, submit: _Optional[_Union[Submission, _Mapping]] = ..., release: _Optional[_Union[ReleaseRequest, _Mapping]] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("fence", "execute")
    FENCE_FIELD_NUMBER: _ClassVar[int]
    EXECUTE_FIELD_NUMBER: _ClassVar[int]
    fence: str
    execute: _prepared_model_pb2.ExecuteFencedWithConfigRequest
    def __init__(self, fence: _Optional[str] = ..., execute: _Optional[_Union[_prepared_model_pb2.ExecuteFencedWithConfigRequest, _Mapping]] = ...) -> None: ...

class SessionEvent(_message.Message):
    __slots__ = ("opened", "accepted", "outcome", "move", "max_message_bytes", "ticket")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    opened: str
    accepted: str
    outcome: SubmissionOutcome
    move: MoveReason
    max_message_bytes: int
    ticket: ChannelTicket
    def __init__(self, opened: _Optional[str] = ..., accepted: _Optional[str] = ..., outcome: _Optional[_Union[SubmissionOutcome, _Mapping]] = ..., move: _Optional[_Union[MoveReason, str]] = ..., max_message_bytes: _Optional[int] = ..., ticket: _Optional[_Union[ChannelTicket, _Mapping]] = ...) -> None: ...

class SubmissionOutcome(_message.Message):
    __slots__ = ("fence", "result", "error")
    FENCE_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    fence: str
    result: _request_pb2.ExecutionResult
    error: _status_pb2.HalStatus
    def __init__(self, fence: _Optional[str] = ..., result: _Optional[_Union[_request_pb2.ExecutionResult, _Mapping]] = ..., error: _Optional[_Union[_status_pb2.HalStatus, _Mapping]] = ...) -> None: ...
