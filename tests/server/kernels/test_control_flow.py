import numpy as np

from nnhal.hal import ExtensionNameAndPrefix, ModelBuilder, OperandType
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.graph.validation import resolve
from nnhal.hal.ops.control import IF
from nnhal.hal.tensor import TensorInfo
from nnhal.server.kernels.contract import Run
from tests.programs import compiled, engines, execute, fails


def collatz():
    b = ModelBuilder()

    def step(n, count):
        half = b.div(n, 2)
        even = b.equal(b.mul(half, 2), n)
        return b.if_(even, lambda n, half: half, lambda n, half: b.add(b.mul(n, 3), 1), n, half), b.add(
            count, 1
        )

    return b.build(b.while_(lambda n, count: b.not_equal(n, 1), step, b.input("n", (1,), "int32"), 0)[1])


def nested_ifs(depth):
    """Both branches of each IF are the one graph below it, so there are 2 ** depth paths."""
    b = ModelBuilder()
    graph = resolve(b.build(b.logical_not(b.input("flag", (1,), "bool"))))
    for _ in range(depth):
        flag, result = (Value.of(TensorInfo(shape=(1,), dtype=np.dtype(bool))) for _ in range(2))
        branch = Value(type=OperandType.SUBGRAPH, dtype=np.dtype(np.uint32), shape=(), subgraph=graph)
        graph = Graph(
            nodes=[IF.node([flag, branch, branch, flag], [result])], inputs=[flag], outputs=[result]
        )
    return to_model(graph)


def test_a_branch_within_a_loop(device):
    model = device.prepare(collatz())
    assert [model.run(np.int32([n]))[0].item() for n in (1, 6, 27)] == [0, 8, 111]


def test_an_endless_loop_ends_at_either_timeout(device):
    model = device.prepare(collatz())
    with fails("MISSED_DEADLINE_TRANSIENT", "WHILE.*timeout of 0.01 s"):
        model.run(np.int32([0]), loop_timeout=0.01)
    with fails("MISSED_DEADLINE_TRANSIENT"):
        model.run(np.int32([0]), timeout=0.05, loop_timeout=15)


def test_bodies_reach_litert_and_may_change_shapes():
    b = ModelBuilder()
    _, y = b.while_(
        lambda i, y: b.less(i, 3),
        lambda i, y: (b.add(i, 1), b.concatenation(y, b.neg(y), axis=0)),
        0,
        b.input("x", (None,)),
    )
    model = b.build(y)
    assert any(engine == "litert" and "CONCATENATION" in names for engine, *names in engines(compiled(model)))
    assert execute(model, np.float32([1]))[0].tolist() == [1, -1, -1, 1, -1, 1, 1, -1]


def test_shared_subgraphs_are_compiled_once():
    assert execute(nested_ifs(32), np.array([True]))[0].tolist() == [False]


def test_deep_nesting_is_refused_without_recursion():
    with fails("RESOURCE_EXHAUSTED_PERSISTENT", "nested 3000 deep"):
        compiled(nested_ifs(3000), tuned=False)


def test_a_refusal_in_a_body_is_its_callers(device):
    b = ModelBuilder()
    x = b.relu(b.input("x", (2,)))
    model = b.build(b.if_(b.input("flag", (1,), "bool"), b.exp, b.neg, x))
    model.referenced[1].operations[0].type = 1 << 16
    model.extension_name_to_prefix = [ExtensionNameAndPrefix(name="vendor.magic", prefix=1)]
    [(index, reason)] = device.get_refusals(model).items()
    assert index == 1
    assert "vendor.magic" in reason


def test_state_belongs_to_the_run_and_survives_a_failure():
    b = ModelBuilder()
    total = b.state([10.0])
    b.set_state(total, b.add(total, b.gather([1.0, 2.0], b.input("index", (1,), "int32"))))
    program = compiled(b.build(total))
    instance, carried = program.instantiate(), Run()
    carried.state = []

    def step(index, run):
        return instance([np.int32([index])], run)[0].item()

    assert program.stateful
    assert program.state_dtypes == [np.float32]
    assert [step(1, carried), step(0, Run()), step(0, carried)] == [10, 10, 12]
    with fails("INVALID_ARGUMENT"):
        step(2, carried)
    assert step(0, carried) == 13
