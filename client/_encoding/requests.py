"""HAL requests as the bytes that are sent."""

import dataclasses
import functools
from typing import NamedTuple

from nnhal.client._channels.region import Region, SharedTensors
from nnhal.hal import ExecutionConfig, Request, serde
from nnhal.hal.errors import require
from nnhal.hal.model import Bytes
from nnhal.hal.wire.framing import field_header, tensor_fields
from nnhal.protos.v1 import model_pb2, request_pb2
from nnhal.protos.v1.prepared_model_pb2 import ExecuteRequest, ExecuteWithConfigRequest

_INPUTS = ExecuteRequest.INPUTS_FIELD_NUMBER


class EncodedRequest(NamedTuple):
    """The serialized fields of an execution, which every message that carries one numbers alike."""

    fields: bytes
    shapes: bytes | None = None  # the `input_shapes` field of the short form; None for a whole Request
    pool_count: int = 0
    resendable: bool = True  # needs nothing on the server but the model, and so may be sent again
    keep_alive: object = None  # objects on the server that must last until the reply
    complete: bool = False  # `fields` of the short form start with a model's handle and `shapes`
    shared: SharedTensors | None = (
        None  # inputs of the short form that are in shared memory, and not in `fields`
    )

    @property
    def nbytes(self) -> int:
        return sum(self.shared.input_places[1::2]) if self.shared else len(self.fields)

    def within(self, region: Region | None) -> "EncodedRequest":
        """As it can be sent to a server that shares this memory, or none."""
        if not self.shared or self.shared.region is region:
            return self
        return self._replace(fields=b"".join(tensor_fields(_INPUTS, self.shared.inputs)), shared=None)


@functools.lru_cache(256)
def target_field(handle: str) -> bytes:
    """Names the model of an ExecuteRequest, or the burst or model of a BurstFrame."""
    return ExecuteRequest(prepared_model=handle).SerializeToString()


class PoolTracker:
    """Knows which pools of a reusable execution's request the server still has as they are."""

    def __init__(self, request: Request) -> None:
        """For a request that is being sent whole."""
        self._memories = [entry.pool for entry in request.pools]
        self._on_server = [memory and memory.data for memory in self._memories]

    def changed(self) -> dict[int, bytes]:
        """Copies of the others, by index. Only `bytes` is known not to change."""
        changed = {}
        for index, memory in enumerate(self._memories):
            if memory and not (isinstance(memory.data, bytes) and memory.data is self._on_server[index]):
                self._on_server[index] = None  # this call may or may not arrive
                changed[index] = memoryview(memory.data).tobytes()
        return changed


def encode_request(request: Request, config: ExecutionConfig) -> EncodedRequest:
    """The `request` and `config` fields, with the pools' data copied once."""
    pieces: list[Bytes] = [serde.to_bytes(dataclasses.replace(request, pools=[]))]
    for entry in request.pools:
        data = (
            memoryview(entry.pool.data).cast("B") if entry.pool and len(entry.pool.data) else memoryview(b"")
        )
        if entry.pool and data and not (entry.pool.size or entry.pool.handle):
            head = field_header(model_pb2.Memory.DATA_FIELD_NUMBER, len(data))
            head = field_header(request_pb2.RequestMemoryPool.POOL_FIELD_NUMBER, len(head) + len(data)) + head
        else:
            head, data = serde.to_bytes(entry), memoryview(b"")
        pieces += field_header(request_pb2.Request.POOLS_FIELD_NUMBER, len(head) + len(data)), head, data
    head = ExecuteWithConfigRequest(config=serde.to_proto(config)).SerializeToString()
    head += field_header(ExecuteWithConfigRequest.REQUEST_FIELD_NUMBER, sum(map(len, pieces)))
    resendable = all(entry.pool and not entry.pool.handle for entry in request.pools)
    return EncodedRequest(b"".join([head, *pieces]), None, len(request.pools), resendable)


def execution_config(loop_timeout: float | None, measure_timing: bool = False) -> ExecutionConfig:
    require(
        loop_timeout is None or 0 <= loop_timeout <= 15,
        f"the loop timeout must be 0 to 15 s, got {loop_timeout}",
    )
    duration_ns = -1 if loop_timeout is None else int(loop_timeout * 1e9)
    return ExecutionConfig(measure_timing=measure_timing, loop_timeout_duration_ns=duration_ns)
