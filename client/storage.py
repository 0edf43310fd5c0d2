"""Tensors that stay on the server: device buffers and server memory."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy.typing as npt
from google.protobuf.empty_pb2 import Empty

from nnhal.client._encoding.tensors import as_array, checked_array, is_raw, raw_bytes, to_array
from nnhal.client._runtime.base import Coro
from nnhal.client._runtime.flavours import F, api_method
from nnhal.client._session.connection import Connection
from nnhal.client._session.objects import SessionObject
from nnhal.client._session.session import Session
from nnhal.hal import Memory, TensorInfo
from nnhal.hal.errors import invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.serde import to_proto
from nnhal.hal.tensor import Array
from nnhal.hal.wire.framing import field_header
from nnhal.protos.v1 import buffer_pb2, memory_pb2

_CHUNK_BYTES = 8 * 2**20


class Buffer(SessionObject[F]):
    """IBuffer. Pass it to `run` or `submit` as an input, or among `outputs`."""

    def __init__(
        self, connection: Connection, session: Session, handle: str, token: int, info: TensorInfo
    ) -> None:
        super().__init__(session, handle)
        self._connection = connection
        self._token = token
        self.info = info

    @property
    def token(self) -> int:
        """For RequestMemoryPool."""
        _ = self.handle  # raises if the buffer is gone, since its token may by now be another's
        return self._token

    @api_method
    def write(self, array: npt.ArrayLike) -> Coro[None]:
        checked = checked_array(array, self.info, "the buffer")
        return self._copy_from(Memory(data=raw_bytes(checked)), checked.shape)

    @api_method
    async def read(self) -> Array:
        reply = await self._session.call(
            "IBuffer/copyTo", buffer_pb2.CopyToRequest(buffer=self.handle), buffer_pb2.CopyToReply
        )
        return to_array(reply.data, self.info.dtype, reply.dimensions)

    @api_method
    def copy_from(self, src: Memory, dimensions: Sequence[int] = ()) -> Coro[None]:
        return self._copy_from(src, dimensions)

    @api_method
    async def copy_to(self, dst: Memory) -> bytes:
        """Returns the contents, unless `dst` is server memory. Of any other `dst` only the size is read."""
        target = dst if dst.handle else Memory(size=dst.size or memoryview(dst.data).nbytes)
        request = buffer_pb2.CopyToRequest(buffer=self.handle, dst=to_proto(target))
        return (await self._session.call("IBuffer/copyTo", request, buffer_pb2.CopyToReply)).data

    # The HAL's own spelling.
    copyFrom = copy_from
    copyTo = copy_to

    def _copy_from(self, src: Memory, dimensions: Sequence[int]) -> Coro[None]:
        request = buffer_pb2.CopyFromRequest(buffer=self.handle, src=to_proto(src), dimensions=dimensions)

        async def send() -> None:
            await self._session.call("IBuffer/copyFrom", request, Empty)

        return send()


class ServerMemory(SessionObject[F]):
    """A pool on the server. Pass it to `run` in place of the array that it was uploaded from."""

    def __init__(self, session: Session, handle: str, info: TensorInfo, *, typed: bool) -> None:
        """It is `typed` if it was made from an array, and otherwise holds plain bytes."""
        super().__init__(session, handle)
        self.info = info
        self.size = info.nbytes or 0
        self._typed = typed

    @property
    def memory(self) -> Memory:
        """For the pools of a Model or a Request."""
        return Memory(handle=self.handle)

    @api_method
    def write(self, data: Bytes | npt.ArrayLike, offset: int = 0) -> Coro[None]:
        """Writes at an offset in bytes. Memory that was uploaded from an array takes bytes, or more of that
        array: its dtype, and its shape, some of its rows or a flat run of its elements.
        """
        if self._typed and not is_raw(data):
            data = self._checked_part(data, offset)
        contents = raw_bytes(as_array(data))
        self._check_range(offset, len(contents))
        return self._write(copy_in_chunks(contents), offset)

    @api_method
    async def read(self, offset: int = 0, length: int | None = None) -> bytes:
        end, step = self.size if length is None else offset + length, self._largest_chunk()
        self._check_range(offset, end - offset)
        chunks = []
        for start in range(offset, end, step):
            request = memory_pb2.ReadMemoryRequest(
                memory=self.handle, offset=start, length=min(step, end - start)
            )
            chunks.append(
                (await self._session.call("IMemory/read", request, memory_pb2.ReadMemoryReply)).data
            )
        return b"".join(chunks)

    async def _write(self, chunks: collections.deque[bytes], offset: int) -> None:
        """Lets go of each chunk as it is sent."""
        step = self._largest_chunk()
        while chunks:
            chunk = memoryview(chunks.popleft())
            for start in range(0, len(chunk), step):
                part = chunk[start : start + step]
                head = memory_pb2.WriteMemoryRequest(
                    memory=self.handle, offset=offset + start
                ).SerializeToString()
                head += field_header(memory_pb2.WriteMemoryRequest.DATA_FIELD_NUMBER, len(part))
                await self._session.call("IMemory/write", head + part, Empty)
            offset += len(chunk)

    def _checked_part(self, data: object, offset: int) -> Array:
        part = checked_array(
            data, dataclasses.replace(self.info, shape=None), "what is written to the memory"
        )
        inner = part.squeeze().shape[1:]
        extents = tuple(extent for extent in self.info.shape or () if extent != 1)
        if inner and inner != extents[1:][-len(inner) :]:
            raise invalid(f"the memory holds {self.info}, of which {list(part.shape)} is no part")
        unit = math.prod(inner) * part.itemsize or 1
        require(
            offset % unit == 0,
            f"the offset counts bytes, and must here be a multiple of {unit}, got {offset}",
        )
        return part

    def _check_range(self, offset: int, length: int) -> None:
        require(
            0 <= offset <= offset + length <= self.size,
            f"{length} bytes at offset {offset} are outside a memory of {self.size}",
        )

    def _largest_chunk(self) -> int:
        return min(_CHUNK_BYTES, self._session.max_message_bytes // 2)


def copy_in_chunks(data: memoryview) -> collections.deque[bytes]:
    return collections.deque(bytes(data[at : at + _CHUNK_BYTES]) for at in range(0, len(data), _CHUNK_BYTES))
