"""LiteRT operators as a .tflite flatbuffer. The numbers that key a table are field slots in its schema."""

from collections.abc import Sequence

import numpy as np

from nnhal.hal.graph.ir import Value
from nnhal.hal.tensor import Array, Quantization, TensorInfo
from nnhal.hal.tflite.builtins import CUSTOM, Builtin
from nnhal.hal.tflite.calls import TENSOR_TYPES, Call, name_of, with_ones
from nnhal.hal.tflite.flatbuffer import Fields, write

_FIRST_VERSIONS = {"BROADCAST_TO": 2}  # Kernels do not otherwise depend on an operator's version.


class Emitter:
    def __init__(self) -> None:
        self.indexes: dict[Value, int] = {}
        self.fed: list[tuple[int, Value]] = []  # the tensors to fill before each run, and what with
        self.tensors: list[Fields] = []
        self._inputs: list[int] = []
        self._operators: list[Fields] = []
        self._codes: dict[Builtin, int] = {}
        self._buffers: list[Fields] = [{}]
        self._buffer_indexes: dict[int, int] = {}
        self._unpacked: dict[Value, Value] = {}  # each dequantized constant, and that constant

    def add(self, call: Call) -> None:
        builtin = call.builtin
        inputs = []
        afters = iter(call.outputs[len(call.results) :])
        for position, value in enumerate(call.inputs):
            if value and position in builtin.states:
                # One tensor holds the state before the run and after it.
                index = self.indexes[next(afters)] = self._tensor(value, {5: ("?", True)})
                self.fed.append((index, value))
                inputs.append(index)
            else:
                inputs.append(self.read(value) if value else -1)
        for value in call.results:
            self.indexes[value] = self._tensor(value, {})
        if builtin.name == "DEQUANTIZE" and call[0].data is not None:
            self._unpacked[call.outputs[0]] = call[0]
        operator: Fields = {
            0: ("I", self._codes.setdefault(builtin, len(self._codes))),
            1: ("[i", inputs),
            2: ("[i", [self.indexes[value] for value in call.results]),
        }
        if call.intermediates:
            operator[8] = ("[i", [self._tensor(info, {}) for info in call.intermediates])
        self._operators.append(operator | _options(call))

    def read(self, value: Value) -> int:
        if value not in self.indexes:
            fields: Fields = {} if value.data is None else {2: ("I", self._buffer(value.data))}
            self.indexes[value] = self._tensor(value, fields)
            if value.data is None:
                self._feed(value)
        return self.indexes[value]

    def finish(self, outputs: Sequence[Value]) -> bytes:
        # XNNPACK takes a dequantized constant for weights, and cannot give it as a result.
        for source in dict.fromkeys(self._unpacked[value] for value in outputs if value in self._unpacked):
            del self.tensors[self.indexes[source]][2]
            self._feed(source)
        results = [self.indexes[value] for value in outputs]
        subgraph: Fields = {
            0: ("tables", self.tensors),
            1: ("[i", self._inputs),
            2: ("[i", [index for index in results if 5 not in self.tensors[index]]),
            3: ("tables", self._operators),
        }
        codes = [_code(builtin) for builtin in self._codes]
        model = {0: ("I", 3), 1: ("tables", codes), 2: ("tables", [subgraph]), 4: ("tables", self._buffers)}
        return write(model, b"TFL3")

    def _feed(self, value: Value) -> None:
        self._inputs.append(self.indexes[value])
        self.fed.append((self.indexes[value], value))

    def _tensor(self, value: Value | TensorInfo, fields: Fields) -> int:
        shape = value.shape or ()
        fields[1] = ("b", TENSOR_TYPES[name_of(value.dtype)])
        fields[0] = ("[i", with_ones(shape))
        if None in shape:
            fields[7] = ("[i", [-1 if extent is None else extent for extent in shape])
        if value.quantization:
            fields[4] = ("table", _quantization(value.quantization))
        self.tensors.append(fields)
        return len(self.tensors) - 1

    def _buffer(self, data: Array) -> int:
        if id(data) not in self._buffer_indexes:
            self._buffer_indexes[id(data)] = len(self._buffers) if data.size else 0
            blob = np.ravel(data).view(np.uint8).data
            self._buffers.append({1: ("blob", blob), 2: ("Q", len(blob))})
        return self._buffer_indexes[id(data)]


def _quantization(quantization: Quantization) -> Fields:
    scale, zero_point = quantization.scale, quantization.zero_point
    scales = scale if isinstance(scale, tuple) else (scale,)
    zero_points = zero_point if isinstance(zero_point, tuple) else (zero_point,) * len(scales)
    return {2: ("[f", scales), 3: ("[q", zero_points), 6: ("i", quantization.axis or 0)}


def _code(builtin: Builtin) -> Fields:
    fields: Fields = {
        0: ("b", min(builtin.code, 127)),
        2: ("i", _FIRST_VERSIONS.get(builtin.name, 1)),
        3: ("i", builtin.code),
    }
    return fields | {1: ("[B", builtin.name.encode())} if builtin.code == CUSTOM else fields


def _options(call: Call) -> Fields:
    builtin = call.builtin
    if builtin.code == CUSTOM:
        from flatbuffers import flexbuffers

        return {5: ("[B", flexbuffers.Dumps(call.options))}
    if not builtin.options_type:
        return {}
    table = {slot: (kind, call.options[name]) for name, (slot, kind, _) in builtin.options.items()}
    return {3: ("B", builtin.options_type), 4: ("table", table)}
