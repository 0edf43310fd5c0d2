"""Whatever is declared stackable gives each request what it gets alone."""

import collections
import math

import numpy as np
import pytest

from nnhal.hal import HalError
from tests.programs import compiled
from tests.server.kernels.batching.oracle import Stacking, runner, try_stacking
from tests.server.kernels.batching.random_graphs import HalGraph, LiteRtGraph, OnnxGraph

TRIES = 8


def grow(kind, seed):
    """Each graph is the last one and a step that runs on four rows. It is yielded with its inputs."""
    rng = np.random.default_rng(seed)
    shape = (4, *rng.choice([1, 2, 3, 4, 4], rng.integers(4)).tolist())
    declared = [[None, *[None if rng.random() < 0.2 else n for n in shape[1:]]] for _ in range(2)]
    inputs = [rng.normal(size=shape).astype(np.float32) for _ in declared]
    steps, shapes = [], [shape, shape]
    for number in range(TRIES):
        attempt = [*steps, (str(rng.choice(kind.steps())), [seed, number])]
        try:
            graph = kind(rng, declared, [])
            for known, (name, step_seed) in enumerate(attempt, 2):
                graph.rng, graph.shapes = np.random.default_rng(step_seed), shapes[:known]
                graph.step(name)
            program = compiled(graph.model())
        except HalError:
            continue
        outputs = runner(program)(inputs)
        if outputs and 0 < outputs[0].ndim < 6 and 0 < math.prod(outputs[0].shape) < 2000:
            yield program, inputs, attempt
            if not program.batching_obstacle or "first axis" in program.batching_obstacle:
                steps, shapes = attempt, [*shapes, outputs[0].shape]


def check(kind, seeds):
    tally = collections.Counter()
    for seed in seeds:
        for program, inputs, steps in grow(kind, seed):
            verdict = try_stacking(program, inputs)
            assert program.batching_obstacle or verdict is Stacking.RIGHT, (verdict, steps)
            tally[verdict, bool(program.batching_obstacle)] += 1
    print(tally)
    # The graphs must put both sides to the test, and refusing everything must not pass.
    assert tally[Stacking.WRONG, True] > len(seeds) / 10
    assert tally[Stacking.RIGHT, False] > 2 * tally[Stacking.RIGHT, True]


@pytest.mark.parametrize(("kind", "count"), [(OnnxGraph, 60), (HalGraph, 30), (LiteRtGraph, 20)])
def test_what_may_be_stacked_gives_the_results_of_single_runs(kind, count):
    check(kind, range(count))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", [OnnxGraph, HalGraph, LiteRtGraph])
def test_many_more_graphs(kind):
    check(kind, range(100, 1100))
