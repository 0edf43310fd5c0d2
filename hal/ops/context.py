"""The one calling convention of kernels: ordered lists of typed values, after CANN's OpArgContext."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nnhal.hal.errors import invalid
from nnhal.hal.graph.ir import Node
from nnhal.hal.ops.op_args import MemsetWorkspace, OpArg, OpArgDef, OpArgList, OpArgType, OpImplMode
from nnhal.hal.tensor import Array

# A plug-in imports all of these from here.
__all__ = [
    "Kernel",
    "MemsetWorkspace",
    "OpArg",
    "OpArgDef",
    "OpArgList",
    "OpArgType",
    "OpContext",
    "OpImplMode",
]


@dataclass(slots=True, kw_only=True)
class OpContext:
    """One operation's arguments in one plan instance: built at preparation, refilled for each execution.

    The fields hold bare values, so an execution pays nothing for tags; `get_op_arg` gives them typed.
    """

    node: Node
    inputs: Sequence[Array | None]  # an omitted one is None and keeps its place; read-only to the kernel
    outputs: list[Array]  # set by the kernel, to arrays that it will not write again
    attributes: dict[str, Any] = field(default_factory=dict)
    workspace: Sequence[Array] = ()  # lasts from one execution to the next
    options: dict[str, Any] = field(default_factory=dict)

    def tensor(self, index: int) -> Array:
        """An input that the kernel cannot do without."""
        if (array := self.inputs[index]) is None:
            raise invalid(f"input {index} may not be omitted")
        return array

    def get_op_arg(self, kind: int) -> OpArgList | None:
        """One of the seven stored lists, or None for any other number."""
        if kind in (OpArgDef.ATTR, OpArgDef.OPTION):
            named = self.attributes if kind == OpArgDef.ATTR else self.options
            return OpArgList(OpArg.of(value, name) for name, value in named.items())
        lists: dict[int, Sequence[Any]] = {
            OpArgDef.INPUT: self.inputs,
            OpArgDef.OUTPUT: self.outputs,
            OpArgDef.WORKSPACE: [self.workspace] if self.workspace else [],
            OpArgDef.OUTSHAPE: [array.shape for array in self.outputs],
            OpArgDef.EXEC_MODE: [],  # kernels have one way to run: on the host, at once
        }
        return OpArgList(map(OpArg.of, lists[kind])) if kind in lists else None

    def contains_op_arg_type(self, kind: int) -> bool:
        return bool(self.get_op_arg(kind))

    def append_op_workspace_arg(self, tensors: Sequence[Array]) -> None:
        """Does nothing if there is a workspace already."""
        self.workspace = self.workspace or tensors


Kernel: TypeAlias = Callable[[OpContext], None]
