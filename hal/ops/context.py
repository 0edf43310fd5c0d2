"""The one calling convention of kernels."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nnhal.hal.graph import Node
from nnhal.hal.tensor import Array


@dataclass(slots=True, kw_only=True)
class OpContext:
    """One operation's arguments in one plan instance: built at preparation, refilled for each execution."""

    node: Node
    inputs: list[Array | None]  # an omitted one is None and keeps its place; read-only to the kernel
    outputs: list[Array]  # set by the kernel, to arrays that it will not write again
    attributes: dict[str, Any] = field(default_factory=dict)
    workspace: list[Array] = field(default_factory=list)


Kernel: TypeAlias = Callable[[OpContext], None]
