"""What a model is like for one set of input shapes: the sizes of its tensors, and how long it takes."""

import math
from collections.abc import Sequence

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import fits
from nnhal.server.engine.messages import Shapes
from nnhal.server.kernels.contract import ModelInfo

_WARM_RUNS = 3


class ShapeProfile:
    def __init__(self, info: ModelInfo, shapes: Shapes, max_tensor_bytes: int) -> None:
        if len(shapes) != len(info.inputs):
            raise invalid(f"expected {len(info.inputs)} inputs, got {len(shapes)}")
        self.shapes = shapes
        self._info = info
        self._sizes = []
        for tensor, shape in zip(info.inputs, shapes, strict=True):
            if shape is not None and not (fits(tensor.shape, shape) and _can_exist(shape)):
                raise invalid(f"input {tensor.name!r} is {tensor}, got shape {list(shape[:65])}")
            self._sizes.append(0 if shape is None else math.prod(shape) * tensor.dtype.itemsize)
        self.input_bytes = sum(self._sizes)
        self.output_bytes = sum(tensor.nbytes or 0 for tensor in info.outputs)  # until one has been seen
        self.seconds = 0.0  # a moving average of one execution on one thread; 0 until one has been seen
        self.overloaded_until = 0.0
        self._runs = 0
        self._max_tensor_bytes = max_tensor_bytes

    @property
    def is_predictable(self) -> bool:
        """Whether `seconds` is good enough to refuse an execution by."""
        return self._info.predictable and self._runs >= _WARM_RUNS

    def split(self, data: Sequence[Bytes], count: int = 1) -> Sequence[Sequence[Bytes]]:
        """The inputs of `count` executions, from the data of each in turn."""
        step = len(self._sizes)
        if len(data) != count * step:
            raise invalid(f"expected {count * step} inputs, got {len(data)}")
        columns = [data[position::step] for position in range(step)]
        for position, (column, nbytes) in enumerate(zip(columns, self._sizes, strict=True)):
            if wrong := set(map(len, column)) - {nbytes}:
                tensor, shape = self._info.inputs[position], list(self.shapes[position] or ())
                expected = f"{nbytes} bytes for {tensor.dtype}{shape}"
                raise invalid(f"input {tensor.name!r}: expected {expected}, got {wrong.pop()}")
        return list(zip(*columns, strict=True)) if columns else [()] * count

    def check_limits(self) -> None:
        if self.input_bytes > (limit := self._max_tensor_bytes) and (nbytes := max(self._sizes)) > limit:
            message = f"an input of {nbytes:,} bytes is over the limit of {limit:,} (--max-tensor-mb)"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)

    def observe(self, seconds: float) -> None:
        """Cold caches and preemption only ever add time, so it falls at once and rises slowly."""
        self._runs += 1
        if not self.seconds or seconds < self.seconds / 2:
            self.seconds = seconds
        self.seconds += (min(seconds, 4 * self.seconds) - self.seconds) / 8


def _can_exist(shape: tuple[int, ...]) -> bool:
    """Even an empty array has strides, which must fit in 64 bits."""
    return len(shape) <= 64 and min(shape, default=0) >= 0 and math.prod(filter(None, shape)) < 2**60
