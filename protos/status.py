"""HalError to gRPC status and back."""

from typing import Any

import grpc
from google.protobuf.duration_pb2 import Duration
from google.rpc import error_details_pb2, status_pb2

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, NotFoundError
from nnhal.protos.v1.status_pb2 import HalStatus

DETAILS_KEY = "grpc-status-details-bin"
ACCEPTED_KEY = "nnhal-accepted"  # the header by which an upload is known not to be refused
# A status travels in trailers, twice over, and peers refuse trailers beyond 8 kB.
_MAX_MESSAGE_BYTES = 3000
_MAX_SUMMARY_BYTES = 400

_CODES = {
    ErrorStatus.NONE: grpc.StatusCode.OK,
    ErrorStatus.DEVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    ErrorStatus.GENERAL_FAILURE: grpc.StatusCode.INTERNAL,
    ErrorStatus.OUTPUT_INSUFFICIENT_SIZE: grpc.StatusCode.OUT_OF_RANGE,
    ErrorStatus.INVALID_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorStatus.MISSED_DEADLINE_PERSISTENT: grpc.StatusCode.DEADLINE_EXCEEDED,
    ErrorStatus.MISSED_DEADLINE_TRANSIENT: grpc.StatusCode.DEADLINE_EXCEEDED,
    ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
# For failures that gRPC or a proxy raises, with no HalStatus. Of two statuses with one code, the later wins.
_STATUSES = {code: status for status, code in _CODES.items()} | {
    grpc.StatusCode.CANCELLED: ErrorStatus.DEVICE_UNAVAILABLE,
    grpc.StatusCode.INTERNAL: ErrorStatus.DEVICE_UNAVAILABLE,  # a stream was reset
    grpc.StatusCode.UNAUTHENTICATED: ErrorStatus.INVALID_ARGUMENT,
    grpc.StatusCode.PERMISSION_DENIED: ErrorStatus.INVALID_ARGUMENT,
}


def to_status(error: HalError) -> HalStatus:
    return HalStatus(status=int(error.status), message=_shorten(error.message, _MAX_MESSAGE_BYTES))  # type: ignore[arg-type]


def from_status(status: HalStatus) -> HalError:
    return HalError(ErrorStatus(status.status), status.message)


def to_grpc(error: HalError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """The code, the details and the trailing metadata with which to abort a call."""
    code = grpc.StatusCode.NOT_FOUND if isinstance(error, NotFoundError) else _CODES[error.status]
    summary = _shorten(error.message, _MAX_SUMMARY_BYTES)
    status = status_pb2.Status(code=code.value[0], message=summary)
    status.details.add().Pack(to_status(error))
    if error.status == ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT:
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=Duration(nanos=50_000_000)))
    return code, summary, ((DETAILS_KEY, status.SerializeToString()),)


def from_grpc(error: grpc.RpcError) -> HalError:
    code, details = error.code(), error.details() or ""
    trailers: dict[str, Any] = {key: value for key, value in error.trailing_metadata() or ()}  # noqa: C416
    for detail in status_pb2.Status.FromString(trailers.get(DETAILS_KEY, b"")).details:
        if detail.Unpack(status := HalStatus()):
            kind = NotFoundError if code == grpc.StatusCode.NOT_FOUND else HalError
            return kind(ErrorStatus(status.status), status.message)
    return HalError(_STATUSES.get(code, ErrorStatus.GENERAL_FAILURE), details)


def _shorten(text: str, limit: int) -> str:
    encoded = text.encode(errors="backslashreplace")
    return encoded[:limit].decode(errors="ignore") + ("..." if len(encoded) > limit else "")
