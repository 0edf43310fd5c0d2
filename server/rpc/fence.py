"""IFence."""

import dataclasses
import time
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from nnhal.hal.serde import to_proto
from nnhal.protos.v1 import fence_pb2 as pb
from nnhal.server.device.caller import Origin
from nnhal.server.device.fence import ClientFence, Fence
from nnhal.server.rpc.convert import deadline_of
from nnhal.server.rpc.routing import Servicer


class FenceServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["IFence"]
    on_channels = True

    async def create(self, request: pb.CreateFenceRequest, origin: Origin) -> Message:
        latest = dataclasses.replace(origin, deadline=time.monotonic() + self.device.settings.fence_timeout)
        return pb.CreateFenceReply(fence=self.registry.add(ClientFence(deadline_of(request, latest)), origin))

    async def activate(self, request: pb.ActivateFenceRequest, origin: Origin) -> Message:
        self.registry.get(ClientFence, request.fence, origin.caller).activate(
            failure=request.failure if request.HasField("failure") else None,
            after=self.registry.get(Fence, request.after, origin.caller)
            if request.HasField("after")
            else None,
        )
        return Empty()

    async def waitOnHost(self, request: pb.WaitOnHostRequest, origin: Origin) -> Any:
        fence = self.registry.get(Fence, request.fence, origin.caller)
        return to_proto(await fence.wait(deadline_of(request, origin)))
