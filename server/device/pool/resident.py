"""Which model lives in which process."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from nnhal.hal import HalError
from nnhal.server.device.ledger import Account
from nnhal.server.device.model_image import ModelImage
from nnhal.server.device.pool.process import EngineProcess, Parent
from nnhal.server.device.pool.worker import Worker
from nnhal.server.kernels.contract import CompileOptions, ModelInfo
from nnhal.server.settings import MB

# Models below this size share a loader, which takes more until it has this many or this much.
SMALL_MODEL_BYTES = 4 * MB
_MOST_MODELS, _MOST_BYTES = 512, 128 * MB


@dataclass(eq=False)
class ResidentModel:
    """All that is needed to load a model again, whatever becomes of its processes."""

    key: int
    label: str
    image: ModelImage
    options: CompileOptions
    account: Account
    info: ModelInfo = field(init=False)
    loaded_bytes: int = 0  # what its loader grew by
    loader: "Loader | None" = None
    reloading: "asyncio.Task[Loader | HalError] | None" = None
    # Workers that loaded it for themselves, and the idle ones of those by their number of threads.
    own_workers: set[Worker] = field(default_factory=set)
    own_idle: dict[int, list[Worker]] = field(default_factory=lambda: collections.defaultdict(list))
    widening_at: float = 0.0  # when a worker with several threads may next be started
    jobs: int = 0  # queued or running
    last_used: float = field(default_factory=time.monotonic)
    dropped: bool = False


class Loader(Parent):
    """A loader process and its family. It holds one large model, or small ones of one caller."""

    def __init__(self, account: Account, on_work: Callable[[EngineProcess], None], *, shared: bool) -> None:
        super().__init__(account, on_work)
        self.shared = shared
        self.models: dict[int, ResidentModel] = {}
        self.dropped: list[int] = []  # keys that the process has not been told of yet
        self.workers: set[Worker] = set()
        self.idle: list[Worker] = []  # the latest last
        self.compiling: ResidentModel | None = None
        self.stopped_for: HalError | None = None
        self._free = asyncio.Event()

    def has_room(self, account: Account) -> bool:
        return (
            self.shared
            and self.account is account
            and not self.compiling
            and len(self.models) + len(self.dropped) < _MOST_MODELS
            and self.lease.nbytes < _MOST_BYTES
        )

    def stop(self, error: HalError) -> None:
        """Kills it, for a reason that the model being compiled is given."""
        self.stopped_for = error
        self.kill()

    @contextlib.contextmanager
    def taken_by(self, model: ResidentModel) -> Iterator[None]:
        self.compiling = model
        self._free.clear()
        try:
            yield
        finally:
            self.compiling = None
            self._free.set()
            if not (self.models or self.shared):
                self.kill()

    async def is_free_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.compiling:
                    await self._free.wait()
        return not self.compiling

    def unused_for(self, now: float) -> float:
        if self.busy_since or self.compiling or any(model.jobs for model in self.models.values()):
            return 0.0
        return now - max([self.idle_since, *(model.last_used for model in self.models.values())])
