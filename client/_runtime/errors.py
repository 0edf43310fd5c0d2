"""The failures that the client tells apart, because each calls for a different recovery."""

import grpc

from nnhal.hal import ErrorStatus, HalError
from nnhal.protos.status import from_grpc

_RESET_CODES = (grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class CallDroppedError(HalError):
    """gRPC or a proxy ended one call without an answer. The connection may well be intact."""


class ObjectLostError(HalError):
    """An object is gone for good. Reconnecting would not bring it back, and would cost the others."""


def unavailable(message: str) -> HalError:
    return HalError(ErrorStatus.DEVICE_UNAVAILABLE, message)


def object_lost(message: str) -> HalError:
    return ObjectLostError(ErrorStatus.DEVICE_UNAVAILABLE, message)


def missed(activity: str) -> HalError:
    return HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, f"the deadline passed {activity}")


def expired_unsent() -> HalError:
    return HalError(ErrorStatus.MISSED_DEADLINE_PERSISTENT, "the deadline passed before the call was sent")


def is_connection_loss(error: HalError) -> bool:
    return error.status == ErrorStatus.DEVICE_UNAVAILABLE and not isinstance(error, ObjectLostError)


def from_rpc_error(failure: grpc.RpcError) -> HalError:
    error = from_grpc(failure)
    if error.status == ErrorStatus.DEVICE_UNAVAILABLE and failure.code() in _RESET_CODES:
        return CallDroppedError(error.status, error.message)
    return error
