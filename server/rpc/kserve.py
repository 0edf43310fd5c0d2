"""The Open Inference (KServe v2) service: the named models, as Triton's clients expect to find them."""

import asyncio
import importlib.metadata
from collections.abc import Callable, Sequence
from types import MappingProxyType

from google.protobuf.message import Message

from nnhal.hal import ErrorStatus, ExecutionConfig, PrepareModelConfig, Priority, TensorInfo
from nnhal.hal.errors import NotFoundError, require
from nnhal.hal.model import Bytes
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.server.device.caller import Caller, Origin
from nnhal.server.device.device import Device
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.rpc.kserve_calls import Call, datatype_of, is_batched, names_of, parameter, priority_of
from nnhal.server.rpc.kserve_stream import InferenceStream
from nnhal.server.rpc.routing import Servicer, Stream

_EXTENSIONS = ["classification", "model_configuration", "schedule_policy", "sequence", "statistics"]
_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")
_PLATFORM = "nnhal"
_CONFIG = ExecutionConfig()
_ANY_BATCH = 2**31 - 1
_MOST_CALLS = 1024
_LONGEST_CALL = 4096


class KServeServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    tensor_fields = MappingProxyType(dict.fromkeys(["ModelInfer", "ModelStreamInfer"], "raw_input_contents"))

    def __init__(self, device: Device, draining: asyncio.Event, ready: Callable[[], bool]) -> None:
        super().__init__(device, draining)
        self.versions: dict[str, str] = {}  # of the named models
        self._ready = ready
        self._calls: dict[tuple[Caller, bytes], Call] = {}

    async def ServerLive(self, _: pb.ServerLiveRequest, origin: Origin) -> Message:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, _: pb.ServerReadyRequest, origin: Origin) -> Message:
        return pb.ServerReadyResponse(ready=self._ready())

    async def ModelReady(self, request: pb.ModelReadyRequest, origin: Origin) -> Message:
        loaded = request.name in self.device.named_models
        return pb.ModelReadyResponse(ready=loaded and request.version in ("", self.versions[request.name]))

    async def ServerMetadata(self, _: pb.ServerMetadataRequest, origin: Origin) -> Message:
        version = importlib.metadata.version("nnhal")
        return pb.ServerMetadataResponse(name="nnhal", version=version, extensions=_EXTENSIONS)

    async def ModelMetadata(self, request: pb.ModelMetadataRequest, origin: Origin) -> Message:
        program = self.open(origin.caller, request.name, request.version).loaded.program
        reply = pb.ModelMetadataResponse(
            name=request.name, versions=[self.versions[request.name]], platform=_PLATFORM
        )
        for name, datatype, shape in _describe(program.inputs, "input"):
            reply.inputs.add(name=name, datatype=datatype, shape=shape)
        for name, datatype, shape in _describe(program.outputs, "output"):
            reply.outputs.add(name=name, datatype=datatype, shape=shape)
        return reply

    async def ModelConfig(self, request: pb.ModelConfigRequest, origin: Origin) -> Message:
        program = self.open(origin.caller, request.name, request.version).loaded.program
        batched = is_batched([*program.inputs, *program.outputs])
        config = pb.ModelConfig(
            name=request.name,
            platform=_PLATFORM,
            backend=_PLATFORM,
            max_batch_size=_ANY_BATCH if batched else 0,
            sequence_batching=pb.ModelSequenceBatching() if program.stateful else None,
        )
        for name, datatype, shape in _describe(program.inputs, "input"):
            config.input.add(name=name, data_type=f"TYPE_{datatype}", dims=shape[batched:])
        for name, datatype, shape in _describe(program.outputs, "output"):
            config.output.add(name=name, data_type=f"TYPE_{datatype}", dims=shape[batched:])
        return pb.ModelConfigResponse(config=config)

    async def ModelStatistics(self, request: pb.ModelStatisticsRequest, origin: Origin) -> Message:
        names = [request.name] if request.name else self.device.named_models
        return pb.ModelStatisticsResponse(
            model_stats=[self._statistics(origin.caller, name, request.version) for name in names]
        )

    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest, origin: Origin) -> Message:
        reply = pb.RepositoryIndexResponse()
        for name, version in self.versions.items():
            loaded = name in self.device.named_models
            if loaded or not request.ready:
                reply.models.add(name=name, version=version, state="READY" if loaded else "LOADING")
        return reply

    async def ModelInfer(self, received: tuple[pb.ModelInferRequest, list[Bytes]], origin: Origin) -> bytes:
        request, request_id = received[0], received[0].id
        call, data = self.take_apart(*received, origin.caller)
        require(
            not (call.model.loaded.program.stateful and any(parameter(request, key) for key in _SEQUENCE)),
            "a sequence's state belongs to one stream, so send its requests through ModelStreamInfer",
        )
        job = await call.model.run(call.read(data), _CONFIG, origin.deadline_after(call.timeout_ns))
        return b"".join(call.respond(job, request_id))

    async def ModelStreamInfer(self, stream: Stream) -> None:
        await InferenceStream(self, stream).serve()

    def open(
        self, caller: Caller, name: str, version: str, priority: Priority = Priority.MEDIUM
    ) -> PreparedModel:
        model = self.device.open_model(caller, name, PrepareModelConfig(priority=priority))
        if version not in ("", served := self.versions[name]):
            message = f"model {name!r} is served in version {served}, not {version[:80]!r}"
            raise NotFoundError(ErrorStatus.INVALID_ARGUMENT, message)
        return model

    def take_apart(
        self, request: pb.ModelInferRequest, data: list[Bytes], caller: Caller
    ) -> tuple[Call, Sequence[Bytes]]:
        """Strips the request of its id and data. What is left is checked only the first time it is seen."""
        if not data:
            call = self._call(request, caller)
            return call, call.typed_data(request)
        request.ClearField("raw_input_contents")
        request.ClearField("id")
        rest = request.SerializeToString()
        if (known := self._calls.get((caller, rest))) is not None:
            return known, data
        call = self._call(request, caller)
        require(
            not any(tensor.contents.ListFields() for tensor in request.inputs),
            "a request takes either raw_input_contents or its inputs' contents, not both",
        )
        if len(rest) <= _LONGEST_CALL:
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            self._calls[caller, rest] = call
        return call, data

    def _call(self, request: pb.ModelInferRequest, caller: Caller) -> Call:
        model = self.open(caller, request.model_name, request.model_version, priority_of(request))
        return Call(request, model, self.versions[request.model_name])

    def _statistics(self, caller: Caller, name: str, version: str) -> pb.ModelStatistics:
        counted = self.open(caller, name, version).loaded.statistics
        count = counted.successes

        def took(seconds: float) -> pb.StatisticDuration:
            return pb.StatisticDuration(count=count, ns=int(seconds * 1e9))

        return pb.ModelStatistics(
            name=name,
            version=self.versions[name],
            last_inference=int(counted.last_finished_unix * 1e3),
            inference_count=count,
            execution_count=count,
            inference_stats=pb.InferStatistics(
                success=took(counted.queue.seconds + counted.run.seconds),
                fail=pb.StatisticDuration(count=counted.failures.total()),
                queue=took(counted.queue.seconds),
                compute_input=took(0),
                compute_infer=took(counted.run.seconds),
                compute_output=took(0),
            ),
        )


def _describe(infos: Sequence[TensorInfo], side: str) -> list[tuple[str, str, list[int]]]:
    """Names, datatypes and shapes. The protocol cannot say that a rank is open, so that is given as [-1]."""
    shapes = [(None,) if info.shape is None else info.shape for info in infos]
    return [
        (name, datatype_of(info), [-1 if extent is None else extent for extent in shape])
        for name, info, shape in zip(names_of(infos, side), infos, shapes, strict=True)
    ]
