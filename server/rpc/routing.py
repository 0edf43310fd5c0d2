"""The one path that every call takes: identify the caller, admit, decode, call a servicer, map failures."""

import asyncio
import collections
import contextlib
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias, cast

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.protos import status
from nnhal.server.access import Access, UnauthenticatedError
from nnhal.server.device.caller import Caller, Client, Origin
from nnhal.server.device.device import Device
from nnhal.server.device.ledger import Account, Lease
from nnhal.server.device.timers import within
from nnhal.server.rpc.decoding import SMALL_BYTES, parse, parse_with_tensors, parsed_size
from nnhal.server.rpc.polling import Poller
from nnhal.server.settings import MB, Settings

log = logging.getLogger("nnhal")

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

SESSION_KEY = "nnhal-session"
REQUEST_ID_KEY = "x-request-id"
# gRPC tells a request's size only once it holds all of it, so few are received at a time.
MOST_ARRIVING = 6
_SHORT_WAIT_SECONDS = 0.1
_PUBLIC_SECONDS = 1.0
_STREAM_BYTES = 64 * 1024  # what gRPC and its tasks take for one
_ROUTINE = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNAVAILABLE)


class Servicer:
    """Has a method for each of its service's, under the same name.

    A unary one takes the request and its Origin and returns the reply, serialized or not. A streaming one
    takes a Stream, after the request if there is only one.
    """

    service: ServiceDescriptor
    # Methods that get their request undecoded, so that a model in it is never parsed on the event loop.
    raw_methods: frozenset[str] = frozenset()
    # Methods whose requests come as (message, items of this bytes field), so that tensors stay uncopied.
    tensor_fields: ClassVar[Mapping[str, str]] = {}
    public = False  # needs no credentials
    on_channels = False  # its single calls may also come on a direct channel

    def __init__(self, device: Device, draining: asyncio.Event) -> None:
        self.device = device
        self.registry = device.registry
        self.draining = draining


@dataclass(slots=True)
class Stream:
    origin: Origin
    _context: Context
    _router: "Router"
    _request_class: type[Message] | None  # None leaves messages undecoded
    _tensor_field: str | None
    # How far past its limits a stream may take the ledger. Refusing a frame fails all that is in flight,
    # where otherwise only the executions that do not fit would fail.
    _overdraft: int
    _lease: Lease | None = None  # for the message last read

    async def read(self) -> Any:
        """The next message, or None once the client has half-closed."""
        self.release()
        data, kind = await self._context.read(), self._request_class
        self._router.poller.heard()
        if not isinstance(data, bytes):
            return None
        if len(data) > SMALL_BYTES:
            self._lease = self.claim(parsed_size(kind.DESCRIPTOR, data) if kind else len(data), "the request")
        if kind and self._tensor_field:
            return parse_with_tensors(kind, data, self._tensor_field)
        return parse(kind, data) if kind else data

    async def write(self, message: Message | bytes) -> bool:
        """False if the peer has left, in which case gRPC cancels the call's own task."""
        data = message if isinstance(message, bytes) else message.SerializeToString()
        self._router.poller.answered()
        self._router.calls_in_flight += 1  # so that draining waits for a slow reader
        try:
            with self.origin.client.account.charge(len(data)):
                await self._context.write(data)
        except grpc.aio.BaseError:
            return False
        finally:
            self._router.calls_in_flight -= 1
        return True

    def release(self) -> None:
        if self._lease:
            self._lease.release()
            self._lease = None

    async def accept(self) -> None:
        await self._context.send_initial_metadata(((status.ACCEPTED_KEY, "1"),))

    def claim(self, nbytes: int, purpose: str) -> Lease:
        return claim(self.origin.client.account, nbytes, purpose, self._overdraft)

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (message := await self.read()) is not None:
            yield message


class _Traffic:
    """One caller's open calls."""

    def __init__(self) -> None:
        self.calls = 0
        self.arriving = asyncio.Semaphore(MOST_ARRIVING)


