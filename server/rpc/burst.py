"""IBurst. Its stream is the hot path, so the short form is converted by hand, a frame at a time."""

import asyncio
import functools
import math
import time
from collections.abc import Collection, Sequence
from types import MappingProxyType
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.hal import HalError
from nnhal.hal.errors import NotFoundError, invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.serde import to_proto
from nnhal.hal.wire.framing import WORTH_SPLITTING, bytes_fields, field_header
from nnhal.hal.wire.short_form import flatten_shapes
from nnhal.protos.status import to_status
from nnhal.protos.v1 import burst_pb2 as pb
from nnhal.server.device.burst import Burst
from nnhal.server.device.caller import Origin, seconds
from nnhal.server.device.device import Device
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.device.registry import HalObject
from nnhal.server.device.request import BoundRequest
from nnhal.server.device.scheduling.job import Job
from nnhal.server.device.stream import Answer, ExecutionStream, Notice
from nnhal.server.rpc.convert import config_of, deadline_of, profile_of, request_of
from nnhal.server.rpc.pump import pump
from nnhal.server.rpc.routing import Servicer, Stream

MOST_CALLS_IN_FRAME = 4096
_REPLY_FRAME_BYTES = 2**20
_OUTPUTS, _PADDING = pb.BurstReplyFrame.OUTPUTS_FIELD_NUMBER, pb.BurstReplyFrame.PADDING_FIELD_NUMBER
_ALIGNMENT = 16
_DRAINING = pb.BurstReplyFrame(draining=True).SerializeToString()


class BurstServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["IBurst"]
    tensor_fields = MappingProxyType({"exchange": "inputs"})

    async def exchange(self, stream: Stream) -> None:
        if (first := await stream.read()) is None:
            return
        handle, caller = first[0].burst, stream.origin.caller
        burst = self.registry.get(Burst, handle, caller)
        if not first[0].keep_burst:
            self.registry.release(handle, caller)  # the stream is now its only way in, and keeps it alive
        codec = BurstCodec(self.device, stream.origin, burst)
        watching = asyncio.create_task(codec.announce(self.draining))
        try:
            await pump(stream, codec, first)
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
    """A job's tag is its id, or its whole reply once one that came as a Request is done.

    A notice's content is a reply, or the pieces of a frame of its own.
    """

    def __init__(self, device: Device, origin: Origin, burst: Burst | None = None) -> None:
        """Without a burst, each frame names its own."""
        self.stream = ExecutionStream(device.scheduler, ordered=False)
        self._device = device
        self._origin = origin
        self._burst = burst

    async def announce(self, draining: asyncio.Event) -> None:
        await draining.wait()
        self.stream.notify(Notice([_DRAINING]))

    def decode(self, message: tuple[pb.BurstFrame, list[Bytes]]) -> None:
        frame, data = message
        ids, calls, cancel = frame.ids[:], frame.calls, frame.cancel
        if len(ids) + len(calls) + len(cancel) > MOST_CALLS_IN_FRAME:
            raise invalid(f"a frame holds at most {MOST_CALLS_IN_FRAME} calls")
        if ids or calls:
            try:
                burst = self._burst or self._named(frame.burst)
            except HalError as error:
                for tag in (*[call.id for call in calls], *ids):
                    self._refuse(tag, error)
            else:
                for call in calls or ():
                    self._accept_call(burst, call)
                if ids:
                    self._accept_short(burst, frame, ids, data)
        if cancel:
            self.stream.cancel(set(cancel))

    def encode(self, answers: Collection[Answer]) -> tuple[list[bytes], int]:
        """Results of the short form share a frame for as long as they are alike."""
        frame, room, count = pb.BurstReplyFrame(), _REPLY_FRAME_BYTES, 0
        first: Job | None = None
        ids: list[int] = []
        outputs: list[bytes] = []
        for answer in answers:
            if isinstance(answer, Job) and type(answer.tag) is int and not answer.error:
                if not first:
                    first, nbytes = answer, sum(map(len, answer.outputs))
                elif (
                    answer.output_shapes != first.output_shapes
                    or answer.measured != first.measured
                    or answer.placed != first.placed
                ):
                    break
                ids.append(answer.tag)
                outputs += answer.outputs
                room -= nbytes
                if answer.measured:
                    times = (answer.finished - since for since in (answer.started, answer.received))
                    frame.timings_ns.extend([int(each * 1e9) for each in times])
            elif isinstance(answer, Notice) and isinstance(answer.content, list):
                if count:
                    break
                return answer.content, 1
            else:
                frame.replies.append(reply := _reply_of(answer))
                room -= reply.ByteSize()
            count += 1
            if room <= 0:
                break
        if not first:
            return [frame.SerializeToString()], count
        frame.ids.extend(ids)
        common = _common_fields(tuple(first.output_shapes), first.placed)
        head = frame.SerializeToString() + common
        if nbytes < WORTH_SPLITTING:
            return [head, *bytes_fields(_OUTPUTS, outputs)], count
        return _with_aligned(head, outputs), count

    def _named(self, handle: str) -> Burst:
        registry, caller = self._device.registry, self._origin.caller
        if isinstance(target := registry.get(HalObject, handle, caller), PreparedModel):
            return Burst(target, stateful=False)
        return registry.get(Burst, handle, caller)

    def _views(self, places: list[int]) -> list[memoryview]:
        raise invalid("places need a channel with shared memory")

    def _accept_call(self, burst: Burst, call: pb.BurstCall) -> None:
        message, client = call.execute, self._origin.client
        try:
            if call.HasField("release_memory_resource"):
                burst.release_memory(call.release_memory_resource)
                return self.stream.notify(Notice(pb.BurstReply(id=call.id)))
            with burst.taking_execution():
                bound = _bind(self._device, burst, message)
                deadline, on_done = (
                    deadline_of(message, self._origin),
                    functools.partial(self._call_done, bound),
                )
                job = burst.model.job(client, *burst.model.read(bound), config_of(message), deadline, on_done)
        except HalError as error:
            return self._refuse(call.id, error)
        job.tag = call.id
        return self.stream.submit([job], burst.queue, bound.held_bytes)

    def _accept_short(
        self, burst: Burst, frame: pb.BurstFrame, ids: list[int], data: Sequence[Bytes]
    ) -> None:
        places: Sequence[memoryview] = ()
        try:
            if frame.input_places or frame.output_places:
                data, places = self._views(frame.input_places[:]), self._views(frame.output_places[:])
                require(len(places) == len(ids), "expected a place for the outputs of each execution")
        except HalError as error:
            return self._refuse_all(burst, ids, error)
        return self._start(burst, frame, ids, data, frame.deadlines_ns[:], places)

    def _start(
        self,
        burst: Burst,
        frame: pb.BurstFrame,
        ids: list[int],
        data: Sequence[Bytes],
        deadlines_ns: list[int],
        places: Sequence[memoryview],
    ) -> None:
        model, now, count = burst.model, time.monotonic(), len(ids)
        try:
            profile = profile_of(frame, model)
            inputs = profile.split(data, count)
            require(len(deadlines_ns) in (0, count), "expected no deadlines, or one for each execution")
            deadlines = [now + seconds(ns, "the deadline") for ns in deadlines_ns] or [math.inf] * count
        except HalError as error:
            step = len(model.info.inputs)
            if count == 1 or len(data) != step * count or len(deadlines_ns) not in (0, count):
                return self._refuse_all(burst, ids, error)
            for i, tag in enumerate(ids):  # the frame can be taken apart, so only its faulty executions fail
                own = slice(i, i + 1)
                self._start(
                    burst, frame, [tag], data[i * step : (i + 1) * step], deadlines_ns[own], places[own]
                )
            return None
        terms, client, done = model.terms, self._origin.client, self.stream.finished
        jobs = [Job(terms, client, profile, inputs[i], now, deadlines[i], done, ids[i]) for i in range(count)]
        if frame.measure_timing:
            for job in jobs:
                job.measured = True
        for job, place in zip(jobs, places) if places else ():  # noqa: B905
            job.place = place
        return self.stream.submit(jobs, burst.queue)

    def _refuse_all(self, burst: Burst, ids: list[int], error: HalError) -> None:
        burst.refused(error)
        for tag in ids:
            self._refuse(tag, error)

    def _refuse(self, tag: int, error: HalError) -> None:
        self.stream.notify(Notice(refusal(tag, error)))

    def _call_done(self, request: BoundRequest, job: Job) -> None:
        if isinstance(outcome := request.deliver(job), HalError):
            job.tag = pb.BurstReply(id=job.tag, error=to_status(outcome))
        else:
            job.tag = pb.BurstReply(id=job.tag, result=to_proto(outcome))
        job.outputs = ()
        self.stream.finished(job)


def refusal(tag: int, error: HalError) -> pb.BurstReply:
    return pb.BurstReply(id=tag, error=to_status(error), not_found=isinstance(error, NotFoundError))


@functools.lru_cache(1024)
def _common_fields(shapes: tuple[tuple[int, ...], ...], placed: bool) -> bytes:
    frame = pb.BurstReplyFrame(outputs_placed=placed)
    frame.output_shapes.ranks_and_extents.extend(flatten_shapes(shapes))
    return frame.SerializeToString()


def _with_aligned(head: bytes, outputs: list[bytes]) -> list[bytes]:
    pieces, end = [head], len(head)
    for data in outputs:
        header = field_header(_OUTPUTS, len(data))
        spare = -(end + len(field_header(_PADDING, 0)) + len(header)) % _ALIGNMENT
        pieces += (header := field_header(_PADDING, spare) + bytes(spare) + header), data
        end += len(header) + len(data)
    return pieces


def _reply_of(answer: Answer) -> Any:
    if isinstance(answer, Notice):
        return answer.content
    if isinstance(answer.tag, pb.BurstReply):
        return answer.tag
    assert answer.error
    return pb.BurstReply(id=answer.tag, error=to_status(answer.error))
