"""IBurst. Its stream is the hot path, so the short form is converted by hand, a frame at a time."""

import asyncio
import collections
import functools
import math
import time
from types import MappingProxyType
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.hal import HalError
from nnhal.hal.errors import invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.serde import to_proto
from nnhal.hal.tensor import Array
from nnhal.hal.wire.framing import tensor_fields
from nnhal.hal.wire.short_form import flatten_shapes
from nnhal.protos.status import to_status
from nnhal.protos.v1 import burst_pb2 as pb
from nnhal.server.device.burst import Burst
from nnhal.server.device.caller import Origin, seconds
from nnhal.server.device.device import Device
from nnhal.server.device.job import Job
from nnhal.server.device.request import BoundRequest
from nnhal.server.device.scheduler import cancelled
from nnhal.server.device.timers import call_at
from nnhal.server.rpc.convert import config_of, deadline_of, form_of, request_of
from nnhal.server.rpc.routing import Servicer, Stream

# The stream is not read while this much is unanswered, which slows the sender.
WINDOW_CALLS = 1024
WINDOW_BYTES = 64 * 2**20
MOST_CALLS_IN_FRAME = 4096
_REPLY_FRAME_BYTES = 2**20
_UNCOUNTED_BYTES = 128 * 1024
# Behind a deep queue, results wait to share a frame until they are this share of what is queued. None waits
# longer than this share of the time that its deadline leaves, or than these seconds.
_GATHER_SHARE, _GATHER_SECONDS = 1 / 6, 0.008


class BurstServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["IBurst"]
    tensor_fields = MappingProxyType({"exchange": "inputs"})

    async def exchange(self, stream: Stream) -> None:
        if (first := await stream.read()) is None:
            return
        handle, caller = first[0].burst, stream.origin.caller
        burst = self.registry.get(Burst, handle, caller)
        self.registry.release(handle, caller)  # the stream is now its only way in, and keeps it alive
        await _Exchange(self.device, burst, stream).serve(first, self.draining)

    async def executeSynchronously(self, request: Any, origin: Origin) -> Any:
        burst = self.registry.get(Burst, request.burst, origin.caller)
        with burst.taking_execution():
            bound = _bind(self.device, burst, request)
            result = await burst.model.execute(
                bound, config_of(request), deadline_of(request, origin), burst.lane
            )
        return to_proto(result)

    executeSynchronouslyWithConfig = executeSynchronously

    async def releaseMemoryResource(
        self, request: pb.ReleaseMemoryResourceRequest, origin: Origin
    ) -> Message:
        self.registry.get(Burst, request.burst, origin.caller).release_memory(request.memory_identifier_token)
        return Empty()


def _bind(device: Device, burst: Burst, message: Any) -> BoundRequest:
    request = request_of(message)
    burst.recall_pools(request, message.memory_identifier_tokens)
    return device.bind(burst.model, request)


