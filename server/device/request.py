"""A Request checked against its model: where each input comes from and where each output goes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

from nnhal.hal import (
    DataLocation,
    ErrorStatus,
    ExecutionResult,
    HalError,
    OutputShape,
    Request,
    RequestArgument,
    TensorInfo,
)
from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Shape, fits, format_shape, known, merge
from nnhal.server.device.buffer import Buffer, Contents, Ports, Role, shape_from
from nnhal.server.device.memory import ServerMemory
from nnhal.server.device.scheduling.job import Job
from nnhal.server.engine.messages import Shapes

# Inline contents, a bare capacity, server memory or a device buffer.
RequestPool: TypeAlias = Bytes | int | ServerMemory | Buffer

_NOWHERE = DataLocation()
_POOL_BYTES = 64  # what even an empty one takes


@dataclasses.dataclass(slots=True)
class _Argument:
    direction: str
    info: TensorInfo
    shape: Shape | None
    location: DataLocation | None  # None if it is omitted

    def __str__(self) -> str:
        return f"{self.direction} {self.info.name!r}"


class BoundRequest:
    def __init__(self, model: Ports, request: Request, pools: list[RequestPool]) -> None:
        self.pools = pools
        self._inputs = self._bind_all(model, "input", model.inputs, request.inputs)
        self._outputs = self._bind_all(model, "output", model.outputs, request.outputs)
        self._check_overlap()

    @property
    def held_bytes(self) -> int:
        """Its inline pools, and the copies that it takes of server memory."""
        copied = [each.location for each in self._inputs if isinstance(self._pool_of(each), ServerMemory)]
        inline = sum(len(pool) for pool in self.pools if isinstance(pool, Bytes))
        return (
            _POOL_BYTES * len(self.pools) + inline + sum(location.length for location in copied if location)
        )

    def require_known_outputs(self) -> None:
        for output in self._outputs:
            if output.location and known(output.shape) is None:
                raise invalid(
                    f"{output}: a fenced execution needs its shape, got {format_shape(output.shape)}"
                )

    def read_inputs(self) -> tuple[Shapes, list[Bytes]]:
        """What the pools hold now; later writes to them do not reach it."""
        inputs = [self._read(argument) for argument in self._inputs]
        return tuple([each.shape if each else None for each in inputs]), [
            each.data if each else b"" for each in inputs
        ]

    def deliver(self, job: Job) -> ExecutionResult | HalError:
        """Puts a finished job's outputs in their places. A failure uninitialises its output buffers."""
        try:
            outcome = job.error or self._write_outputs(job)
        except HalError as error:
            outcome = error.copy()
        if isinstance(outcome, HalError) or not outcome.output_sufficient_size:
            self.invalidate_outputs()
        return outcome

    def invalidate_outputs(self) -> None:
        for output in self._outputs:
            if isinstance(buffer := self._pool_of(output), Buffer):
                buffer.contents = None

    def _bind_all(
        self,
        model: Ports,
        direction: str,
        infos: Sequence[TensorInfo],
        given: list[RequestArgument],
    ) -> list[_Argument]:
        if len(given) != len(infos):
            raise invalid(f"expected {len(infos)} {direction}s, got {len(given)}")
        arguments = [_Argument(direction, info, info.shape, None) for info in infos]
        for position, argument in enumerate(arguments):
            try:
                self._bind(argument, given[position], Role(model.serial, direction, position))
            except HalError as error:
                raise invalid(f"{argument}: {error.message}") from error
        return arguments

    def _bind(self, argument: _Argument, given: RequestArgument, role: Role) -> None:
        location = given.location
        if given.has_no_value:
            if location != _NOWHERE or given.dimensions:
                raise invalid("it is omitted, yet has a location or dimensions")
            return
        if not 0 <= location.pool_index < len(self.pools):
            raise invalid(f"there is no pool {location.pool_index} among {len(self.pools)}")
        pool, shape = self.pools[location.pool_index], shape_from(given.dimensions)
        if isinstance(pool, Buffer):
            if location.offset or location.length or location.padding:
                raise invalid("a device buffer takes no offset, length or padding")
            if role not in pool.roles:
                raise invalid(f"buffer {pool.token} was not allocated for this role")
            shape = merge(pool.info.shape, shape)
        elif role.direction == "input" and not location.length and shape:
            shape = tuple(given.dimensions)  # an empty tensor
        argument.location, argument.shape = location, merge(argument.shape, shape)
        if not isinstance(pool, Buffer):
            _check_range(argument, location, pool)

    def _check_overlap(self) -> None:
        """An output may share no byte with another argument."""
        spans = []
        for argument in (*self._inputs, *self._outputs):
            if at := argument.location:
                pool = self.pools[at.pool_index]
                place = id(pool) if isinstance(pool, Buffer | ServerMemory) else -1 - at.pool_index
                spans.append(
                    (place, at.offset, at.offset + (at.length or isinstance(pool, Buffer)), argument)
                )
        reach: dict[tuple[int, str], int] = {}
        for place, start, end, argument in sorted(spans, key=lambda span: span[:2]):
            rivals = ("input", "output") if argument.direction == "output" else ("output",)
            if start < end and any(start < reach.get((place, rival), 0) for rival in rivals):
                raise invalid(f"{argument} overlaps another argument, and one of the two is an output")
            reach[place, argument.direction] = max(end, reach.get((place, argument.direction), 0))

    def _pool_of(self, argument: _Argument) -> RequestPool | None:
        return self.pools[argument.location.pool_index] if argument.location else None

    def _read(self, argument: _Argument) -> Contents | None:
        pool, at = self._pool_of(argument), argument.location
        if pool is None or at is None:
            return None
        if isinstance(pool, Buffer):
            if not fits(argument.shape, (contents := pool.read()).shape):
                expected = format_shape(argument.shape)
                raise invalid(
                    f"{argument}: expected shape {expected}, but its buffer has {list(contents.shape)}"
                )
            return contents
        assert not isinstance(pool, int)
        if isinstance(pool, ServerMemory):
            data: Bytes = pool.read(at.offset, at.length)
        else:
            data = memoryview(pool)[at.offset : at.offset + at.length]
        return Contents(known(argument.shape) or (), data)

    def _write_outputs(self, job: Job) -> ExecutionResult:
        pairs = list(zip(self._outputs, map(Contents, job.output_shapes, job.outputs), strict=True))
        shapes = []
        for output, (shape, data) in pairs:
            if not fits(output.shape, shape):
                message = f"{output} came out as {list(shape)}, not {format_shape(output.shape)}"
                raise HalError(ErrorStatus.GENERAL_FAILURE, message)
            capacity = output.location and output.location.length
            shapes.append(OutputShape(dimensions=shape, is_sufficient=not capacity or len(data) <= capacity))
        if not all(shape.is_sufficient for shape in shapes):
            return ExecutionResult(output_sufficient_size=False, output_shapes=shapes)
        outputs = [self._write(output, contents) for output, contents in pairs]
        return ExecutionResult(
            output_sufficient_size=True, output_shapes=shapes, timing=job.timing(), outputs=outputs
        )

    def _write(self, output: _Argument, contents: Contents) -> Bytes:
        """What is left to send back."""
        pool = self._pool_of(output)
        if isinstance(pool, Buffer):
            pool.write(contents)
        elif isinstance(pool, ServerMemory) and output.location:
            pool.write(output.location.offset, contents.data)
        elif pool is not None:
            return contents.data
        return b""


def _check_range(argument: _Argument, at: DataLocation, pool: Bytes | int | ServerMemory) -> None:
    size = pool if isinstance(pool, int) else len(pool)
    if min(at.offset, at.length, at.padding) < 0 or at.offset + at.length + at.padding > size:
        raise invalid(f"{at} is outside its pool of {size} bytes")
    is_input, shape = argument.direction == "input", known(argument.shape)
    if is_input and isinstance(pool, int) and at.length:
        raise invalid("its pool has a size but no data")
    if shape is not None:
        nbytes = math.prod(shape) * argument.info.dtype.itemsize
        if at.length != nbytes and (is_input or nbytes):
            raise invalid(f"expected {nbytes} bytes for {argument.info.dtype}{list(shape)}, got {at.length}")
    elif is_input:
        raise invalid(f"its shape is {format_shape(argument.shape)}, so the request must give dimensions")
    elif not at.length:
        raise invalid("it needs room for at least one byte")
