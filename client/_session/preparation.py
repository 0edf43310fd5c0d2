"""Getting a model onto the server: by token, by name, inline or in chunks."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from google.protobuf.message import Message

from nnhal.client._session.session import Session
from nnhal.hal import PrepareModelConfig
from nnhal.hal.errors import NotFoundError
from nnhal.hal.model import Bytes
from nnhal.hal.serde import to_proto
from nnhal.hal.wire.framing import field_header
from nnhal.protos.v1 import device_pb2 as pb
from nnhal.protos.v1.prepared_model_callback_pb2 import PrepareModelReply

M = TypeVar("M", bound=Message)
# Told the bytes sent so far, and in all.
Progress: TypeAlias = Callable[[int, int], None]
# Prepares one model, on any session and before a deadline. Says also whether the cache had it.
Recipe: TypeAlias = Callable[[Session, float], Awaitable[tuple[PrepareModelReply, bool]]]

_CHUNK_BYTES = 2**20 - 4096  # under any limit that a server or proxy is likely to have


def by_upload(
    pieces: Sequence[Bytes], config: PrepareModelConfig, progress: Progress | None = None
) -> Recipe:
    async def prepare(session: Session, deadline: float) -> tuple[PrepareModelReply, bool]:
        request = pb.PrepareModelWithConfigRequest(config=to_proto(config))
        method = "IDevice/prepareModelWithConfig"
        return await call_with_model(
            session, method, request, pieces, PrepareModelReply, deadline, progress
        ), False

    return prepare


def by_token(token: bytes, config: PrepareModelConfig) -> Recipe:
    async def prepare(session: Session, deadline: float) -> tuple[PrepareModelReply, bool]:
        request = pb.PrepareModelFromCacheRequest(token=token, config=to_proto(config))
        return await session.call(
            "IDevice/prepareModelFromCache", request, PrepareModelReply, deadline, creates=True
        ), True

    return prepare


def by_token_or_upload(
    pieces: Sequence[Bytes], config: PrepareModelConfig, progress: Progress | None
) -> Recipe:
    async def prepare(session: Session, deadline: float) -> tuple[PrepareModelReply, bool]:
        if any(config.cache_token):
            try:
                return await by_token(config.cache_token, config)(session, deadline)
            except NotFoundError:
                pass
        return await by_upload(pieces, config, progress)(session, deadline)

    return prepare


def by_name(name: str, config: PrepareModelConfig) -> Recipe:
    async def prepare(session: Session, deadline: float) -> tuple[PrepareModelReply, bool]:
        request = pb.OpenModelRequest(name=name, config=to_proto(config))
        return await session.call(
            "IDevice/openModel", request, PrepareModelReply, deadline, creates=True
        ), True

    return prepare


async def call_with_model(
    session: Session,
    method: str,
    request: pb.PrepareModelWithConfigRequest | pb.GetSupportedOperationsRequest,
    pieces: Sequence[Bytes],
    reply: type[M],
    deadline: float,
    progress: Progress | None = None,
) -> M:
    size = sum(map(len, pieces))
    if size <= _CHUNK_BYTES:
        inline = b"".join(
            [request.SerializeToString(), field_header(request.MODEL_FIELD_NUMBER, size), *pieces]
        )
        return await session.call(method, inline, reply, deadline, creates=True)
    request.upload = (
        await session.upload("IDevice/uploadModel", _chunks(pieces, size, progress), pb.ModelUpload, deadline)
    ).upload
    try:
        return await session.call(method, request, reply, deadline, creates=True)
    finally:
        session.forget(request.upload)


def _chunks(pieces: Sequence[Bytes], size: int, progress: Progress | None) -> Iterator[bytes]:
    head = pb.ModelChunk(size=size).SerializeToString()
    parts: list[Bytes] = []
    sent = filled = 0
    for piece in pieces:
        view = memoryview(piece)
        while view:
            parts.append(part := view[: _CHUNK_BYTES - filled])
            view, filled = view[len(part) :], filled + len(part)
            if filled == _CHUNK_BYTES or sent + filled == size:
                yield b"".join([head, field_header(pb.ModelChunk.DATA_FIELD_NUMBER, filled), *parts])
                head, parts, sent, filled = b"", [], sent + filled, 0
                if progress:
                    progress(sent, size)
