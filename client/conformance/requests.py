"""A case's arguments as a HAL Request, laid out as the vendor suite does it."""

from contextlib import ExitStack

import numpy as np

from nnhal.client import Blocking, Buffer, Device, PreparedModel, ServerMemory
from nnhal.client.conformance.cases import ALIGNMENT, Case, append_aligned
from nnhal.client.conformance.comparison import expect
from nnhal.hal import (
    BufferDesc,
    BufferRole,
    DataLocation,
    ExecutionResult,
    Memory,
    Request,
    RequestArgument,
    RequestMemoryPool,
)
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array

_STALE = b"\xa5"  # what a run must overwrite


class InlineArguments:
    """Pool 0 holds the inputs and pool 1 has room for the outputs."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.pools = bytearray(), bytearray()
        inputs = [self._place(0, None if array is None else array.tobytes()) for array in case.inputs]
        outputs = [self._place(1, _STALE * max(array.nbytes, 1)) for array in case.expected]
        memories = Memory(data=bytes(self.pools[0]) or b"\0"), Memory(size=len(self.pools[1]))
        pools = [RequestMemoryPool(pool=memory) for memory in memories]
        self.request = Request(inputs=inputs, outputs=outputs, pools=pools)

    def take_outputs(self, result: ExecutionResult) -> list[Array]:
        """Leaves nothing behind that could pass for the next run's result."""
        expect(result.output_sufficient_size, f"expected the outputs to fit, got {result.output_shapes}")
        shapes = [list(each.dimensions) for each in result.output_shapes]
        wanted = [list(array.shape) for array in self.case.expected]
        expect(shapes == wanted, f"expected output shapes {wanted}, got {shapes}")
        outputs = []
        for index, like in enumerate(self.case.expected):
            data = self._take(index, like.nbytes, result) if like.nbytes else b""
            expect(len(data) == like.nbytes, f"output {index}: expected {like.nbytes} bytes, got {len(data)}")
            outputs.append(np.frombuffer(data, like.dtype).reshape(like.shape))
        return outputs

    def _take(self, index: int, length: int, result: ExecutionResult) -> Bytes:
        return result.outputs[index] if index < len(result.outputs) else b""

    def _place(self, pool: int, data: bytes | None) -> RequestArgument:
        if data is None:
            return RequestArgument(has_no_value=True)
        offset, padding = append_aligned(self.pools[pool], data), -len(data) % ALIGNMENT
        return RequestArgument(
            location=DataLocation(pool_index=pool, offset=offset, length=len(data), padding=padding)
        )


class ServerArguments(InlineArguments):
    """Both pools are held by the server, which is as near as a network comes to a hardware buffer."""

    def __init__(self, case: Case, device: Device[Blocking], owner: ExitStack) -> None:
        super().__init__(case)
        self._memories: list[ServerMemory[Blocking]] = [
            owner.enter_context(device.upload(pool or b"\0")) for pool in self.pools
        ]
        self.request.pools = [RequestMemoryPool(pool=each.memory) for each in self._memories]

    def _take(self, index: int, length: int, result: ExecutionResult) -> Bytes:
        offset = self.request.outputs[index].location.offset
        data = self._memories[1].read(offset, length)
        self._memories[1].write(_STALE * length, offset)
        return data


class BufferArguments(InlineArguments):
    """Each argument has a device buffer of its own."""

    def __init__(
        self, case: Case, device: Device[Blocking], model: PreparedModel[Blocking], owner: ExitStack
    ) -> None:
        super().__init__(case)

        def allocate(argument: RequestArgument, *roles: list[BufferRole]) -> Buffer[Blocking]:
            buffer = owner.enter_context(device.allocate(BufferDesc(), [model], *roles))
            argument.location = DataLocation(pool_index=len(self.request.pools))
            self.request.pools.append(RequestMemoryPool(token=buffer.token))
            return buffer

        for index, (argument, array) in enumerate(zip(self.request.inputs, case.inputs, strict=True)):
            if array is not None:
                allocate(argument, [BufferRole(io_index=index)], []).copy_from(Memory(data=array.tobytes()))
        self._outputs = [
            allocate(argument, [], [BufferRole(io_index=index)])
            for index, argument in enumerate(self.request.outputs)
        ]

    def _take(self, index: int, length: int, result: ExecutionResult) -> Bytes:
        data = self._outputs[index].copy_to(Memory(size=length))
        self._outputs[index].copy_from(Memory(data=_STALE * length))
        return data
