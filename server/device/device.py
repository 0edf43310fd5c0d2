"""IDevice: the root of the HAL's objects. It needs a running event loop, and no socket."""

import asyncio
import collections
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from nnhal.hal import (
    Capabilities,
    DeviceType,
    ErrorStatus,
    Extension,
    HalError,
    Memory,
    NumberOfCacheFiles,
    OperandPerformance,
    OperandType,
    PerformanceInfo,
    PrepareModelConfig,
    Request,
    RequestMemoryPool,
)
from nnhal.hal.errors import NotFoundError, concerning, invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.wire.model_file import inline_pools
from nnhal.server.device.buffer import Buffer
from nnhal.server.device.caller import LARGEST_SHARE, Caller, Origin
from nnhal.server.device.config import check_prepare_config, checked_token
from nnhal.server.device.ledger import Account
from nnhal.server.device.memory import ServerMemory
from nnhal.server.device.model_image import ModelImage
from nnhal.server.device.models.loaded_model import LoadedModel
from nnhal.server.device.models.repository import read_model
from nnhal.server.device.models.store import ModelStore
from nnhal.server.device.pool.pool import Pool
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.device.registry import Registry
from nnhal.server.device.request import BoundRequest, RequestPool
from nnhal.server.device.scheduling.scheduler import Scheduler
from nnhal.server.device.statistics import Statistics
from nnhal.server.device.timers import within
from nnhal.server.process import host
from nnhal.server.settings import MB, Settings

# The rest is for Python, gRPC and the runtimes' code.
_USABLE_MEMORY = 0.7
# Less than this is hashed and copied sooner than a thread could start on it.
_SMALL_MODEL = 256 * 1024


