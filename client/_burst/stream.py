"""One gRPC stream of a burst: calls into frames, and reply frames into outcomes."""

import collections
import itertools
import math
import time
from collections.abc import Sequence

import numpy as np

from nnhal.client._burst.call import BurstCall
from nnhal.client._burst.queue import CallQueue
from nnhal.client._encoding.tensors import arrays_of, parse_outputs
from nnhal.client._runtime.errors import CallDroppedError, expired_unsent, is_connection_loss
from nnhal.client._runtime.promise import AutoResetEvent
from nnhal.client._session.session import Session
from nnhal.hal import ExecutionResult, HalError, TensorInfo, Timing
from nnhal.hal.model import Bytes
from nnhal.hal.serde import from_proto
from nnhal.hal.wire.framing import field_header
from nnhal.hal.wire.short_form import split_shapes
from nnhal.protos.status import from_status
from nnhal.protos.v1 import burst_pb2 as pb

# Below the server's window, so that it keeps reading and work waits here, where it can still be dropped.
_WINDOW_CALLS = 512
_WINDOW_BYTES = 48 * 2**20
# Small enough that the server works on one frame while the client makes the next.
_FRAME_CALLS = 32
_FRAME_BYTES = 2**20 - 8192
_FRAME_OVERHEAD = 4096
# A frame costs the server more than a small call does. So behind a queue, small calls wait to share one.
_QUEUE_CALLS = 16
_SMALL_CALL_BYTES = 16 * 1024
_GATHER_SECONDS = 0.001


