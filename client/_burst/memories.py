"""The memory that a burst's HAL calls store on the server under identifiers."""

from collections.abc import Sequence

from nnhal.client._burst.call import BurstCall
from nnhal.client._burst.dispatcher import Dispatcher
from nnhal.client._runtime.errors import object_lost
from nnhal.hal import Memory, Request

_NEVER_SENT = object()


class StoredMemories:
    """Knows which stream holds each identifier, so that none stands for other data than it was last given."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._holders: dict[int, object] = {}

    def track(self, call: BurstCall, request: Request, identifiers: Sequence[int]) -> None:
        """For a call that is about to be submitted."""
        stream, stored = self._dispatcher.stream, []
        for identifier, entry in zip(identifiers, request.pools, strict=False):
            if identifier >= 0 and entry.pool and len(entry.pool.data):
                stored.append(identifier)
            elif identifier >= 0 and entry.pool == Memory() and identifier not in stored:
                call.request = call.request._replace(resendable=False)
                holder = self._holders.get(identifier)
                if holder is _NEVER_SENT:
                    raise object_lost(
                        f"the call that was to store memory identifier {identifier} was not sent"
                    )
                if holder not in (stream, None):
                    raise object_lost(f"memory identifier {identifier} was lost with its burst's stream")
        if stored:
            self._hold(stored, stream)
            call.when_done(
                lambda call: self._hold(stored, self._dispatcher.stream if call.id else _NEVER_SENT)
            )

    def forget(self, identifier: int) -> None:
        self._holders.pop(identifier, None)

    def _hold(self, identifiers: list[int], holder: object) -> None:
        self._holders.update(dict.fromkeys(identifiers, holder))
        if stream := self._dispatcher.stream:
            stream.session.pins.add(stream)
