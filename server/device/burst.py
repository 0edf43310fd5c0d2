"""IBurst: what is kept between executions, namely memory by identifier and, if asked, the model's state."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from nnhal.hal import ErrorStatus, HalError, Request
from nnhal.hal.errors import invalid, require
from nnhal.hal.model import Bytes
from nnhal.server.device.ledger import Lease
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.device.registry import HalObject
from nnhal.server.device.scheduling.serial_queue import StatefulQueue

_MOST_IDENTIFIERS = 4096


class Burst(HalObject):
    def __init__(self, model: PreparedModel, *, stateful: bool) -> None:
        self.model = model
        self._stateful = StatefulQueue(model.scheduler, model.caller.account) if stateful else None
        self.queue = self._stateful or model.queue
        self._memories: dict[int, Bytes] = {}

    @functools.cached_property
    def _lease(self) -> Lease:
        return self.model.caller.account.charge(0).release_with(self)

    def recall_pools(self, request: Request, identifiers: Sequence[int]) -> None:
        """Stores the identified pools that came with data, and fills in those that came empty."""
        if len(identifiers) != len(request.pools):
            raise invalid(
                f"expected a memory identifier for each of {len(request.pools)} pools, got {len(identifiers)}"
            )
        for identifier, entry in zip(identifiers, request.pools, strict=True):
            _check_identifier(identifier)
            memory = entry.pool
            if identifier == -1 or memory is None or memory.size or memory.handle:
                continue
            if memory.data:
                self._store(identifier, memory.data)
            else:
                require(
                    identifier in self._memories, f"nothing is stored under memory identifier {identifier}"
                )
                memory.data = self._memories[identifier]

    def release_memory(self, identifier: int) -> None:
        _check_identifier(identifier)
        self._lease.add(-len(self._memories.pop(identifier, b"")))

    @contextlib.contextmanager
    def taking_execution(self) -> Iterator[None]:
        try:
            yield
        except HalError as error:
            self.refused(error)
            raise

    def refused(self, error: HalError) -> None:
        """Notes an execution that never became a job, which a stateful burst cannot go on without."""
        if self._stateful:
            self._stateful.skip(error)

    def _store(self, identifier: int, data: Bytes) -> None:
        self.release_memory(identifier)
        if len(self._memories) >= _MOST_IDENTIFIERS:
            message = f"the burst holds {_MOST_IDENTIFIERS} memory identifiers, the limit: release some"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
        self._lease.resize(self._lease.nbytes + len(data), "the burst's memory")
        self._memories[identifier] = data


def _check_identifier(identifier: int) -> None:
    if identifier < -1:
        raise invalid(f"a memory identifier must be -1 or more, got {identifier}")
