"""IBuffer: a tensor that stays on the device between executions."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nnhal.hal import BufferDesc, BufferRole, ErrorStatus, HalError, TensorInfo
from nnhal.hal.errors import concerning, invalid, require
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array, Shape, format_shape, known, merge
from nnhal.server.device.caller import Caller
from nnhal.server.device.form import as_arrays
from nnhal.server.device.registry import HalObject

if TYPE_CHECKING:
    from nnhal.server.device.prepared_model import PreparedModel


class Role(NamedTuple):
    model: int  # PreparedModel.serial, so that a buffer keeps no model alive
    direction: str
    position: int


class Buffer(HalObject):
    """Its contents are replaced and never changed, so an execution that has read them needs no copy."""

    def __init__(
        self,
        caller: Caller,
        desc: BufferDesc,
        models: Sequence["PreparedModel"],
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
        self.contents: Array | None = None
        self.token = 0
        self._caller = caller
        self._lease = caller.account.reserve(self.info.nbytes or 0, "the buffer")

    def issue_token(self) -> None:
        caller = self._caller
        while not self.token or self.token in caller.buffers:
            self.token = caller.last_buffer_token = caller.last_buffer_token % (2**31 - 1) + 1
        caller.buffers[self.token] = self

    def released(self) -> None:
        del self._caller.buffers[self.token]

    def read(self) -> Array:
        if self.contents is None:
            raise HalError(ErrorStatus.GENERAL_FAILURE, f"buffer {self.token} is not initialised")
        return self.contents

    def write(self, array: Array) -> None:
        self.contents = None
        if array.nbytes != self._lease.nbytes:
            self._lease = self._caller.account.reserve(array.nbytes, "the buffer")
        self.contents = array

    def copy_from(self, data: Bytes, dimensions: Sequence[int]) -> None:
        self.contents = None
        require(all(dimensions), f"the dimensions must be complete, got {list(dimensions)}")
        shape = known(merge(self.info.shape, shape_from(dimensions)))
        if shape is None:
            raise invalid(f"the buffer's shape is {format_shape(self.info.shape)}, so dimensions are needed")
        nbytes = math.prod(shape) * self.info.dtype.itemsize
        require(len(data) == nbytes, f"expected {nbytes} bytes for shape {list(shape)}, got {len(data)}")
        self.write(as_arrays([data], self.info.dtype, shape)[0])

    def _add_role(self, direction: str, role: BufferRole, models: Sequence["PreparedModel"]) -> None:
        require(
            0 <= role.model_index < len(models), f"there is no model {role.model_index} among {len(models)}"
        )
        model = models[role.model_index]
        program = model.loaded.program
        infos = program.inputs if direction == "input" else program.declared_outputs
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
