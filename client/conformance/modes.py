"""The modes in which a device is put through a case. Each raises Mismatch or HalError if the device fails."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from nnhal.client import Blocking, Device, PreparedModel
from nnhal.client.conformance import variants
from nnhal.client.conformance.cases import Case
from nnhal.client.conformance.comparison import Mismatch, check_failure, check_outputs, expect
from nnhal.client.conformance.executors import Executor, Way, check_timing
from nnhal.client.conformance.requests import BufferArguments, InlineArguments, ServerArguments
from nnhal.hal import ErrorStatus, ExecutionConfig, ExecutionResult, HalError, PrepareModelConfig

_ENDLESS_LOOP_TIMEOUT = 0.001
_CALLS: tuple[Way, ...] = (Executor.synchronous, Executor.burst, Executor.fenced)
_CALLS_AND_REUSABLE = (*_CALLS, Executor.reusable)
_FENCED = (Executor.fenced, Executor.fenced_twice, Executor.reusable_fenced)


class Trial:
    """One case, prepared on a device for as long as `owner` is open."""

    def __init__(
        self, device: Device[Blocking], case: Case, config: PrepareModelConfig, owner: ExitStack
    ) -> None:
        self.device, self.case, self.config, self.owner = device, case, config, owner
        self.model: PreparedModel[Blocking] = owner.enter_context(
            device.prepare_model_with_config(case.model, config)
        )
        self._executor = Executor(self.model, owner)
        self._derive = functools.cache(self._prepare_variant)

    def run(self) -> None:
        loop_timeout = _ENDLESS_LOOP_TIMEOUT if self.case.loops_forever else None
        try:
            outputs = self.model.run(*self.case.inputs, loop_timeout=loop_timeout)
        except HalError as error:
            check_failure(self.case, error)
        else:
            check_outputs(self.case, outputs)

    def supported(self) -> None:
        refusals = self.device.get_refusals(self.case.model)
        expect(not refusals, f"prepared, yet reported as unsupported: {refusals}")

    def timed_and_not(self, *ways: Way) -> None:
        for timed in (False, True):
            self._execute(InlineArguments(self.case), ways, timed=timed)

    def fenced(self) -> None:
        # A fence that has already failed may not gate another run.
        self.timed_and_not(Executor.fenced if self.case.expect_failure else Executor.fenced_twice)

    def open_shapes(self) -> None:
        if trial := self._derive(variants.with_open_outputs):
            trial._execute(InlineArguments(trial.case), _CALLS_AND_REUSABLE, timed=True)

    def short_output(self) -> None:
        if (trial := self._derive(variants.with_open_outputs)) and self.case.expected[0].nbytes > 1:
            arguments = InlineArguments(trial.case)
            first = arguments.request.outputs[0]
            at = first.location
            first.location = replace(at, length=at.length - 1, padding=at.padding + 1)
            trial._execute(arguments, _CALLS_AND_REUSABLE, timed=True, check=self._check_short)

    def server_memory(self) -> None:
        self._execute(ServerArguments(self.case, self.device, self.owner), _CALLS_AND_REUSABLE)

    def device_buffers(self) -> None:
        if not self.case.expect_failure:
            self._execute(
                BufferArguments(self.case, self.device, self.model, self.owner), _CALLS_AND_REUSABLE
            )

    def coupling(self) -> None:
        if trial := self._derive(variants.signed_twin):
            trial._execute(InlineArguments(trial.case), _CALLS)

    def constant_inputs(self) -> None:
        """With every input constant most operations are folded, so an engine meets only the mixtures."""
        mixtures = (slice(1), slice(1, None)) if len(self.case.inputs) > 1 else ()
        for chosen in (slice(None), *mixtures):
            if trial := self._derive(functools.partial(variants.with_constant_inputs, chosen=chosen)):
                check_outputs(self.case, trial.model.run(*trial.case.inputs))

    def _prepare_variant(self, variant: Callable[[Case], Case | None]) -> "Trial | None":
        case = None if self.case.expect_failure else variant(self.case)
        return Trial(self.device, case, self.config, self.owner) if case else None

    def _execute(
        self,
        arguments: InlineArguments,
        ways: tuple[Way, ...],
        *,
        timed: bool = False,
        check: Callable[[ExecutionResult], None] | None = None,
    ) -> None:
        loop_timeout = int(_ENDLESS_LOOP_TIMEOUT * 1e9) if self.case.loops_forever else -1
        config = ExecutionConfig(measure_timing=timed, loop_timeout_duration_ns=loop_timeout)
        for way in ways:
            with self._judging(way), closing(way(self._executor, arguments.request, config)) as results:
                for result in results:
                    check_timing(result.timing, measured=timed and result.output_sufficient_size)
                    if check:
                        check(result)
                    else:
                        check_outputs(self.case, arguments.take_outputs(result))

    @contextmanager
    def _judging(self, way: Way) -> Iterator[None]:
        """Lets through only the errors that are due."""
        main = self.case.model.main
        is_open = any(0 in main.operands[index].dimensions for index in main.output_indexes)
        must_refuse = is_open and way in _FENCED
        try:
            try:
                yield
            except HalError as error:
                if not (must_refuse and error.status == ErrorStatus.INVALID_ARGUMENT):
                    check_failure(self.case, error)
            else:
                expect(not must_refuse, "expected INVALID_ARGUMENT for an output of open shape")
        except Mismatch as mismatch:
            raise Mismatch(f"{way.__name__} call: {mismatch}") from mismatch

    def _check_short(self, result: ExecutionResult) -> None:
        """Only the first output is short, and each extent reported is right or 0."""
        shapes, expected = result.output_shapes, self.case.expected
        flags = [result.output_sufficient_size, *(shape.is_sufficient for shape in shapes)]
        expect(
            flags == [False, False] + [True] * (len(expected) - 1), f"expected a short output 0, got {result}"
        )
        for shape, array in zip(shapes, expected, strict=True):
            extents = [given or right for given, right in zip(shape.dimensions, array.shape, strict=False)]
            agrees = len(shape.dimensions) == array.ndim and tuple(extents) == array.shape
            expect(agrees, f"expected shape {list(array.shape)}, got {shape}")


MODES: dict[str, Callable[[Trial], None]] = {
    "run": Trial.run,
    "supported": Trial.supported,
    "synchronous": lambda trial: trial.timed_and_not(Executor.synchronous),
    "burst": lambda trial: trial.timed_and_not(Executor.burst),
    "fenced": Trial.fenced,
    "reusable": lambda trial: trial.timed_and_not(Executor.reusable, Executor.reusable_fenced),
    "open-shapes": Trial.open_shapes,
    "short-output": Trial.short_output,
    "server-memory": Trial.server_memory,
    "device-buffers": Trial.device_buffers,
    "coupling": Trial.coupling,
    "constant-inputs": Trial.constant_inputs,
}
