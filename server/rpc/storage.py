"""IBuffer and IMemory."""

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.hal import Memory
from nnhal.hal.errors import invalid, require
from nnhal.hal.serde import from_proto
from nnhal.protos.v1 import buffer_pb2, memory_pb2
from nnhal.server.device.buffer import Buffer
from nnhal.server.device.caller import Origin
from nnhal.server.device.ledger import REPLY_COPIES
from nnhal.server.device.memory import ServerMemory
from nnhal.server.rpc.routing import Servicer
from nnhal.server.settings import MB


class BufferServicer(Servicer):
    service = buffer_pb2.DESCRIPTOR.services_by_name["IBuffer"]
    on_channels = True

    async def copyFrom(self, request: buffer_pb2.CopyFromRequest, origin: Origin) -> Message:
        buffer = self.registry.get(Buffer, request.buffer, origin.caller)
        buffer.contents = None  # which any failure leaves
        source = self.device.pool(origin.caller, from_proto(Memory, request.src))
        if isinstance(source, int):
            raise invalid("the source has a size but no data")
        data = source.read(0, len(source)) if isinstance(source, ServerMemory) else source
        buffer.copy_from(data, request.dimensions[:])
        return Empty()

    async def copyTo(self, request: buffer_pb2.CopyToRequest, origin: Origin) -> Message:
        shape, data = self.registry.get(Buffer, request.buffer, origin.caller).read()
        if request.HasField("dst"):
            target = self.device.pool(origin.caller, from_proto(Memory, request.dst))
            size = target if isinstance(target, int) else len(target)
            require(size == len(data), f"the buffer holds {len(data)} bytes, the destination {size}")
            if isinstance(target, ServerMemory):
                target.write(0, bytes(data))
                return buffer_pb2.CopyToReply(dimensions=shape)
        origin.caller.account.require_room(REPLY_COPIES * len(data), "sending the buffer")
        return buffer_pb2.CopyToReply(data=bytes(data), dimensions=shape)


class MemoryServicer(Servicer):
    service = memory_pb2.DESCRIPTOR.services_by_name["IMemory"]
    on_channels = True

    async def create(self, request: memory_pb2.CreateMemoryRequest, origin: Origin) -> Message:
        memory = ServerMemory(request.size, origin.caller.account)
        return memory_pb2.CreateMemoryReply(memory=self.registry.add(memory, origin))

    async def write(self, request: memory_pb2.WriteMemoryRequest, origin: Origin) -> Message:
        self.registry.get(ServerMemory, request.memory, origin.caller).write(request.offset, request.data)
        return Empty()

    async def read(self, request: memory_pb2.ReadMemoryRequest, origin: Origin) -> Message:
        memory = self.registry.get(ServerMemory, request.memory, origin.caller)
        limit = self.device.settings.max_message_mb
        require(request.length <= limit * MB, f"one call reads at most {limit} MB (--max-message-mb)")
        return memory_pb2.ReadMemoryReply(data=memory.read(request.offset, request.length))
