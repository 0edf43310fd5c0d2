"""Getting models into loader processes, and out again."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from nnhal.hal import ErrorStatus, Extension, HalError
from nnhal.server.device.ledger import Account
from nnhal.server.device.pool.process import EngineProcess, ForkServer, GoneError, in_background
from nnhal.server.device.pool.resident import SMALL_MODEL_BYTES, Loader, ResidentModel
from nnhal.server.engine.messages import Drop, ForkLoader, ListExtensions, ListRefusals, Load, cannot_start
from nnhal.server.settings import MB, Settings

log = logging.getLogger("nnhal")
T = TypeVar("T")

ATTEMPTS = 5  # at work whose process was killed from outside
_COMPILES_AT_ONCE = 4  # for each caller
_ABANDONED_SECONDS = 0.25  # a compile that nobody waits for gets this long, since its loader may hold others
_DROP_SECONDS = 0.5  # drops are sent together, since each costs a garbage collection


def compile_allowance(model_bytes: int) -> int:
    """Compiling copies the weights on their way, so for that time a caller may exceed its quota by this."""
    return 2 * model_bytes + 64 * MB


class Loaders:
    def __init__(self, settings: Settings, on_work: Callable[[EngineProcess], None]) -> None:
        self.all: set[Loader] = set()
        self._settings = settings
        self._on_work = on_work
        self._fork_server = ForkServer(settings, on_work)
        self._closed = False
        self._turnstiles: dict[Account, asyncio.Semaphore] = collections.defaultdict(
            lambda: asyncio.Semaphore(_COMPILES_AT_ONCE)
        )

    @property
    def fork_server(self) -> ForkServer:
        if self._closed:
            raise HalError(ErrorStatus.DEVICE_UNAVAILABLE, "the server is shutting down")
        if not self._fork_server.alive:
            log.error("the fork server has ended; starting another")
            self._fork_server = ForkServer(self._settings, self._on_work)
        return self._fork_server

    async def extensions(self) -> list[Extension]:
        for _ in range(ATTEMPTS):
            with contextlib.suppress(GoneError):
                return list(await self.fork_server.ask(ListExtensions()))
        raise HalError(ErrorStatus.GENERAL_FAILURE, "the fork server crashed")

    async def refusals(self, model: ResidentModel) -> list[str | None]:
        return list(await self._while_wanted(model, self._compile(model, ListRefusals(model.options))))

    async def load(self, model: ResidentModel) -> None:
        await self._while_wanted(model, self._load(model))

    async def loader_of(self, model: ResidentModel) -> Loader:
        """Loads it again if need be. That outlasts a cancelled wait, or short deadlines would starve."""
        if model.loader:
            return model.loader
        if not model.reloading or model.reloading.done():
            model.reloading = in_background(_outcome_of(self._load(model)))
        if isinstance(outcome := await asyncio.shield(model.reloading), HalError):
            raise outcome.copy()
        return outcome

    def unload(self, model: ResidentModel) -> None:
        if loader := model.loader:
            model.loader = None
            del loader.models[model.key]
            if not loader.dropped:
                asyncio.get_running_loop().call_later(_DROP_SECONDS, self._send_drops, loader)
            loader.dropped.append(model.key)
            if not loader.shared:
                loader.kill()

    def close(self) -> None:
        self._closed = True
        self._fork_server.kill()
        for loader in list(self.all):
            loader.kill()

    async def _while_wanted(self, model: ResidentModel, work: Coroutine[Any, Any, Any]) -> Any:
        with contextlib.closing(work):
            async with self._turnstiles[model.account]:
                task = in_background(_outcome_of(work))
                try:
                    outcome = await asyncio.shield(task)
                except asyncio.CancelledError:
                    model.dropped = True
                    await self._abandon(model, task)
                    raise
        if isinstance(outcome, HalError):
            raise outcome.copy()
        return outcome

    async def _abandon(self, model: ResidentModel, task: "asyncio.Task[Any]") -> None:
        await asyncio.wait([task], timeout=_ABANDONED_SECONDS)
        for loader in list(self.all):
            if loader.compiling is model:
                loader.stop(HalError(ErrorStatus.GENERAL_FAILURE, "the caller cancelled the preparation"))
        await asyncio.wait([task])
        self.unload(model)

    async def _load(self, model: ResidentModel) -> Loader:
        loader: Loader = await self._compile(model, Load(model.key, model.options))
        if model.dropped:
            self.unload(model)
        return loader

    async def _compile(self, model: ResidentModel, request: Load | ListRefusals) -> Any:
        """Only the first attempt shares a loader: the others may be dying too, or die of this model."""
        has_loaded_before = model.reloading is not None
        for attempt in range(2 * ATTEMPTS if has_loaded_before else ATTEMPTS):
            loader = self._new_loader(model) if attempt else self._loader_with_room(model)
            try:
                with loader.taken_by(model):
                    return await self._ask(loader, model, request)
            except GoneError:
                if loader.stopped_for:
                    raise loader.stopped_for.copy() from None
                ending = await loader.ending()
                if ending.is_crash:
                    break
        message = f"model {model.label!r} crashed its engine process as it was loaded ({ending})"
        log.warning("%s", message)
        raise HalError(ErrorStatus.GENERAL_FAILURE, message)

    async def _ask(self, loader: Loader, model: ResidentModel, request: Load | ListRefusals) -> Any:
        if not loader.pid:
            limit = model.account.limit + compile_allowance(model.image.size)
            try:
                await loader.fork_from(self.fork_server, ForkLoader(limit))
            except BaseException:
                loader.child_channel.close()
                loader.kill()
                raise
        if model.key in loader.dropped:
            loader.dropped.remove(model.key)
        before, seconds = loader.lease.nbytes, self._settings.prepare_timeout
        message = f"compiling the model took over {seconds:g} s (--prepare-timeout)"
        timeout = asyncio.get_running_loop().call_later(
            seconds, loader.stop, HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)
        )
        try:
            reply = await loader.ask(request, [model.image.descriptor])
        finally:
            timeout.cancel()
            loader.measure()
        if isinstance(request, ListRefusals):
            return reply
        if not loader.alive:
            raise GoneError
        model.info, model.loader, model.last_used = reply, loader, time.monotonic()
        model.loaded_bytes = max(loader.lease.nbytes - before, 0)
        loader.models[model.key] = model
        if not model.account.make_room(0):
            self.unload(model)
            raise out_of_memory(model.account, model.image.size + model.loaded_bytes, "the model")
        return loader

    def _loader_with_room(self, model: ResidentModel) -> Loader:
        small = model.image.size < SMALL_MODEL_BYTES
        roomy = [loader for loader in self.all if small and loader.has_room(model.account)]
        return max(roomy, key=lambda loader: len(loader.models)) if roomy else self._new_loader(model)

    def _new_loader(self, model: ResidentModel) -> Loader:
        small = model.image.size < SMALL_MODEL_BYTES
        self.all.add(loader := Loader(model.account, self._on_work, shared=small))
        loader.on_end = lambda: self._forget(loader)
        return loader

    def _forget(self, loader: Loader) -> None:
        self.all.remove(loader)
        for model in loader.models.values():
            model.loader = None
        loader.models.clear()
        for worker in list(loader.workers):
            worker.retire()

    def _send_drops(self, loader: Loader) -> None:
        if loader.dropped:
            keys, loader.dropped = loader.dropped, []
            loader.ask(Drop(keys)).cancel()  # it is sent all the same, and nobody needs the answer


def out_of_memory(account: Account, nbytes: int, purpose: str) -> HalError:
    if nbytes > account.limit:
        message = f"{purpose} took {nbytes:,} bytes of memory, over the limit of {account.limit:,}"
        return HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, f"{message} (--memory-mb)")
    message = f"{purpose} took {nbytes:,} bytes of memory, more than is free: release something, or wait"
    return HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)


async def _outcome_of(work: Coroutine[Any, Any, T]) -> T | HalError:
    """A raised error's traceback would keep the model's image alive, in a cycle."""
    try:
        return await work
    except HalError as error:
        return error.copy()
    except OSError as error:
        return cannot_start(error)
