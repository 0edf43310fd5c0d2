"""The one path that every call takes: identify the caller, decode, call a servicer, map any failure."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid
from nnhal.protos import status
from nnhal.server.device.caller import Origin
from nnhal.server.device.device import Device

log = logging.getLogger("nnhal")

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
# Gives the caller's name, or aborts the call.
Authenticate: TypeAlias = Callable[[Context, dict[str, Any]], Awaitable[str]]

SESSION_KEY = "nnhal-session"


class Servicer:
    """Has a method for each of its service's, under the same name.

    A unary one takes the request and its Origin and returns the reply. A streaming one takes a Stream.
    """

    service: ServiceDescriptor
    # Methods that get their request undecoded, so that a model in it is never parsed on the event loop.
    raw_methods: frozenset[str] = frozenset()

    def __init__(self, device: Device, draining: asyncio.Event) -> None:
        self.device = device
        self.registry = device.registry
        self.draining = draining


@dataclass(slots=True)
class Stream:
    origin: Origin
    _context: Context
    _request_class: type[Message]

    async def read(self) -> Any:
        """The next message, or None once the client has half-closed."""
        data = await self._context.read()
        return decode(self._request_class, data) if isinstance(data, bytes) else None

    async def write(self, message: Message) -> bool:
        """False if the peer has left, in which case gRPC cancels the call's own task."""
        try:
            await self._context.write(message.SerializeToString())
        except grpc.aio.BaseError:
            return False
        return True

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (message := await self.read()) is not None:
            yield message


class Router:
    def __init__(self, device: Device, authenticate: Authenticate) -> None:
        self.calls_in_flight = 0  # long-lived streams aside
        self._device = device
        self._authenticate = authenticate

    def add(self, server: grpc.aio.Server, servicer: Servicer) -> None:
        handlers = {method.name: self._handler(servicer, method) for method in servicer.service.methods}
        server.add_registered_method_handlers(servicer.service.full_name, handlers)

    def _handler(self, servicer: Servicer, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
        function = getattr(servicer, method.name)
        request_class = message_factory.GetMessageClass(method.input_type)
        raw, brief = method.name in servicer.raw_methods, not method.server_streaming

        async def handle(request: Any, context: Context) -> bytes | None:
            origin = await self._origin(context)
            self.calls_in_flight += brief
            try:
                if method.client_streaming:
                    reply = await function(Stream(origin, context, request_class))
                else:
                    reply = await function(request if raw else decode(request_class, request), origin)
                return reply.SerializeToString() if brief else None
            except HalError as error:
                log.debug("%s failed: %r", method.full_name, str(error))
                failure = status.to_grpc(error)
            except MemoryError:
                failure = status.to_grpc(HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, "out of memory"))
            except grpc.aio.BaseError:
                raise  # the peer left
            except Exception as error:
                log.exception("%s failed", method.full_name)
                failure = status.to_grpc(
                    HalError(ErrorStatus.GENERAL_FAILURE, f"a bug in the server: {error!r}")
                )
            finally:
                self.calls_in_flight -= brief
            return await context.abort(*failure)

        if not method.client_streaming:
            return grpc.unary_unary_rpc_method_handler(handle)
        if brief:
            return grpc.stream_unary_rpc_method_handler(handle)
        return grpc.stream_stream_rpc_method_handler(handle)

    async def _origin(self, context: Context) -> Origin:
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        caller = self._device.caller(await self._authenticate(context, metadata))
        remaining = context.time_remaining()
        deadline = math.inf if remaining is None else time.monotonic() + remaining
        return Origin(caller, metadata.get(SESSION_KEY, ""), deadline)


def decode(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"the request is not a serialized {kind.DESCRIPTOR.name}") from None
