"""A file's subgraphs as Graphs: operators one by one, control flow as IF and WHILE, variables as state.

A variable (a resource, or a tensor that a recurrent operator updates in place) is a name for its latest
value. Control flow takes the variables in as further arguments and gives them back as further results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from nnhal.hal.enums import OperandType
from nnhal.hal.errors import HalError, concerning, invalid, require
from nnhal.hal.graph.ir import Graph, State, Value
from nnhal.hal.ops.control import IF, WHILE
from nnhal.hal.tensor import Shape, common_shape, fits
from nnhal.hal.tflite import legacy, packed
from nnhal.hal.tflite.builtins import CUSTOM, NEWEST_VERSIONS, NOT_RUN, Builtin, find_builtin
from nnhal.hal.tflite.calls import Call, call, check_quantization, constant, like, with_ones
from nnhal.hal.tflite.flatbuffer import Table
from nnhal.hal.tflite.matching import Matcher
from nnhal.hal.tflite.options import (
    NO_OPTIONS,
    OptionsTable,
    builtin_options,
    flexible_options,
    options_table,
)
from nnhal.hal.tflite.reader import RESOURCE, WIDTHS, File, OperatorCode

_TRANSPOSED_CONVOLUTION = "Convolution2DTransposeBias"
_MAX_DEPTH = 32
_LISTED_PLACES = 5


@dataclass(frozen=True, slots=True)
class _Variable:
    name: str
    identity: tuple[bytes, ...] = ()  # a resource's container and shared name, which `name` may run together


_Argument: TypeAlias = Value | _Variable


def translate(file: File, index: int) -> Graph:
    """Raises one error that lists every operator that cannot run."""
    translation = _Translation(file)
    graph = Graph()
    scope = _Scope(translation, index, graph, translation.variable_tensors(), depth=0)
    try:
        graph.inputs = [scope.declared(tensor) for tensor in scope.subgraph.inputs]
    except HalError:
        scope.broken.update(scope.subgraph.inputs)  # so that each operator that reads one says what is wrong
        scope.translate_operators()
        translation.raise_problems()
        raise
    require(all(value.data is None for value in graph.inputs), "an input may not be a constant")
    results = scope.run(graph.inputs)
    require(results, "the model has no outputs")
    graph.outputs = _tensors(results)
    read = {value for node in graph.nodes for value in node.inputs}
    read.update(graph.outputs, scope.variables.values())
    for variable, state in translation.states.items():
        state.next = scope.variables[variable]
        if state.next is state.current:
            state.current.data = state.initial
        elif state.current in read:
            require(
                fits(state.next.shape, state.current.shape), f"variable {variable.name!r} changes its shape"
            )
            graph.states.append(state)
    return graph


class _Translation:
    def __init__(self, file: File) -> None:
        self.file, self.matcher = file, Matcher(marks_scalars=file.marks_scalars)
        self.trusts_extents = True
        self.states: dict[_Variable, State] = {}
        self.initializers: set[int] = set()  # the subgraphs that CALL_ONCE has run
        self.problems: dict[tuple[str, str], list[str]] = {}  # the places, by operator and reason
        # Subgraphs that call each other twice over would otherwise take exponential time.
        self.operators_left = 1000 + 4 * sum(len(each.operators) for each in file.subgraphs)

    def variable_tensors(self) -> dict[_Variable, Value]:
        """They start from real zeros."""
        variables = {}
        for number, subgraph in enumerate(self.file.subgraphs):
            for index, tensor in enumerate(subgraph.tensors):
                if tensor.number(5, "?") and tensor.number(1, "b") != RESOURCE:
                    value, variable = self.file.value(tensor), _Variable(f"tensor {number}.{index}")
                    require(value.data is None, f"{variable.name} is a variable with initial data")
                    value.shape = with_ones(value.shape or ())
                    self.file.make_room(value.nbytes or 0)
                    zero = np.ravel(value.quantization.zero_point)[0] if value.quantization else 0
                    value.data = np.full(value.dims, zero if value.dtype == np.int8 else 0, value.dtype)
                    variables[variable] = self.start(variable, value)
        return variables

    def start(self, variable: _Variable, initial: Value) -> Value:
        current = like(initial, initial.shape)
        self.states[variable] = State(initial=initial.array, current=current, next=current)
        return current

    def raise_problems(self) -> None:
        lines = []
        for (name, reason), places in self.problems.items():
            more = f" and {len(places) - _LISTED_PLACES} more" if len(places) > _LISTED_PLACES else ""
            lines.append(f"{name} (operator {', '.join(places[:_LISTED_PLACES])}{more}): {reason}")
        require(not lines, f"cannot run {'; '.join(lines)}")


class _Scope:
    """One pass over a subgraph, which appends its operations to `graph`."""

    def __init__(
        self,
        translation: _Translation,
        index: int,
        graph: Graph,
        variables: dict[_Variable, Value],
        depth: int,
    ) -> None:
        require(depth <= _MAX_DEPTH, f"subgraphs call themselves, or are nested over {_MAX_DEPTH} deep")
        self.translation, self.file, self.graph = translation, translation.file, graph
        self.index, self.subgraph = index, translation.file.subgraph(index)
        self.variables, self.depth = variables, depth
        self.bound: dict[int, _Argument] = {}
        self.broken: set[int] = set()  # outputs of operators that were refused

    def run(self, arguments: Sequence[_Argument]) -> list[_Argument]:
        inputs, translation = self.subgraph.inputs, self.translation
        require(
            len(set(inputs)) == len(inputs) == len(arguments), f"expected {len(arguments)} distinct inputs"
        )
        translation.operators_left -= 1 + len(self.subgraph.operators) + len(self.variables) // 8
        require(translation.operators_left >= 0, "subgraphs are called from too many places")
        for index, argument in zip(inputs, arguments, strict=True):
            self._bind(index, self._as_declared(index, argument))
        succeeded = self.translate_operators()
        if self.depth == 0:
            translation.raise_problems()
        require(succeeded, f"it needs subgraph {self.index}")
        return [self._read(tensor) for tensor in self.subgraph.outputs]

    def translate_operators(self) -> bool:
        """Carries on past any that is refused."""
        succeeded = True
        for position, operator in enumerate(self.subgraph.operators):
            code = self.file.code(operator)
            outputs = operator.numbers(2, "i")
            try:
                results = self._operator(operator, code)
                for index, result in zip(outputs, results, strict=True):
                    self._bind(index, result)
            except HalError as error:
                place = f"{position} of subgraph {self.index}" if self.depth else str(position)
                self.translation.problems.setdefault((_name(code), error.message), []).append(place)
                self.broken.update(outputs)
                succeeded = False
        return succeeded

    def declared(self, index: int) -> Value:
        with concerning(f"tensor {index}"):
            return self.file.value(self.subgraph.tensor(index))

    def _bind(self, index: int, value: _Argument) -> None:
        """What is written to a variable tensor is also what the next execution finds there."""
        self.bound[index] = value
        if variable := self._variable_tensor(index):
            [self.variables[variable]] = _tensors([value])

    def _as_declared(self, index: int, value: _Argument) -> _Argument:
        """Subgraphs and variables pass on stored numbers, which each side scales in its own way."""
        return self._quantized_as(self.declared(index), value) if isinstance(value, Value) else value

    def _read(self, index: int) -> _Argument:
        if index in self.bound:
            return self.bound[index]
        if variable := self._variable_tensor(index):
            return self.variables[variable]
        value = self.bound[index] = self.declared(index)
        if value.data is None and index in self.broken:
            value.shape = value.shape or None
        elif value.data is None:
            require(value.nbytes == 0, f"tensor {index} is read before it is written")
            value.data = np.empty(value.dims, value.dtype)
        return value

    def _variable_tensor(self, index: int) -> _Variable | None:
        tensor = self.subgraph.tensor(index)
        is_variable = tensor.number(5, "?") and tensor.number(1, "b") != RESOURCE
        return _Variable(f"tensor {self.index}.{index}") if is_variable else None

    def _fresh(self, index: int) -> Value:
        """An operator's output. An empty shape is an unknown one, unless the file marks it as a scalar's."""
        value = self.declared(index)
        require(value.data is None and index not in self.bound, f"tensor {index} already has a value")
        if value.shape == () and not self.subgraph.tensor(index).number(8, "?"):
            return like(value, None)
        return value if self.translation.trusts_extents else like(value, self._loosened(value.shape))

    def _loosened(self, shape: Shape | None) -> Shape | None:
        return shape if shape is None or self.translation.trusts_extents else (None,) * len(shape)

    def _operator(self, operator: Table, code: OperatorCode) -> Sequence[_Argument]:
        name, structural = _name(code), STRUCTURAL.get(code.builtin)
        builtin = find_builtin(code.builtin, code.custom_name)
        if not (structural or builtin or name == _TRANSPOSED_CONVOLUTION):
            raise invalid("an unknown custom operator" if code.builtin == CUSTOM else "not supported")
        if code.version > (newest := NEWEST_VERSIONS.get(name, 1)):
            raise invalid(f"version {code.version} is not supported; the newest is {newest}")
        operator.refuse_fields_past(WIDTHS["Operator"], "the operator")
        indexes, written = operator.numbers(1, "i"), operator.numbers(2, "i")
        require(len(set(written)) == len(written), "two of its outputs are one tensor")
        if structural:
            arguments = [self._read(index) for index in indexes]
            results = structural.translate(self, arguments, options_table(operator, structural.options))
            require(len(results) == len(written), f"expected {len(results)} outputs, got {len(written)}")
            return list(map(self._as_declared, written, results))
        use = self._call_of(operator, builtin, indexes, written)
        updated = [indexes[position] if position < len(indexes) else -1 for position in use.builtin.states]
        for position, index in zip(use.builtin.states, updated, strict=True):
            is_own = index >= 0 and self._variable_tensor(index) and indexes.count(index) == 1
            require(is_own, f"input {position} must be a variable tensor that no other input shares")
            use.outputs.append(like(use[position], use[position].shape))
        self.graph.nodes.append(self.translation.matcher.node(use))
        for index, value in zip(updated, use.outputs[len(written) :], strict=True):
            self._bind(index, value)
        return use.results

    def _call_of(
        self, operator: Table, builtin: Builtin | None, indexes: Sequence[int], written: Sequence[int]
    ) -> Call:
        inputs = [None if index == -1 else _tensors([self._read(index)])[0] for index in indexes]
        outputs = [self._fresh(index) for index in written]
        if builtin is None:
            return legacy.transposed_convolution(inputs, outputs, self.file.custom_options(operator))
        if builtin.code == CUSTOM:
            options = flexible_options(self.file.custom_options(operator), builtin)
            return Call(builtin, inputs, legacy.shape_detections(options, outputs), options)
        use = Call(builtin, inputs, outputs, builtin_options(operator, builtin))
        intermediates = operator.numbers(8, "i")
        require(len(intermediates) <= 12, "no operator has over 12 intermediates")
        use.intermediates = [self.declared(index).info for index in intermediates]
        for position, (index, value) in enumerate(zip(indexes, inputs, strict=True)):
            if value and value.data is not None:
                packed.check_unpacking(use, position, self.subgraph.tensor(index))
        if builtin.name == "RESHAPE":
            legacy.give_reshape_its_shape(use, operator)
        return use

    def _quantized_as(self, model: Value, value: Value) -> Value:
        """The same stored numbers under the quantization of `model`."""
        require(model.dtype == value.dtype, f"expected {model.dtype}, got {value.info}")
        if model.quantization == value.quantization:
            return value
        result = like(model, value.shape)
        check_quantization(result)
        if value.data is not None:
            return replace(result, data=value.data)
        self.graph.nodes.append(call("BITCAST", [value], result).as_generic())
        return result

    def densify(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        return arguments  # Sparse constants are made dense as they are read.

    def handle(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        identity = tuple(bytes(options.view(slot)) if options else b"" for slot in (0, 1))
        return [_Variable(f"{options.text(0)}/{options.text(1)}" if options else "/", identity)]

    def read(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        variable = _variable(arguments, count=1)
        require(variable in self.variables, f"variable {variable.name!r} has no constant initial value")
        return [self.variables[variable]]

    def assign(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        variable = _variable(arguments, count=2)
        [value] = _tensors(arguments[1:])
        self.variables[variable] = self._quantized_as(self.variables.get(variable, value), value)
        return []

    def once(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        """The initializer runs here, and the constants that it assigns become the initial state."""
        initializer, assigned = _callee(options, 0), dict(self.variables)
        if initializer in self.translation.initializers:
            return []
        _Scope(self.translation, initializer, Graph(), assigned, self.depth + 1).run([])
        self.translation.initializers.add(initializer)
        for variable, value in assigned.items():
            if value is not self.variables.get(variable):
                require(variable not in self.variables, f"variable {variable.name!r} already has a value")
                require(self.depth == 0, "only the main subgraph may initialize variables")
                require(value.data is not None, f"variable {variable.name!r} has no constant initial value")
                self.variables[variable] = self.translation.start(variable, value)
        return []

    def inline(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        """A composite operator comes with a subgraph that spells it out."""
        scope = _Scope(self.translation, _callee(options, 1), self.graph, self.variables, self.depth + 1)
        return scope.run(arguments)

    def branch(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        require(arguments, "expected a condition")
        condition, rest = _as_condition(self.graph, arguments[0]), arguments[1:]
        (then, results), (otherwise, others) = (self._call(_callee(options, slot), rest) for slot in (0, 1))
        require(_handles(results) == _handles(others), "its branches must give the same variables' handles")
        inputs = [condition, _operand(then), _operand(otherwise), *self._passed(rest)]
        shapes = [
            common_shape(a.shape, b.shape) for a, b in zip(then.outputs, otherwise.outputs, strict=False)
        ]
        outputs = [like(value, shape) for value, shape in zip(then.outputs, shapes, strict=False)]
        self.graph.nodes.append(IF.node(inputs, outputs))
        return self._returned(results, outputs)

    def loop(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        body, results = self._call(_callee(options, 1), arguments)
        if not all(fits(a.shape, b.shape) for a, b in zip(body.inputs, body.outputs, strict=False)):
            self.translation.trusts_extents = False  # A tensor grows, and the file has only its first shape.
            body, results = self._call(_callee(options, 1), arguments)
        test, verdict = self._call(_callee(options, 0), arguments)
        require(len(verdict) == 1, f"the condition must have 1 output, got {len(verdict)}")
        unchanged = test.outputs[1:] == test.inputs[len(test.inputs) - len(self.variables) :]
        require(unchanged, "the condition may not assign variables")
        test.outputs = [_as_condition(test, verdict[0])]
        require(
            _handles(results) == _handles(arguments), "the body must give what it takes, handles in place"
        )
        passed = self._passed(arguments)
        outputs = [like(value, value.shape) for value in body.inputs]
        self.graph.nodes.append(WHILE.node([_operand(test), _operand(body), *passed], outputs))
        return self._returned(results, outputs)

    def _passed(self, arguments: Sequence[_Argument]) -> list[Value]:
        return [each for each in arguments if isinstance(each, Value)] + list(self.variables.values())

    def _call(self, index: int, arguments: Sequence[_Argument]) -> tuple[Graph, list[_Argument]]:
        """The callee as a graph of its own, and its results. Handles are resolved here and never passed."""
        variables = {variable: like(value, value.shape) for variable, value in self.variables.items()}
        graph = Graph()
        scope = _Scope(self.translation, index, graph, dict(variables), self.depth + 1)
        require(
            len(scope.subgraph.inputs) == len(arguments),
            f"subgraph {index} must take {len(arguments)} inputs",
        )
        parameters = [
            like(
                given, self._loosened(common_shape(given.shape, scope.declared(tensor).shape or given.shape))
            )
            if isinstance(given, Value)
            else given
            for given, tensor in zip(arguments, scope.subgraph.inputs, strict=True)
        ]
        results = scope.run(parameters)
        graph.inputs = [each for each in parameters if isinstance(each, Value)] + list(variables.values())
        graph.outputs = [each for each in results if isinstance(each, Value)]
        graph.outputs += [scope.variables[variable] for variable in variables]
        return graph, results

    def _returned(self, results: Sequence[_Argument], outputs: Sequence[Value]) -> list[_Argument]:
        remaining = iter(outputs)
        returned = [next(remaining) if isinstance(each, Value) else each for each in results]
        self.variables.update(zip(list(self.variables), remaining, strict=True))
        return returned


class _Structural(NamedTuple):
    """An operator that shapes the graph and has no kernel."""

    name: str
    translate: Callable[[_Scope, list[_Argument], Table | None], list[_Argument]]
    options: OptionsTable = NO_OPTIONS


STRUCTURAL = {
    118: _Structural("IF", _Scope.branch, OptionsTable(92, 2)),
    119: _Structural("WHILE", _Scope.loop, OptionsTable(93, 2)),
    124: _Structural("DENSIFY", _Scope.densify),
    129: _Structural("CALL_ONCE", _Scope.once, OptionsTable(103, 1)),
    142: _Structural("VAR_HANDLE", _Scope.handle, OptionsTable(111, 2)),
    143: _Structural("READ_VARIABLE", _Scope.read),
    144: _Structural("ASSIGN_VARIABLE", _Scope.assign),
    206: _Structural("STABLEHLO_COMPOSITE", _Scope.inline, OptionsTable(21, 5, "BuiltinOptions2")),
}


def _name(code: OperatorCode) -> str:
    if code.builtin == CUSTOM:
        name = code.custom_name
        return name if name.isidentifier() and len(name) < 100 else repr(name[:100])
    known = find_builtin(code.builtin, "") or STRUCTURAL.get(code.builtin)
    return known.name if known else NOT_RUN.get(code.builtin, f"builtin {code.builtin}")


def _handles(arguments: Sequence[_Argument]) -> list[_Variable | None]:
    return [each if isinstance(each, _Variable) else None for each in arguments]


def _tensors(arguments: Sequence[_Argument]) -> list[Value]:
    values = [each for each in arguments if isinstance(each, Value)]
    require(len(values) == len(arguments), "expected a tensor, got a variable's handle")
    return values


def _variable(arguments: Sequence[_Argument], count: int) -> _Variable:
    if len(arguments) != count or not isinstance(arguments[0], _Variable):
        raise invalid(f"expected {count} inputs, the first from VAR_HANDLE")
    return arguments[0]


def _callee(options: Table | None, slot: int) -> int:
    return int(options.number(slot, "i")) if options else 0


def _operand(graph: Graph) -> Value:
    require(graph.outputs, "a subgraph needs an output")
    return Value(type=OperandType.SUBGRAPH, dtype=np.dtype(np.uint32), shape=(), subgraph=graph)


def _as_condition(graph: Graph, argument: _Argument) -> Value:
    """The HAL's conditions have shape [1], and LiteRT's are mostly scalars."""
    [value] = _tensors([argument])
    if value.shape == (1,):
        return value
    condition = like(value, (1,))
    graph.nodes.append(call("RESHAPE", [value, constant([1])], condition).as_generic())
    return condition
