"""A burst's queue of calls, and the background work that keeps a stream open to carry them."""

import collections
import math
import threading
from collections.abc import Sequence
from typing import Any

from nnhal.client._burst.shedding import LoadShedder
from nnhal.client._burst.stream import BurstStream
from nnhal.client._runtime.promise import unavailable
from nnhal.client._session.connection import is_loss
from nnhal.client._session.model_handle import ModelHandle
from nnhal.client._session.remote import Handle
from nnhal.client.pending import Pending
from nnhal.hal import ErrorStatus, HalError, TensorInfo
from nnhal.hal.errors import NotFoundError, invalid
from nnhal.protos.v1 import prepared_model_pb2 as pb


class Dispatcher:
    def __init__(
        self, model: ModelHandle, outputs: Sequence[TensorInfo], *, stateful: bool, measure_timing: bool
    ) -> None:
        self.runtime = model.runtime
        self.outputs = outputs
        self.measure_timing = measure_timing
        self.lock = threading.Lock()
        self.queue: collections.deque[Pending[Any]] = collections.deque()
        self.stream: BurstStream | None = None
        self.closing = False
        self._model = model
        self.stateful = stateful
        self._shedder = LoadShedder()
        self._running = False
        self._refusal: HalError | None = None  # why it takes no more calls

    async def open(self) -> None:
        self.stream = await self._new_stream()
        self._running = True
        self.runtime.spawn(self._run())

    def submit(self, call: Pending[Any]) -> None:
        if call.deadline < math.inf and (stream := self.stream) and not (self.stateful or self._refusal):
            ahead = len(self.queue) + len(stream.sent)
            if not self._shedder.admits(call, ahead):
                message = f"the deadline cannot be met behind the burst's {ahead} unanswered calls"
                call.settle(HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, message))
                return
        with self.lock:
            if self._refusal:
                raise self._refusal.copy()
            self.queue.append(call)
            if not self._running:
                self._running = True
                self.runtime.spawn(self._run())
        if stream := self.stream:
            stream.wakeup.set()

    def withdraw(self, call: Pending[Any], error: HalError) -> None:
        """Ends a call from this side. It stays unsent, or the server is told."""
        if not call.done:
            self.fail(call, error)
            if (stream := self.stream) and stream.sent.get(call.id) is call:
                stream.cancels.append(call.id)
                stream.wakeup.set()

    def fail(self, call: Pending[Any] | None, error: HalError) -> None:
        """On a stateful burst, nothing that was submitted after the call may run."""
        later: list[Pending[Any]] = []
        if error.status == ErrorStatus.MISSED_DEADLINE_TRANSIENT:
            self._shedder.note_miss()
        if self.stateful:
            status = ErrorStatus.DEVICE_UNAVAILABLE if is_loss(error) else ErrorStatus.GENERAL_FAILURE
            ended = HalError(status, f"the stateful burst ended when an execution failed ({error})")
            with self.lock:
                self._refusal = self._refusal or ended
                while call and self.queue and call not in later[-1:]:
                    later.append(self.queue.pop())
        if call:
            call.settle(error)
        for other in reversed(later):
            other.settle(ended)

    def close(self) -> list[Pending[Any]]:
        """Takes no more calls, and ends the stream after those that it returns."""
        with self.lock:
            self._refusal = invalid("the burst has been closed")
            self.closing = True
            unfinished = [*(self.stream.sent.copy().values() if self.stream else ()), *self.queue]
        if stream := self.stream:
            stream.wakeup.set()
        return unfinished

    async def _new_stream(self) -> BurstStream:
        async def configure(held: Handle) -> BurstStream:
            request = pb.ConfigureExecutionBurstRequest(prepared_model=held.handle, stateful=self.stateful)
            method = "IPreparedModel/configureExecutionBurst"
            reply = await held.session.call(method, request, pb.ConfigureExecutionBurstReply, creates=True)
            stream = BurstStream(self, held.session, reply.burst)
            if self.stateful:
                held.session.pins.add(stream)
            return stream

        return await self._model.use(configure, math.inf, resendable=True)

    async def _run(self) -> None:
        while True:
            try:
                stream = self.stream = self.stream or await self._new_stream()
                await stream.run()
                error = unavailable("the server ended the burst")
            except HalError as failure:
                error = failure.copy()
            except Exception as failure:  # or its calls would wait for ever
                error = HalError(ErrorStatus.GENERAL_FAILURE, f"the burst's stream failed: {failure!r}")
            self._recover(error)
            with self.lock:
                if not self.queue:
                    self._running = False
                    return

    def _recover(self, error: HalError) -> None:
        """Puts back in the queue whatever a new stream can carry, and fails the rest."""
        lost = is_loss(error) or isinstance(error, NotFoundError)  # the latter if its session had just ended
        with self.lock:
            stream, self.stream = self.stream, None
            unanswered, unsent = list(stream.sent.values()) if stream else [], list(self.queue)
            self.queue.clear()
            failed = []
            for call in (*unanswered, *unsent):
                movable = stream and lost and call.encoded.resendable and not self.stateful
                if movable and not (call.id and call.resent):
                    call.resent, call.id = call.resent or bool(call.id), 0
                    self.queue.append(call)
                else:
                    failed.append(call)
            if self.stateful and not self._refusal:
                self._refusal = HalError(
                    error.status, f"the stateful burst's state was lost: {error.message}"
                )
        if stream:
            stream.session.pins.discard(stream)
        for call in failed:
            call.settle(error)
