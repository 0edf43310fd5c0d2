"""ModelStreamInfer. Requests run as they arrive, and are answered in order, as Triton's clients assume."""

import asyncio
import collections
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.hal.wire.framing import field_header
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.server.device.burst import Burst
from nnhal.server.device.job import Job
from nnhal.server.device.scheduler import cancelled
from nnhal.server.rpc.burst import WINDOW_BYTES, WINDOW_CALLS
from nnhal.server.rpc.kserve_calls import Call, parameter, priority_of
from nnhal.server.rpc.routing import Stream

if TYPE_CHECKING:
    from nnhal.server.rpc.kserve import KServeServicer

_MOST_SEQUENCES = 1024
_LONGEST_ID = 1024


@dataclass(slots=True)
class _Due:
    id: str
    outcome: tuple[Call, Job] | HalError
    nbytes: int

    @property
    def ready(self) -> bool:
        return isinstance(self.outcome, HalError) or self.outcome[1].done

    def reply(self) -> pb.ModelStreamInferResponse | bytes:
        try:
            if isinstance(self.outcome, HalError):
                raise self.outcome.copy()
            call, job = self.outcome
            pieces = call.respond(job, self.id)
        except HalError as error:
            return pb.ModelStreamInferResponse(error_message=str(error), infer_response={"id": self.id})
        size = sum([len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces])
        return b"".join(
            [field_header(pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, size), *pieces]
        )


class InferenceStream:
    def __init__(self, servicer: "KServeServicer", stream: Stream) -> None:
        self._servicer = servicer
        self._stream = stream
        self._due: collections.deque[_Due] = collections.deque()
        self._due_bytes = 0
        self._sequences: dict[tuple[str, object], Burst] = {}
        self._has_output = asyncio.Event()
        self._wrote = asyncio.Event()

    async def serve(self) -> None:
        writer = asyncio.create_task(self._write())
        try:
            while (request := await self._stream.read()) is not None:
                self._accept(*request)
                if len(self._due) == 1 and self._has_output.is_set():
                    await asyncio.sleep(0)  # a lone reply leaves before the next read is set up
                while len(self._due) >= WINDOW_CALLS or self._due_bytes > WINDOW_BYTES:
                    await self._progress()
            while self._due:
                await self._progress()
        finally:
            writer.cancel()
            for due in reversed(self._due):
                if not isinstance(due.outcome, HalError):
                    self._servicer.device.scheduler.abort(due.outcome[1], cancelled())
            self._due.clear()

    async def _progress(self) -> None:
        self._wrote.clear()
        await self._wrote.wait()

    def _accept(self, request: pb.ModelInferRequest, raw: list[Bytes]) -> None:
        origin, request_id, sequence = self._stream.origin, request.id, None
        try:
            if "sequence_id" in request.parameters:
                sequence = self._sequence_of(request)
            call, data = self._servicer.take_apart(request, raw, origin.caller)
            if not sequence and call.model.loaded.program.stateful:
                # tritonclient leaves out sequence_start when the id is 0, so the flags cannot be relied on.
                raise invalid("the model has state, so on a stream it needs a sequence_id other than 0 or ''")
            deadline = origin.deadline_after(call.timeout_ns)
            job = Job(call.model, call.form, call.read(data), time.monotonic(), deadline, self._done)
        except HalError as error:
            if sequence:
                sequence.refused(error)
            due = _Due(request_id, error.copy(), len(request_id))
            self._has_output.set()
        else:
            due = _Due(request_id, (call, job), len(request_id) + sum(map(len, data)) + job.form.output_bytes)
            (sequence or call.model).lane.submit([job])
        self._due.append(due)
        self._due_bytes += due.nbytes

    def _sequence_of(self, request: pb.ModelInferRequest) -> Burst | None:
        """A sequence is a stateful burst that only this stream can name."""
        caller, name = self._stream.origin.caller, request.model_name
        key = name, (identifier := parameter(request, "sequence_id"))
        if not identifier or not self._servicer.open(caller, name, "").loaded.program.stateful:
            return None
        if parameter(request, "sequence_start"):
            self._sequences.pop(key, None)
            if len(self._sequences) >= _MOST_SEQUENCES:
                message = f"the stream has {_MOST_SEQUENCES} open sequences, the limit: end some"
                raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
            if len(str(identifier)) > _LONGEST_ID:
                raise invalid(f"a sequence_id has at most {_LONGEST_ID} characters, got {len(identifier)}")
            model = self._servicer.open(caller, name, "", priority_of(request))
            self._sequences[key] = Burst(model, stateful=True)
        elif key not in self._sequences:
            raise invalid(f"sequence {identifier!r:.80} is not open on this stream: set sequence_start")
        return self._sequences.pop(key) if parameter(request, "sequence_end") else self._sequences[key]

    def _done(self, job: Job) -> None:
        self._has_output.set()

    async def _write(self) -> None:
        due = self._due
        while await self._has_output.wait():
            while due and due[0].ready:
                if not await self._stream.write(due[0].reply()):
                    return
                self._due_bytes -= due.popleft().nbytes
                self._wrote.set()
            self._has_output.clear()
