"""The one exception that crosses nnhal's layers."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnhal.hal.enums import ErrorStatus


class HalError(Exception):
    """A failed call: the HAL's status, and a message that names the cause."""

    def __init__(self, status: ErrorStatus, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return f"{self.status.name}: {self.message}"

    def copy(self) -> "HalError":
        """Without a traceback: safe to keep, since it holds no frames, and to raise again."""
        return type(self)(self.status, self.message)


class NotFoundError(HalError):
    """A handle, model name or cache token that the device does not know."""


def invalid(message: str) -> HalError:
    return HalError(ErrorStatus.INVALID_ARGUMENT, message)


def require(condition: object, message: str) -> None:
    """Raises INVALID_ARGUMENT unless `condition` holds."""
    if not condition:
        raise invalid(message)


@contextmanager
def concerning(subject: object) -> Iterator[None]:
    """Puts `subject` in front of the message of any HalError raised inside."""
    try:
        yield
    except HalError as error:
        raise type(error)(error.status, f"{subject}: {error.message}") from error
