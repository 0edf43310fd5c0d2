"""A worker: it runs the executions of one turn after another, on models that it was forked with."""

import contextlib
import logging
import math
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.tensor import Array
from nnhal.server.engine.messages import TURN_LIMIT_SECONDS, Order, Report, Result
from nnhal.server.engine.slots import COMPILING, ORDER, ORDER_STARTED, TURN_STARTED, Slots
from nnhal.server.kernels.contract import Instance, ModelInfo, Run

_ROOM_FOR_REPORT = 32 * 2**20


@dataclass
class Runnable:
    info: ModelInfo
    instance: Instance
    max_tensor_bytes: int


class Worker(Run):
    def __init__(self, slots: Slots, models: Mapping[int, Runnable | HalError]) -> None:
        self._slots = slots
        self._inputs = memoryview(slots.memory).toreadonly()
        self._models = models
        self._compile_seconds = 0.0

    def serve(self) -> None:
        until = 0.0
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                key, orders, window = self._slots.receive()
                followed_closely, model = time.monotonic() < until, self._models[key]
                self._slots.send(model if isinstance(model, HalError) else self._take_turn(model, orders))
                until = time.monotonic() + window
                if followed_closely:
                    self._slots.poll(until)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        progress, start = self._slots.progress, time.monotonic()
        progress[COMPILING] = True
        try:
            yield
        finally:
            seconds = time.monotonic() - start
            self._compile_seconds += seconds
            progress[ORDER_STARTED] += seconds
            progress[COMPILING] = False

    def _take_turn(self, model: Runnable, orders: Sequence[Order]) -> Report:
        progress, spent, self._compile_seconds = self._slots.progress, time.process_time(), 0.0
        results: list[Result | HalError] = []
        progress[ORDER_STARTED] = progress[TURN_STARTED] = start = time.monotonic()
        for index, order in enumerate(orders):
            # In this order, so that a front that sees the turn overdue knows the last order that may run.
            progress[ORDER] = index
            progress[ORDER_STARTED] = now = time.monotonic()
            if index and now - start > TURN_LIMIT_SECONDS:
                break
            try:
                results.append(self._execute(model, order))
            except Exception as error:
                results.append(as_hal_error(error, "the execution"))
        progress[ORDER_STARTED] = math.inf  # no order is overdue, however late the front reads the report
        return results, time.process_time() - spent, self._compile_seconds

    def _execute(self, model: Runnable, order: Order) -> Result:
        shapes, offsets, self.deadline, self.loop_timeout, state = order
        inputs: list[Array | None] = []
        for info, shape, offset in zip(model.info.inputs, shapes, offsets):  # noqa: B905
            if shape is None:
                inputs.append(None)
            elif info.dtype.kind == "b":  # any byte but zero is true
                inputs.append(np.ndarray(shape, np.uint8, self._inputs, offset).astype(bool))
            else:
                inputs.append(np.ndarray(shape, info.dtype, self._inputs, offset))
        self.state = None if state is None else _unpack_state(state, model.info)

        outputs = model.instance(inputs, self)

        memory = self._slots.memory
        output_shapes, bounds = [], [end := memory.tell()]
        for array in outputs:
            if array.nbytes > model.max_tensor_bytes or end + array.nbytes > len(memory) - _ROOM_FOR_REPORT:
                raise _too_large(array, model.max_tensor_bytes)
            output_shapes.append(array.shape)
            bounds.append(end := end + memory.write(array))  # type: ignore[arg-type]
        state = None if self.state is None else _pack_state(self.state)
        return self._slots.progress[ORDER_STARTED], time.monotonic(), output_shapes, bounds, state


def as_hal_error(error: Exception, activity: str) -> HalError:
    if isinstance(error, HalError):
        return error.copy()
    if isinstance(error, MemoryError):
        return HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, f"{activity} ran out of memory")
    logging.getLogger("nnhal").exception("%s failed", activity)
    return HalError(ErrorStatus.GENERAL_FAILURE, f"{activity} failed: {error!r}")


def _too_large(array: Array, limit: int) -> HalError:
    cause = f"the limit of {limit:,} (--max-tensor-mb)" if array.nbytes > limit else "--memory-mb"
    message = f"an output of {array.nbytes:,} bytes is over {cause}"
    return HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)


def _pack_state(arrays: Sequence[Array]) -> bytes:
    return pickle.dumps([(array.shape, array.tobytes()) for array in arrays])


def _unpack_state(state: bytes, info: ModelInfo) -> list[Array]:
    if not state:
        return []
    pairs = zip(pickle.loads(state), info.state_dtypes, strict=True)
    return [np.ndarray(shape, dtype, data) for (shape, data), dtype in pairs]
