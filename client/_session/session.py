"""One gRPC channel to one run of one server, and the session on it to which objects belong."""

import asyncio
import collections
import contextlib
import itertools
import math
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.client._channels.frames import error_of, parse_reply
from nnhal.client._channels.link import Link
from nnhal.client._channels.pool import LinkPool
from nnhal.client._channels.region import SharedTensors
from nnhal.client._runtime import fork
from nnhal.client._runtime.base import Coro, Runtime
from nnhal.client._runtime.deadlines import time_left
from nnhal.client._runtime.errors import CallDroppedError, expired_unsent, missed, object_lost, unavailable
from nnhal.client._runtime.promise import AutoResetEvent, Promise
from nnhal.client.endpoint import Endpoint
from nnhal.hal import ErrorStatus, ExecutionResult, HalError
from nnhal.hal.errors import NotFoundError
from nnhal.hal.model import Bytes
from nnhal.hal.serde import from_proto
from nnhal.hal.wire.framing import field_header
from nnhal.protos.status import from_status
from nnhal.protos.v1 import burst_pb2
from nnhal.protos.v1 import session_pb2 as pb

M = TypeVar("M", bound=Message)

_GOODBYE_SECONDS = 1.0
# How long after a dropped call the session's stream may take to show that the whole connection has gone.
_VERDICT_SECONDS = 0.1

# The services whose single calls may go on a direct channel. The others prepare models, or are rare.
_DIRECT = ("IPreparedModel/", "IExecution/", "IFence/", "IBuffer/", "IMemory/", "ISession/release")
_ONLY_CALL = burst_pb2.BurstFrame(ids=[1]).SerializeToString()
_CANCEL = burst_pb2.BurstFrame(cancel=[1]).SerializeToString()
_FRAME_OVERHEAD = 4096

# Sessions that came through a fork. Collecting one would cancel the parent's calls.
_inherited: list["Session"] = []


class Submission:
    """A fenced execution sent on the session's stream."""

    def __init__(self, fence: str, deadline: float) -> None:
        self.fence = fence
        self.deadline = deadline
        self.accepted: Promise[None] = Promise()
        self.result: Promise[ExecutionResult] = Promise()


