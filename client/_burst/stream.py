"""A burst on one session: calls into frames, and reply frames into outcomes, on the quickest channel."""

import collections
import itertools
import math
import time
from collections.abc import Sequence

import numpy as np

from nnhal.client._burst.call import BurstCall
from nnhal.client._burst.queue import CallQueue
from nnhal.client._channels.frames import parse_reply, placed_outputs
from nnhal.client._channels.link import Link
from nnhal.client._encoding.requests import EncodedRequest
from nnhal.client._encoding.tensors import arrays_of, to_array
from nnhal.client._runtime.errors import CallDroppedError, expired_unsent, is_connection_loss
from nnhal.client._runtime.promise import AutoResetEvent
from nnhal.client._session.objects import Handle
from nnhal.hal import ExecutionResult, HalError, TensorInfo, Timing
from nnhal.hal.model import Bytes
from nnhal.hal.serde import from_proto
from nnhal.hal.tensor import Array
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
# To move to a direct channel, it holds calls back until those sent are answered: for this long, this often.
_MOVE_SECONDS, _MOVE_EVERY_SECONDS = 0.02, 1.0
_SPENT = EncodedRequest(b"")


class BurstStream:
    def __init__(
        self,
        queue: CallQueue,
        handle: Handle,
        outputs: Sequence[TensorInfo],
        measure_timing: bool,
    ) -> None:
        self.handle = handle
        self.session = session = handle.session
        self.wakeup = AutoResetEvent(session.runtime)
        self.sent: dict[int, BurstCall] = {}
        self.cancels: collections.deque[int] = collections.deque()
        self.ended = False
        self._queue = queue
        self._outputs = outputs
        self._measure_timing = measure_timing
        self._target = pb.BurstFrame(burst=handle.name, keep_burst=True).SerializeToString()
        self._link: Link | None = None  # None while it is on gRPC
        self._opened = self._moving = False
        self._move_by = 0.0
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
        session, wake = self.session, self.wakeup.set
        session.on_retire.add(wake)
        session.links.on_idle.add(wake)
        try:
            while not (link := await session.links.acquire(math.inf)):
                self._opened = self._moving = False
                await session.exchange("IBurst/exchange", self._next_message, self._on_frame)
                if not self._moving:
                    return
            self._link = link
            await session.exchange_on(link, self._next_frame, self._on_frame, wake)
        finally:
            with self._queue.lock:
                self.ended = True
            for call in list(self.sent.values()):
                if shared := call.request.shared:
                    shared.quarantine()
            session.on_retire.discard(wake)
            session.links.on_idle.discard(wake)
            wake()

    async def _next_message(self) -> bytes | None:
        if not self._opened:
            self._opened = True
            return self._target
        pieces = await self._next_frame()
        return None if pieces is None else b"".join(pieces)

    def _time_to_move(self) -> float:
        """How long to hold calls back, if a direct channel is waiting."""
        if (now := time.monotonic()) > self._move_by + _MOVE_EVERY_SECONDS:
            self._move_by = now + _MOVE_SECONDS
        return max(self._move_by - now, 0.0)

    async def _next_frame(self) -> list[Bytes] | None:
        queue, link = self._queue, self._link
        while not self.ended and self.session.usable and (not link or link.is_open):
            if self.cancels:
                count = min(len(self.cancels), _WINDOW_CALLS)
                return [
                    pb.BurstFrame(cancel=[self.cancels.popleft() for _ in range(count)]).SerializeToString()
                ]
            if not link and not queue.closing and self.session.links.has_idle():
                if not self.sent:
                    self._moving = True
                    break
                if pause := self._time_to_move():
                    await self.wakeup.wait(pause)
                    continue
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
        region = self.session.links.region if self._link else None
        nbytes, limit = 0, self.session.max_message_bytes - _FRAME_OVERHEAD
        with queue.lock:
            while unsent and len(calls) < _FRAME_CALLS and not (self.ended or dropped):
                call = unsent[0]
                if call.request.shared:
                    call.request = call.request.within(region)
                if calls and (
                    call.request.shapes != calls[0].request.shapes
                    or (call.request.shared is None) != (calls[0].request.shared is None)
                    or (nbytes + call.nbytes > _FRAME_BYTES and not call.request.shared)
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

    def _encode(self, calls: list[BurstCall]) -> list[Bytes]:
        now, shapes = time.monotonic(), calls[0].request.shapes
        deadlines = [
            -1 if call.deadline == math.inf else max(int((call.deadline - now) * 1e9), 0) for call in calls
        ]
        if shapes is None:
            pairs = zip(calls, deadlines, strict=True)
            return [self._target, *[piece for pair in pairs for piece in _whole_call(*pair)]]
        head = pb.BurstFrame(
            ids=[call.id for call in calls],
            deadlines_ns=deadlines if max(deadlines) >= 0 else None,
            measure_timing=self._measure_timing,
        )
        if calls[0].request.shared:
            shares = [shared for call in calls if (shared := call.request.shared)]
            head.input_places.extend([number for shared in shares for number in shared.input_places])
            head.output_places.extend([number for shared in shares for number in shared.output_place])
        return [self._target + head.SerializeToString() + shapes, *[call.request.fields for call in calls]]

    def _on_frame(self, data: Bytes) -> None:
        frame, outputs = parse_reply(data)
        was_full = len(self.sent) >= _WINDOW_CALLS or self._bytes_sent - self._bytes_answered >= _WINDOW_BYTES
        if ids := frame.ids[:]:
            self._on_short_replies(frame, outputs, [self.sent.pop(tag) for tag in ids])
        for reply in frame.replies:
            self._on_reply(reply, self.sent.pop(reply.id))
        if frame.draining:
            self.session.retire()
        if was_full or self._queue.unsent or (not self._link and self.session.links.idle):
            self.wakeup.set()

    def _on_short_replies(self, frame: pb.BurstReplyFrame, data: list[Bytes], calls: list[BurstCall]) -> None:
        if timings := frame.timings_ns[:]:
            for call, on_device, in_driver in zip(calls, timings[::2], timings[1::2], strict=True):
                call.timing = Timing(time_on_device_ns=on_device, time_in_driver_ns=in_driver)
        self._bytes_answered += sum([call.nbytes for call in calls])
        if frame.outputs_placed:
            results = [placed_outputs(frame, call.request.shared, self._outputs) for call in calls]
        else:
            results = self._rows(frame, data, len(calls))
        for call, outputs in zip(calls, results, strict=True):
            call.request = _SPENT  # the caller may keep the call, and need not keep its inputs
            call.settle(outputs)

    def _rows(self, frame: pb.BurstReplyFrame, data: list[Bytes], count: int) -> list[list[Array]]:
        infos, shapes, columns = self._outputs, split_shapes(frame.output_shapes.ranks_and_extents[:]), []
        if count == 1:
            return [list(map(to_array, data, [info.dtype for info in infos], shapes))]
        for position, shape in enumerate(shapes):
            block = np.ndarray(
                (count, *shape), infos[position].dtype, bytearray().join(data[position :: len(infos)])
            )
            columns.append(list(block) if shape else [block[row, ...] for row in range(count)])
        return list(map(list, zip(*columns, strict=True))) if columns else [[] for _ in range(count)]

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