class BurstStream:
    def __init__(
        self,
        queue: CallQueue,
        session: Session,
        handle: str,
        outputs: Sequence[TensorInfo],
        measure_timing: bool,
    ) -> None:
        self.session = session
        self.wakeup = AutoResetEvent(session.runtime)
        self.sent: dict[int, BurstCall] = {}
        self.cancels: collections.deque[int] = collections.deque()
        self.ended = False
        self._queue = queue
        self._outputs = outputs
        self._measure_timing = measure_timing
        self._opening = pb.BurstFrame(burst=handle).SerializeToString()
        self._ids = itertools.count(1)
        self._last_frame_at = 0.0
        # The sender writes one and the receiver the other, so they need no lock.
        self._bytes_sent = self._bytes_answered = 0

    async def run(self) -> None:
        try:
            await self._exchange()
        except CallDroppedError as error:
            raise await self.session.explain(error) from None
        except HalError as error:
            if is_connection_loss(error):
                self.session.retire()
            raise

    async def _exchange(self) -> None:
        self.session.on_retire.add(self.wakeup.set)
        try:
            await self.session.exchange("IBurst/exchange", self._next_frame, self._on_frame)
        finally:
            with self._queue.lock:
                self.ended = True
            self.session.on_retire.discard(self.wakeup.set)
            self.wakeup.set()

    async def _next_frame(self) -> bytes | None:
        queue = self._queue
        if opening := self._opening:
            self._opening = b""
            return opening
        while not self.ended and self.session.usable:
            if self.cancels:
                count = min(len(self.cancels), _WINDOW_CALLS)
                return pb.BurstFrame(
                    cancel=[self.cancels.popleft() for _ in range(count)]
                ).SerializeToString()
            if (
                queue.unsent
                and len(self.sent) < _WINDOW_CALLS
                and self._bytes_sent - self._bytes_answered < _WINDOW_BYTES
            ):
                if pause := self._time_to_gather():
                    await self.wakeup.wait(pause)
                elif calls := self._take():
                    return self._encode(calls)
            elif queue.closing and not queue.unsent:
                break
            else:
                await self.wakeup.wait()
        return None

    def _time_to_gather(self) -> float:
        """How long to wait for more calls to share the next frame."""
        unanswered = len(self.sent)
        if (
            unanswered < _QUEUE_CALLS
            or len(self._queue.unsent) >= min(unanswered // 4, _FRAME_CALLS)
            or self._bytes_sent - self._bytes_answered > unanswered * _SMALL_CALL_BYTES
        ):
            return 0.0
        return max(self._last_frame_at + _GATHER_SECONDS - time.monotonic(), 0.0)

    def _take(self) -> list[BurstCall]:
        """The calls at the head of the queue that can share a frame. Late and oversized ones are failed."""
        queue, now = self._queue, time.monotonic()
        unsent, sent = queue.unsent, self.sent
        calls: list[BurstCall] = []
        dropped = None
        nbytes, limit = 0, self.session.max_message_bytes - _FRAME_OVERHEAD
        with queue.lock:
            while unsent and len(calls) < _FRAME_CALLS and not (self.ended or dropped):
                call = unsent[0]
                if calls and (
                    nbytes + call.nbytes > _FRAME_BYTES or call.request.shapes != calls[0].request.shapes
                ):
                    break
                unsent.popleft()
                if call._outcomes:
                    continue
                if call.deadline <= now or call.nbytes > limit:
                    dropped = call
                    continue
                call.id = next(self._ids)
                sent[call.id] = call
                calls.append(call)
                nbytes += call.nbytes
        self._bytes_sent += nbytes
        self._last_frame_at = now
        if dropped:
            try:
                self.session.check_size(dropped.nbytes + _FRAME_OVERHEAD)
                raise expired_unsent()
            except HalError as error:
                queue.fail(dropped, error.copy())
        return calls

    def _encode(self, calls: list[BurstCall]) -> bytes:
        now, shapes = time.monotonic(), calls[0].request.shapes
        deadlines = [
            -1 if call.deadline == math.inf else max(int((call.deadline - now) * 1e9), 0) for call in calls
        ]
        if shapes is None:
            return b"".join(
                piece for pair in zip(calls, deadlines, strict=True) for piece in _whole_call(*pair)
            )
        head = pb.BurstFrame(
            ids=[call.id for call in calls],
            deadlines_ns=deadlines if max(deadlines) >= 0 else None,
            measure_timing=self._measure_timing,
        )
        return b"".join([head.SerializeToString(), shapes, *[call.request.fields for call in calls]])

    def _on_frame(self, data: bytes) -> None:
        frame, outputs = parse_outputs(pb.BurstReplyFrame, data)
        was_full = len(self.sent) >= _WINDOW_CALLS or self._bytes_sent - self._bytes_answered >= _WINDOW_BYTES
        if ids := frame.ids[:]:
            self._on_short_replies(frame, outputs, [self.sent.pop(tag) for tag in ids])
        for reply in frame.replies:
            self._on_reply(reply, self.sent.pop(reply.id))
        if frame.draining:
            self.session.retire()
        if was_full or self._queue.unsent:
            self.wakeup.set()

    def _on_short_replies(self, frame: pb.BurstReplyFrame, data: list[Bytes], calls: list[BurstCall]) -> None:
        infos, count = self._outputs, len(calls)
        columns = []
        for position, shape in enumerate(split_shapes(frame.output_shapes.ranks_and_extents[:])):
            block = np.ndarray(
                (count, *shape), infos[position].dtype, bytearray().join(data[position :: len(infos)])
            )
            columns.append(list(block) if shape else [block[row, ...] for row in range(count)])
        if timings := frame.timings_ns[:]:
            for call, on_device, in_driver in zip(calls, timings[::2], timings[1::2], strict=True):
                call.timing = Timing(time_on_device_ns=on_device, time_in_driver_ns=in_driver)
        self._bytes_answered += sum([call.nbytes for call in calls])
        for call, *outputs in zip(calls, *columns, strict=True):
            call.settle(outputs)

    def _on_reply(self, reply: pb.BurstReply, call: BurstCall) -> None:
        self._bytes_answered += call.nbytes
        try:
            if reply.HasField("error"):
                raise from_status(reply.error)
            result = from_proto(ExecutionResult, reply.result)
            call.timing = result.timing
            call.settle(result if call.raw else arrays_of(result, self._outputs))
        except HalError as error:
            self._queue.fail(call, error.copy())


def _whole_call(call: BurstCall, deadline_ns: int) -> list[bytes]:
    head = pb.BurstCall(id=call.id, release_memory_resource=call.release).SerializeToString()
    fields = call.request.fields
    if call.release is None:
        terms = pb.BurstExecuteWithConfigRequest(
            deadline_ns=deadline_ns, memory_identifier_tokens=[-1] * call.request.pool_count
        ).SerializeToString()
        head += field_header(pb.BurstCall.EXECUTE_FIELD_NUMBER, len(terms) + len(fields)) + terms
    return [field_header(pb.BurstFrame.CALLS_FIELD_NUMBER, len(head) + len(fields)), head, fields]
