"""The HAL's ways to run a request. Each yields the result of every run that it makes."""

from collections.abc import Callable, Generator
from typing import TypeAlias

from nnhal.client import Blocking, Fence, PreparedModel
from nnhal.client.conformance.comparison import expect
from nnhal.hal import ErrorStatus, ExecutionConfig, ExecutionResult, Request, Timing

Results: TypeAlias = Generator[ExecutionResult, None, None]
Executor: TypeAlias = Callable[[PreparedModel[Blocking], Request, ExecutionConfig], Results]

# Timed runs go through the WithConfig methods and the others through the plain ones, to cover both.


def synchronous(model: PreparedModel[Blocking], request: Request, config: ExecutionConfig) -> Results:
    if config.measure_timing:
        yield model.execute_synchronously_with_config(request, config)
    else:
        yield model.execute_synchronously(request, False, -1, config.loop_timeout_duration_ns)


def burst(model: PreparedModel[Blocking], request: Request, config: ExecutionConfig) -> Results:
    identifiers = [index if entry.pool else -1 for index, entry in enumerate(request.pools)]
    with model.configure_execution_burst() as stream:
        if config.measure_timing:
            yield stream.execute_synchronously_with_config(request, identifiers, config)
        else:
            yield stream.execute_synchronously(
                request, identifiers, False, -1, config.loop_timeout_duration_ns
            )
        for identifier in identifiers:
            if identifier >= 0:
                stream.release_memory_resource(identifier)


def fenced(model: PreparedModel[Blocking], request: Request, config: ExecutionConfig) -> Results:
    """The first run's fence gates a second."""

    def launch(*wait_for: Fence[Blocking]) -> Fence[Blocking]:
        if config.measure_timing:
            return model.execute_fenced_with_config(request, wait_for, config)
        return model.execute_fenced(request, wait_for, False, -1, config.loop_timeout_duration_ns)

    with launch() as first:
        yield _finish(first, config)
        with launch(first) as second:
            yield second.wait_on_host()


def reusable(model: PreparedModel[Blocking], request: Request, config: ExecutionConfig) -> Results:
    with model.create_reusable_execution(request, config) as execution:
        for _ in range(2):
            yield execution.execute_synchronously()


def reusable_fenced(model: PreparedModel[Blocking], request: Request, config: ExecutionConfig) -> Results:
    with model.create_reusable_execution(request, config) as execution:
        for _ in range(2):
            with execution.execute_fenced() as fence:
                yield _finish(fence, config)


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
