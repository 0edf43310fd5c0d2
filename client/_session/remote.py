"""An object on the server that cannot be made again if its connection is lost."""

import contextlib
import functools
import math
import weakref
from typing import TypeVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.client._runtime.base import F, Resource, operation
from nnhal.client._runtime.promise import unavailable
from nnhal.client._session.session import Session
from nnhal.hal import HalError
from nnhal.hal.errors import invalid
from nnhal.protos.v1.session_pb2 import ReleaseRequest

M = TypeVar("M", bound=Message)


class Handle:
    """A handle on one session. Dropping it releases the object too."""

    def __init__(self, session: Session, handle: str) -> None:
        self.session = session
        self.handle = handle
        self._finalizer = weakref.finalize(
            self, session.runtime.soon, functools.partial(session.forget, handle)
        )
        self._finalizer.atexit = False

    async def release(self) -> None:
        if self._finalizer.detach() and self.session.usable:
            with contextlib.suppress(HalError):  # whatever the cause, the object goes with its session
                await self.session.call("ISession/release", ReleaseRequest(handles=[self.handle]), Empty)


class SessionObject(Resource[F]):
    def __init__(self, session: Session, handle: str) -> None:
        self._runtime = session.runtime
        self._holding = Handle(session, handle)
        self._released = False
        session.pins.add(self)

    @property
    def handle(self) -> str:
        """What the wire protocol calls this object."""
        if self._released:
            raise invalid(f"the {type(self).__name__} has been released")
        if not self._holding.session.usable:
            raise unavailable(f"the {type(self).__name__} was lost with the connection to its server")
        return self._holding.handle

    @operation
    async def release(self) -> None:
        await self._close()

    async def _close(self) -> None:
        self._released = True
        self._holding.session.pins.discard(self)
        await self._holding.release()

    async def _call(
        self, method: str, request: Message | bytes, reply: type[M], deadline: float = math.inf
    ) -> M:
        return await self._holding.session.call(method, request, reply, deadline)
