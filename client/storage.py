"""Tensors that stay on the server: device buffers and server memory."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from google.protobuf.empty_pb2 import Empty

from nnhal.client._encoding.tensors import checked_array, raw_bytes, to_array
from nnhal.client._runtime.base import F, hal_method, operation
from nnhal.client._session.remote import SessionObject
from nnhal.client._session.session import Session
from nnhal.hal import Memory, TensorInfo
from nnhal.hal.model import Bytes
from nnhal.hal.serde import to_proto
from nnhal.hal.tensor import Array
from nnhal.protos.v1 import buffer_pb2, memory_pb2

_CHUNK_BYTES = 8 * 2**20


class Buffer(SessionObject[F]):
    """IBuffer. Pass it to `run` or `submit` as an input, or among `outputs`."""

    def __init__(self, session: Session, handle: str, token: int, info: TensorInfo) -> None:
        super().__init__(session, handle)
        self._token = token
        self.info = info

    @property
    def token(self) -> int:
        """For RequestMemoryPool."""
        _ = self.handle  # raises if the buffer is gone, since its token may by now be another's
        return self._token

    @operation
    async def write(self, array: npt.ArrayLike) -> None:
        checked = checked_array(array, self.info, "the buffer")
        await self._copy_from(Memory(data=raw_bytes(checked)), checked.shape)

    @operation
    async def read(self) -> Array:
        reply = await self._call(
            "IBuffer/copyTo", buffer_pb2.CopyToRequest(buffer=self.handle), buffer_pb2.CopyToReply
        )
        return to_array(reply.data, self.info.dtype, reply.dimensions)

    @hal_method
    async def copy_from(self, src: Memory, dimensions: Sequence[int] = ()) -> None:
        await self._copy_from(src, dimensions)

    @hal_method
    async def copy_to(self, dst: Memory) -> bytes:
        """Returns the contents, unless `dst` is server memory. Of any other `dst` only the size is read."""
        target = dst if dst.handle else Memory(size=dst.size or memoryview(dst.data).nbytes)
        request = buffer_pb2.CopyToRequest(buffer=self.handle, dst=to_proto(target))
        return (await self._call("IBuffer/copyTo", request, buffer_pb2.CopyToReply)).data

    async def _copy_from(self, src: Memory, dimensions: Sequence[int]) -> None:
        request = buffer_pb2.CopyFromRequest(buffer=self.handle, src=to_proto(src), dimensions=dimensions)
        await self._call("IBuffer/copyFrom", request, Empty)


class ServerMemory(SessionObject[F]):
    """A pool on the server. Pass it to `run` in place of the array that it was uploaded from."""

    def __init__(self, session: Session, handle: str, info: TensorInfo) -> None:
        super().__init__(session, handle)
        self.info = info
        self.size = info.nbytes or 0

    @property
    def memory(self) -> Memory:
        """For the pools of a Model or a Request."""
        return Memory(handle=self.handle)

    @operation
    async def write(self, data: Bytes | Array, offset: int = 0) -> None:
        await self._write(data, offset)

    @operation
    async def read(self, offset: int = 0, length: int | None = None) -> bytes:
        end, step = self.size if length is None else offset + length, self._chunk_bytes()
        chunks = []
        for start in range(offset, end, step):
            request = memory_pb2.ReadMemoryRequest(
                memory=self.handle, offset=start, length=min(step, end - start)
            )
            chunks.append((await self._call("IMemory/read", request, memory_pb2.ReadMemoryReply)).data)
        return b"".join(chunks)

    async def _write(self, data: Bytes | Array, offset: int) -> None:
        view, step = (
            raw_bytes(data) if isinstance(data, np.ndarray) else memoryview(data).cast("B"),
            self._chunk_bytes(),
        )
        for start in range(0, len(view), step):
            chunk = bytes(view[start : start + step])
            request = memory_pb2.WriteMemoryRequest(memory=self.handle, offset=offset + start, data=chunk)
            await self._call("IMemory/write", request, Empty)

    def _chunk_bytes(self) -> int:
        return min(_CHUNK_BYTES, self._holding.session.max_message_bytes // 2)
