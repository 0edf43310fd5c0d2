"""Consecutive operators, compiled. Nearly always they are one flatbuffer.

They are cut into stages only where Python must see a tensor on its way: for a guard to read, as the state
of a recurrent operator, or to clear what a kernel leaves unwritten.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nnhal.hal.errors import concerning, invalid
from nnhal.hal.graph import Value
from nnhal.hal.importers.tflite.calls import Call
from nnhal.hal.tensor import Array, known
from nnhal.server.kernels.analysis import peak_bytes
from nnhal.server.kernels.contract import Instance, Run
from nnhal.server.kernels.litert import guards
from nnhal.server.kernels.litert.emission import Emitter
from nnhal.server.kernels.litert.runtime import Flatbuffer, Port, check_output, interpreter_for, load

_INTERPRETER_BYTES = 2**17


@dataclass(eq=False)
class _Group:
    calls: list[Call] = field(default_factory=list)
    guarded: list[Call] = field(default_factory=list)  # whose guards wait for an execution
    made: set[Value] = field(default_factory=set)
    late: set[Value] = field(default_factory=set)  # final only once the whole group has run


@dataclass(frozen=True, slots=True)
class _Stage:
    flatbuffer: Flatbuffer
    reads: list[Value]
    writes: list[Value]
    guarded: list[Call]
    detections: list[list[Value]]


class LiteRtSegment:
    def __init__(self, calls: Sequence[Call], inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.stages: list[_Stage] = []
        groups = _group(calls)
        needed = dict.fromkeys(outputs)
        for group in reversed(groups):
            stage = _stage(group, inputs if len(groups) == 1 else (), needed)
            needed.update(dict.fromkeys(stage.reads))
            self.stages.insert(0, stage)
        self.nbytes = sum(len(stage.flatbuffer.data) for stage in self.stages)
        wired = [_Wiring([value for value in call.inputs if value], call.outputs) for call in calls]
        # XNNPACK repacks the weights for each instance.
        self.instance_bytes = self.nbytes + 2 * peak_bytes(wired, outputs) + _INTERPRETER_BYTES * len(groups)

    def instantiate(self, threads: int) -> Instance:
        loaded = [(stage, load(stage.flatbuffer, threads)) for stage in self.stages]
        first = self.stages[0]
        plain = len(loaded) == 1 and not first.guarded and not first.detections
        if plain and (first.reads, first.writes) == (self.inputs, self.outputs):
            return loaded[0][1]
        constants = {
            value: value.data for stage in self.stages for value in stage.reads if value.data is not None
        }

        def run(inputs: Sequence[Array | None], context: Run) -> Sequence[Array]:
            if any(array is None for array in inputs):
                raise invalid("an input that the model needs was omitted")
            arrays: dict[Value, Array] = constants | dict(zip(self.inputs, inputs, strict=True))  # type: ignore[arg-type]
            for stage, instance in loaded:
                for call in stage.guarded:
                    guards.check_data(call, arrays)
                results = instance([arrays[value] for value in stage.reads], context)
                arrays.update(zip(stage.writes, results, strict=True))
                for *lists, count in stage.detections:
                    # The kernel leaves the rows past the count as an earlier execution wrote them.
                    for value in lists:
                        arrays[value][:, int(arrays[count][0]) * 1 :] = 0
            return [arrays[value] for value in self.outputs]

        return run


@dataclass(frozen=True, slots=True)
class _Wiring:
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def try_out(call: Call) -> None:
    """Has LiteRT prepare the operator alone: it must accept it, and agree with the declared results."""
    if any(value and known(value.shape) is None for value in call.inputs):
        return
    flatbuffer = _stage(_Group([call], made=set(call.outputs)), (), dict.fromkeys(call.outputs)).flatbuffer
    with concerning(call.builtin.name):
        interpreter = interpreter_for(flatbuffer.data)
        for port in flatbuffer.sinks:
            check_output(interpreter, port)


def _group(calls: Sequence[Call]) -> list[_Group]:
    groups = [_Group()]
    for call in calls:
        waits = guards.waits_for_data(call)
        seen_by_python = call.inputs if waits else [call.inputs[position] for position in call.builtin.states]
        if not (groups[-1].made.isdisjoint(seen_by_python) and groups[-1].late.isdisjoint(call.inputs)):
            groups.append(_Group())
        group = groups[-1]
        group.calls.append(call)
        group.guarded += [call] * waits
        group.made.update(call.outputs)
        group.late.update(call.outputs if _detects(call) else call.outputs[len(call.results) :])
    return groups


def _stage(group: _Group, first_inputs: Sequence[Value], needed: dict[Value, None]) -> _Stage:
    emitter = Emitter()
    states = {call.inputs[position] for call in group.calls for position in call.builtin.states}
    for value in first_inputs:
        if value not in states:
            emitter.read(value)
    for call in group.calls:
        emitter.add(call)
    detections = [call.outputs for call in group.calls if _detects(call)]
    needed.update(dict.fromkeys(value for outputs in detections for value in outputs))
    writes = [value for value in needed if value in group.made]
    flatbuffer = Flatbuffer(
        emitter.finish(writes),
        sources=[Port(tensor, value.dtype, value.shape) for tensor, value in emitter.fed],
        sinks=[Port(emitter.indexes[value], value.dtype, value.shape) for value in writes],
    )
    return _Stage(flatbuffer, [value for _, value in emitter.fed], writes, group.guarded, detections)


def _detects(call: Call) -> bool:
    return call.builtin.name == "TFLite_Detection_PostProcess"
