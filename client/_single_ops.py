"""`run_op`: models of one operation, prepared on first use and kept for the next."""

import math
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, Generic

import numpy as np

from nnhal.client._encoding.tensors import require_in_range
from nnhal.client._runtime.base import Coro
from nnhal.client._runtime.flavours import F
from nnhal.client._session.connection import Connection
from nnhal.client._session.sources import UploadedModel
from nnhal.client.model import PreparedModel
from nnhal.hal import PrepareModelConfig
from nnhal.hal.errors import require
from nnhal.hal.tensor import Array
from nnhal.hal.wire.model_file import digest

_MOST_MODELS = 64
_LARGEST_EXACT_FLOAT32 = 2**24


class SingleOps(Generic[F]):
    """Keeps each model under its call's types if they alone decide it, and otherwise under its hash.

    Only the first kind spares the next call from building the model again.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._models: dict[bytes, PreparedModel[F]] = {}  # the most recently used is last

    def run(self, name: str, inputs: Sequence[Any], attributes: Mapping[str, object]) -> Coro[list[Array]]:
        from nnhal.hal.graph.single_op import single_op_model  # loads every operator, which takes a while

        types = _types_of(inputs)
        key = _call_key(name, types, attributes)
        if key and (prepared := self._models.get(key)):
            return self._run(key, prepared, inputs)
        model, arrays = single_op_model(name, inputs, **attributes)
        _require_faithful(name, inputs, arrays)
        source = UploadedModel.of(model, PrepareModelConfig())
        # Whether an operand can be converted, and to what, depends on its values.
        if not key or _types_of(arrays) != types:
            key = digest(source.pieces)
        return self._prepare_and_run(key, source, [None if x is None else np.array(x) for x in arrays])

    async def _prepare_and_run(
        self, key: bytes, source: UploadedModel, inputs: Sequence[object]
    ) -> list[Array]:
        prepared = self._models.get(key) or await PreparedModel[F]._prepare(self._connection, source)
        return await self._run(key, prepared, inputs)

    def _run(self, key: bytes, prepared: PreparedModel[F], inputs: Sequence[object]) -> Coro[list[Array]]:
        self._models.pop(key, None)
        self._models[key] = prepared
        for stale in list(self._models)[:-_MOST_MODELS]:
            self._models.pop(stale, None)
        return prepared._run(prepared._encode(inputs, {}), math.inf, None)


def _require_faithful(name: str, given: Sequence[object], converted: Sequence[Array | None]) -> None:
    """Operands that fit no type of the operator become floats, which could change them unseen."""
    if len(given) != len(converted):  # a list of tensors was spread out
        given = [x for each in given for x in (each if isinstance(each, list | tuple) else [each])]
    pairs = [(np.asarray(x), after) for x, after in zip(given, converted, strict=False) if after is not None]
    to_floats = [(x, after) for x, after in pairs if after.dtype.kind == "f" and after.dtype != x.dtype]
    for x, after in to_floats:
        require_in_range(x, after, f"an operand of {name}")
    if to_floats and all(x.dtype.kind in "biu" for x, _ in pairs):
        largest = max(max(int(x.max(initial=0)), -int(x.min(initial=0))) for x, _ in pairs)
        require(
            largest <= _LARGEST_EXACT_FLOAT32,
            f"{name} has no type that holds the integer {largest} exactly: convert the operands first",
        )


def _types_of(operands: Sequence[object]) -> list[object] | None:
    """None unless all are tensors: the value of a scalar, such as SPLIT's count, can shape the model."""
    types: list[object] = [(x.dtype, x.shape) for x in operands if isinstance(x, np.ndarray) and x.ndim]
    return types if len(types) == len(operands) else None


def _call_key(name: str, types: list[object] | None, attributes: Mapping[str, object]) -> bytes | None:
    try:
        return None if types is None else pickle.dumps((name, types, attributes))
    except (TypeError, AttributeError, pickle.PicklingError):  # a memoryview, say
        return None
