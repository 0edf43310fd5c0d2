"""The inputs that a load test sends, in turn."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nnhal.client._encoding.tensors import checked_array
from nnhal.client.load.plan import Workload
from nnhal.hal import TensorInfo
from nnhal.hal.errors import invalid, require
from nnhal.hal.tensor import Array, DType, fits, known

# Several, so that neither a cache nor a branch predictor flatters the server.
_RANDOM_SAMPLES = 16
_RANDOM_BYTES = 16 * 2**20
_LARGEST_SAMPLE = 2**31


def samples_for(workload: Workload, infos: Sequence[TensorInfo]) -> list[list[Array]]:
    if workload.read_inputs:
        return [list(workload.read_inputs(infos))]
    if workload.inputs:
        require(
            len(workload.inputs) == len(infos), f"expected {len(infos)} inputs, got {len(workload.inputs)}"
        )
        pairs = zip(workload.inputs, infos, strict=True)
        return [[checked_array(given, info, f"input {info.name!r}") for given, info in pairs]]
    names = [info.name for info in infos]
    for name in workload.shapes.keys() - {"", *names}:
        raise invalid(f"the model has no input called {name!r}; it has {', '.join(map(repr, names))}")
    tensors = [(_shape_of(info, workload.shapes), info.dtype) for info in infos]
    nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
    require(
        nbytes < _LARGEST_SAMPLE, f"the inputs would have {nbytes:,} bytes, and a request holds under 2 GiB"
    )
    count = min(_RANDOM_SAMPLES, _RANDOM_BYTES // (nbytes + 1) + 1)
    rng = np.random.default_rng(0)
    return [[_random(rng, shape, dtype) for shape, dtype in tensors] for _ in range(count)]


def _shape_of(info: TensorInfo, given: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    fixed = known(info.shape)
    if (shape := given.get(info.name, given.get("") if fixed is None else None)) is not None:
        require(
            fits(info.shape, shape), f"input {info.name!r} is {info}, so it cannot have shape {list(shape)}"
        )
        return shape
    if fixed is not None:
        return fixed
    if info.shape and len(info.shape) > 1 and (rest := known(info.shape[1:])):
        return (1, *rest)  # only the batch is open
    raise invalid(f"input {info.name!r} is {info}: give its shape (--shape) or its data (--input)")


def _random(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind in "iub":  # most likely indices or masks, for which 0 and 1 are valid
        return rng.integers(0, 2, shape, dtype)
    return rng.random(shape, np.float32).astype(dtype, copy=False)
