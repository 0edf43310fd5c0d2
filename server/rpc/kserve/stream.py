"""ModelStreamInfer. Requests run as they arrive, and are answered in order, as Triton's clients assume."""

from collections.abc import Collection

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.hal.wire.framing import field_header
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.server.device.burst import Burst
from nnhal.server.device.caller import Origin
from nnhal.server.device.stream import Answer, ExecutionStream, Notice
from nnhal.server.rpc.kserve.catalog import Catalog
from nnhal.server.rpc.kserve.request import parameter, priority_of

_MOST_SEQUENCES = 1024
_LONGEST_ID = 1024


class KServeCodec:
    def __init__(self, catalog: Catalog, origin: Origin) -> None:
        self.stream = ExecutionStream(catalog.device.scheduler, ordered=True)
        self._catalog = catalog
        self._origin = origin
        self._sequences: dict[tuple[str, object], Burst] = {}

    def decode(self, message: tuple[pb.ModelInferRequest, list[Bytes]]) -> None:
        request, request_id, sequence = message[0], message[0].id, None
        try:
            if "sequence_id" in request.parameters:
                sequence = self._sequence_of(request)
            checked, data = self._catalog.take_apart(*message, self._origin.caller)
            if not sequence and checked.model.info.stateful:
                # tritonclient leaves out sequence_start when the id is 0, so the flags cannot be relied on.
                raise invalid("the model has state, so on a stream it needs a sequence_id other than 0 or ''")
            job = checked.job(data, request_id, self._origin, self.stream.finished)
        except HalError as error:
            if sequence:
                sequence.refused(error)
            self.stream.notify(Notice(_refusal(error, request_id), len(request_id)))
        else:
            held_bytes = job.profile.input_bytes + len(request_id)
            self.stream.submit([job], (sequence or checked.model).queue, held_bytes)

    def encode(self, answers: Collection[Answer]) -> tuple[list[bytes], int]:
        if isinstance(answer := next(iter(answers)), Notice):
            return [answer.content], 1
        checked, request_id, _ = answer.tag
        try:
            pieces = checked.respond(answer)
        except HalError as error:
            return [_refusal(error, request_id)], 1
        header = field_header(pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, sum(map(len, pieces)))
        return [header, *pieces], 1

    def _sequence_of(self, request: pb.ModelInferRequest) -> Burst | None:
        """A sequence is a stateful burst that only this stream can name."""
        caller, name = self._origin.caller, request.model_name
        key = name, (identifier := parameter(request, "sequence_id"))
        if not identifier or not self._catalog.open(caller, name, "").info.stateful:
            return None
        if parameter(request, "sequence_start"):
            self._sequences.pop(key, None)
            if len(self._sequences) >= _MOST_SEQUENCES:
                message = f"the stream has {_MOST_SEQUENCES} open sequences, the limit: end some"
                raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
            if len(str(identifier)) > _LONGEST_ID:
                raise invalid(f"a sequence_id has at most {_LONGEST_ID} characters, got {len(identifier)}")
            model = self._catalog.open(caller, name, "", priority_of(request))
            self._sequences[key] = Burst(model, stateful=True)
        elif key not in self._sequences:
            raise invalid(f"sequence {identifier!r:.80} is not open on this stream: set sequence_start")
        return self._sequences.pop(key) if parameter(request, "sequence_end") else self._sequences[key]


def _refusal(error: HalError, request_id: str) -> bytes:
    reply = pb.ModelStreamInferResponse(error_message=str(error), infer_response={"id": request_id})
    return reply.SerializeToString()
