"""IBurst. Its stream is the hot path, so the short form is converted by hand, a frame at a time."""

import asyncio
import functools
import math
import time
from collections.abc import Collection
from types import MappingProxyType
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.hal import HalError
from nnhal.hal.errors import invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.serde import to_proto
from nnhal.hal.wire.framing import bytes_fields
from nnhal.hal.wire.short_form import flatten_shapes
from nnhal.protos.status import to_status
from nnhal.protos.v1 import burst_pb2 as pb
from nnhal.server.device.burst import Burst
from nnhal.server.device.caller import Origin, seconds
from nnhal.server.device.device import Device
from nnhal.server.device.request import BoundRequest
from nnhal.server.device.scheduling.job import Job
from nnhal.server.device.stream import Answer, ExecutionStream, Notice
from nnhal.server.rpc.convert import config_of, deadline_of, profile_of, request_of
from nnhal.server.rpc.routing import Servicer, Stream

MOST_CALLS_IN_FRAME = 4096
_REPLY_FRAME_BYTES = 2**20
_DRAINING = object()


class BurstServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["IBurst"]
    tensor_fields = MappingProxyType({"exchange": "inputs"})

    async def exchange(self, stream: Stream) -> None:
        if (first := await stream.read()) is None:
            return
        handle, caller = first[0].burst, stream.origin.caller
        burst = self.registry.get(Burst, handle, caller)
        self.registry.release(handle, caller)  # the stream is now its only way in, and keeps it alive
        codec = BurstCodec(self.device, burst, stream.origin)
        watching = asyncio.create_task(codec.announce(self.draining))
        try:
            await codec.stream.serve(stream, codec, first)
        finally:
            watching.cancel()

    async def executeSynchronously(self, request: Any, origin: Origin) -> Any:
        burst = self.registry.get(Burst, request.burst, origin.caller)
        with burst.taking_execution():
            bound = _bind(self.device, burst, request)
            result = await burst.model.execute(
                origin.client, bound, config_of(request), deadline_of(request, origin), burst.queue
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


class BurstCodec:
    """A job's tag is its id. One that came as a Request has its whole reply there once it is done."""

    def __init__(self, device: Device, burst: Burst, origin: Origin) -> None:
        self.stream = ExecutionStream(device.scheduler, ordered=False)
        self._device = device
        self._burst = burst
        self._origin = origin

    async def announce(self, draining: asyncio.Event) -> None:
        await draining.wait()
        self.stream.notify(Notice(_DRAINING))

    def decode(self, message: tuple[pb.BurstFrame, list[Bytes]]) -> None:
        frame, data = message
        ids = frame.ids
        if len(ids) + len(frame.calls) + len(frame.cancel) > MOST_CALLS_IN_FRAME:
            raise invalid(f"a frame holds at most {MOST_CALLS_IN_FRAME} calls")
        for call in frame.calls:
            try:
                self._accept_call(call)
            except HalError as error:
                self._refuse(call.id, error)
        if ids:
            self._accept_short(frame, ids[:], data, frame.deadlines_ns[:])
        if frame.cancel:
            self.stream.cancel(set(frame.cancel))

    def encode(self, answers: Collection[Answer]) -> tuple[bytes, int]:
        """Results of the short form share a frame for as long as their shapes agree."""
        frame, room, count = pb.BurstReplyFrame(), _REPLY_FRAME_BYTES, 0
        first: Job | None = None
        ids: list[int] = []
        outputs: list[bytes] = []
        for answer in answers:
            if isinstance(answer, Job) and type(answer.tag) is int and not answer.error:
                if not first:
                    first, nbytes = answer, sum(map(len, answer.outputs))
                elif answer.output_shapes != first.output_shapes or answer.measured != first.measured:
                    break
                ids.append(answer.tag)
                outputs += answer.outputs
                room -= nbytes
                if answer.measured:
                    times = (answer.finished - since for since in (answer.started, answer.received))
                    frame.timings_ns.extend([int(each * 1e9) for each in times])
            elif isinstance(answer, Notice) and answer.content is _DRAINING:
                frame.draining = True
            else:
                frame.replies.append(reply := _reply_of(answer))
                room -= reply.ByteSize()
            count += 1
            if room <= 0:
                break
        if first:
            frame.ids.extend(ids)
            frame.output_shapes.ranks_and_extents.extend(flatten_shapes(tuple(first.output_shapes)))
        return b"".join(
            [frame.SerializeToString(), *bytes_fields(frame.OUTPUTS_FIELD_NUMBER, outputs)]
        ), count

    def _accept_call(self, call: pb.BurstCall) -> None:
        burst, message = self._burst, call.execute
        if call.HasField("release_memory_resource"):
            burst.release_memory(call.release_memory_resource)
            self.stream.notify(Notice(pb.BurstReply(id=call.id)))
            return
        with burst.taking_execution():
            bound = _bind(self._device, burst, message)
            deadline = deadline_of(message, self._origin)
            on_done = functools.partial(self._call_done, bound)
            job = burst.model.job(
                self._origin.client, *burst.model.read(bound), config_of(message), deadline, on_done
            )
        job.tag = call.id
        self.stream.submit([job], burst.queue, bound.held_bytes)

    def _accept_short(
        self, frame: pb.BurstFrame, ids: list[int], data: list[Bytes], deadlines_ns: list[int]
    ) -> None:
        model, now, count = self._burst.model, time.monotonic(), len(ids)
        try:
            profile = profile_of(frame, model)
            inputs = profile.split(data, count)
            require(len(deadlines_ns) in (0, count), "expected no deadlines, or one for each execution")
            deadlines = [now + seconds(ns, "the deadline") for ns in deadlines_ns] or [math.inf] * count
        except HalError as error:
            self._refuse_short(frame, ids, data, deadlines_ns, error)
            return
        terms, client, on_done = model.terms, self._origin.client, self.stream.finished
        jobs = [
            Job(terms, client, profile, inputs[i], now, deadlines[i], on_done, ids[i]) for i in range(count)
        ]
        if frame.measure_timing:
            for job in jobs:
                job.measured = True
        self.stream.submit(jobs, self._burst.queue)

    def _refuse_short(
        self,
        frame: pb.BurstFrame,
        ids: list[int],
        data: list[Bytes],
        deadlines_ns: list[int],
        error: HalError,
    ) -> None:
        """Where a frame can be taken apart, only its faulty executions fail."""
        step = len(self._burst.model.info.inputs)
        if len(ids) > 1 and len(data) == step * len(ids) and len(deadlines_ns) in (0, len(ids)):
            for i, tag in enumerate(ids):
                self._accept_short(frame, [tag], data[i * step : (i + 1) * step], deadlines_ns[i : i + 1])
        else:
            self._burst.refused(error)
            for tag in ids:
                self._refuse(tag, error)

    def _refuse(self, tag: int, error: HalError) -> None:
        self.stream.notify(Notice(pb.BurstReply(id=tag, error=to_status(error))))

    def _call_done(self, request: BoundRequest, job: Job) -> None:
        if isinstance(outcome := request.deliver(job), HalError):
            job.tag = pb.BurstReply(id=job.tag, error=to_status(outcome))
        else:
            job.tag = pb.BurstReply(id=job.tag, result=to_proto(outcome))
        job.outputs = ()
        self.stream.finished(job)


def _reply_of(answer: Answer) -> Any:
    if isinstance(answer, Notice):
        return answer.content
    if isinstance(answer.tag, pb.BurstReply):
        return answer.tag
    assert answer.error
    return pb.BurstReply(id=answer.tag, error=to_status(answer.error))