class Device:
    type = DeviceType.CPU

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.statistics = Statistics()
        self.registry = Registry(settings)
        cores = settings.threads or host.cpu_count()
        self.engines = Pool(settings, cores)
        self.scheduler = Scheduler(self.engines, cores, settings)
        self.store = ModelStore(settings, self.engines, self.statistics)
        self.ledger = Account(settings.memory_mb * MB or int(host.memory_bytes() * _USABLE_MEMORY))
        self.ledger.evict = self._evict
        self.ready = False  # set once the named models are loaded
        self.named_models: dict[str, LoadedModel] = {}
        self.callers: dict[str, Caller] = {}
        self.buffers: dict[Caller, dict[int, Buffer]] = collections.defaultdict(dict)  # by token
        self._operator = Caller("", Account(self.ledger.limit, self.ledger))

    def close(self) -> None:
        self.engines.close()

    def caller(self, name: str) -> Caller:
        if name not in self.callers:
            share = LARGEST_SHARE if name else 1  # without authentication there is no other
            limit = self.settings.caller_memory_mb * MB or int(self.ledger.limit * share)
            self.callers[name] = Caller(name, Account(limit, self.ledger))
        return self.callers[name]

    @property
    def version(self) -> str:
        own, litert, onnx = map(importlib.metadata.version, ("nnhal", "ai-edge-litert", "onnxruntime"))
        return f"nnhal {own} (LiteRT {litert}, ONNX Runtime {onnx})"

    @property
    def capabilities(self) -> Capabilities:
        """The HAL's figures are ratios to a CPU, which is what this device is."""
        cpu = PerformanceInfo(exec_time=1.0, power_usage=1.0)
        types = [kind for kind in OperandType if kind != OperandType.SUBGRAPH]
        return Capabilities(
            relaxed_float32to_float16_performance_scalar=cpu,
            relaxed_float32to_float16_performance_tensor=cpu,
            operand_performance=[OperandPerformance(type=kind, info=cpu) for kind in types],
            if_performance=cpu,
            while_performance=cpu,
        )

    @property
    def number_of_cache_files(self) -> NumberOfCacheFiles:
        return NumberOfCacheFiles(num_model_cache=int(self.store.disk is not None), num_data_cache=0)

    async def extensions(self) -> list[Extension]:
        return await self.engines.loaders.extensions()

    def new_image(self, caller: Caller, size: int) -> ModelImage:
        if size > (limit := self.settings.max_model_mb * MB):
            message = f"the model has {size:,} bytes, over the limit of {limit:,} (--max-model-mb)"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)
        return ModelImage(size, caller.account)

    async def image_of(self, caller: Caller, pieces: Sequence[Bytes]) -> ModelImage:
        image = self.new_image(caller, sum(map(len, pieces)))
        if image.size < _SMALL_MODEL:
            image.append(pieces)
        else:
            await asyncio.to_thread(image.append, pieces)
        return image

    async def refusals(self, origin: Origin, image: ModelImage) -> list[str | None]:
        """Why each operation of the main subgraph is unsupported, or None."""
        async with within(origin.deadline, "checking the model"):
            return await self.store.refusals(origin.caller, await self._self_contained(origin.caller, image))

    async def prepare(self, origin: Origin, image: ModelImage, config: PrepareModelConfig) -> PreparedModel:
        check_prepare_config(config)
        caller, token = origin.caller, checked_token(config.cache_token)
        async with within(origin.deadline_after(config.deadline_ns), "preparing the model"):
            image = await self._self_contained(caller, image)
            loaded = await self.store.load(caller, image, tuned=not config.reference_kernels, token=token)
        return PreparedModel(loaded, caller, config, self.scheduler)

    async def prepare_from_cache(
        self, origin: Origin, token: bytes, config: PrepareModelConfig
    ) -> PreparedModel:
        check_prepare_config(config)
        token = checked_token(token) or b""
        async with within(origin.deadline_after(config.deadline_ns), "preparing the model"):
            loaded = await self.store.load_cached(origin.caller, token, tuned=not config.reference_kernels)
        return PreparedModel(loaded, origin.caller, config, self.scheduler)

    async def publish(self, name: str, path: Path) -> None:
        """Makes a model file available to every caller by name."""
        with concerning(f"model {name!r}"):
            image = await self.image_of(self._operator, await read_model(path))
            self.named_models[name] = await self.store.load_private(self._operator, image, name)

    def open_model(self, caller: Caller, name: str, config: PrepareModelConfig) -> PreparedModel:
        check_prepare_config(config)
        require(
            not config.reference_kernels,
            "a named model is compiled already, so reference_kernels cannot apply",
        )
        if name not in self.named_models:
            names = ", ".join(self.named_models) or "none"
            raise NotFoundError(
                ErrorStatus.INVALID_ARGUMENT, f"no model is called {name[:80]!r}; the server has: {names}"
            )
        return PreparedModel(self.named_models[name], caller, config, self.scheduler)

    def bind(self, model: PreparedModel, request: Request) -> BoundRequest:
        return BoundRequest(
            model.ports, request, [self._request_pool(model.caller, pool) for pool in request.pools]
        )

    def pool(self, caller: Caller, memory: Memory) -> Bytes | int | ServerMemory:
        if bool(memory.data) + bool(memory.size) + bool(memory.handle) > 1:
            raise invalid("a Memory takes only one of data, size and handle")
        if memory.handle:
            return self.registry.get(ServerMemory, memory.handle, caller)
        return memory.size or memory.data

    def _evict(self, payer: Account) -> bool:
        """What is cheapest to make again goes first."""
        return self.engines.evict_worker(payer) or self.store.evict(payer) or self.engines.evict_loader(payer)

    def _request_pool(self, caller: Caller, pool: RequestMemoryPool) -> RequestPool:
        if pool.pool is not None:
            return self.pool(caller, pool.pool)
        if pool.token not in self.buffers[caller]:
            raise invalid(f"a pool must be memory or the token of a live buffer, got the token {pool.token}")
        return self.buffers[caller][pool.token]

    async def _self_contained(self, caller: Caller, image: ModelImage) -> ModelImage:
        """The model with the contents of any server memory that it names, as it can be cached."""
        pieces = inline_pools(
            image.view(), lambda handle: self.registry.get(ServerMemory, handle, caller).view()
        )
        return await self.image_of(caller, pieces) if pieces else image
