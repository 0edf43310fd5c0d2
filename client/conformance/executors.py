"""The HAL's ways to run a request."""

import functools
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import TypeAlias

from nnhal.client import Blocking, Fence, PreparedModel
from nnhal.client.conformance.comparison import expect
from nnhal.hal import ErrorStatus, ExecutionConfig, ExecutionResult, Request, Timing

Results: TypeAlias = Generator[ExecutionResult, None, None]
Way: TypeAlias = Callable[["Executor", Request, ExecutionConfig], Results]


class Executor:
    """Each way yields the result of every run. Timed runs use the WithConfig methods, others the plain."""

    def __init__(self, model: PreparedModel[Blocking], owner: ExitStack) -> None:
        self._model = model
        self._burst = functools.cache(lambda: owner.enter_context(model.configure_execution_burst()))

    def synchronous(self, request: Request, config: ExecutionConfig) -> Results:
        if config.measure_timing:
            yield self._model.execute_synchronously_with_config(request, config)
        else:
            yield self._model.execute_synchronously(request, False, -1, config.loop_timeout_duration_ns)

    def burst(self, request: Request, config: ExecutionConfig) -> Results:
        slots = [index if entry.pool else -1 for index, entry in enumerate(request.pools)]
        if config.measure_timing:
            yield self._burst().execute_synchronously_with_config(request, slots, config)
        else:
            yield self._burst().execute_synchronously(
                request, slots, False, -1, config.loop_timeout_duration_ns
            )
        for slot in slots:
            if slot >= 0:
                self._burst().release_memory_resource(slot)

    def fenced(self, request: Request, config: ExecutionConfig) -> Results:
        with self._launch(request, config) as fence:
            yield _finish(fence, config)

    def fenced_twice(self, request: Request, config: ExecutionConfig) -> Results:
        with self._launch(request, config) as first, self._launch(request, config, first) as second:
            yield _finish(first, config)
            yield second.wait_on_host()

    def reusable(self, request: Request, config: ExecutionConfig) -> Results:
        with self._model.create_reusable_execution(request, config) as execution:
            for _ in range(2):
                yield execution.execute_synchronously()

    def reusable_fenced(self, request: Request, config: ExecutionConfig) -> Results:
        with self._model.create_reusable_execution(request, config) as execution:
            for _ in range(2):
                with execution.execute_fenced() as fence:
                    yield fence.wait_on_host()

    def _launch(
        self, request: Request, config: ExecutionConfig, *wait_for: Fence[Blocking]
    ) -> Fence[Blocking]:
        if config.measure_timing:
            return self._model.execute_fenced_with_config(request, wait_for, config)
        return self._model.execute_fenced(request, wait_for, False, -1, config.loop_timeout_duration_ns)


def check_timing(timing: Timing, *, measured: bool) -> None:
    on_device, in_driver = timing.time_on_device_ns, timing.time_in_driver_ns
    if measured:
        expect(in_driver == -1 or on_device <= in_driver, f"the device outlasted the driver: {timing}")
    else:
        expect(timing == Timing(), f"expected no timing, got {timing}")


def _finish(fence: Fence[Blocking], config: ExecutionConfig) -> ExecutionResult:
    result, info = fence.wait_on_host(), fence.get_execution_info()
    expect(info.status == ErrorStatus.NONE, f"the fence was signalled, yet the status is {info.status!r}")
    for timing in (info.timing_launched, info.timing_fenced):
        check_timing(timing, measured=config.measure_timing)
    return result