class Router:
    def __init__(self, device: Device, access: Access) -> None:
        self.arrivals = 0
        self.calls_in_flight = 0  # long-lived streams aside
        self.unsent_replies: dict[asyncio.Task[Any], Lease] = {}  # the large ones
        self.failures: collections.Counter[tuple[str, str]] = collections.Counter()  # by method and code
        self._admitting = True
        self._unary: dict[str, tuple[Servicer, MethodDescriptor]] = {}  # by the name that a channel gives
        self._device = device
        self._access = access
        self.poller = Poller(device.scheduler)
        self._anyone = Caller("", Account(SMALL_BYTES, device.ledger))
        self._traffic: dict[Caller, _Traffic] = collections.defaultdict(_Traffic)
        self._streams: dict[asyncio.Timeout, tuple[Context, dict[str, Any], str]] = {}

    def add(self, server: grpc.aio.Server, servicer: Servicer) -> None:
        handlers = {method.name: self._handler(servicer, method) for method in servicer.service.methods}
        # Not as registered methods, for which grpcio waits on a task for each method at every call.
        generic = grpc.method_handlers_generic_handler(servicer.service.full_name, handlers)
        server.add_generic_rpc_handlers([generic])
        for method in servicer.service.methods if servicer.on_channels else ():
            if not (method.client_streaming or method.server_streaming):
                self._unary[f"{servicer.service.name}/{method.name}"] = servicer, method

    async def call(self, name: str, data: Bytes, origin: Origin) -> bytes | HalError:
        """A single call that came on a direct channel, whose caller is known already."""
        if name not in self._unary:
            return invalid(f"a direct channel has no method {name[:80]!r}")
        (servicer, method), started = self._unary[name], time.monotonic()
        kind, field = (
            message_factory.GetMessageClass(method.input_type),
            servicer.tensor_fields.get(method.name),
        )
        self.arrivals += 1
        try:
            with self._admitted(origin.caller, brief=True), origin.client.account.charge(0) as lease:
                if len(data) > SMALL_BYTES:  # a small one, such as a release, is never refused
                    lease.resize(parsed_size(kind.DESCRIPTOR, data), "the request")
                request = parse_with_tensors(kind, data, field) if field else parse(kind, data)
                reply = await getattr(servicer, method.name)(request, origin)
            return reply if isinstance(reply, bytes) else cast(bytes, reply.SerializeToString())
        except Exception as error:
            return self._failure(error, method, _describe(method, {}, origin.caller, started))[0].copy()

    def stop_admitting(self) -> None:
        self._admitting = False

    def end_revoked_streams(self) -> None:
        for revocation, (context, metadata, name) in self._streams.items():
            try:
                valid = self._access.identify(context, metadata) == name
            except UnauthenticatedError:
                valid = False
            if not (valid or revocation.expired()):
                revocation.reschedule(0)

    def _handler(self, servicer: Servicer, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
        function, public = getattr(servicer, method.name), servicer.public
        raw, tensor_field = method.name in servicer.raw_methods, servicer.tensor_fields.get(method.name)
        request_class = None if raw else message_factory.GetMessageClass(method.input_type)
        one_request, one_reply = not method.client_streaming, not method.server_streaming
        brief = one_reply and not public
        overdraft = 0 if one_request else 2 * self._device.settings.max_message_mb * MB
        verbose = log.isEnabledFor(logging.DEBUG)

        async def answer(
            origin: Origin, context: Context, metadata: dict[str, Any], traffic: _Traffic
        ) -> Any:
            # Made here, because gRPC keeps the frame of an aborted `handle`, and would keep the request too.
            stream = Stream(origin, context, self, request_class, tensor_field, overdraft)
            try:
                if not one_request:
                    return await self._until_revoked(function, stream, metadata)
                request = await (self._receive_promptly if public else self._receive)(stream, traffic)
                if request is None:
                    if not public:
                        raise HalError(
                            ErrorStatus.MISSED_DEADLINE_PERSISTENT, "the call ended with no request"
                        )
                    request = request_class and request_class()  # HAProxy's health check cannot send one
                return await function(request, stream.origin if one_reply else stream)
            finally:
                stream.release()

        async def handle(_: object, context: Context) -> bytes | None:
            self.arrivals += 1
            if (remaining := context.time_remaining()) == 0:
                # It expired inside gRPC, behind a backlog that clears only if such calls cost little.
                self.failures[method.full_name, grpc.StatusCode.DEADLINE_EXCEEDED.name] += 1
                context.set_code(grpc.StatusCode.DEADLINE_EXCEEDED)
                return None
            started, caller = time.monotonic(), self._anyone
            metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
            try:
                if not public:
                    caller = self._device.caller(self._access.identify(context, metadata))
                deadline = math.inf if remaining is None else started + remaining
                session = metadata.get(SESSION_KEY, "")
                peer = "" if session else context.peer()
                origin = Origin(caller, caller.client(session or peer), session, deadline, peer)
                with self._admitted(caller, brief=brief) as traffic:
                    reply = await answer(origin, context, metadata, traffic)
                if verbose:
                    log.debug("served", extra=_describe(method, metadata, caller, started))
                self.poller.answered()
                return self._serialize(reply, origin.client) if one_reply else None
            except grpc.aio.BaseError:
                raise  # the peer left
            except Exception as error:
                failure = self._failure(error, method, _describe(method, metadata, caller, started))[1]
            return await context.abort(*failure)

        # To gRPC every request is a stream, so that nothing is received from a caller before it is admitted.
        if one_reply:
            return grpc.stream_unary_rpc_method_handler(handle)
        return grpc.stream_stream_rpc_method_handler(handle)

    @contextlib.contextmanager
    def _admitted(self, caller: Caller, *, brief: bool) -> Iterator[_Traffic]:
        if not (self._admitting or caller is self._anyone):
            raise HalError(ErrorStatus.DEVICE_UNAVAILABLE, "the server is shutting down")
        if (traffic := self._traffic[caller]).calls >= (most := self._device.settings.max_calls):
            message = f"the caller has {most} calls open, the limit (--max-calls)"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
        traffic.calls += 1
        self.calls_in_flight += brief
        try:
            yield traffic
        finally:
            traffic.calls -= 1
            self.calls_in_flight -= brief

    async def _receive(self, stream: Stream, traffic: _Traffic) -> Any:
        """Behind slow arrivals a request goes ahead if there is memory for the largest that it could be."""
        if traffic.arriving.locked():
            settings, account = self._device.settings, stream.origin.caller.account
            if account.free > 4 * settings.max_message_mb * MB:
                with account.charge(settings.max_message_mb * MB):
                    return await stream.read()
            await self._await_turn(traffic, stream)
        else:
            await traffic.arriving.acquire()
        try:
            return await stream.read()
        finally:
            traffic.arriving.release()

    async def _receive_promptly(self, stream: Stream, traffic: _Traffic) -> Any:
        """Anyone may call, so nobody may keep a turn for long."""
        async with traffic.arriving, within(time.monotonic() + _PUBLIC_SECONDS, "waiting for the request"):
            return await stream.read()

    async def _await_turn(self, traffic: _Traffic, stream: Stream) -> None:
        """A long wait is behind large requests, and meanwhile gRPC takes in a window of this one."""
        try:
            async with asyncio.timeout(_SHORT_WAIT_SECONDS):
                await traffic.arriving.acquire()
        except TimeoutError:
            with stream.claim(window_bytes(self._device.settings), "receiving the request"):
                await traffic.arriving.acquire()

    async def _until_revoked(
        self, function: Callable[[Stream], Awaitable[Any]], stream: Stream, metadata: dict[str, Any]
    ) -> Any:
        revocation = asyncio.timeout(None)
        with stream.claim(_STREAM_BYTES, "the stream"):
            try:
                async with revocation:
                    self._streams[revocation] = stream._context, metadata, stream.origin.caller.name
                    return await function(stream)
            except TimeoutError:
                raise UnauthenticatedError("the token has been revoked") from None
            finally:
                del self._streams[revocation]

    def _serialize(self, reply: Message | bytes, client: Client) -> bytes:
        data = reply if isinstance(reply, bytes) else reply.SerializeToString()
        if len(data) > SMALL_BYTES and (task := asyncio.current_task()):
            # The call's task ends once gRPC has sent the reply.
            self.unsent_replies[task] = client.account.reserve(len(data), "the reply")
            task.add_done_callback(lambda task: self.unsent_replies.pop(task).release())
        return data

    def _failure(
        self, error: Exception, method: MethodDescriptor, extra: dict[str, dict[str, Any]]
    ) -> tuple[HalError, tuple[grpc.StatusCode, str, tuple[tuple[str, str | bytes], ...]]]:
        """Logs and counts it, and gives it as a HalError and as what to abort a gRPC call with."""
        request_id, bug = extra["fields"]["request_id"], None
        if isinstance(error, MemoryError):
            error = HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, "out of memory")
        elif not isinstance(error, HalError):
            bug, error = error, HalError(ErrorStatus.GENERAL_FAILURE, f"a bug in the server: {error!r}")
        code, summary, trailers = status.to_grpc(error)
        if isinstance(error, UnauthenticatedError):
            code, trailers = grpc.StatusCode.UNAUTHENTICATED, ()
        extra["fields"]["code"] = code.name
        level = logging.ERROR if bug else logging.DEBUG if code in _ROUTINE else logging.INFO
        log.log(level, "%s", summary, exc_info=bug, extra=extra)
        self.failures[method.full_name, code.name] += 1
        return error, (code, summary, (*trailers, (REQUEST_ID_KEY, request_id)))


def claim(account: Account, nbytes: int, purpose: str, overdraft: int) -> Lease:
    return account.charge(nbytes) if nbytes <= account.free + overdraft else account.reserve(nbytes, purpose)


def window_bytes(settings: Settings) -> int:
    """How much of a call gRPC takes in before it is asked for."""
    return max(settings.max_message_mb // 32, 1) * MB


def _describe(
    method: MethodDescriptor, metadata: dict[str, Any], caller: Caller, started: float
) -> dict[str, dict[str, Any]]:
    given = metadata.get(REQUEST_ID_KEY, "")[:64]
    fields = {
        "request_id": given if given and given.isascii() and given.isprintable() else secrets.token_hex(8),
        "method": method.full_name,
        "caller": caller.name,
        "ms": round((time.monotonic() - started) * 1e3, 2),
    }
    return {"fields": fields}
