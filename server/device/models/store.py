"""From a serialized model or a cache token to a LoadedModel, compiling each model once."""

import asyncio
import collections
import dataclasses
import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from nnhal.hal import ErrorStatus
from nnhal.hal.errors import NotFoundError
from nnhal.server.device.caller import Caller
from nnhal.server.device.ledger import Account
from nnhal.server.device.model_image import ModelImage
from nnhal.server.device.models.disk_cache import DiskCache
from nnhal.server.device.models.loaded_model import LoadedModel
from nnhal.server.device.pool.pool import Pool
from nnhal.server.device.pool.resident import ResidentModel
from nnhal.server.device.statistics import Statistics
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
    def __init__(self, settings: Settings, pool: Pool, statistics: Statistics) -> None:
        self._settings = settings
        self._statistics = statistics
        self._pool = pool
        directory = Path(settings.cache_dir)
        self.disk = DiskCache(directory, settings.disk_cache_mb * MB) if settings.cache_dir else None
        self._tokens: collections.OrderedDict[tuple[Caller, bytes], bytes] = collections.OrderedDict()
        self._compiling: dict[_Key, _Compilation] = {}
        self._live: weakref.WeakValueDictionary[_Key, LoadedModel] = weakref.WeakValueDictionary()
        # Keeps models that have a token alive after their last handle has gone.
        self._recent: collections.OrderedDict[_Key, LoadedModel] = collections.OrderedDict()

    async def refusals(self, caller: Caller, image: ModelImage) -> list[str | None]:
        return await self._pool.loaders.refusals(
            self._resident(_Key(caller, image.digest, tuned=True), image)
        )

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
        return await self._build(_Key(owner, image.digest, tuned=True), image, name)

    def evict(self, payer: Account) -> bool:
        """Lets go of the least recently prepared model that the account pays for."""
        for key in self._recent:
            if payer.pays_for(key.caller.account):
                del self._recent[key]
                self._pool.drop_unwanted()
                return True
        return False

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
        disk, account = self.disk, key.caller.account
        if (
            disk
            and 0 < (size := await asyncio.to_thread(disk.size_of, key.caller, key.digest)) <= account.limit
        ):
            image = ModelImage(size, account)
            if await asyncio.to_thread(disk.load, key.caller, key.digest, image):
                return await self._compile(key, image)
        raise self._miss()

    async def _compile(self, key: _Key, image: ModelImage) -> LoadedModel:
        loaded = self._live[key] = await self._build(key, image)
        return loaded

    async def _build(self, key: _Key, image: ModelImage, name: str = "") -> LoadedModel:
        await self._pool.load(resident := self._resident(key, image, name))
        self._statistics.compiles += 1
        loaded = LoadedModel(resident, self._statistics.of_model(resident.label, named=bool(name)))
        self._pool.drop_with(resident, loaded)
        return loaded

    def _remember(self, token: bytes, key: _Key, loaded: LoadedModel) -> None:
        self._tokens[key.caller, token] = key.digest
        self._tokens.move_to_end((key.caller, token))
        if len(self._tokens) > _MOST_TOKENS:
            self._tokens.popitem(last=False)
        self._recent[key] = loaded
        self._recent.move_to_end(key)
        budget = self._settings.memory_cache_mb * MB
        while len(self._recent) > _MOST_RECENT or sum(each.nbytes for each in self._recent.values()) > budget:
            self._recent.popitem(last=False)

    def _miss(self) -> NotFoundError:
        self._statistics.cache_lookups["miss"] += 1
        return NotFoundError(ErrorStatus.GENERAL_FAILURE, "no intact model is cached under this token")

    def _resident(self, key: _Key, image: ModelImage, name: str = "") -> ResidentModel:
        account = key.caller.account
        options = CompileOptions(
            tuned=key.tuned,
            max_operations=self._settings.max_operations,
            max_subgraph_depth=self._settings.max_subgraph_depth,
            max_tensor_bytes=min(self._settings.max_tensor_mb * MB, account.limit),
            max_instance_bytes=account.limit,
        )
        return self._pool.resident(image, options, account, label=name or key.digest[:6].hex())
