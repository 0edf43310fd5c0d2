"""Consecutive operators, compiled. Nearly always they are one flatbuffer.

They are cut into stages only where Python must see a tensor on its way: for a guard to read, to check a
shape that depends on data, as the state of a recurrent operator, or to clear what a kernel leaves unwritten.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.tensor import Array, known
from nnhal.hal.tflite.builtins import BUILTINS, spread
from nnhal.hal.tflite.calls import Call
from nnhal.server.kernels.analysis import is_open, peak_bytes
from nnhal.server.kernels.contract import Host, Instance, Run
from nnhal.server.kernels.litert.emission import Emitter
from nnhal.server.kernels.litert.guards import builtins_named
from nnhal.server.kernels.litert.interpreter import Flatbuffer, Port
from nnhal.server.kernels.litert.randomness import RANDOM, on_first_run
from nnhal.server.kernels.litert.runtime import OMITTED, load
from nnhal.server.kernels.litert.screening import check_data, waits_for_data

_INTERPRETER_BYTES = 2**17
_THREADED_STAGES = 4
# An integer operand that is not of the operator's own dtype shapes the result, except in these.
_INDEXED = builtins_named("GATHER GATHER_ND EMBEDDING_LOOKUP HASHTABLE_LOOKUP DYNAMIC_UPDATE_SLICE")
_SHAPED_BY_DATA = builtins_named("WHERE UNIQUE RANGE")
_DETECTION = BUILTINS["TFLite_Detection_PostProcess"]


@dataclass(eq=False)
class _Group:
    calls: list[Call] = field(default_factory=list)
    guarded: list[Call] = field(default_factory=list)  # whose guards wait for an execution
    made: dict[Value, None] = field(default_factory=dict)
    late: set[Value] = field(default_factory=set)  # final only once the whole group has run


@dataclass(frozen=True, eq=False, slots=True)
class _Stage:
    flatbuffer: Flatbuffer
    reads: list[Value]
    writes: list[Value]
    guarded: list[Call]
    detections: list[Call]


class LiteRtSegment:
    def __init__(
        self, calls: Sequence[Call], inputs: Sequence[Value], outputs: Sequence[Value], max_tensor_bytes: int
    ) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.max_tensor_bytes = max_tensor_bytes
        self.random = any(call.builtin in RANDOM for call in calls)
        self.stages: list[_Stage] = []
        groups = _group(calls, max_tensor_bytes)
        needed = {value: index for index, value in enumerate(outputs)}
        for group in reversed(groups):
            stage = _stage(group, inputs if len(groups) == 1 else (), needed, max_tensor_bytes)
            for value in stage.reads:
                needed.setdefault(value, len(needed))
            self.stages.append(stage)
        self.stages.reverse()
        self.nbytes = sum(len(stage.flatbuffer.data) for stage in self.stages)
        wired = [_Wiring([value for value in call.inputs if value], call.outputs) for call in calls]
        # XNNPACK repacks the weights for each instance.
        self.instance_bytes = self.nbytes + 2 * peak_bytes(wired, outputs) + _INTERPRETER_BYTES * len(groups)

    def instantiate(self, host: Host) -> Instance:
        return on_first_run(lambda: self._load(host.threads)) if self.random else self._load(host.threads)

    def _load(self, threads: int) -> Instance:
        # Each interpreter has a thread pool of its own, so only the few largest get one.
        largest = heapq.nlargest(_THREADED_STAGES, self.stages, key=lambda stage: len(stage.flatbuffer.data))
        loaded = [
            (stage, load(stage.flatbuffer, threads if stage in largest else 1)) for stage in self.stages
        ]
        first = self.stages[0]
        plain = len(loaded) == 1 and not first.guarded and not first.detections
        if plain and (first.reads, first.writes) == (self.inputs, self.outputs):
            return loaded[0][1]
        constants = {
            value: value.data for stage in self.stages for value in stage.reads if value.data is not None
        }

        def run(inputs: Sequence[Array | None], context: Run) -> Sequence[Array]:
            given = {
                value: array for value, array in zip(self.inputs, inputs, strict=True) if array is not None
            }
            require(len(given) == len(inputs), OMITTED)
            arrays = constants | given
            for stage, instance in loaded:
                for call in stage.guarded:
                    check_data(call, arrays, self.max_tensor_bytes)
                results = instance([arrays[value] for value in stage.reads], context)
                arrays.update(zip(stage.writes, results, strict=True))
                for call in stage.detections:
                    _clear_unused_rows(call, arrays)
            return [arrays[value] for value in self.outputs]

        return run


@dataclass(frozen=True, slots=True)
class _Wiring:
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def shapes_wait(call: Call) -> bool:
    """Whether only an execution can tell the shapes of the results, whatever the model declares."""
    builtin = call.builtin
    patterns = spread(builtin.inputs, len(call.inputs))
    for pattern, value in zip(patterns, call.inputs, strict=True):
        if value and value.data is None:
            shaping = builtin in _SHAPED_BY_DATA or (pattern.letter in "in" and builtin not in _INDEXED)
            if shaping or known(value.shape) is None:
                return True
    return False


def flatbuffer_of(
    calls: Sequence[Call], first_inputs: Sequence[Value], outputs: Sequence[Value], max_tensor_bytes: int
) -> tuple[Flatbuffer, list[Value]]:
    """And the values to feed it, which start with `first_inputs`."""
    emitter = Emitter()
    states = {call.inputs[position] for call in calls for position in call.builtin.states}
    for value in first_inputs:
        if value not in states:
            emitter.read(value)
    for call in calls:
        emitter.add(call)
    flatbuffer = Flatbuffer(
        emitter.finish(outputs),
        sources=[Port(tensor, value.dtype, value.shape) for tensor, value in emitter.fed],
        sinks=[Port(emitter.indexes[value], value.dtype, value.shape) for value in outputs],
        max_tensor_bytes=max_tensor_bytes,
    )
    return flatbuffer, [value for _, value in emitter.fed]


def _group(calls: Sequence[Call], max_tensor_bytes: int) -> list[_Group]:
    groups = [_Group()]
    for call in calls:
        waits = waits_for_data(call, max_tensor_bytes)
        seen_by_python = call.inputs if waits else [call.inputs[position] for position in call.builtin.states]
        if not (
            groups[-1].made.keys().isdisjoint(seen_by_python) and groups[-1].late.isdisjoint(call.inputs)
        ):
            groups.append(_Group())
        group = groups[-1]
        group.calls.append(call)
        group.guarded += [call] * waits
        group.made.update(dict.fromkeys(call.outputs))
        unsettled = call.builtin is _DETECTION or shapes_wait(call) or any(map(is_open, call.outputs))
        group.late.update(call.outputs if unsettled else call.outputs[len(call.results) :])
    return groups


def _stage(
    group: _Group, first_inputs: Sequence[Value], needed: dict[Value, int], max_tensor_bytes: int
) -> _Stage:
    detections = [call for call in group.calls if call.builtin is _DETECTION]
    for value in (value for call in detections for value in call.outputs):
        needed.setdefault(value, len(needed))
    writes = sorted((value for value in group.made if value in needed), key=needed.__getitem__)
    flatbuffer, reads = flatbuffer_of(group.calls, first_inputs, writes, max_tensor_bytes)
    return _Stage(flatbuffer, reads, writes, group.guarded, detections)


def _clear_unused_rows(detection: Call, arrays: dict[Value, Array]) -> None:
    """The kernel leaves the rows past the count as an earlier execution wrote them."""
    *lists, count = (arrays[value] for value in detection.outputs)
    rows_each = 1 if detection.options["use_regular_nms"] else detection.options["max_classes_per_detection"]
    for rows in lists:
        rows[:, int(count[0]) * rows_each :] = 0