class Session:
    """A session is retired when it is lost or the server asks. It then closes as soon as it is idle."""

    def __init__(self, runtime: Runtime, endpoint: Endpoint) -> None:
        self.runtime = runtime
        self.channel = runtime.channel(endpoint)
        self.metadata = self._in_session = endpoint.metadata
        self.links = LinkPool(runtime, endpoint, self._ask_for_ticket)
        self.usable = True
        self.inherited = False  # whether it belongs to the process that this one was forked from
        self.max_message_bytes = 0
        # Objects that cannot be made again. While there are any, the session is not given up for its age.
        self.pins: weakref.WeakSet[object] = weakref.WeakSet()
        self.on_retire: set[Callable[[], None]] = set()
        self.ended: Promise[None] = Promise()
        self._handle: Promise[str] = Promise()
        self._calls: set[object] = set()  # a marker for each call in flight
        self._streams: set[object] = set()  # and for each burst's stream
        self._commands: collections.deque[tuple[bytes, str]] = collections.deque()  # with its fence, if any
        self._submitting = threading.Lock()
        self._submissions: dict[str, Submission] = {}
        self._fence_numbers = itertools.count()
        self._wakeup = AutoResetEvent(runtime)
        self._ticket = pb.ChannelTicket()
        self._command_link: Link | None = None  # carries the commands in place of the session's stream
        self._command_wakeup = AutoResetEvent(runtime)
        self._closing = False
        fork.register(self)

    async def open(self, deadline: float) -> None:
        self.runtime.spawn(self._keep_session())
        try:
            if not await self._handle.settled(self.runtime, deadline):
                raise unavailable("it did not answer in time")
            self._in_session = (*self.metadata, ("nnhal-session", self._handle.unwrap()))
            await self.links.open(self._ticket, deadline)
        except BaseException:
            self.links.close()
            await self.channel.close()
            raise

    async def close(self) -> None:
        if self.inherited:
            return
        self._closing = True
        self.retire()
        await self.ended.settled(self.runtime, time.monotonic() + _GOODBYE_SECONDS)
        self.links.close()
        await self.channel.close()

    def retire(self) -> None:
        self.usable = False
        self._wakeup.set()
        for callback in list(self.on_retire):
            callback()

    def after_fork(self) -> None:
        if self._calls or (self.runtime.has_event_loop and not self.ended.done):
            fork.note_busy_grpc()
        _inherited.append(self)
        self.inherited, self.usable = True, False
        self._wakeup = AutoResetEvent(self.runtime)
        self._command_wakeup, self._command_link = AutoResetEvent(self.runtime), None
        self._submitting = threading.Lock()
        self.links.after_fork()
        self.on_retire.clear()
        error = self.loss_of("execution")
        self.ended._abandon(error)
        for submission in self._submissions.values():
            submission.accepted._abandon(error)
            submission.result._abandon(error)

    def loss_of(self, what: str) -> HalError:
        """The error for using one of its objects once it has been retired."""
        if self.inherited:
            return object_lost(f"the {what} belongs to the process that this one was forked from")
        return object_lost(f"the {what} was lost with the connection to its server")

    async def explain(self, dropped: CallDroppedError, deadline: float = math.inf) -> HalError:
        """Tells a dropped call from a lost connection. The wait for that also spaces out the resends."""
        if self.usable:
            until = time.monotonic() + _VERDICT_SECONDS * random.uniform(1, 2)
            await self.runtime.waiter().wait(time_left(min(until, deadline)))
        if not self.usable:
            return unavailable(dropped.message)
        message = f"the server or a proxy dropped the call, and the connection is intact: {dropped.message}"
        return CallDroppedError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)

    async def call(
        self,
        method: str,
        request: Message | bytes,
        reply: type[M],
        deadline: float = math.inf,
        *,
        creates: bool = False,
    ) -> M:
        data = request if isinstance(request, bytes) else request.SerializeToString()
        return reply.FromString(await self.call_raw(method, data, deadline, creates=creates))  # type: ignore[arg-type]

    async def call_raw(self, method: str, request: bytes, deadline: float, *, creates: bool = False) -> Bytes:
        self.check_size(len(request))
        if self.ended.done:
            raise NotFoundError(ErrorStatus.DEVICE_UNAVAILABLE, "the session with the server has ended")
        if method.startswith(_DIRECT) and (link := await self.links.acquire(deadline)):
            head = burst_pb2.BurstFrame(method=method).SerializeToString()
            head += field_header(burst_pb2.BurstFrame.INPUTS_FIELD_NUMBER, len(request))
            return (await self.round_trip(link, head, request, deadline))[1][0]
        metadata = self._in_session if creates else self.metadata
        try:
            with self._counted_in(self._calls):
                return await self.channel.call(f"/nnhal.v1.{method}", request, _timeout(deadline), metadata)
        except CallDroppedError as error:
            raise await self.explain(error, deadline) from None

    async def round_trip(
        self, link: Link, first: bytes, second: bytes, deadline: float, shared: SharedTensors | None = None
    ) -> tuple[burst_pb2.BurstReplyFrame, list[Bytes]]:
        """Sends the two pieces as a frame of one call, and gives the link back. A failed call raises."""
        try:
            placed = sum(shared.input_places[1::2]) if shared else 0
            self.check_size(len(first) + len(second) + placed + _FRAME_OVERHEAD)
            call = _ONLY_CALL if deadline == math.inf else _ONLY_CALL + _deadline_field(deadline)
        except HalError:
            self.links.give_back(link)
            raise
        self._calls.add(link)
        try:
            await link.send([first, second, call], deadline)
            if (data := await link.receive(deadline)) is None:
                raise missed("before the reply came")
        except BaseException as error:
            if not isinstance(error, HalError | asyncio.CancelledError):
                link.close()  # an interrupt may have come between any two of its steps
            self.runtime.spawn(self._abandon(link, shared))
            if isinstance(error, CallDroppedError):
                raise await self.explain(error, deadline) from None
            raise
        finally:
            self._calls.discard(link)
            if not self.usable:
                self._wakeup.set()
        try:
            frame, outputs = parse_reply(data)
        except HalError:
            link.close()
            raise
        finally:
            self.links.give_back(link)
        if frame.replies:
            raise error_of(frame.replies[0])
        return frame, outputs

    async def exchange_on(
        self,
        link: Link,
        next_frame: Callable[[], Coro[list[Bytes] | None]],
        on_reply: Callable[[Bytes], None],
        wake: Callable[[], None],
    ) -> None:
        try:
            with self._counted_in(self._streams):
                await link.exchange(next_frame, on_reply, wake)
        finally:
            self.links.give_back(link)

    async def upload(self, method: str, requests: Iterable[bytes], reply: type[M], deadline: float) -> M:
        path = f"/nnhal.v1.{method}"
        try:
            with self._counted_in(self._calls):
                data = await self.channel.upload(path, requests, _timeout(deadline), self._in_session)
        except CallDroppedError as error:
            raise await self.explain(error, deadline) from None
        return reply.FromString(data)

    async def exchange(
        self, method: str, next_request: Callable[[], Coro[bytes | None]], on_reply: Callable[[bytes], None]
    ) -> None:
        with self._counted_in(self._streams):
            await self.channel.exchange(f"/nnhal.v1.{method}", next_request, on_reply, self.metadata)

    def submit(self, execute: bytes, deadline: float) -> Submission:
        """Takes a serialized ExecuteFencedWithConfigRequest, and does not wait."""
        submission = Submission(f"{self._handle.unwrap()}/{next(self._fence_numbers)}", deadline)
        head = pb.Submission(fence=submission.fence).SerializeToString()
        head += field_header(pb.Submission.EXECUTE_FIELD_NUMBER, len(execute))
        command = b"".join(
            [field_header(pb.SessionCommand.SUBMIT_FIELD_NUMBER, len(head) + len(execute)), head, execute]
        )
        self.check_size(len(command))
        with self._submitting:
            if not (self._command_link or self._submissions) and (link := self.links.take()):
                self._command_link = link  # with none under way, no submission can overtake another
                self.runtime.spawn(self._carry_commands(link))
            self._submissions[submission.fence] = submission
            self._send(command, submission.fence)
        if not self.usable:
            self._fail_submission(submission.fence, unavailable("the connection to the server was lost"))
        return submission

    def forget(self, handle: str) -> None:
        """Releases an object without waiting."""
        self._send(pb.SessionCommand(release=pb.ReleaseRequest(handles=[handle])).SerializeToString())

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.max_message_bytes:
            raise HalError(
                ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
                f"the request has {nbytes:,} bytes, over the server's limit of {self.max_message_bytes:,}"
                " (--max-message-mb); device.upload() takes larger inputs",
            )

    @contextlib.contextmanager
    def _counted_in(self, users: set[object]) -> Iterator[None]:
        users.add(user := object())
        try:
            yield
        finally:
            users.discard(user)
            if not self.usable:
                self._wakeup.set()

    def _send(self, command: bytes, fence: str = "") -> None:
        self._commands.append((command, fence))
        (self._command_wakeup if self._command_link else self._wakeup).set()

    async def _ask_for_ticket(self, deadline: float) -> pb.ChannelTicket:
        with contextlib.nullcontext() if self.runtime.has_event_loop else fork.postponed():
            return await self.call("ISession/openChannel", Empty(), pb.ChannelTicket, deadline, creates=True)

    async def _abandon(self, link: Link, shared: SharedTensors | None) -> None:
        """Until the server has answered, it may still use the call's shared memory."""
        try:
            await link.send([_CANCEL])
            parse_reply(await link.receive() or b"")
        except HalError:
            link.close()
            if shared:
                shared.quarantine()
        self.links.give_back(link)

    async def _carry_commands(self, link: Link) -> None:
        async def next_frame() -> list[Bytes] | None:
            while link.is_open:
                if self._commands:
                    command, _ = self._commands.popleft()
                    return [field_header(burst_pb2.BurstFrame.COMMANDS_FIELD_NUMBER, len(command)), command]
                await self._command_wakeup.wait()
            return None

        def on_reply(data: Bytes) -> None:
            for event in parse_reply(data)[0].events:
                self._on_event(event)

        try:
            await link.exchange(next_frame, on_reply, self._command_wakeup.set)
        except HalError as failure:
            error = await self.explain(failure) if isinstance(failure, CallDroppedError) else failure
            with self._submitting:  # those that are yet to be sent go by gRPC
                lost = set(self._submissions) - {fence for _, fence in self._commands.copy()}
            for fence in lost:
                self._fail_submission(fence, error.copy())
        self._command_link = None
        self.links.give_back(link)
        self._wakeup.set()

    async def _keep_session(self) -> None:
        error = unavailable("the server ended the session")
        try:
            await self.channel.exchange(
                "/nnhal.v1.ISession/open",
                self._next_command,
                lambda data: self._on_event(pb.SessionEvent.FromString(data)),
                self.metadata,
            )
        except HalError as failure:
            error = failure.copy()
        finally:
            self._handle.settle(error)
            self.ended.settle(None)
            self.retire()
            self.links.close()
            for fence in list(self._submissions):
                self._fail_submission(
                    fence, unavailable(f"the connection to the server was lost: {error.message}")
                )
        while (self._calls or self._streams) and not self._closing:
            await self.runtime.waiter().wait(0.1)
        await self.channel.close()

    async def _next_command(self) -> bytes | None:
        while not (self._closing or self.ended.done):
            if self._commands and not self._command_link:
                return self._commands.popleft()[0]
            if not (self.usable or self._calls or self._streams or self._submissions):
                break
            await self._wakeup.wait()
        return None

    def _on_event(self, event: pb.SessionEvent) -> None:
        if event.opened:
            self.max_message_bytes, self._ticket = event.max_message_bytes, event.ticket
            self._handle.settle(event.opened)
        elif submission := self._submissions.get(event.accepted):
            submission.accepted.settle(None)
        elif event.outcome.HasField("error"):
            self._fail_submission(event.outcome.fence, from_status(event.outcome.error))
        elif submission := self._submissions.pop(event.outcome.fence, None):
            submission.result.settle(from_proto(ExecutionResult, event.outcome.result))
        elif event.move == pb.MOVE_REASON_SHUTDOWN or (event.move and not self.pins):
            self.retire()
        if not self.usable:
            self._wakeup.set()

    def _fail_submission(self, fence: str, error: HalError) -> None:
        if submission := self._submissions.pop(fence, None):
            submission.accepted.settle(error)
            submission.result.settle(error)


def _deadline_field(deadline: float) -> bytes:
    return burst_pb2.BurstFrame(deadlines_ns=[int((_timeout(deadline) or 0) * 1e9)]).SerializeToString()


def _timeout(deadline: float) -> float | None:
    if (left := time_left(deadline)) == 0:
        raise expired_unsent()
    return left
