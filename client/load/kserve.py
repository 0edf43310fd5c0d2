"""Senders that speak KServe, to nnhal or to any other server."""

import collections
import itertools
import os
from collections.abc import Sequence
from typing import Any

from nnhal.client._runtime.errors import unavailable
from nnhal.client._runtime.promise import AutoResetEvent
from nnhal.client.load.senders import PendingRequest, Sender, ServerTimes, incomplete
from nnhal.hal import ErrorStatus, HalError, Priority, TensorInfo
from nnhal.hal.errors import concerning
from nnhal.hal.tensor import Array, dtype_named
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.protos.kserve.datatypes import DATATYPES, DTYPE_NAMES

_SERVICE = "/inference.GRPCInferenceService/"
_PRIORITIES = {Priority.HIGH: 1, Priority.LOW: 3}  # MEDIUM is left to the server's default
_METADATA_SECONDS, _STATISTICS_SECONDS = 10.0, 1.0


class KServeSender(Sender):
    async def open(self) -> None:
        self._name = str(self._workload.model)
        self._channel = self._runtime.channel(self._endpoint)
        request = pb.ModelMetadataRequest(name=self._name).SerializeToString()
        with concerning(f"asking {self._endpoint.target} about model {self._name!r}"):
            reply = pb.ModelMetadataResponse.FromString(
                await self._call("ModelMetadata", request, _METADATA_SECONDS)
            )
            self._output_count = len(reply.outputs)
            self.inputs = [
                TensorInfo(
                    name=tensor.name,
                    shape=tuple(None if extent < 0 else extent for extent in tensor.shape),
                    dtype=dtype_named(DTYPE_NAMES.get(tensor.datatype, tensor.datatype)),
                )
                for tensor in reply.inputs
            ]

    def encode(self, arrays: Sequence[Array]) -> bytes:
        request = pb.ModelInferRequest(model_name=self._name)
        if priority := _PRIORITIES.get(self._workload.priority):
            request.parameters["priority"].int64_param = priority
        for info, array in zip(self.inputs, arrays, strict=True):
            request.inputs.add(name=info.name, datatype=DATATYPES[array.dtype.name], shape=array.shape)
            request.raw_input_contents.append(array.tobytes())
        return request.SerializeToString()

    def send(self, sample: Any, timeout: float | None) -> PendingRequest:
        call = PendingRequest()
        self._runtime.spawn(call.follow(self._infer(sample, timeout)))
        return call

    async def server_times(self) -> ServerTimes | None:
        request = pb.ModelStatisticsRequest(name=self._name).SerializeToString()
        try:
            data = await self._call("ModelStatistics", request, _STATISTICS_SECONDS)
        except HalError:  # statistics are an extension of the protocol
            return None
        versions = [each.inference_stats for each in pb.ModelStatisticsResponse.FromString(data).model_stats]
        return ServerTimes(
            sum(each.success.count for each in versions),
            sum(each.queue.ns for each in versions) / 1e9,
            sum(each.compute_input.ns + each.compute_infer.ns + each.compute_output.ns for each in versions)
            / 1e9,
        )

    async def _infer(self, sample: bytes, timeout: float | None) -> None:
        data = await self._call("ModelInfer", _with_terms(sample, "", timeout), timeout)
        if error := self._fault_in(pb.ModelInferResponse.FromString(data)):
            raise error

    def _fault_in(self, reply: pb.ModelInferResponse) -> HalError | None:
        held = len(reply.raw_output_contents) or sum(
            output.HasField("contents") or 0 in output.shape for output in reply.outputs
        )
        return incomplete(held, self._output_count) if held < self._output_count else None

    async def _call(self, method: str, request: bytes, timeout: float | None) -> bytes:
        return await self._channel.call(_SERVICE + method, request, timeout, self._endpoint.metadata)


class KServeStreamSender(KServeSender):
    """A stream that breaks fails its calls, and the next call opens another."""

    async def open(self) -> None:
        await super().open()
        self._ids = map(str, itertools.count(1))
        self._unsent: collections.deque[tuple[bytes, str, float | None]] = collections.deque()
        self._unanswered: dict[str, PendingRequest] = {}
        self._wakeup: AutoResetEvent | None = None  # while a stream is open
        self._sequence = await self._sequence_terms()

    def encode(self, arrays: Sequence[Array]) -> bytes:
        return self._sequence + super().encode(arrays)

    def send(self, sample: Any, timeout: float | None) -> PendingRequest:
        if self._wakeup is None:
            self._wakeup = AutoResetEvent(self._runtime)
            self._runtime.spawn(self._run())
        call = self._unanswered[tag := next(self._ids)] = PendingRequest()
        self._unsent.append((sample, tag, timeout))
        self._wakeup.set()
        return call

    async def _sequence_terms(self) -> bytes:
        """To a model with state, each request is a whole sequence."""
        request = pb.ModelConfigRequest(name=self._name).SerializeToString()
        try:
            data = await self._call("ModelConfig", request, _METADATA_SECONDS)
        except HalError:  # a model's configuration is an extension of the protocol
            return b""
        terms = pb.ModelInferRequest()
        if pb.ModelConfigResponse.FromString(data).config.HasField("sequence_batching"):
            terms.parameters["sequence_id"].int64_param = os.getpid()
            terms.parameters["sequence_start"].bool_param = terms.parameters["sequence_end"].bool_param = True
        return terms.SerializeToString()

    async def _run(self) -> None:
        error = unavailable("the server ended the stream")
        try:
            await self._channel.exchange(
                _SERVICE + "ModelStreamInfer", self._next_request, self._on_reply, self._endpoint.metadata
            )
        except HalError as failure:
            error = failure.copy()
        lost, self._unanswered, self._wakeup = self._unanswered, {}, None
        self._unsent.clear()
        for call in lost.values():
            call.settle(error)

    async def _next_request(self) -> bytes | None:
        while self._wakeup and not self._unsent:
            await self._wakeup.wait()
        return _with_terms(*self._unsent.popleft()) if self._unsent else None

    def _on_reply(self, data: bytes) -> None:
        reply = pb.ModelStreamInferResponse.FromString(data)
        tag = reply.infer_response.id or next(iter(self._unanswered), "")  # a failure may come with no id
        if call := self._unanswered.pop(tag, None):
            failure = reply.error_message
            call.settle(_error_of(failure) if failure else self._fault_in(reply.infer_response))


def _with_terms(sample: bytes, tag: str, timeout: float | None) -> bytes:
    """Serialized messages merge when they are joined."""
    terms = pb.ModelInferRequest(id=tag)
    if timeout is not None:
        terms.parameters["timeout"].int64_param = max(int(timeout * 1e6), 1)
    return terms.SerializeToString() + sample


def _error_of(text: str) -> HalError:
    name, _, message = text.partition(": ")
    if name in ErrorStatus.__members__:
        return HalError(ErrorStatus[name], message)
    return HalError(ErrorStatus.GENERAL_FAILURE, text)
