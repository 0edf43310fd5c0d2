"""gRPC's own services: health, which anyone may call, and reflection, which is for callers only."""

import asyncio
from collections.abc import Sequence
from typing import Any

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from nnhal.hal import ErrorStatus
from nnhal.hal.errors import NotFoundError
from nnhal.server.device.caller import Origin
from nnhal.server.rpc.routing import Servicer, Stream

_Reply = health_pb2.HealthCheckResponse


class HealthServicer(Servicer):
    """Every service is ready when the server is. The name "liveness" is served for as long as it runs."""

    service = health_pb2.DESCRIPTOR.services_by_name["Health"]
    public = True

    def __init__(self, names: Sequence[str]) -> None:
        self._names = {"", *names}
        self.ready = False
        self._changed = asyncio.Event()

    def report(self, *, ready: bool) -> None:
        self.ready = ready
        self._changed.set()
        self._changed = asyncio.Event()

    async def Check(self, request: health_pb2.HealthCheckRequest, origin: Origin) -> Message:
        if (status := self._status(request.service)) == _Reply.SERVICE_UNKNOWN:
            raise NotFoundError(ErrorStatus.INVALID_ARGUMENT, "there is no such service")
        reply: Message = _Reply(status=status)
        return reply

    async def List(self, request: health_pb2.HealthListRequest, origin: Origin) -> Message:
        reply: Message = health_pb2.HealthListResponse(statuses={"": _Reply(status=self._status(""))})
        return reply

    async def Watch(self, request: health_pb2.HealthCheckRequest, stream: Stream) -> None:
        changed = self._changed
        while await stream.write(_Reply(status=self._status(request.service))):
            await changed.wait()
            changed = self._changed

    def _status(self, name: str) -> int:
        if name in self._names:
            return int(_Reply.SERVING if self.ready else _Reply.NOT_SERVING)
        return int(_Reply.SERVING if name == "liveness" else _Reply.SERVICE_UNKNOWN)


class ReflectionServicer(Servicer):
    service = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]

    def __init__(self, services: Sequence[Any]) -> None:
        pool = DescriptorPool()  # the services come from more than one
        for service in services:
            _add_with_imports(pool, service.file)
        self._library = reflection.aio.ReflectionServicer([service.full_name for service in services], pool)

    async def ServerReflectionInfo(self, stream: Stream) -> None:
        async for reply in self._library.ServerReflectionInfo(stream, None):
            await stream.write(reply)


def _add_with_imports(pool: DescriptorPool, file: Any) -> None:
    for imported in file.dependencies:
        _add_with_imports(pool, imported)
    pool.AddSerializedFile(file.serialized_pb)
