"""A file's subgraphs as Graphs: operators one by one, control flow as IF and WHILE, variables as state.

A variable (a resource, or a tensor that a recurrent operator updates in place) is a name for its latest
value. Control flow takes the variables in as further arguments and gives them back as further results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from nnhal.hal.enums import OperandType
from nnhal.hal.errors import HalError, concerning, invalid, require
from nnhal.hal.graph.ir import Graph, State, Value
from nnhal.hal.ops.control import IF, WHILE
from nnhal.hal.tensor import Shape, common_shape, fits
from nnhal.hal.tflite import legacy
from nnhal.hal.tflite.builtins import CUSTOM, NOT_RUN, find_builtin
from nnhal.hal.tflite.calls import Call, call, check_quantization, constant, like, with_ones
from nnhal.hal.tflite.flatbuffer import Table
from nnhal.hal.tflite.matching import Matcher
from nnhal.hal.tflite.reader import RESOURCE, File

_IF, _WHILE, _DENSIFY, _CALL_ONCE, _COMPOSITE = 118, 119, 124, 129, 206
_VAR_HANDLE, _READ_VARIABLE, _ASSIGN_VARIABLE = 142, 143, 144
_MAX_DEPTH = 32
_LISTED_PLACES = 5


@dataclass(frozen=True, slots=True)
class _Variable:
    name: str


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
    for side, values in ((scope.subgraph.inputs, graph.inputs), (scope.subgraph.outputs, graph.outputs)):
        for tensor, value in zip(side, values, strict=True):
            value.name = value.name or scope.subgraph.tensor(tensor).text(3)
    for variable, state in translation.states.items():
        state.next = scope.variables[variable]
        if state.next is state.current:
            state.current.data = state.initial
        else:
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
        self.bound.update(zip(inputs, arguments, strict=True))
        succeeded = self.translate_operators()
        if self.depth == 0:
            translation.raise_problems()
        require(succeeded, f"it needs subgraph {self.index}")
        return [self._read(tensor) for tensor in self.subgraph.outputs]

    def translate_operators(self) -> bool:
        """Carries on past any that is refused."""
        succeeded = True
        for position, operator in enumerate(self.subgraph.operators):
            code, custom_name = self.file.code(operator)
            outputs = operator.numbers(2, "i")
            try:
                results = self._operator(operator, code, custom_name)
                require(len(results) == len(outputs), f"expected {len(results)} outputs, got {len(outputs)}")
                self.bound.update(zip(outputs, results, strict=True))
            except HalError as error:
                place = f"{position} of subgraph {self.index}" if self.depth else str(position)
                self.translation.problems.setdefault((_name(code, custom_name), error.message), []).append(
                    place
                )
                self.broken.update(outputs)
                succeeded = False
        return succeeded

    def declared(self, index: int) -> Value:
        with concerning(f"tensor {index}"):
            return self.file.value(self.subgraph.tensor(index))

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

    def _operator(self, operator: Table, code: int, custom_name: str) -> Sequence[_Argument]:
        indexes = operator.numbers(1, "i")
        if structural := _STRUCTURAL.get(code):
            options = operator.table(12 if code == _COMPOSITE else 4)
            results = structural[1](self, [self._read(index) for index in indexes], options)
            if code == _READ_VARIABLE:
                return [
                    self._quantized_as(self.declared(each), *_tensors(results))
                    for each in operator.numbers(2, "i")
                ]
            return results
        builtin = find_builtin(code, custom_name)
        if builtin is None and (code, custom_name) != (CUSTOM, "Convolution2DTransposeBias"):
            raise invalid("an unknown custom operator" if code == CUSTOM else "not supported")
        inputs = [None if index == -1 else _tensors([self._read(index)])[0] for index in indexes]
        outputs = [self._fresh(index) for index in operator.numbers(2, "i")]
        if builtin is None:
            use = legacy.transposed_convolution(inputs, outputs, self.file.custom_options(operator))
        else:
            use = Call(builtin, inputs, outputs, self.file.options(operator, builtin))
            use.intermediates = [self.declared(index).info for index in operator.numbers(8, "i")[:12]]
            if builtin.name == "RESHAPE":
                legacy.give_reshape_its_shape(use, operator)
            elif builtin.code == CUSTOM:
                use.outputs = legacy.shape_detections(use.options, outputs)
        updated = []
        for position in use.builtin.states:
            variable = self._variable_tensor(indexes[position]) if position < len(indexes) else None
            if variable is None:
                raise invalid(f"input {position} must be a variable tensor")
            updated.append(variable)
            use.outputs.append(like(use[position], use[position].shape))
        self.graph.nodes.append(self.translation.matcher.node(use))
        self.variables.update(zip(updated, use.outputs[len(use.results) :], strict=True))
        return use.results

    def _quantized_as(self, model: Value, value: Value) -> Value:
        """A variable holds stored numbers, which each of its readers and writers scales in its own way."""
        require(model.dtype == value.dtype, f"expected {model.dtype}, got {value.info}")
        if model.quantization == value.quantization:
            return value
        result = like(model, value.shape)
        check_quantization(result)
        self.graph.nodes.append(call("BITCAST", [value], result).as_generic())
        return result

    def densify(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        return arguments  # Sparse constants are made dense as they are read.

    def handle(self, arguments: list[_Argument], options: Table | None) -> list[_Argument]:
        return [_Variable(f"{options.text(0)}/{options.text(1)}" if options else "/")]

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
        assigned: dict[_Variable, Value] = dict(self.variables)
        _Scope(self.translation, _callee(options, 0), Graph(), assigned, self.depth + 1).run([])
        for variable, value in assigned.items():
            if variable not in self.variables:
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
        (then, results), (otherwise, _) = (self._call(_callee(options, slot), rest) for slot in (0, 1))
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
        require(len(body.outputs) == len(body.inputs), "the body must give what it takes")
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


_Handler: TypeAlias = Callable[[_Scope, list[_Argument], Table | None], list[_Argument]]
_STRUCTURAL: dict[int, tuple[str, _Handler]] = {
    _IF: ("IF", _Scope.branch),
    _WHILE: ("WHILE", _Scope.loop),
    _DENSIFY: ("DENSIFY", _Scope.densify),
    _CALL_ONCE: ("CALL_ONCE", _Scope.once),
    _VAR_HANDLE: ("VAR_HANDLE", _Scope.handle),
    _READ_VARIABLE: ("READ_VARIABLE", _Scope.read),
    _ASSIGN_VARIABLE: ("ASSIGN_VARIABLE", _Scope.assign),
    _COMPOSITE: ("STABLEHLO_COMPOSITE", _Scope.inline),
}


def _name(code: int, custom_name: str) -> str:
    if code == CUSTOM:
        return (
            custom_name if custom_name.isidentifier() and len(custom_name) < 100 else repr(custom_name[:100])
        )
    if builtin := find_builtin(code, custom_name):
        return builtin.name
    return _STRUCTURAL[code][0] if code in _STRUCTURAL else NOT_RUN.get(code, f"builtin {code}")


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
