"""An ONNX model ready to load, and its executions."""

import ctypes
import functools
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, invalid
from nnhal.hal.tensor import Array, DType, Shape
from nnhal.server.kernels.analysis import check_tensor, too_large
from nnhal.server.kernels.contract import CompileOptions, Host, Instance, Run, Trait
from nnhal.server.kernels.onnx.sizes import InnerSizes
from nnhal.server.kernels.plan import check_deadline, check_shapes

# The runtime would otherwise start reporting its use to its makers as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

_SETTINGS = {
    "session.load_model_format": "ONNX",
    "session.force_spinning_stop": "1",  # threads spin between operators, and not between executions
    "session.x64quantprecision": "1",  # without VNNI, the faster int8 kernels saturate
    "session.use_external_initializer_file_buffers_directly": "1",
    "session.use_env_allocators": "1",
    "session.use_device_allocator_for_initializers": "1",
    "optimization.constant_folding_max_output_size_in_bytes": str(2**28),
}
_FATAL = 4  # Errors reach the caller, so the runtime need not log them too.
_MOST_WORKING_BYTES = 2**27
_ARENA_FULL = re.compile(r"Available memory of \d+ is smaller than requested bytes of (\d+)")


class Port(NamedTuple):
    name: str
    dtype: DType
    element_type: int  # ONNX's number for the dtype
    shape: Shape | None
    position: int = 0  # of an input, among the segment's


@dataclass(eq=False, kw_only=True)
class OnnxSegment:
    model: bytes
    weights: dict[str, Array]  # by the location that `model` gives them
    inputs: list[Port]
    outputs: list[Port]
    traits: Trait
    sizes: InnerSizes
    options: CompileOptions
    constants: dict[str, Array] = field(default_factory=dict)  # inputs that are the same in every execution
    _preloaded: ort.InferenceSession | None = None

    def __post_init__(self) -> None:
        size = len(self.model) + sum(array.size for array in self.weights.values())
        self.nbytes = 2 * size  # with the copy that the runtime packs for its kernels
        self.instance_bytes = min(size, _MOST_WORKING_BYTES)

    def preload(self) -> None:
        """Loads the session of the first instance with one thread."""
        self._preloaded = self._load(threads=1)

    def _take_session(self, threads: int) -> ort.InferenceSession:
        if threads > 1 or self._preloaded is None:
            return self._load(threads)
        session, self._preloaded = self._preloaded, None
        return session

    def _load(self, threads: int) -> ort.InferenceSession:
        ort.set_seed(secrets.randbits(31))  # The default is fixed on import, and so shared by every fork.
        ort.set_default_logger_severity(_FATAL)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL
        for key, setting in _SETTINGS.items():
            options.add_session_config_entry(key, setting)
        if weights := list(self.weights.values()):
            sizes = [array.size for array in weights]
            options.add_external_initializers_from_files_in_memory(list(self.weights), weights, sizes)
        _register_arena(self.options.max_instance_bytes)
        try:
            return ort.InferenceSession(
                self.model,
                options,
                ["CPUExecutionProvider"],
                enable_fallback=False,
                read_config_from_model=False,
            )
        except Exception as error:
            raise invalid(f"ONNX Runtime cannot load the model: {error}") from error
        finally:
            _register_arena(
                self.options.max_instance_bytes
            )  # so that the first one goes when the session does

    def instantiate(self, host: Host) -> Instance:
        session = self._take_session(host.threads)
        names, shapes = [port.name for port in self.outputs], [port.shape for port in self.outputs]
        # The runtime's numpy interface lacks the dtypes that numpy itself lacks.
        plain = all(port.dtype.isbuiltin == 1 for port in self.inputs + self.outputs)
        call = session.run if plain else functools.partial(self._run_as_bytes, session)
        limit = self.options.max_tensor_bytes
        checked: list[tuple[int, ...]] | None = None  # the input shapes that last passed

        def execute(inputs: Sequence[Array | None], run: Run) -> Sequence[Array]:
            nonlocal checked
            feed, given = self.constants.copy(), []
            for port in self.inputs:
                if (array := inputs[port.position]) is None:
                    raise invalid(f"input {port.name!r} may not be omitted")
                feed[port.name] = array if array.flags.aligned else array.copy()
                given.append(array.shape)
            if given != checked:
                self.sizes.check({name: array.shape for name, array in feed.items()})
                checked = given
            check_deadline(run)
            try:
                outputs: list[Array] = call(names, feed)
            except Exception as error:
                raise self._failure(error) from error
            check_shapes("output", outputs, shapes)
            for output in outputs:
                if output.nbytes > limit:
                    check_tensor(output.dtype, output.shape, limit)
            return outputs

        return execute

    def _failure(self, error: Exception) -> HalError:
        if request := _ARENA_FULL.search(str(error)):
            if int(request[1]) > self.options.max_tensor_bytes:
                return too_large("a tensor", int(request[1]), self.options.max_tensor_bytes)
            limit = self.options.max_instance_bytes
            message = f"ONNX Runtime needs more working memory, and the limit is {limit:,} bytes"
            return HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)
        return HalError(_status(error), f"ONNX Runtime: {error}")

    def _run_as_bytes(
        self, session: ort.InferenceSession, names: list[str], feed: dict[str, Array]
    ) -> list[Array]:
        types = {port.name: port.element_type for port in self.inputs}
        values = {
            name: ort.OrtValue.ortvalue_from_numpy(array)
            if array.dtype.isbuiltin == 1
            else ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
                array.view(f"u{array.itemsize}"), types[name]
            )
            for name, array in feed.items()
        }
        outputs = []
        for value, port in zip(session.run_with_ort_values(names, values), self.outputs, strict=True):
            outputs.append(array := np.empty(value.shape(), port.dtype))
            if array.size:
                ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
        return outputs


def _register_arena(limit: int) -> None:
    """A session takes whichever arena was registered last. Only a registered one can have a limit."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": limit}))


def _status(error: Exception) -> ErrorStatus:
    if isinstance(error, MemoryError):
        return ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT
    invalid_input = isinstance(error, InvalidArgument)
    return ErrorStatus.INVALID_ARGUMENT if invalid_input else ErrorStatus.GENERAL_FAILURE
