"""The pool of engine processes: it finds a worker for each turn, and keeps them all within the ledger."""

import asyncio
import collections
import contextlib
import itertools
import logging
import time
import weakref
from collections.abc import Container

from nnhal.hal import ErrorStatus, HalError
from nnhal.server.device.ledger import Account
from nnhal.server.device.model_image import ModelImage
from nnhal.server.device.pool.loaders import Loaders, compile_allowance, out_of_memory
from nnhal.server.device.pool.process import EngineProcess, GoneError, in_background
from nnhal.server.device.pool.resident import Loader, ResidentModel
from nnhal.server.device.pool.worker import Loss, Worker
from nnhal.server.device.timers import Ticker
from nnhal.server.engine.messages import ForkWorker, Load, Report, cannot_start
from nnhal.server.kernels.contract import CompileOptions
from nnhal.server.settings import MB, Settings

log = logging.getLogger("nnhal")

_MEASURE_SECONDS = 0.01
_SWEEP_SECONDS = 1.0
_UNUSED_SECONDS = 2.0  # after which a loader may give way, and an empty one retires
_FORK_PATIENCE_SECONDS = 0.25  # for a loader that is busy compiling another model
_RETRY_WIDENING_SECONDS = 10.0
_MOST_LOADERS = 256
_MOST_FAILURES = 256  # a runtime may leak a little on each


