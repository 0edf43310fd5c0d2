"""LiteRT's random operators, which are kept out of a process until it runs them.

The first one that a process loads seeds a generator for all later ones, and nothing seeds it again. If that
happened before a fork, every copy would draw the same numbers.
"""

import contextlib
import functools
from collections.abc import Callable

from nnhal.hal.errors import require
from nnhal.hal.graph.ir import NotKnownYet
from nnhal.hal.tensor import fits, format_shape
from nnhal.hal.tflite.calls import Call
from nnhal.server.kernels.contract import Instance
from nnhal.server.kernels.litert.guards import builtins_named
from nnhal.server.kernels.litert.sizes import result_factors

RANDOM = builtins_named("RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL")


def infer_random(call: Call) -> None:
    """The shape rule that a trial would otherwise supply."""
    with contextlib.suppress(NotKnownYet):
        [output], shape = call.outputs, tuple(result_factors(call))
        require(fits(shape, output.shape), f"a result is declared {output.info}, not {format_shape(shape)}")
        output.shape = shape


def on_first_run(load: Callable[[], Instance]) -> Instance:
    loaded = functools.cache(load)
    return lambda inputs, run: loaded()(inputs, run)
