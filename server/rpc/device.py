"""IDevice."""

import asyncio
import dataclasses
from itertools import islice
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.hal import BufferDesc, BufferRole, PrepareModelConfig
from nnhal.hal.errors import require
from nnhal.hal.serde import from_proto, to_proto
from nnhal.hal.wire.framing import split_fields
from nnhal.protos.v1 import device_pb2 as pb
from nnhal.protos.v1.prepared_model_callback_pb2 import PrepareModelReply
from nnhal.server.device.buffer import Buffer
from nnhal.server.device.caller import Origin
from nnhal.server.device.model_image import ModelImage
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.rpc.convert import deadline_of, duration_of
from nnhal.server.rpc.decoding import decode
from nnhal.server.rpc.routing import Servicer, Stream

_MODEL = pb.PrepareModelRequest.MODEL_FIELD_NUMBER  # the same in every request that carries one


class DeviceServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["IDevice"]
    raw_methods = frozenset({"getSupportedOperations", "prepareModel", "prepareModelWithConfig"})

    async def getCapabilities(self, _: Empty, origin: Origin) -> Any:
        return to_proto(self.device.capabilities)

    async def getNumberOfCacheFilesNeeded(self, _: Empty, origin: Origin) -> Any:
        return to_proto(self.device.number_of_cache_files)

    async def getSupportedExtensions(self, _: Empty, origin: Origin) -> Message:
        return pb.SupportedExtensions(extensions=map(to_proto, await self.device.extensions()))

    async def getType(self, _: Empty, origin: Origin) -> Message:
        return pb.GetTypeReply(type=f"DEVICE_TYPE_{self.device.type.name}")

    async def getVersionString(self, _: Empty, origin: Origin) -> Message:
        return pb.GetVersionStringReply(version=self.device.version)

    async def getSupportedOperations(self, data: bytes, origin: Origin) -> Message:
        _, image = await self._take_model(pb.GetSupportedOperationsRequest, data, origin)
        refusals = await self.device.refusals(origin, image)
        return pb.SupportedOperations(
            supported=[reason is None for reason in refusals], reasons=[reason or "" for reason in refusals]
        )

    async def prepareModel(self, data: bytes, origin: Origin) -> Message:
        request, image = await self._take_model(pb.PrepareModelRequest, data, origin)
        given = {
            name: getattr(request, name) for name in ("preference", "priority") if request.HasField(name)
        }
        config = PrepareModelConfig(
            **given, deadline_ns=duration_of(request, "deadline_ns"), cache_token=request.token
        )
        return self._notify(await self.device.prepare(origin, image, config), origin)

    async def prepareModelWithConfig(self, data: bytes, origin: Origin) -> Message:
        request, image = await self._take_model(pb.PrepareModelWithConfigRequest, data, origin)
        config = from_proto(PrepareModelConfig, request.config)
        return self._notify(await self.device.prepare(origin, image, config), origin)

    async def prepareModelFromCache(
        self, request: pb.PrepareModelFromCacheRequest, origin: Origin
    ) -> Message:
        origin = dataclasses.replace(origin, deadline=deadline_of(request, origin))
        config = from_proto(PrepareModelConfig, request.config)
        return self._notify(await self.device.prepare_from_cache(origin, request.token, config), origin)

    async def listModels(self, _: Empty, origin: Origin) -> Message:
        return pb.ModelNames(names=self.device.named_models)

    async def openModel(self, request: pb.OpenModelRequest, origin: Origin) -> Message:
        config = from_proto(PrepareModelConfig, request.config)
        return self._notify(self.device.open_model(origin.caller, request.name, config), origin)

    async def uploadModel(self, stream: Stream) -> Message:
        image = None
        async for chunk in stream:
            if image is None:
                image = self.device.new_image(stream.origin.caller, chunk.size)
                await stream.accept()
            await asyncio.to_thread(image.append, [chunk.data])
        image = image or self.device.new_image(stream.origin.caller, 0)
        image.check_complete()
        self.device.statistics.uploaded_bytes += image.size
        return pb.ModelUpload(upload=self.registry.add(image, stream.origin))

    async def allocate(self, request: pb.AllocateRequest, origin: Origin) -> Message:
        buffer = Buffer(
            origin.caller.account,
            from_proto(BufferDesc, request.desc),
            [
                self.registry.get(PreparedModel, each.prepared_model, origin.caller).ports
                for each in request.prepared_models
            ],
            [from_proto(BufferRole, role) for role in request.input_roles],
            [from_proto(BufferRole, role) for role in request.output_roles],
        )
        handle = self.registry.add(buffer, origin)
        buffer.enter(self.device.buffers[origin.caller])
        return pb.DeviceBuffer(buffer=handle, token=buffer.token)

    async def _take_model(self, kind: type[Message], data: bytes, origin: Origin) -> tuple[Any, ModelImage]:
        """The request without its model, and the model still serialized."""
        fields = list(islice(split_fields(data), 65))
        require(len(fields) <= 64, f"the request is not a serialized {kind.DESCRIPTOR.name}")
        request = decode(kind, b"".join(field.whole for field in fields if field.number != _MODEL))
        if request.upload:
            return request, self.registry.get(ModelImage, request.upload, origin.caller)
        pieces = [field.contents for field in fields if field.number == _MODEL and field.contents]
        image = await self.device.image_of(origin.caller, pieces)
        self.device.statistics.uploaded_bytes += image.size
        return request, image

    def _notify(self, model: PreparedModel, origin: Origin) -> PrepareModelReply:
        info = model.info
        return PrepareModelReply(
            inputs=[to_proto(tensor.to_spec()) for tensor in info.inputs],
            outputs=[to_proto(tensor.to_spec()) for tensor in info.outputs],
            signatures=map(to_proto, info.signatures),
            partitions=map(to_proto, info.partitions),
            stateful=info.stateful,
            digest=model.loaded.digest,
            batching_obstacle=info.batching_obstacle,
            prepared_model=self.registry.add(model, origin),
        )
