"""Runs cases against a server, through the public client alone."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from nnhal.client import Blocking, Device
from nnhal.client.conformance.cases import Case
from nnhal.client.conformance.comparison import Mismatch, check_failure
from nnhal.client.conformance.modes import MODES, Trial
from nnhal.hal import HalError, Partition, PrepareModelConfig

_OVERLAPPING_CASES = 6  # enough to keep the client, the server and its compiler all busy


@dataclass(frozen=True)
class Outcome:
    case: Case
    partitions: Sequence[Partition]
    failure: str | None


def select_cases(
    cases: Iterable[Case], pattern: str | re.Pattern[str] = "", fraction: float = 1.0, seed: int = 0
) -> list[Case]:
    """A seeded sample of the cases in whose name, or one of whose operations, the pattern is found."""
    search = re.compile(pattern).search
    matching = [case for case in cases if search(case.name) or any(map(search, case.operations))]
    chosen = random.Random(seed).sample(range(len(matching)), math.ceil(fraction * len(matching)))
    return [matching[index] for index in sorted(chosen)]


def run_cases(
    device: Device[Blocking],
    cases: Iterable[Case],
    modes: Sequence[str] = ("run",),
    *,
    reference_kernels: bool = False,
) -> Iterator[Outcome]:
    """Each case's outcome, in order. A case passes if it does so in every one of `modes` that applies."""
    config = PrepareModelConfig(reference_kernels=reference_kernels)
    with ThreadPoolExecutor(_OVERLAPPING_CASES) as threads:
        yield from threads.map(lambda case: _run_case(device, case, modes, config), cases)


def tally(outcomes: Iterable[Outcome]) -> dict[str, Counter[str]]:
    """For each operation, how many of its cases "passed", "failed", and ran it on each engine."""
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        for operation in outcome.case.operations:
            rows[operation]["failed" if outcome.failure else "passed"] += 1
            rows[operation].update(
                {each.engine for each in outcome.partitions if operation in each.operators}
            )
    return dict(sorted(rows.items()))


def _run_case(
    device: Device[Blocking], case: Case, modes: Sequence[str], config: PrepareModelConfig
) -> Outcome:
    stage = "preparation"
    partitions: Sequence[Partition] = ()
    try:
        with ExitStack() as owner:
            try:
                trial = Trial(device, case, config, owner)
            except HalError as error:
                check_failure(case, error)
            else:
                partitions = trial.model.partitions
                for stage in modes:
                    MODES[stage](trial)
    except (Mismatch, HalError) as error:
        device.get_type()  # If the server has gone for good, this ends the whole run.
        return Outcome(case, partitions, f"{stage}: {error}")
    return Outcome(case, partitions, None)
