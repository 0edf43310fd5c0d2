"""One connection to one run of one server, with the session that its objects belong to."""

import collections
import contextlib
import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import Message

from nnhal.client._runtime.base import Runtime
from nnhal.client._runtime.promise import AutoResetEvent, Promise, time_left, unavailable
from nnhal.client.endpoint import Endpoint
from nnhal.hal import ErrorStatus, ExecutionResult, HalError
from nnhal.hal.errors import NotFoundError
from nnhal.hal.serde import from_proto
from nnhal.hal.wire.framing import field_header
from nnhal.protos.status import from_status
from nnhal.protos.v1 import session_pb2 as pb

M = TypeVar("M", bound=Message)

_GOODBYE_SECONDS = 1.0


class Submission:
    """A fenced execution sent on the session's stream."""

    def __init__(self, fence: str) -> None:
        self.fence = fence
        self.accepted: Promise[None] = Promise()
        self.result: Promise[ExecutionResult] = Promise()


class Session:
    """Once retired, by a loss or at the server's wish, a session takes no new work and closes when idle."""

    def __init__(self, runtime: Runtime, endpoint: Endpoint) -> None:
        self.runtime = runtime
        self.channel = runtime.channel(endpoint)
        self.metadata = self._in_session = endpoint.metadata
        self.usable = True
        self.max_message_bytes = 0
        self.pins: weakref.WeakSet[object] = (
            weakref.WeakSet()
        )  # objects that could not be made again elsewhere
        self.on_retire: set[Callable[[], None]] = set()
        self.ended: Promise[None] = Promise()
        self._handle: Promise[str] = Promise()
        self._users: set[object] = set()
        self._commands: collections.deque[bytes] = collections.deque()
        self._submissions: dict[str, Submission] = {}
        self._fence_numbers = itertools.count()
        self._wakeup = AutoResetEvent(runtime)
        self._closing = False

    async def open(self, deadline: float) -> None:
        self.runtime.spawn(self._keep_session())
        try:
            if not await self._handle.settled(self.runtime, deadline):
                raise unavailable("it did not answer in time")
            self._in_session = (*self.metadata, ("nnhal-session", self._handle.unwrap()))
        except BaseException:
            await self.channel.close()
            raise

    async def close(self) -> None:
        self._closing = True
        self.retire()
        await self.ended.settled(self.runtime, time.monotonic() + _GOODBYE_SECONDS)
        await self.channel.close()

    def retire(self) -> None:
        self.usable = False
        self._wakeup.set()
        for callback in list(self.on_retire):
            callback()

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
        return reply.FromString(await self.call_raw(method, data, deadline, creates=creates))

    async def call_raw(self, method: str, request: bytes, deadline: float, *, creates: bool = False) -> bytes:
        self.check_size(len(request))
        if self.ended.done:
            raise NotFoundError(ErrorStatus.DEVICE_UNAVAILABLE, "the session with the server has ended")
        with self.in_use():
            metadata = self._in_session if creates else self.metadata
            return await self.channel.call(f"/nnhal.v1.{method}", request, _timeout(deadline), metadata)

    async def upload(self, method: str, requests: Iterable[bytes], reply: type[M], deadline: float) -> M:
        with self.in_use():
            path = f"/nnhal.v1.{method}"
            return reply.FromString(
                await self.channel.upload(path, requests, _timeout(deadline), self._in_session)
            )

    def submit(self, execute: bytes) -> Submission:
        """Takes a serialized ExecuteFencedWithConfigRequest, and does not wait."""
        submission = Submission(f"{self._handle.unwrap()}/{next(self._fence_numbers)}")
        head = pb.Submission(fence=submission.fence).SerializeToString()
        head += field_header(pb.Submission.EXECUTE_FIELD_NUMBER, len(execute))
        command = b"".join(
            [field_header(pb.SessionCommand.SUBMIT_FIELD_NUMBER, len(head) + len(execute)), head, execute]
        )
        self.check_size(len(command))
        self._submissions[submission.fence] = submission
        self._send(command)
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
    def in_use(self) -> Iterator[None]:
        self._users.add(user := object())
        try:
            yield
        except HalError as error:
            if error.status == ErrorStatus.DEVICE_UNAVAILABLE:
                self.retire()
            raise
        finally:
            self._users.discard(user)
            if not self.usable:
                self._wakeup.set()

    def _send(self, command: bytes) -> None:
        self._commands.append(command)
        self._wakeup.set()

    async def _keep_session(self) -> None:
        error = unavailable("the server ended the session")
        try:
            await self.channel.exchange(
                "/nnhal.v1.ISession/open", self._next_command, self._on_event, self.metadata
            )
        except HalError as failure:
            error = failure.copy()
        finally:
            self._handle.settle(error)
            self.ended.settle(None)
            self.retire()
            for fence in list(self._submissions):
                self._fail_submission(
                    fence, unavailable(f"the connection to the server was lost: {error.message}")
                )
        while self._users and not self._closing:
            await self.runtime.waiter().wait(0.1)
        await self.channel.close()

    async def _next_command(self) -> bytes | None:
        while not (self._closing or self.ended.done):
            if self._commands:
                return self._commands.popleft()
            if not (self.usable or self._users or self._submissions):
                break
            await self._wakeup.wait()
        return None

    def _on_event(self, data: bytes) -> None:
        event = pb.SessionEvent.FromString(data)
        if event.opened:
            self.max_message_bytes = event.max_message_bytes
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


def _timeout(deadline: float) -> float | None:
    if (left := time_left(deadline)) == 0:
        raise HalError(ErrorStatus.MISSED_DEADLINE_PERSISTENT, "the deadline passed before the call was sent")
    return left
