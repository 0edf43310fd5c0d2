import numpy as np

from nnhal.hal.tflite.importer import import_tflite
from tests.programs import fails
from tests.tflite_files import Litert, TfliteFile, assert_same


def add(graph, x, y, dtype="float32", shape=(2,)):
    return graph.op("ADD", [x, y], graph.tensor(dtype, shape))


def loop(file, turn, shape=(2,), handles=0):
    """Makes the main subgraph of (count, x) apply `turn(body, x, *handles)` to x that many times."""
    graphs = file.main, file.subgraph(), file.subgraph()
    (count, x), (left, _), (remaining, before) = (
        (each.input("int32"), each.input("float32", shape)) for each in graphs
    )
    main, test, body = graphs
    outer = [handle(main) for _ in range(handles)]
    _, inner = ([each.input("resource") for _ in outer] for each in (test, body))
    test.returns(test.op("GREATER", [left, test.constant(0)], test.tensor("bool")))
    body.returns(add(body, remaining, body.constant(-1), "int32", ()), turn(body, before, *inner), *inner)
    outputs = [main.tensor("int32"), main.tensor("float32", shape), *(main.tensor("resource") for _ in outer)]
    main.op(
        "WHILE",
        [count, x, *outer],
        outputs,
        "While",
        condSubgraphIndex=test.index,
        bodySubgraphIndex=body.index,
    )
    main.returns(*outputs[:2])
    return file


def choice(file, graph, condition, x):
    """x squared, or x itself."""
    then, otherwise = file.subgraph(), file.subgraph()
    then.returns(then.op("SQUARE", [then.input("float32", [2])], then.tensor("float32", [2])))
    otherwise.returns(otherwise.input("float32", [2]))
    indexes = {"thenSubgraphIndex": then.index, "elseSubgraphIndex": otherwise.index}
    return graph.op("IF", [condition, x], graph.tensor("float32", [2]), "If", **indexes)


def handle(graph):
    return graph.op("VAR_HANDLE", [], graph.tensor("resource"), "VarHandle", container="", sharedName="total")


def initialize(file, numbers):
    setup = file.subgraph()
    setup.op("ASSIGN_VARIABLE", [handle(setup), setup.constant(numbers, "float32")], [])
    file.main.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=setup.index)


def accumulate(graph, x, variable):
    total = add(graph, graph.op("READ_VARIABLE", [variable], graph.tensor("float32", [2])), x)
    graph.op("ASSIGN_VARIABLE", [variable, total], [])
    return total


def test_if_takes_either_branch(prepare):
    file = TfliteFile()
    file.main.returns(choice(file, file.main, file.main.input("bool"), file.main.input("float32", [2])))
    with prepare(file) as model:
        for condition, expected in ((True, [4, 9]), (False, [2, 3])):
            assert model.run(np.array(condition), np.float32([2, 3]))[0].tolist() == expected


def test_if_inside_while(prepare):
    def turn(body, x):
        least = body.op("REDUCE_MIN", [x, body.constant([0])], body.tensor("float32"), "Reducer")
        small = body.op("LESS", [least, body.constant(10, "float32")], body.tensor("bool"))
        return add(body, choice(file, body, small, x), body.constant([1, 1], "float32"))

    file = TfliteFile()
    with prepare(loop(file, turn)) as model:
        for count in (0, 1, 5):
            inputs = np.array(count, np.int32), np.float32([2, 3])
            assert_same(model.run(*inputs), Litert(file)(*inputs))


def test_a_tensor_may_grow_in_a_loop(prepare):
    file = loop(
        TfliteFile(), lambda body, x: body.op("CONCATENATION", [x, x], body.tensor("float32", [-1])), [-1]
    )
    with prepare(file) as model:
        assert model.run(np.array(3, np.int32), np.float32([1, 2]))[1].tolist() == [1, 2] * 8


def test_a_tensor_may_grow_though_the_file_declares_its_first_shape(prepare):
    file = loop(TfliteFile(), lambda body, x: body.op("CONCATENATION", [x, x], body.tensor("float32", [4])))
    with prepare(file) as model:
        assert model.run(np.array(3, np.int32), np.float32([1, 2]))[1].tolist() == [1, 2] * 8


def test_the_loop_timeout_holds(prepare):
    with prepare(loop(TfliteFile(), lambda body, x: x)) as model, fails("MISSED_DEADLINE_TRANSIENT"):
        model.run(np.array(2**31 - 1, np.int32), np.float32([1, 2]), loop_timeout=0.02)


def test_a_variable_is_carried_through_a_loop_and_between_executions(prepare):
    file = TfliteFile()
    initialize(file, [10, 20])
    litert = Litert(loop(file, accumulate, handles=1))
    with prepare(file) as model, model.burst(stateful=True) as burst:
        for count in (2, 0, 1, 3):
            inputs = np.array(count, np.int32), np.float32([1, 2])
            assert_same(burst.run(*inputs), litert(*inputs))
            assert_same(model.run(*inputs), Litert(file)(*inputs))


def test_a_variable_that_is_only_read_is_a_constant(prepare):
    file = TfliteFile()
    initialize(file, [10, 20])
    file.main.returns(
        add(
            file.main,
            file.main.input("float32", [2]),
            file.main.op("READ_VARIABLE", [handle(file.main)], file.main.tensor("float32", [2])),
        )
    )
    with prepare(file) as model:
        assert not model.stateful
        assert model.run(np.float32([1, 2]))[0].tolist() == [11, 22]


def test_a_composite_operator_is_its_decomposition(prepare):
    file = TfliteFile()
    main, inner = file.main, file.subgraph()
    x = inner.input("float32", [2])
    inner.returns(add(inner, x, x))
    options = {"name": "twice", "decompositionSubgraphIndex": inner.index}
    main.returns(
        main.op(
            "STABLEHLO_COMPOSITE",
            [main.input("float32", [2])],
            main.tensor("float32", [2]),
            "StableHLOComposite",
            **options,
        )
    )
    with prepare(file) as model:
        assert model.run(np.float32([1, 2]))[0].tolist() == [2, 4]


def test_a_subgraph_that_calls_itself_is_refused():
    file = TfliteFile()
    main = file.main
    condition = main.input("bool")
    main.returns(main.op("IF", [condition, condition], main.tensor("bool"), "If"))
    with fails("INVALID_ARGUMENT", "call themselves"):
        import_tflite(bytes(file))
