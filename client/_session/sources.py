"""Where a prepared model comes from: an upload, the server's cache, or a name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, TypeAlias, TypeVar

from google.protobuf.message import Message

from nnhal.client._session.objects import Handle
from nnhal.client._session.session import Session
from nnhal.hal import Model, PrepareModelConfig
from nnhal.hal.errors import NotFoundError
from nnhal.hal.model import Bytes
from nnhal.hal.serde import to_proto
from nnhal.hal.wire.framing import field_header
from nnhal.hal.wire.model_file import digest, encode_model
from nnhal.protos.v1 import device_pb2 as pb
from nnhal.protos.v1.prepared_model_callback_pb2 import PrepareModelReply

M = TypeVar("M", bound=Message)
# Told the bytes sent so far, and in all.
Progress: TypeAlias = Callable[[int, int], None]

_CHUNK_BYTES = 2**20 - 4096  # under any limit that a server or proxy is likely to have
# What a caller of a model relies on, whatever its weights are.
_INTERFACE: dict[str, Callable[[PrepareModelReply], object]] = {
    "inputs": lambda reply: reply.inputs[:],
    "outputs": lambda reply: reply.outputs[:],
    "signatures": lambda reply: reply.signatures[:],
    "state": lambda reply: reply.stateful,
}


class Prepared(NamedTuple):
    handle: Handle
    reply: PrepareModelReply
    from_cache: bool


class ModelSource(Protocol):
    @property
    def renewable(self) -> bool:
        """Whether the model can be prepared in another session too."""
        return True

    async def prepare(self, session: Session, deadline: float) -> Prepared: ...

    def change(self, first: PrepareModelReply, again: PrepareModelReply) -> str | None:
        """Why the model as it was prepared again cannot stand in for the first, if it cannot."""
        return None


@dataclass(frozen=True)
class CachedModel(ModelSource):
    """Whatever the server keeps under a token, as the HAL has it."""

    token: bytes
    config: PrepareModelConfig

    async def prepare(self, session: Session, deadline: float) -> Prepared:
        request = pb.PrepareModelFromCacheRequest(token=self.token, config=to_proto(self.config))
        method = "IDevice/prepareModelFromCache"
        reply = await session.call(method, request, PrepareModelReply, deadline, creates=True)
        return Prepared(Handle(session, reply.prepared_model), reply, from_cache=True)

    def change(self, first: PrepareModelReply, again: PrepareModelReply) -> str | None:
        if again.digest != first.digest:
            return "the model cannot be prepared again: its cache token now stands for another model"
        return None


@dataclass(frozen=True)
class NamedModel(ModelSource):
    """One of the server's own. A new version takes over only if it is called in the same way."""

    name: str
    config: PrepareModelConfig

    async def prepare(self, session: Session, deadline: float) -> Prepared:
        request = pb.OpenModelRequest(name=self.name, config=to_proto(self.config))
        reply = await session.call("IDevice/openModel", request, PrepareModelReply, deadline, creates=True)
        return Prepared(Handle(session, reply.prepared_model), reply, from_cache=True)

    def change(self, first: PrepareModelReply, again: PrepareModelReply) -> str | None:
        if changed := [part for part, read in _INTERFACE.items() if read(again) != read(first)]:
            parts = " and ".join(changed)
            return f"the server now has a version of {self.name!r} that differs in its {parts}: open it again"
        return None


@dataclass(frozen=True)
class UploadedModel(ModelSource):
    """A model that the client holds. With a `digest`, it is sent only if the cache lacks that very model."""

    pieces: Sequence[Bytes]
    config: PrepareModelConfig
    uses_server_memory: bool = False
    digest: bytes | None = None
    progress: Progress | None = None

    @classmethod
    def of(
        cls, model: Model, config: PrepareModelConfig, *, copy: bool = True, progress: Progress | None = None
    ) -> Self:
        """A caller's own model is copied, since the caller may change it before it is prepared again."""
        pieces = [bytes(piece) if copy else piece for piece in encode_model(model)]
        return cls(pieces, config, uses_server_memory(model), progress=progress)

    def cached_as(self, token: bytes | None) -> Self:
        """Makes it look in the cache first. None stands for the model's hash."""
        # A hash would not cover what server memory holds, so such a model is always sent.
        wanted = (token is None or any(token)) and not self.uses_server_memory
        hashed = digest(self.pieces) if wanted else None
        config = replace(self.config, cache_token=(hashed or b"") if token is None else token)
        return replace(self, config=config, digest=hashed)

    @property
    def renewable(self) -> bool:
        return not self.uses_server_memory

    async def prepare(self, session: Session, deadline: float) -> Prepared:
        if self.digest and (cached := await self._from_cache(session, deadline)):
            return cached
        request = pb.PrepareModelWithConfigRequest(config=to_proto(self.config))
        method = "IDevice/prepareModelWithConfig"
        reply = await call_with_model(
            session, method, request, self.pieces, PrepareModelReply, deadline, self.progress
        )
        return Prepared(Handle(session, reply.prepared_model), reply, from_cache=False)

    async def _from_cache(self, session: Session, deadline: float) -> Prepared | None:
        try:
            cached = await CachedModel(self.config.cache_token, self.config).prepare(session, deadline)
        except NotFoundError:
            return None
        if cached.reply.digest == self.digest:
            return cached
        await cached.handle.release()
        return None


def uses_server_memory(model: Model) -> bool:
    return any(pool.handle for pool in model.pools)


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
