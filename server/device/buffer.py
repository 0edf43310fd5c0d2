"""IBuffer: a tensor that stays on the device between executions."""

import math
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from nnhal.hal import BufferDesc, BufferRole, ErrorStatus, HalError, TensorInfo
from nnhal.hal.errors import concerning, invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Shape, format_shape, known, merge
from nnhal.server.device.ledger import Account
from nnhal.server.device.registry import HalObject

_MOST_TOKENS = 2**31 - 1


class Ports(NamedTuple):
    """What a request or a buffer needs to know of a prepared model."""

    serial: int
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]


class Contents(NamedTuple):
    shape: tuple[int, ...]
    data: Bytes


class Role(NamedTuple):
    model: int  # Ports.serial, so that a buffer keeps no model alive
    direction: str
    position: int


class Buffer(HalObject):
    """Its contents are replaced and never changed, so an execution that has read them needs no copy."""

    def __init__(
        self,
        account: Account,
        desc: BufferDesc,
        models: Sequence[Ports],
        input_roles: Sequence[BufferRole],
        output_roles: Sequence[BufferRole],
    ) -> None:
        self.roles: dict[Role, TensorInfo] = {}
        for direction, roles in (("input", input_roles), ("output", output_roles)):
            for number, role in enumerate(roles):
                with concerning(f"{direction} role {number}"):
                    self._add_role(direction, role, models)
        require(self.roles, "a buffer needs at least one role")
        first, *_ = infos = self.roles.values()
        shape = shape_from(desc.dimensions)
        for info in infos:
            with concerning(f"the role {info.name!r}"):
                same = (info.dtype, info.quantization) == (first.dtype, first.quantization)
                require(same, f"its type or quantization differs from that of {first.name!r}")
                shape = merge(shape, info.shape)
        self.info = TensorInfo(shape=shape, dtype=first.dtype, quantization=first.quantization)
        self.contents: Contents | None = None
        self.token = 0
        self._table: dict[int, Buffer] = {}
        self._lease = account.reserve(self.info.nbytes or 0, "the buffer").release_with(self)

    def enter(self, table: dict[int, "Buffer"]) -> None:
        """Its token is random, so that one of another server or of a released buffer hardly names it."""
        while not self.token or self.token in table:
            self.token = 1 + secrets.randbelow(_MOST_TOKENS)
        table[self.token], self._table = self, table

    def released(self) -> None:
        del self._table[self.token]

    def read(self) -> Contents:
        if self.contents is None:
            raise HalError(ErrorStatus.GENERAL_FAILURE, f"buffer {self.token} is not initialised")
        return self.contents

    def write(self, contents: Contents) -> None:
        self.contents = None
        self._lease.resize(len(contents.data), "the buffer")
        self.contents = contents

    def copy_from(self, data: Bytes, dimensions: Sequence[int]) -> None:
        self.contents = None
        require(all(dimensions), f"the dimensions must be complete, got {list(dimensions)}")
        shape = known(merge(self.info.shape, shape_from(dimensions)))
        if shape is None:
            raise invalid(f"the buffer's shape is {format_shape(self.info.shape)}, so dimensions are needed")
        nbytes = math.prod(shape) * self.info.dtype.itemsize
        require(len(data) == nbytes, f"expected {nbytes} bytes for shape {list(shape)}, got {len(data)}")
        self.write(Contents(shape, data))

    def _add_role(self, direction: str, role: BufferRole, models: Sequence[Ports]) -> None:
        require(
            0 <= role.model_index < len(models), f"there is no model {role.model_index} among {len(models)}"
        )
        model = models[role.model_index]
        infos = model.inputs if direction == "input" else model.outputs
        require(0 <= role.io_index < len(infos), f"the model has no {direction} {role.io_index}")
        require(0 < role.probability <= 1, f"the probability must be in (0, 1], got {role.probability:g}")
        key = Role(model.serial, direction, role.io_index)
        require(key not in self.roles, "it is given twice")
        self.roles[key] = infos[role.io_index]


def shape_from(dimensions: Sequence[int]) -> Shape | None:
    """The HAL's dimensions, in which 0 is an unknown extent and none at all an unknown rank."""
    if len(dimensions) > 64 or min(dimensions, default=0) < 0:
        raise invalid(f"expected at most 64 dimensions, none negative, got {list(dimensions[:65])}")
    return tuple(extent or None for extent in dimensions) or None
