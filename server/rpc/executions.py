"""IPreparedModel, IExecution and IFencedExecutionCallback."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from google.protobuf.message import Message

from nnhal.hal import HalError
from nnhal.hal.errors import require
from nnhal.hal.model import Bytes
from nnhal.hal.serde import to_proto
from nnhal.hal.wire.framing import bytes_fields
from nnhal.protos.v1 import execution_pb2, fenced_execution_callback_pb2, request_pb2
from nnhal.protos.v1 import prepared_model_pb2 as pb
from nnhal.server.device.burst import Burst
from nnhal.server.device.caller import Origin
from nnhal.server.device.device import Device
from nnhal.server.device.execution import Execution
from nnhal.server.device.fence import Fence
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.device.registry import Registry
from nnhal.server.rpc.convert import config_of, deadline_of, duration_of, fences_of, profile_of, request_of
from nnhal.server.rpc.routing import Servicer


class PreparedModelServicer(Servicer):
    service = pb.DESCRIPTOR.services_by_name["IPreparedModel"]
    on_channels = True
    tensor_fields = MappingProxyType({"executeSynchronously": "inputs"})

    async def executeSynchronously(self, call: tuple[pb.ExecuteRequest, list[Bytes]], origin: Origin) -> Any:
        request, data = call
        if request.HasField("request"):
            require(not data, "an execution takes either a Request or the short form, not both")
            return await self.executeSynchronouslyWithConfig(request, origin)
        model = self.registry.get(PreparedModel, request.prepared_model, origin.caller)
        profile = profile_of(request, model)
        [inputs] = profile.split(data)
        job = model.job(origin.client, profile, inputs, config_of(request), deadline_of(request, origin))
        await model.run(job)
        if job.error:
            raise job.error.copy()
        result = request_pb2.ExecutionResult(output_sufficient_size=True)
        for shape in job.output_shapes:
            result.output_shapes.add(dimensions=shape, is_sufficient=True)
        if job.measured:
            result.timing.CopyFrom(to_proto(job.timing()))
        return b"".join([result.SerializeToString(), *bytes_fields(result.OUTPUTS_FIELD_NUMBER, job.outputs)])

    async def executeSynchronouslyWithConfig(self, request: Any, origin: Origin) -> Any:
        model = self.registry.get(PreparedModel, request.prepared_model, origin.caller)
        bound = self.device.bind(model, request_of(request))
        return to_proto(
            await model.execute(origin.client, bound, config_of(request), deadline_of(request, origin))
        )

    async def executeFenced(self, request: Any, origin: Origin) -> Message:
        return _behind_fence(self.registry, origin, lambda fence: launch(self.device, request, origin, fence))

    executeFencedWithConfig = executeFenced

    async def configureExecutionBurst(
        self, request: pb.ConfigureExecutionBurstRequest, origin: Origin
    ) -> Message:
        model = self.registry.get(PreparedModel, request.prepared_model, origin.caller)
        return pb.ConfigureExecutionBurstReply(
            burst=self.registry.add(Burst(model, stateful=request.stateful), origin)
        )

    async def createReusableExecution(
        self, request: pb.CreateReusableExecutionRequest, origin: Origin
    ) -> Message:
        model = self.registry.get(PreparedModel, request.prepared_model, origin.caller)
        execution = Execution(model, self.device.bind(model, request_of(request)), config_of(request))
        return pb.CreateReusableExecutionReply(execution=self.registry.add(execution, origin))


class ExecutionServicer(Servicer):
    service = execution_pb2.DESCRIPTOR.services_by_name["IExecution"]
    on_channels = True

    async def executeSynchronously(self, request: execution_pb2.RunExecutionRequest, origin: Origin) -> Any:
        execution = self.registry.get(Execution, request.execution, origin.caller)
        return to_proto(await execution.execute(origin.client, request.pools, deadline_of(request, origin)))

    async def executeFenced(
        self, request: execution_pb2.RunExecutionFencedRequest, origin: Origin
    ) -> Message:
        execution = self.registry.get(Execution, request.execution, origin.caller)
        terms = _fenced_terms(request, self.registry, origin)
        return _behind_fence(
            self.registry,
            origin,
            lambda fence: execution.execute_fenced(origin.client, request.pools, *terms, fence),
        )


class FencedExecutionCallbackServicer(Servicer):
    service = fenced_execution_callback_pb2.DESCRIPTOR.services_by_name["IFencedExecutionCallback"]
    on_channels = True

    async def getExecutionInfo(self, request: Any, origin: Origin) -> Any:
        return to_proto(self.registry.get(Fence, request.callback, origin.caller).execution_info())


def launch(device: Device, request: Any, origin: Origin, fence: Fence) -> None:
    """Starts the fenced execution that the message describes."""
    model = device.registry.get(PreparedModel, request.prepared_model, origin.caller)
    bound = device.bind(model, request_of(request))
    model.execute_fenced(
        origin.client, bound, config_of(request), *_fenced_terms(request, device.registry, origin), fence
    )


def _fenced_terms(request: Any, registry: Registry, origin: Origin) -> tuple[float, list[Fence], int]:
    # The execution outlives the call, so the call's own deadline does not bind it.
    deadline = deadline_of(request, Origin(origin.caller, origin.client))
    return deadline, fences_of(request.wait_for, registry, origin), duration_of(request, "duration_ns")


def _behind_fence(registry: Registry, origin: Origin, start: Callable[[Fence], None]) -> Message:
    handle = registry.add(fence := Fence(), origin)
    try:
        start(fence)
    except HalError:
        registry.release(handle, origin.caller)
        raise
    return request_pb2.FencedExecutionResult(callback=handle, sync_fence=handle)
