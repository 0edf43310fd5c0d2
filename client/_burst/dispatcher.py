"""Takes a burst's calls, and keeps a stream open to carry them."""

import math
import threading
import time
from collections.abc import Sequence

from nnhal.client._burst.call import BurstCall
from nnhal.client._burst.queue import CallQueue
from nnhal.client._burst.stream import BurstStream
from nnhal.client._burst.timer import DeadlineTimer
from nnhal.client._runtime import fork
from nnhal.client._runtime.errors import CallDroppedError, is_connection_loss, object_lost, unavailable
from nnhal.client._session.executions import execute_on
from nnhal.client._session.model_handle import ModelHandle
from nnhal.client._session.objects import Handle
from nnhal.hal import ErrorStatus, HalError, TensorInfo
from nnhal.hal.errors import NotFoundError, invalid
from nnhal.protos.v1 import prepared_model_pb2 as pb


class Dispatcher:
    def __init__(
        self, model: ModelHandle, outputs: Sequence[TensorInfo], *, stateful: bool, measure_timing: bool
    ) -> None:
        self.runtime = model.runtime
        self.measure_timing = measure_timing
        self.queue = CallQueue(stateful=stateful)
        self.stream: BurstStream | None = None
        self.network_seconds = 0.0  # a round trip that runs nothing, as opening the stream measured it
        self._model = model
        self._outputs = outputs
        self._timer: DeadlineTimer | None = None  # there is one for as long as `_run` runs
        fork.register(self)

    async def open(self) -> None:
        self.stream = await self._new_stream()
        with self.queue.lock:
            self._start()

    def submit(self, call: BurstCall) -> None:
        queue = self.queue
        if call.deadline < math.inf and (stream := self.stream) and not (queue.stateful or queue.refusal):
            ahead = len(queue.unsent) + len(stream.sent)
            if not queue.shedder.admits(call, ahead):
                message = f"the deadline cannot be met behind the burst's {ahead} unanswered calls"
                call.settle(HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, message))
                return
        with queue.lock:
            if queue.refusal:
                raise queue.refusal.copy()
            if self._timer is None:
                self._start()
            queue.unsent.append(call)
        if stream := self.stream:
            stream.wakeup.set()

    async def run_here(self, call: BurstCall) -> None:
        """For a thread that would only wait. If the burst is idle, it spares two hops between threads."""
        queue, stream = self.queue, self.stream
        with queue.lock:  # without it, a call on its way from `unsent` to `sent` is in neither
            busy = bool(queue.unsent or (stream and stream.sent))
        if busy or not stream or queue.refusal or call.request.shapes is None:
            return self.submit(call)
        if not stream.session.usable or not (link := await stream.session.links.acquire(call.deadline)):
            return self.submit(call)
        try:
            outputs, _ = await execute_on(link, stream.handle, call.request, self._outputs, call.deadline)
        except HalError as error:
            if not queue.stateful and (
                is_connection_loss(error) or isinstance(error, CallDroppedError | NotFoundError)
            ):
                call.resent = True
                return self.submit(call)
            return queue.fail(call, error.copy())
        except BaseException:
            queue.fail(call, HalError(ErrorStatus.GENERAL_FAILURE, "the execution was cancelled"))
            raise
        return call.settle(outputs)

    def enforce_deadline(self, call: BurstCall) -> None:
        """For a submitted call that may have no waiter to do so."""
        if (timer := self._timer) and call.deadline < timer.due:
            timer.advance_to(call.deadline)

    def withdraw(self, call: BurstCall, error: HalError) -> None:
        """Ends a call from this side. It stays unsent, or the server is told."""
        if not call.done:
            self.queue.fail(call, error)
            if (stream := self.stream) and stream.sent.get(call.id) is call:
                stream.cancels.append(call.id)
                stream.wakeup.set()
            else:
                self.queue.drop_finished()

    def close(self) -> list[BurstCall]:
        """Takes no more calls, and ends the stream after those that it returns."""
        with self.queue.lock:
            self.queue.refusal = invalid("the burst has been closed")
            self.queue.closing = True
        if stream := self.stream:
            stream.wakeup.set()
        return self._unanswered()

    def after_fork(self) -> None:
        queue = self.queue
        queue.lock = threading.Lock()
        error = object_lost("the burst's calls and state belong to the process that this one was forked from")
        for call in self._unanswered():
            fork.note_busy_grpc()
            call._abandon(error)
        queue.unsent.clear()
        self.stream = self._timer = None
        if queue.stateful:
            queue.refusal = queue.refusal or error

    def _unanswered(self) -> list[BurstCall]:
        with self.queue.lock:
            return [*(self.stream.sent.copy().values() if self.stream else ()), *self.queue.unsent]

    def _start(self) -> None:
        timer = DeadlineTimer(self.runtime, self._unanswered)
        self.runtime.spawn(self._run(timer))
        self._timer = timer

    async def _run(self, timer: DeadlineTimer) -> None:
        """Opens one stream after another, for as long as there are calls to carry."""
        try:
            while True:
                self._recover(await self._carry_calls())
                with self.queue.lock:
                    if not self.queue.unsent:
                        self._timer = None
                        return
        except BaseException:  # the event loop is ending
            self._recover(object_lost("the event loop that ran the burst has ended"))
            self._timer = None
            raise
        finally:
            timer.stop()

    async def _carry_calls(self) -> HalError:
        """Runs one stream to its end, and says why it ended."""
        try:
            self.stream = self.stream or await self._new_stream()
            await self.stream.run()
        except HalError as error:
            return error.copy()
        except Exception as error:  # a bug, which must not leave calls waiting for ever
            return HalError(ErrorStatus.GENERAL_FAILURE, f"the burst's stream failed: {error!r}")
        return unavailable("the server ended the burst")

    async def _new_stream(self) -> BurstStream:
        stateful = self.queue.stateful

        async def configure(model: Handle) -> BurstStream:
            request = pb.ConfigureExecutionBurstRequest(prepared_model=model.name, stateful=stateful)
            method, started = "IPreparedModel/configureExecutionBurst", time.monotonic()
            reply = await model.session.call(method, request, pb.ConfigureExecutionBurstReply, creates=True)
            self.network_seconds = time.monotonic() - started
            stream = BurstStream(
                self.queue, Handle(model.session, reply.burst), self._outputs, self.measure_timing
            )
            if stateful:
                model.session.pins.add(stream)
            return stream

        return await self._model.use(configure, math.inf, resendable=True)

    def _recover(self, error: HalError) -> None:
        """Puts back in the queue whatever a new stream can carry, and fails the rest."""
        queue = self.queue
        # The burst is not found if its session ended as the stream was opened.
        recoverable = is_connection_loss(error) or isinstance(error, CallDroppedError | NotFoundError)
        failed = []
        with queue.lock:
            stream, self.stream = self.stream, None
            calls = [*(stream.sent.values() if stream else ()), *queue.unsent]
            queue.unsent.clear()
            can_resend = stream and recoverable and not queue.stateful
            for call in calls:
                if can_resend and call.request.resendable and not (call.id and call.resent):
                    call.resent, call.id = call.resent or bool(call.id), 0
                    queue.unsent.append(call)
                else:
                    failed.append(call)
            if queue.stateful and not queue.refusal:
                queue.refusal = object_lost(f"the stateful burst's state was lost: {error.message}")
        if stream:
            stream.session.pins.discard(stream)
        for call in failed:
            call.settle(error)
