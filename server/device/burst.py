"""IBurst: what is kept between executions, namely memory by identifier and, if asked, the model's state."""

import contextlib
from collections.abc import Iterator, Sequence

from nnhal.hal import ErrorStatus, HalError, Request
from nnhal.hal.errors import invalid, require
from nnhal.hal.model import Bytes
from nnhal.server.device.ledger import Lease
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.device.registry import HalObject
from nnhal.server.device.series import StatefulSeries

_MOST_IDENTIFIERS = 4096


class Burst(HalObject):
    def __init__(self, model: PreparedModel, *, stateful: bool) -> None:
        self.model = model
        self._series = StatefulSeries(model.scheduler) if stateful else None
        self.lane = self._series or model.lane
        self._memories: dict[int, tuple[Bytes, Lease]] = {}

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
                memory.data = self._memories[identifier][0]

    def release_memory(self, identifier: int) -> None:
        _check_identifier(identifier)
        self._memories.pop(identifier, None)

    @contextlib.contextmanager
    def taking_execution(self) -> Iterator[None]:
        try:
            yield
        except HalError as error:
            self.refused(error)
            raise

    def refused(self, error: HalError) -> None:
        """Notes an execution that never became a job, which a stateful burst cannot go on without."""
        if self._series:
            self._series.skip(error)

    def _store(self, identifier: int, data: Bytes) -> None:
        self._memories.pop(identifier, None)
        if len(self._memories) >= _MOST_IDENTIFIERS:
            message = f"the burst holds {_MOST_IDENTIFIERS} memory identifiers, the limit: release some"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
        self._memories[identifier] = data, self.model.caller.account.reserve(len(data), "the burst's memory")


def _check_identifier(identifier: int) -> None:
    if identifier < -1:
        raise invalid(f"a memory identifier must be -1 or more, got {identifier}")