class _Exchange:
    """One stream: a reader that turns frames into jobs, and a writer that sends whatever has finished."""

    def __init__(self, device: Device, burst: Burst, stream: Stream) -> None:
        self._device = device
        self._burst = burst
        self._stream = stream
        self._running: set[Job] = set()
        self._finished: collections.deque[Job] = collections.deque()  # of the short form
        self._replies: collections.deque[tuple[pb.BurstReply, object]] = collections.deque()  # with leases
        self._job_bytes = 0  # what the latest execution brought and will send
        self._announce_drain = False
        self._gathering: asyncio.TimerHandle | None = None
        self._gather_until = 0.0
        self._has_output = asyncio.Event()
        self._wrote = asyncio.Event()

    async def serve(self, frame: tuple[pb.BurstFrame, list[Bytes]] | None, draining: asyncio.Event) -> None:
        tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._watch(draining))]
        try:
            while frame is not None:
                self._accept(*frame)
                if self._has_output.is_set():
                    await asyncio.sleep(0)  # a reply that is ready leaves before the next read is set up
                while (due := self._due()) >= WINDOW_CALLS or (
                    due > 1 and due * self._job_bytes > WINDOW_BYTES
                ):
                    await self._progress()
                frame = await self._stream.read()
            while self._due() or self._has_output.is_set():
                await self._progress()
        finally:
            for task in tasks:
                task.cancel()
            for job in list(self._running):
                self._device.scheduler.abort(job, cancelled())
            self._finished.clear()

    def _due(self) -> int:
        return len(self._running) + len(self._finished) + len(self._replies)

    async def _progress(self) -> None:
        self._wrote.clear()
        await self._wrote.wait()

    def _accept(self, frame: pb.BurstFrame, data: list[Bytes]) -> None:
        ids = frame.ids
        if len(ids) + len(frame.calls) + len(frame.cancel) > MOST_CALLS_IN_FRAME:
            raise invalid(f"a frame holds at most {MOST_CALLS_IN_FRAME} calls")
        for call in frame.calls:
            try:
                self._accept_call(call)
            except HalError as error:
                self._reply(pb.BurstReply(id=call.id, error=to_status(error)))
        if ids:
            self._accept_short(frame, ids[:], data, frame.deadlines_ns[:])
        if frame.cancel:
            unwanted = set(frame.cancel)
            for job in [job for job in self._running if job.tag in unwanted]:
                self._device.scheduler.abort(job, cancelled())

    def _accept_call(self, call: pb.BurstCall) -> None:
        burst, message = self._burst, call.execute
        if call.HasField("release_memory_resource"):
            burst.release_memory(call.release_memory_resource)
            self._reply(pb.BurstReply(id=call.id))
            return
        with burst.taking_execution():
            bound = _bind(self._device, burst, message)
            deadline = deadline_of(message, self._stream.origin)
            on_done = functools.partial(self._call_done, bound)
            job = burst.model.job(bound.read_inputs(), config_of(message), deadline, on_done)
        job.tag = call.id
        self._start([job], bound.held_bytes)

    def _accept_short(
        self, frame: pb.BurstFrame, ids: list[int], data: list[Bytes], deadlines_ns: list[int]
    ) -> None:
        model, now, count = self._burst.model, time.monotonic(), len(ids)
        try:
            form = form_of(frame, model)
            inputs = form.read(data, count)
            require(len(deadlines_ns) in (0, count), "expected no deadlines, or one for each execution")
            deadlines = [now + seconds(ns, "the deadline") for ns in deadlines_ns] or [math.inf] * count
        except HalError as error:
            self._refuse_short(frame, ids, data, deadlines_ns, error)
            return
        on_done = self._short_done
        jobs = [Job(model, form, inputs[i], now, deadlines[i], on_done, ids[i]) for i in range(count)]
        if frame.measure_timing:
            for job in jobs:
                job.measured = True
        self._start(jobs, sum(array.nbytes for array in inputs[0]))

    def _refuse_short(
        self,
        frame: pb.BurstFrame,
        ids: list[int],
        data: list[Bytes],
        deadlines_ns: list[int],
        error: HalError,
    ) -> None:
        """Where a frame can be taken apart, only its faulty executions fail."""
        step = len(self._burst.model.loaded.program.inputs)
        if len(ids) > 1 and len(data) == step * len(ids) and len(deadlines_ns) in (0, len(ids)):
            for i, tag in enumerate(ids):
                self._accept_short(frame, [tag], data[i * step : (i + 1) * step], deadlines_ns[i : i + 1])
        else:
            self._burst.refused(error)
            for tag in ids:
                self._reply(pb.BurstReply(id=tag, error=to_status(error)))

    def _start(self, jobs: list[Job], input_bytes: int) -> None:
        self._job_bytes = input_bytes + jobs[0].form.output_bytes
        self._running.update(jobs)
        self._burst.lane.submit(jobs)

    def _short_done(self, job: Job) -> None:
        self._running.remove(job)
        if len(self._finished) * self._job_bytes > _UNCOUNTED_BYTES:
            self._count_unsent(job)
        if job.error:
            self._reply(pb.BurstReply(id=job.tag, error=to_status(job.error)))
        else:
            self._finished.append(job)
            # A job that ran on the loop has no lease, and the rest of its frame is finishing with it.
            if not job.lease or len(self._finished) > _GATHER_SHARE * len(self._running):
                self._has_output.set()
            else:
                self._gather(min(_GATHER_SECONDS, (job.deadline - job.finished) * _GATHER_SHARE))

    def _gather(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        if self._gathering is None or until < self._gather_until:
            if self._gathering:
                self._gathering.cancel()
            self._gathering, self._gather_until = call_at(until, self._has_output.set), until

    def _call_done(self, request: BoundRequest, job: Job) -> None:
        self._running.remove(job)
        if len(self._replies) * self._job_bytes > _UNCOUNTED_BYTES:
            self._count_unsent(job)
        if isinstance(outcome := request.deliver(job), HalError):
            self._reply(pb.BurstReply(id=job.tag, error=to_status(outcome)))
        else:
            self._reply(pb.BurstReply(id=job.tag, result=to_proto(outcome)), job.lease)

    def _count_unsent(self, job: Job) -> None:
        """A job that ran at once was never admitted, yet its reply may wait long for a slow reader."""
        try:
            job.lease = job.lease or job.model.caller.account.reserve(self._job_bytes, "the unsent reply")
        except HalError as error:
            job.error = job.error or error.copy()

    def _reply(self, reply: pb.BurstReply, lease: object = None) -> None:
        self._replies.append((reply, lease))
        self._has_output.set()

    async def _watch(self, draining: asyncio.Event) -> None:
        await draining.wait()
        self._announce_drain = True
        self._has_output.set()

    async def _write(self) -> None:
        while await self._has_output.wait():
            while self._finished or self._replies or self._announce_drain:
                if not await self._stream.write(self._next_frame()):
                    return
                self._wrote.set()
            self._has_output.clear()

    def _next_frame(self) -> bytes:
        frame = pb.BurstReplyFrame(draining=self._announce_drain)
        self._announce_drain = False
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        outputs = self._add_finished(frame) if self._finished else []
        room = _REPLY_FRAME_BYTES
        while self._replies and room > 0:
            reply, _ = self._replies.popleft()
            frame.replies.append(reply)
            room -= reply.ByteSize()
        return b"".join([frame.SerializeToString(), *tensor_fields(frame.OUTPUTS_FIELD_NUMBER, outputs)])

    def _add_finished(self, frame: pb.BurstReplyFrame) -> list[Array]:
        """Takes the oldest finished jobs while their outputs have the same shapes, and gives those."""
        finished = self._finished
        first = finished[0]
        shapes = [array.shape for array in first.outputs]
        most = 1 + _REPLY_FRAME_BYTES // (1 + sum([array.nbytes for array in first.outputs]))
        ids = []
        outputs: list[Array] = []
        for _ in range(min(most, len(finished))):
            job = finished[0]
            if job.measured != first.measured or [array.shape for array in job.outputs] != shapes:
                break
            ids.append(finished.popleft().tag)
            outputs += job.outputs
            if job.measured:
                frame.timings_ns.extend(
                    [int((job.finished - since) * 1e9) for since in (job.started, job.received)]
                )
        frame.ids.extend(ids)
        frame.output_shapes.ranks_and_extents.extend(flatten_shapes(tuple(shapes)))
        return outputs