class Pool:
    def __init__(self, settings: Settings, cores: int) -> None:
        self.workers: set[Worker] = set()
        self.loaders = Loaders(settings, self._watch)
        self._settings = settings
        self._most_idle_in_family, self._most_workers = 2 * cores + 2, 4 * cores + 32
        self._loop = asyncio.get_running_loop()
        self._keys = itertools.count()
        self._unwanted: collections.deque[ResidentModel] = collections.deque()
        self._working: set[EngineProcess] = set()  # now, or since they were last measured
        self._measuring = Ticker(_MEASURE_SECONDS, self._measure)
        self._swept_at = 0.0
        self._sweeping = Ticker(_SWEEP_SECONDS, self._sweep)

    def close(self) -> None:
        self.loaders.close()
        for worker in list(self.workers):
            worker.stop(HalError(ErrorStatus.DEVICE_UNAVAILABLE, "the server is shutting down"))

    def resident(
        self, image: ModelImage, options: CompileOptions, account: Account, label: str
    ) -> ResidentModel:
        return ResidentModel(next(self._keys), label, image, options, account)

    async def load(self, model: ResidentModel) -> None:
        await self.loaders.load(model)
        if model.info.random:  # forks would all draw the same numbers, so each worker loads it for itself
            self.loaders.unload(model)
            self._start_ahead(model, threads=1)

    def drop_with(self, model: ResidentModel, owner: object) -> None:
        weakref.finalize(owner, self._note_unwanted, model).atexit = False

    def take(self, model: ResidentModel, threads: int, requester: Account) -> Worker:
        """An idle worker, or a new one, which begins its turn as soon as it has been forked."""
        if threads > 1 or model.info.random:
            idle = model.own_idle[threads]
            worker = idle.pop() if idle else self._new_worker(model, threads)
        else:
            worker = _take_warmest(model) or self._new_worker(model, 1)
        worker.label, worker.requester = model.label, requester
        return worker

    def give_back(self, worker: Worker) -> None:
        if worker.retiring or worker.failures > _MOST_FAILURES:
            worker.kill()
        elif worker.alive:
            worker.idle_among.append(worker)
            if len(worker.idle_among) > self._most_idle_in_family:
                worker.idle_among[0].kill()

    def widen(self, model: ResidentModel, threads: int) -> None:
        """Starts a worker with several threads, if there is ample room. No execution waits for it."""
        now = time.monotonic()
        if now >= model.widening_at:
            model.widening_at = now + _RETRY_WIDENING_SECONDS
            exists = any(worker.idle_among is model.own_idle[threads] for worker in model.own_workers)
            if not exists and model.account.free > 4 * model.loaded_bytes + 64 * MB:
                self._start_ahead(model, threads)

    def evict_worker(self, payer: Account) -> bool:
        """The longest idle. Its compiled shapes and its runtimes' working memory go with it."""
        return _kill_first([each for each in self._idle_workers() if payer.pays_for(each.account)])

    def evict_loader(self, payer: Account) -> bool:
        """An empty one, or the longest unused. Its models are loaded again when they are next needed."""
        empty = [loader for loader in self.loaders.all if not (loader.models or loader.compiling)]
        return _kill_first([each for each in empty + self._unused_loaders() if payer.pays_for(each.account)])

    def drop_unwanted(self) -> None:
        while self._unwanted:
            model = self._unwanted.popleft()
            model.dropped, loader = True, model.loader
            family = list(loader.workers) if loader else []
            self.loaders.unload(model)
            for worker in (*model.own_workers, *family):
                if model.key in worker.served or not (loader and loader.models):
                    worker.retire()

    def by_role(self) -> dict[str, list[EngineProcess]]:
        return {"loader": list(self.loaders.all), "worker": list(self.workers)}

    def memory_by_model(self, labels: Container[str]) -> collections.Counter[str]:
        """A worker that small models share counts for the one that it ran last."""
        models = [model for loader in list(self.loaders.all) for model in list(loader.models.values())]
        sizes = [(model.label, model.image.size + model.loaded_bytes) for model in models]
        sizes += [(worker.label, worker.lease.nbytes) for worker in list(self.workers)]
        counts = collections.Counter[str]()
        for label, nbytes in sizes:
            counts[label if label in labels else "other"] += nbytes
        return counts

    def _note_unwanted(self, model: ResidentModel) -> None:
        """Called by the garbage collector, and so at any point of any thread."""
        self._unwanted.append(model)
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.drop_unwanted)

    def _start_ahead(self, model: ResidentModel, threads: int) -> None:
        with contextlib.suppress(OSError):  # nothing waits for it
            worker = self._new_worker(model, threads)
            worker.label = model.label
            worker.run(model.key, [], _Warming(self, worker))

    def _new_worker(self, model: ResidentModel, threads: int) -> Worker:
        if len(self.workers) >= self._most_workers:
            _kill_first(self._idle_workers())
        self.workers.add(worker := Worker(model.account, self._watch))
        worker.on_end = lambda: self._forget(worker)
        load = None
        if threads > 1 or model.info.random:
            worker.join(model.own_workers, model.own_idle[threads])
            load = Load(model.key, model.options, threads)
        in_background(self._fork(worker, model, load))
        return worker

    async def _fork(self, worker: Worker, model: ResidentModel, load: Load | None) -> None:
        try:
            while worker.alive and not worker.pid:
                if load:
                    limit = model.account.limit + compile_allowance(model.image.size)
                    descriptors = [worker.descriptor, model.image.descriptor]
                    await worker.fork_from(self.loaders.fork_server, ForkWorker(limit, load), descriptors)
                else:
                    await self._fork_from_loader(worker, model)
        except GoneError:
            worker.kill()
        except HalError as error:
            worker.stop(error.copy(), crashed=True)
        except OSError as error:
            worker.stop(cannot_start(error))
        finally:
            worker.close_child_ends()

    async def _fork_from_loader(self, worker: Worker, model: ResidentModel) -> None:
        loader = await self.loaders.loader_of(model)
        is_free = await loader.is_free_within(_FORK_PATIENCE_SECONDS)
        if model.loader is loader and not is_free:
            self.loaders.unload(model)  # it shares a loader with a long compile, so it moves to another
        elif model.loader is loader and worker.alive:
            worker.models = frozenset(loader.models)
            worker.join(loader.workers, loader.idle)
            await worker.fork_from(loader, ForkWorker(model.account.limit, None), [worker.descriptor])

    def _forget(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.family.discard(worker)
        if worker in worker.idle_among:
            worker.idle_among.remove(worker)

    def _watch(self, process: EngineProcess) -> None:
        self._working.add(process)
        self._measuring.wake()

    def _measure(self) -> bool:
        """Puts what the processes hold on the ledger. Past a limit, idle things go, and then what grew."""
        measured, now = [each for each in self._working if each.alive], time.monotonic()
        self._working = {each for each in measured if each.busy_since}
        self._sweeping.wake()
        for process in measured:
            process.measure()
            if 0 < process.busy_since < now - _FORK_PATIENCE_SECONDS and process.resume_if_stopped():
                log.warning("engine process %d had been stopped; resuming it", process.pid)
        for process in sorted(measured, key=lambda each: -each.growth):
            if process.alive and not _fits(process) and process.busy_since and process.growth > MB:
                _stop_for_memory(process)
        return bool(self._working)

    def _sweep(self) -> bool:
        now = time.monotonic()
        for worker in self._idle_workers():
            if now - worker.idle_since > self._settings.idle_timeout:
                worker.kill()
        for loader in self._unused_loaders():
            if not loader.models or len(self.loaders.all) > _MOST_LOADERS:
                loader.kill()
        for worker in self.workers:
            if worker.busy_since or worker.idle_since > self._swept_at:
                in_background(self._audit(worker))
        self._swept_at = now
        spare = len(self.loaders.all) > _MOST_LOADERS or not all(each.models for each in self.loaders.all)
        return bool(self.workers) or spare

    async def _audit(self, worker: Worker) -> None:
        await worker.count_copied_pages()
        self._watch(worker)

    def _idle_workers(self) -> list[Worker]:
        idle = (worker for worker in self.workers if worker in worker.idle_among)
        return sorted(idle, key=lambda worker: worker.idle_since)

    def _unused_loaders(self) -> list[Loader]:
        now = time.monotonic()
        unused = {loader: loader.unused_for(now) for loader in self.loaders.all}
        return sorted(
            (each for each in unused if unused[each] > _UNUSED_SECONDS), key=lambda each: -unused[each]
        )


class _Warming:
    """Listens to the empty turn by which a new worker shows that it has loaded its model."""

    def __init__(self, pool: Pool, worker: Worker) -> None:
        self._pool = pool
        self._worker = worker

    def reported(self, report: Report) -> None:
        self._pool.give_back(self._worker)

    def lost(self, loss: Loss) -> None:
        log.debug("%s", loss.error.message)


def _take_warmest(model: ResidentModel) -> Worker | None:
    """The worker that ran the model last has its shapes compiled, and its weights in cache."""
    idle, key = model.loader.idle if model.loader else [], model.key
    for position in range(len(idle) - 1, -1, -1):
        if key in idle[position].served:
            return idle.pop(position)
    for position, worker in enumerate(idle):
        if key in worker.models:
            return idle.pop(position)
    return None


def _kill_first(processes: list[Worker] | list[Loader]) -> bool:
    if processes:
        processes[0].kill()
    return bool(processes)


def _fits(process: EngineProcess) -> bool:
    account = process.account
    if isinstance(process, Loader) and process.compiling:
        allowance = compile_allowance(process.compiling.image.size)
        return account.used <= account.limit + allowance and account.lineage[0].make_room(0)
    # A named model is the operator's, yet its execution may take no more than its caller has left.
    requester = process.requester if isinstance(process, Worker) else account
    if requester is not account and requester.used + process.growth > requester.limit:
        return False
    return account.make_room(0)


def _stop_for_memory(process: EngineProcess) -> None:
    if isinstance(process, Loader):
        process.stop(out_of_memory(process.account, process.growth, "compiling the model"))
    elif isinstance(process, Worker):
        # What earlier executions left in it gives way first.
        error = out_of_memory(process.requester, process.growth, "the execution")
        process.stop(error, may_retry=process.turns > 0)
