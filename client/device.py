"""IDevice, and `prepare`, `run_op` and the rest over it."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Self, TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import DTypeLike

from nnhal.client._encoding.tensors import as_array, raw_bytes
from nnhal.client._runtime.base import Coro, Runtime
from nnhal.client._runtime.deadlines import deadline_in, deadline_in_ns
from nnhal.client._runtime.flavours import F, Resource, api_method
from nnhal.client._session.child_server import ChildServer
from nnhal.client._session.connection import Connection
from nnhal.client._session.session import Session
from nnhal.client._session.sources import (
    CachedModel,
    ModelSource,
    NamedModel,
    Progress,
    UploadedModel,
    call_with_model,
    uses_server_memory,
)
from nnhal.client._single_ops import SingleOps
from nnhal.client.endpoint import Endpoint
from nnhal.client.fence import Fence
from nnhal.client.model import PreparedModel
from nnhal.client.storage import Buffer, ServerMemory, copy_in_chunks
from nnhal.hal import (
    BufferDesc,
    BufferRole,
    Capabilities,
    DeviceType,
    ExecutionPreference,
    Extension,
    Model,
    NumberOfCacheFiles,
    PrepareModelConfig,
    Priority,
    TensorInfo,
)
from nnhal.hal.errors import invalid
from nnhal.hal.ev.frontend import FrameMapper, Preprocess, with_preprocess
from nnhal.hal.loading import load_model, require_signature
from nnhal.hal.model import Bytes
from nnhal.hal.serde import from_proto, to_proto
from nnhal.hal.tensor import Array, merge
from nnhal.hal.wire.model_file import encode_model
from nnhal.protos.v1 import device_pb2 as pb
from nnhal.protos.v1 import fence_pb2, memory_pb2

M = TypeVar("M", bound=Message)

CONNECT_TIMEOUT = 10.0


class Device(Resource[F]):
    """A server, as `connect` and `embedded` give it. Closing it releases all that it has made."""

    def __init__(self, connection: Connection, server: ChildServer | None) -> None:
        self._runtime = connection.runtime
        self._connection = connection
        self._server = server
        self._single_ops: SingleOps[F] = SingleOps(connection)

    @classmethod
    async def _connect(
        cls, runtime: Runtime, endpoint: Endpoint, timeout: float, server: ChildServer | None = None
    ) -> Self:
        connection = Connection(runtime, endpoint, timeout)
        await connection.open()
        return cls(connection, server)

    @classmethod
    async def _embed(cls, runtime: Runtime, settings: Mapping[str, object], transport: str) -> Self:
        if transport == "tcp":  # which a server on a Unix socket does not offer
            settings = {"listen": "127.0.0.1:0", **settings}
        server = await runtime.offload(lambda: ChildServer(settings))
        return await cls._connect(
            runtime, Endpoint(server.address, transport=transport), CONNECT_TIMEOUT, server
        )

    @property
    def target(self) -> str:
        return self._connection.endpoint.target

    @property
    def transport(self) -> str:
        """What carries executions at present: "shm", "tcp" or "grpc"."""
        return self._connection.latest.links.transport

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """An array that the server reads where it is, if they share memory, and otherwise an ordinary one.

        Unlike other inputs it is not copied as it is submitted, so leave it alone until the result comes.
        """
        array, region = np.empty(shape, dtype), self._connection.latest.links.region
        if region and not array.dtype.hasobject and (taken := region.allocate(array.nbytes)):
            return np.ndarray(array.shape, array.dtype, taken[0])
        return array

    @api_method
    async def prepare(
        self,
        model: Model | str | os.PathLike[str],
        *,
        priority: Priority = Priority.MEDIUM,
        preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER,
        max_batch: int = 0,
        signature: str | None = None,
        preprocess: Preprocess | None = None,
        cache_token: bytes | None = None,
        reference_kernels: bool = False,
        timeout: float | None = None,
        progress: Progress | None = None,
    ) -> PreparedModel[F]:
        """Prepares a Model or a model file, uploading it only if the server has not cached it.

        The cache token is the model's hash unless one is given; b"" asks for no caching. A token that stands
        for another model is taken over. With `preprocess`, the model takes camera frames or encoded images in
        place of its image input.
        """
        deadline = deadline_in(timeout)
        config = PrepareModelConfig(
            preference=preference, priority=priority, max_batch=max_batch, reference_kernels=reference_kernels
        )

        def encode() -> tuple[UploadedModel, FrameMapper | None]:
            loaded = model if isinstance(model, Model) else load_model(model, signature=signature)
            require_signature(loaded.interface.signatures, signature)
            loaded, mapper = with_preprocess(loaded, preprocess) if preprocess else (loaded, None)
            source = UploadedModel.of(loaded, config, copy=isinstance(model, Model), progress=progress)
            return source.cached_as(cache_token), mapper

        source, mapper = await self._runtime.offload(encode)
        prepared = await self._prepare(source, deadline)
        prepared._frame_mapper = mapper
        return prepared

    @api_method
    async def open(
        self,
        name: str,
        *,
        priority: Priority = Priority.MEDIUM,
        preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER,
        max_batch: int = 0,
    ) -> PreparedModel[F]:
        """One of the models that the server was started with."""
        config = PrepareModelConfig(preference=preference, priority=priority, max_batch=max_batch)
        return await self._prepare(NamedModel(name, config))

    @api_method
    async def list_models(self) -> list[str]:
        return (await self._ask("listModels", pb.ModelNames)).names[:]

    @api_method
    def run_op(self, name: str, inputs: Sequence[object], /, **attributes: object) -> Coro[list[Array]]:
        """Runs one operator, such as "CONV_2D" or "ev.tessellate", with no model to build."""
        return self._single_ops.run(name, inputs, attributes)

    @api_method
    def upload(self, data: Array | Bytes) -> Coro[ServerMemory[F]]:
        """Sends an input or a model's constants once, to be used any number of times."""
        array = as_array(data)
        info, typed = (
            TensorInfo(shape=array.shape, dtype=array.dtype),
            isinstance(data, np.ndarray | np.generic),
        )
        chunks = copy_in_chunks(raw_bytes(array))

        async def send() -> ServerMemory[F]:
            memory = await self._create_memory(info, typed=typed)
            await memory._write(chunks, 0)
            return memory

        return send()

    @api_method
    async def create_memory(self, size: int) -> ServerMemory[F]:
        return await self._create_memory(TensorInfo(shape=(size,), dtype=np.dtype(np.uint8)), typed=False)

    @api_method
    async def create_buffer(
        self,
        *,
        output_of: Sequence[PreparedModel[F] | tuple[PreparedModel[F], int]] = (),
        input_of: Sequence[PreparedModel[F] | tuple[PreparedModel[F], int]] = (),
        shape: Sequence[int] = (),
    ) -> Buffer[F]:
        """`allocate`, with each role as (model, index), or a model alone for its first input or output."""
        uses = [use if isinstance(use, tuple) else (use, 0) for use in (*input_of, *output_of)]
        roles = [BufferRole(model_index=number, io_index=index) for number, (_, index) in enumerate(uses)]
        models = [model for model, _ in uses]
        return await self._allocate(
            BufferDesc(dimensions=shape), models, roles[: len(input_of)], roles[len(input_of) :]
        )

    @api_method
    async def create_fence(self, timeout: float | None = None) -> Fence[F]:
        """A fence to `activate` or `fail` later. It fails by itself after `timeout` at the latest."""
        request = fence_pb2.CreateFenceRequest(
            deadline_ns=None if timeout is None else int(min(timeout, 1e9) * 1e9)
        )

        async def create(session: Session) -> Fence[F]:
            reply = await session.call("IFence/create", request, fence_pb2.CreateFenceReply, creates=True)
            return Fence(session, reply.fence)

        return await self._connection.use(create)

    @api_method
    async def close(self) -> None:
        await self._close()

    @api_method
    async def get_capabilities(self) -> Capabilities:
        return from_proto(Capabilities, await self._ask("getCapabilities", pb.Capabilities))

    @api_method
    async def get_number_of_cache_files_needed(self) -> NumberOfCacheFiles:
        return from_proto(
            NumberOfCacheFiles, await self._ask("getNumberOfCacheFilesNeeded", pb.NumberOfCacheFiles)
        )

    @api_method
    async def get_supported_extensions(self) -> list[Extension]:
        reply = await self._ask("getSupportedExtensions", pb.SupportedExtensions)
        return [from_proto(Extension, extension) for extension in reply.extensions]

    @api_method
    async def get_type(self) -> DeviceType:
        return DeviceType((await self._ask("getType", pb.GetTypeReply)).type)

    @api_method
    async def get_version_string(self) -> str:
        return (await self._ask("getVersionString", pb.GetVersionStringReply)).version

    @api_method
    async def get_supported_operations(self, model: Model) -> list[bool]:
        return (await self._support(model)).supported[:]

    @api_method
    async def get_refusals(self, model: Model) -> dict[int, str]:
        """Why each unsupported operation is so, by its index."""
        return {index: reason for index, reason in enumerate((await self._support(model)).reasons) if reason}

    @api_method
    async def prepare_model(
        self,
        model: Model,
        preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER,
        priority: Priority = Priority.MEDIUM,
        deadline_ns: int = -1,
        token: bytes = b"",
    ) -> PreparedModel[F]:
        config = PrepareModelConfig(preference=preference, priority=priority, cache_token=token)
        return await self._prepare(UploadedModel.of(model, config), deadline_in_ns(deadline_ns))

    @api_method
    async def prepare_model_with_config(self, model: Model, config: PrepareModelConfig) -> PreparedModel[F]:
        source = UploadedModel.of(model, dataclasses.replace(config, deadline_ns=-1))
        return await self._prepare(source, deadline_in_ns(config.deadline_ns))

    @api_method
    async def prepare_model_from_cache(
        self, token: bytes, deadline_ns: int = -1, config: PrepareModelConfig | None = None
    ) -> PreparedModel[F]:
        source = CachedModel(token, dataclasses.replace(config or PrepareModelConfig(), deadline_ns=-1))
        return await self._prepare(source, deadline_in_ns(deadline_ns))

    @api_method
    async def allocate(
        self,
        desc: BufferDesc,
        prepared_models: Sequence[PreparedModel[F]],
        input_roles: Sequence[BufferRole] = (),
        output_roles: Sequence[BufferRole] = (),
    ) -> Buffer[F]:
        return await self._allocate(desc, prepared_models, input_roles, output_roles)

    # The HAL's own spelling.
    getCapabilities = get_capabilities
    getNumberOfCacheFilesNeeded = get_number_of_cache_files_needed
    getSupportedExtensions = get_supported_extensions
    getType = get_type
    getVersionString = get_version_string
    getSupportedOperations = get_supported_operations
    prepareModel = prepare_model
    prepareModelWithConfig = prepare_model_with_config
    prepareModelFromCache = prepare_model_from_cache

    async def _close(self) -> None:
        await self._connection.close()
        if self._server:
            await self._runtime.offload(self._server.stop)

    async def _ask(self, method: str, reply: type[M]) -> M:
        return await self._connection.use(lambda session: session.call(f"IDevice/{method}", b"", reply))

    async def _support(self, model: Model) -> pb.SupportedOperations:
        pieces = encode_model(model)

        async def ask(session: Session) -> pb.SupportedOperations:
            method, request = "IDevice/getSupportedOperations", pb.GetSupportedOperationsRequest()
            return await call_with_model(session, method, request, pieces, pb.SupportedOperations, math.inf)

        return await self._connection.use(ask, resendable=not uses_server_memory(model))

    def _prepare(self, source: ModelSource, deadline: float = math.inf) -> Coro[PreparedModel[F]]:
        return PreparedModel._prepare(self._connection, source, deadline)

    async def _create_memory(self, info: TensorInfo, *, typed: bool) -> ServerMemory[F]:
        async def create(session: Session) -> ServerMemory[F]:
            request = memory_pb2.CreateMemoryRequest(size=info.nbytes)
            reply = await session.call("IMemory/create", request, memory_pb2.CreateMemoryReply, creates=True)
            return ServerMemory(session, reply.memory, info, typed=typed)

        return await self._connection.use(create)

    async def _allocate(
        self,
        desc: BufferDesc,
        models: Sequence[PreparedModel[F]],
        input_roles: Sequence[BufferRole],
        output_roles: Sequence[BufferRole],
    ) -> Buffer[F]:
        if not all(
            isinstance(model, PreparedModel) and model._handle.connection is self._connection
            for model in models
        ):
            raise invalid("a buffer's models must have been prepared on this device")

        async def allocate(session: Session) -> Buffer[F]:
            handles = [(await model._handle.current(math.inf)).name for model in models]
            request = pb.AllocateRequest(
                desc=to_proto(desc),
                prepared_models=[pb.IPreparedModelParcel(prepared_model=handle) for handle in handles],
                input_roles=map(to_proto, input_roles),
                output_roles=map(to_proto, output_roles),
            )
            reply = await session.call("IDevice/allocate", request, pb.DeviceBuffer, creates=True)
            role = (*input_roles, *output_roles)[0]
            model = models[role.model_index]
            info = (model.inputs if input_roles else model.outputs)[role.io_index]
            shape = merge(info.shape, tuple(extent or None for extent in desc.dimensions) or None)
            return Buffer(
                self._connection,
                session,
                reply.buffer,
                reply.token,
                dataclasses.replace(info, name="", shape=shape),
            )

        return await self._connection.use(allocate)
