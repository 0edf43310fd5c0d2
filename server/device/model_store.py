"""From a serialized model or a cache token to a LoadedModel, compiling each model once."""

import asyncio
import collections
import dataclasses
import threading
import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from nnhal.hal import ErrorStatus
from nnhal.hal.errors import NotFoundError
from nnhal.server.device.caller import Caller
from nnhal.server.device.disk_cache import DiskCache
from nnhal.server.device.helper_process import Task
from nnhal.server.device.helpers import Helpers
from nnhal.server.device.loaded_model import LoadedModel
from nnhal.server.device.memory import ModelImage
from nnhal.server.device.statistics import ModelStatistics, Statistics
from nnhal.server.kernels.contract import CompileOptions
from nnhal.server.settings import MB, Settings

_MOST_TOKENS = 65_536
_MOST_RECENT = 256


class _Key(NamedTuple):
    caller: Caller
    digest: bytes
    tuned: bool


@dataclasses.dataclass
class _Compilation:
    task: asyncio.Task[LoadedModel]
    waiters: int = 0


class ModelStore:
    def __init__(self, settings: Settings, statistics: Statistics) -> None:
        self._settings = settings
        self._statistics = statistics
        self._helpers = Helpers(settings.prepare_timeout)
        directory = Path(settings.cache_dir)
        self.disk = DiskCache(directory, settings.disk_cache_mb * MB) if settings.cache_dir else None
        self._tokens: collections.OrderedDict[tuple[Caller, bytes], bytes] = collections.OrderedDict()
        self._compiling: dict[_Key, _Compilation] = {}
        self._live: weakref.WeakValueDictionary[_Key, LoadedModel] = weakref.WeakValueDictionary()
        # Keeps models that have a token alive after their last handle has gone.
        self._recent: collections.OrderedDict[_Key, LoadedModel] = collections.OrderedDict()
        self._recent_lock = threading.RLock()

    def is_compiling(self) -> bool:
        return bool(self._compiling)

    async def refusals(self, caller: Caller, image: ModelImage) -> list[str | None]:
        task = Task(self._options(caller, tuned=True), only_ask=True)
        return list(await self._helpers.perform(task, image))

    async def load(
        self, caller: Caller, image: ModelImage, *, tuned: bool, token: bytes | None
    ) -> LoadedModel:
        key = _Key(caller, image.digest, tuned)
        loaded = await self._once(key, lambda: self._compile(key, image))
        if token:
            self._remember(token, key, loaded)
            if self.disk:
                await asyncio.to_thread(self.disk.store, caller, token, image)
        return loaded

    async def load_cached(self, caller: Caller, token: bytes, *, tuned: bool) -> LoadedModel:
        digest = self._tokens.get((caller, token))
        if self.disk and digest:
            asyncio.get_running_loop().run_in_executor(None, self.disk.touch, caller, token, digest)
        elif self.disk:
            digest = await asyncio.to_thread(self.disk.find, caller, token)
        if not digest:
            raise self._miss()
        key = _Key(caller, digest, tuned)
        source = "memory" if key in self._live else "disk"
        loaded = await self._once(key, lambda: self._compile_from_disk(key))
        self._statistics.cache_lookups[source] += 1
        self._remember(token, key, loaded)
        return loaded

    async def load_private(self, owner: Caller, image: ModelImage, name: str) -> LoadedModel:
        """A model outside the cache, whose statistics go by its name."""
        return await self._build(
            _Key(owner, image.digest, tuned=True), image, self._statistics.of_named_model(name)
        )

    def evict(self) -> bool:
        """Lets go of the least recently prepared model."""
        with self._recent_lock:
            return bool(self._recent and self._recent.popitem(last=False))

    def close(self) -> None:
        self._helpers.close()

    async def _once(self, key: _Key, make: Callable[[], Awaitable[LoadedModel]]) -> LoadedModel:
        """Shares one compilation among all who wait for it, and drops it when the last one leaves."""
        if loaded := self._live.get(key):
            return loaded
        if key not in self._compiling:
            self._compiling[key] = _Compilation(asyncio.ensure_future(make()))
        compilation = self._compiling[key]
        compilation.waiters += 1
        try:
            return await asyncio.shield(compilation.task)
        finally:
            compilation.waiters -= 1
            if not compilation.waiters:
                self._compiling.pop(key).task.cancel()
            del compilation  # a failure's traceback would otherwise hold the model in a cycle

    async def _compile_from_disk(self, key: _Key) -> LoadedModel:
        image = await asyncio.to_thread(self.disk.load, key.caller, key.digest) if self.disk else None
        if not image:
            raise self._miss()
        return await self._compile(key, image)

    async def _compile(self, key: _Key, image: ModelImage) -> LoadedModel:
        loaded = self._live[key] = await self._build(key, image)
        return loaded

    async def _build(
        self, key: _Key, image: ModelImage, statistics: ModelStatistics | None = None
    ) -> LoadedModel:
        task = Task(self._options(key.caller, tuned=key.tuned), only_ask=False)
        program = await self._helpers.perform(task, image)
        self._statistics.compiles += 1
        statistics = statistics or self._statistics.of_model(key.digest)
        return await asyncio.to_thread(LoadedModel, program, key.digest, key.caller.account, statistics)

    def _remember(self, token: bytes, key: _Key, loaded: LoadedModel) -> None:
        self._tokens[key.caller, token] = key.digest
        self._tokens.move_to_end((key.caller, token))
        if len(self._tokens) > _MOST_TOKENS:
            self._tokens.popitem(last=False)
        with self._recent_lock:
            self._recent[key] = loaded
            self._recent.move_to_end(key)
            budget = self._settings.memory_cache_mb * MB
            while len(self._recent) > _MOST_RECENT or sum(m.nbytes for m in self._recent.values()) > budget:
                self.evict()

    def _miss(self) -> NotFoundError:
        self._statistics.cache_lookups["miss"] += 1
        return NotFoundError(ErrorStatus.GENERAL_FAILURE, "no intact model is cached under this token")

    def _options(self, caller: Caller, *, tuned: bool) -> CompileOptions:
        return CompileOptions(
            tuned=tuned,
            max_operations=self._settings.max_operations,
            max_subgraph_depth=self._settings.max_subgraph_depth,
            max_tensor_bytes=min(self._settings.max_tensor_mb * MB, caller.account.limit),
            max_instance_bytes=caller.account.limit,
        )
