"""A caller's arguments, checked against the model and encoded as the bytes that will be sent."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnhal.client._channels.region import WORTH_SHARING
from nnhal.client._encoding.requests import EncodedRequest, encode_request
from nnhal.client._encoding.tensors import checked_array, raw_bytes
from nnhal.client._session.connection import Connection
from nnhal.client.storage import Buffer, ServerMemory
from nnhal.hal import (
    DataLocation,
    ExecutionConfig,
    Memory,
    ModelSignature,
    Request,
    RequestArgument,
    RequestMemoryPool,
    TensorInfo,
)
from nnhal.hal.errors import invalid, require
from nnhal.hal.tensor import Array, fits, known
from nnhal.hal.wire.framing import field_header, tensor_fields
from nnhal.hal.wire.short_form import flatten_shapes
from nnhal.protos.v1 import request_pb2
from nnhal.protos.v1.prepared_model_pb2 import ExecuteRequest

Argument: TypeAlias = Array | Buffer[Any] | ServerMemory[Any] | None

_MOST_LAYOUTS = 256
_ANY_SIZE = 2**32  # the capacity offered for an output of open shape; it costs nothing
_INPUTS = ExecuteRequest.INPUTS_FIELD_NUMBER


class _Layout(NamedTuple):
    headers: list[bytes]
    shapes: bytes
    nbytes: int


class ArgumentEncoder:
    """Checks and copies the arguments of one model's executions."""

    def __init__(
        self,
        connection: Connection,
        inputs: list[TensorInfo],
        outputs: list[TensorInfo],
        signatures: list[ModelSignature],
    ) -> None:
        self._connection = connection
        self.inputs = inputs
        self.outputs = outputs
        self.output_bytes = sum(info.nbytes or 0 for info in outputs)  # a guess, if their shapes are open
        namings = [*(signature.input_names for signature in signatures), [info.name for info in inputs]]
        self._positions = {name: position for names in namings for position, name in enumerate(names)}
        self._layouts: dict[object, _Layout] = {}  # for the dtypes and shapes that have passed the checks

    def encode(self, args: Sequence[Any], named: Mapping[str, object], head: bytes = b"") -> EncodedRequest:
        """Uses the short form if every input is an array.

        Given a `head`, the short form is a complete message, which need not be copied again to be sent.
        """
        try:
            layout = None if named else self._layouts.get(tuple([(a.dtype, a.shape) for a in args]))
        except (AttributeError, TypeError):
            layout = None
        if layout is None:
            args = self.arrange(args, named)
            if any(value is None or isinstance(value, Buffer | ServerMemory) for value in args):
                return self.encode_whole(args, None, ExecutionConfig())
            layout = self._layout_of(args)
        if (
            layout.nbytes + self.output_bytes >= WORTH_SHARING
            and (region := self._connection.latest.links.region)
            and (shared := region.capture(args, self.output_bytes))
        ):
            return EncodedRequest(b"", layout.shapes, shared=shared)
        start = head and head + layout.shapes
        pieces: list[Any] = [start]
        for header, array in zip(layout.headers, args):  # noqa: B905
            pieces += header, array
        try:
            return EncodedRequest(b"".join(pieces), layout.shapes, 0, True, None, bool(head))
        except TypeError:  # an array is not contiguous
            pieces = [start, *tensor_fields(_INPUTS, map(np.ascontiguousarray, args))]
            return EncodedRequest(b"".join(pieces), layout.shapes, 0, True, None, bool(head))

    def arrange(self, args: Sequence[object], named: Mapping[str, object]) -> list[Argument]:
        """One checked value for each input, in order."""
        if len(args) == 1 and isinstance(by_name := args[0], Mapping):
            args, named = [], {**by_name, **named}
        given = dict(enumerate(args))
        for name, value in named.items():
            if name not in self._positions:
                raise invalid(f"the model has no input called {name!r}; it takes {self._describe()}")
            require(self._positions[name] not in given, f"input {name!r} is given twice")
            given[self._positions[name]] = value
        if sorted(given) != list(range(len(self.inputs))):
            raise invalid(f"expected {len(self.inputs)} inputs ({self._describe()}), got {len(given)}")
        return [_checked(given[position], info) for position, info in enumerate(self.inputs)]

    def encode_whole(
        self,
        values: Sequence[Argument],
        outputs: Sequence[Buffer[Any] | None] | None,
        config: ExecutionConfig,
    ) -> EncodedRequest:
        """Makes a whole HAL Request of what `arrange` gave. Each argument gets a pool of its own."""
        outputs = [None] * len(self.outputs) if outputs is None else outputs
        require(
            len(outputs) == len(self.outputs), f"expected {len(self.outputs)} outputs, got {len(outputs)}"
        )
        request = Request()

        def place(
            pool: Memory | Buffer[Any], length: int = 0, shape: Sequence[int] | None = ()
        ) -> RequestArgument:
            if isinstance(pool, Memory):
                request.pools.append(RequestMemoryPool(pool=pool))
            else:
                require(pool._connection is self._connection, "the Buffer belongs to another device")
                request.pools.append(RequestMemoryPool(token=pool.token))
            location = DataLocation(pool_index=len(request.pools) - 1, length=length)
            return RequestArgument(location=location, dimensions=shape or ())

        for value in values:
            if value is None:
                request.inputs.append(RequestArgument(has_no_value=True))
            elif isinstance(value, Buffer):
                request.inputs.append(place(value))
            elif isinstance(value, ServerMemory):
                request.inputs.append(place(value.memory, value.size, known(value.info.shape)))
            else:
                request.inputs.append(place(Memory(data=raw_bytes(value)), value.nbytes, value.shape))
        for info, buffer in zip(self.outputs, outputs, strict=True):
            size = info.nbytes or _ANY_SIZE
            require(
                buffer is None or isinstance(buffer, Buffer), f"output {info.name!r} takes a Buffer or None"
            )
            request.outputs.append(
                place(buffer) if buffer else place(Memory(size=size), size, known(info.shape))
            )
        remote = [value for value in (*values, *outputs) if isinstance(value, Buffer | ServerMemory)]
        return encode_request(request, config)._replace(keep_alive=remote)

    def _layout_of(self, arrays: Sequence[Any]) -> _Layout:
        key = tuple((array.dtype, array.shape) for array in arrays)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            shapes = request_pb2.Shapes(
                ranks_and_extents=flatten_shapes(tuple(array.shape for array in arrays))
            )
            headers = [field_header(_INPUTS, array.nbytes) for array in arrays]
            layout = self._layouts[key] = _Layout(
                headers,
                ExecuteRequest(input_shapes=shapes).SerializeToString(),
                sum(array.nbytes for array in arrays),
            )
        return layout

    def _describe(self) -> str:
        return ", ".join(f"{info.name!r}: {info}" for info in self.inputs)


def _checked(value: object, info: TensorInfo) -> Argument:
    if isinstance(value, ServerMemory):
        same = value.info.dtype == info.dtype and fits(info.shape, value.info.shape)
        require(same, f"input {info.name!r} must be {info}, got server memory that holds {value.info}")
    if value is None or isinstance(value, Buffer | ServerMemory):
        return value
    return checked_array(value, info, f"input {info.name!r}")
