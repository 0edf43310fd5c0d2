"""Objects on the server, each of which lives in one session."""

import contextlib
import functools
import weakref
from typing import TypeVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.client._runtime.flavours import F, Resource, api_method
from nnhal.client._session.session import Session
from nnhal.hal import HalError
from nnhal.hal.errors import invalid
from nnhal.protos.v1.session_pb2 import ReleaseRequest

M = TypeVar("M", bound=Message)


class Handle:
    """What a session calls one object. Dropping the handle releases the object."""

    def __init__(self, session: Session, name: str) -> None:
        self.session = session
        self.name = name
        self._finalizer = weakref.finalize(
            self, session.runtime.soon, functools.partial(session.forget, name)
        )
        self._finalizer.atexit = False

    async def release(self) -> None:
        if self._finalizer.detach() and self.session.usable:
            with contextlib.suppress(HalError):  # whatever the cause, the object goes with its session
                await self.session.call("ISession/release", ReleaseRequest(handles=[self.name]), Empty)


class SessionObject(Resource[F]):
    """A public object that cannot be made again, and so is lost with its session."""

    def __init__(self, session: Session, handle: str) -> None:
        self._runtime = session.runtime
        self._session = session
        self._handle = Handle(session, handle)
        self._released = False
        session.pins.add(self)

    @property
    def handle(self) -> str:
        """What the wire protocol calls this object."""
        if self._released:
            raise invalid(f"the {type(self).__name__} has been released")
        if not self._session.usable:
            raise self._session.loss_of(type(self).__name__)
        return self._handle.name

    @api_method
    async def release(self) -> None:
        await self._close()

    async def _close(self) -> None:
        self._released = True
        self._session.pins.discard(self)
        await self._handle.release()
