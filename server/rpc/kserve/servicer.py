"""The Open Inference (KServe v2) service: the named models, as Triton's clients expect to find them."""

import asyncio
import importlib.metadata
from collections.abc import Callable, Sequence
from types import MappingProxyType

from google.protobuf.message import Message

from nnhal.hal import TensorInfo
from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.server.device.caller import Caller, Origin
from nnhal.server.device.device import Device
from nnhal.server.rpc.kserve.catalog import Catalog
from nnhal.server.rpc.kserve.peers import users_at
from nnhal.server.rpc.kserve.request import datatype_of, is_batched, names_of, parameter
from nnhal.server.rpc.kserve.shared_memory import Regions
from nnhal.server.rpc.kserve.stream import KServeCodec
from nnhal.server.rpc.pump import pump
from nnhal.server.rpc.routing import Servicer, Stream

_EXTENSIONS = [
    "classification",
    "model_configuration",
    "schedule_policy",
    "sequence",
    "statistics",
    "system_shared_memory",
]
_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")
_PLATFORM = "nnhal"
_ANY_BATCH = 2**31 - 1


class KServeServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    tensor_fields = MappingProxyType(dict.fromkeys(["ModelInfer", "ModelStreamInfer"], "raw_input_contents"))

    def __init__(self, device: Device, draining: asyncio.Event, ready: Callable[[], bool]) -> None:
        super().__init__(device, draining)
        self.catalog = Catalog(device)
        self._ready = ready

    def listening_on(self, address: str) -> None:
        self.catalog.regions = Regions(users_at(address, behind_proxy=self.device.settings.behind_tls_proxy))

    async def ServerLive(self, _: pb.ServerLiveRequest, origin: Origin) -> Message:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, _: pb.ServerReadyRequest, origin: Origin) -> Message:
        return pb.ServerReadyResponse(ready=self._ready())

    async def ModelReady(self, request: pb.ModelReadyRequest, origin: Origin) -> Message:
        loaded = request.name in self.device.named_models
        return pb.ModelReadyResponse(
            ready=loaded and request.version in ("", self.catalog.versions[request.name])
        )

    async def ServerMetadata(self, _: pb.ServerMetadataRequest, origin: Origin) -> Message:
        version = importlib.metadata.version("nnhal")
        return pb.ServerMetadataResponse(name="nnhal", version=version, extensions=_EXTENSIONS)

    async def ModelMetadata(self, request: pb.ModelMetadataRequest, origin: Origin) -> Message:
        info = self.catalog.open(origin.caller, request.name, request.version).info
        reply = pb.ModelMetadataResponse(
            name=request.name, versions=[self.catalog.versions[request.name]], platform=_PLATFORM
        )
        for name, datatype, shape in _describe(info.inputs, "input"):
            reply.inputs.add(name=name, datatype=datatype, shape=shape)
        for name, datatype, shape in _describe(info.outputs, "output"):
            reply.outputs.add(name=name, datatype=datatype, shape=shape)
        return reply

    async def ModelConfig(self, request: pb.ModelConfigRequest, origin: Origin) -> Message:
        info = self.catalog.open(origin.caller, request.name, request.version).info
        batched = is_batched([*info.inputs, *info.outputs])
        config = pb.ModelConfig(
            name=request.name,
            platform=_PLATFORM,
            backend=_PLATFORM,
            max_batch_size=_ANY_BATCH if batched else 0,
            sequence_batching=pb.ModelSequenceBatching() if info.stateful else None,
        )
        for name, datatype, shape in _describe(info.inputs, "input"):
            config.input.add(name=name, data_type=f"TYPE_{datatype}", dims=shape[batched:])
        for name, datatype, shape in _describe(info.outputs, "output"):
            config.output.add(name=name, data_type=f"TYPE_{datatype}", dims=shape[batched:])
        return pb.ModelConfigResponse(config=config)

    async def ModelStatistics(self, request: pb.ModelStatisticsRequest, origin: Origin) -> Message:
        names = [request.name] if request.name else self.device.named_models
        return pb.ModelStatisticsResponse(
            model_stats=[self._statistics(origin.caller, name, request.version) for name in names]
        )

    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest, origin: Origin) -> Message:
        reply = pb.RepositoryIndexResponse()
        for name, version in self.catalog.versions.items():
            loaded = name in self.device.named_models
            if loaded or not request.ready:
                reply.models.add(name=name, version=version, state="READY" if loaded else "LOADING")
        return reply

    async def SystemSharedMemoryStatus(
        self, request: pb.SystemSharedMemoryStatusRequest, origin: Origin
    ) -> Message:
        reply = pb.SystemSharedMemoryStatusResponse()
        for region in self.catalog.regions.status(origin, request.name):
            status = reply.RegionStatus(
                name=region.name, key=region.key, offset=region.offset, byte_size=region.nbytes
            )
            reply.regions[region.name].CopyFrom(status)
        return reply

    async def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest, origin: Origin
    ) -> Message:
        self.catalog.regions.register(origin, request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, origin: Origin
    ) -> Message:
        self.catalog.regions.unregister(origin, request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def CudaSharedMemoryUnregister(
        self, _: pb.CudaSharedMemoryUnregisterRequest, origin: Origin
    ) -> Message:
        return pb.CudaSharedMemoryUnregisterResponse()

    async def ModelInfer(self, received: tuple[pb.ModelInferRequest, list[Bytes]], origin: Origin) -> bytes:
        request, request_id = received[0], received[0].id
        checked, data = self.catalog.take_apart(*received, origin.caller)
        if checked.model.info.stateful and any(parameter(request, key) for key in _SEQUENCE):
            raise invalid(
                "a sequence's state belongs to one stream, so send its requests through ModelStreamInfer"
            )
        await checked.model.run(job := checked.job(data, request_id, origin))
        return b"".join(checked.respond(job))

    async def ModelStreamInfer(self, stream: Stream) -> None:
        await pump(stream, KServeCodec(self.catalog, stream.origin))

    def _statistics(self, caller: Caller, name: str, version: str) -> pb.ModelStatistics:
        counted = self.catalog.open(caller, name, version).loaded.statistics
        count = counted.successes

        def took(seconds: float) -> pb.StatisticDuration:
            return pb.StatisticDuration(count=count, ns=int(seconds * 1e9))

        return pb.ModelStatistics(
            name=name,
            version=self.catalog.versions[name],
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
