"""What a file may say beyond the usual: the importer gives LiteRT's result, or names what it cannot carry."""

import itertools
import random

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from nnhal.hal import HalError
from nnhal.hal.tflite.builtins import BUILTINS, CUSTOM, NEWEST_VERSIONS
from nnhal.hal.tflite.importer import import_tflite
from nnhal.hal.tflite.reader import WIDTHS
from nnhal.hal.tflite.translation import STRUCTURAL
from tests.hal.tflite.test_control_flow import add, handle, initialize, loop
from tests.hal.tflite.test_operators import RNG, assert_as_litert, dense, floats
from tests.programs import execute, fails
from tests.tflite_files import Litert, TfliteFile, assert_same, fill, sparse


def refused(file, cause, **options):
    with fails("INVALID_ARGUMENT", cause):
        import_tflite(bytes(file), **options)


def layer():
    return dense(lambda main: main.constant(np.ones((4, 8), np.int8), scale=0.1))


def test_tables_are_as_wide_as_the_schemas():
    for name, width in WIDTHS.items():
        assert len(vars(getattr(schema, f"{name}T")())) == width, name
    for code, (name, _, (kind, width, union)) in STRUCTURAL.items():
        assert getattr(schema.BuiltinOperator, name) == code
        if kind:
            [table] = [key for key, number in vars(getattr(schema, union)).items() if number == kind]
            assert table.upper() == f"{name.replace('_', '')}OPTIONS"
            assert len(vars(getattr(schema, f"{table}T")())) == width


def test_the_newest_versions_are_those_of_litert():
    names = [name for name, builtin in BUILTINS.items() if builtin.code != CUSTOM]
    assert NEWEST_VERSIONS.keys() <= set(names)
    for name in [*names, *(each.name for each in STRUCTURAL.values())]:
        file, newest = TfliteFile(), NEWEST_VERSIONS.get(name, 1)
        file.main.returns(file.main.input("float32", [1]))
        file.main.op(name, [], [])
        operators, file.main.table.operators = file.main.table.operators, []
        file.model.operatorCodes[0].version = newest
        Interpreter(model_content=bytes(file))
        file.model.operatorCodes[0].version += 1
        with pytest.raises(ValueError, match="version"):
            Interpreter(model_content=bytes(file))
        file.main.table.operators = operators
        refused(file, rf"{name} \(operator 0\): version {newest + 1} is not supported")


def test_every_operator_of_the_schema_that_does_not_run_is_refused_by_its_name():
    running = {*BUILTINS, *(each.name for each in STRUCTURAL.values())}
    names = {name for name in vars(schema.BuiltinOperator) if name.isupper()}
    for name in names - running - {"CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"}:
        file = TfliteFile()
        file.main.returns(file.main.op(name, [], file.main.tensor("float32", [1])))
        refused(file, rf"cannot run {name} \(operator 0\): not supported")


def test_quant_spec_is_refused_unless_it_is_empty():
    file = layer()
    file.model.operatorCodes[0].version = 15
    file.main.table.operators[0].builtinOptions.quantSpec = []
    assert_as_litert(file, floats(2, 8))
    file.main.table.operators[0].builtinOptions.quantSpec = [1, 2, 3]
    refused(file, r"FULLY_CONNECTED \(operator 0\): the option quant_spec is not supported")


@pytest.mark.parametrize(
    ("table", "place"),
    [
        ("Model", "the model"),
        ("OperatorCode", "an operator code"),
        ("SubGraph", "a subgraph"),
        ("Operator", "the operator"),
        ("Tensor", "the tensor"),
        ("QuantizationParameters", "its quantization"),
        ("Buffer", "its buffer"),
        ("SparsityParameters", "its sparsity"),
        ("DimensionMetadata", "a level of its sparsity"),
        ("FullyConnectedOptions", "its options"),
        ("CallOnceOptions", "its options"),
        ("VarHandleOptions", "its options"),
    ],
)
@pytest.mark.parametrize("gap", [0, 30])
def test_a_field_from_a_later_schema_is_refused(monkeypatch, table, place, gap):
    file = dense(lambda main: sparse(main, np.eye(4, 8, dtype=np.int8), scale=0.1), "int8", scale=0.1)
    initialize(file, [1, 2])
    import_tflite(bytes(file))
    slot = len(vars(getattr(schema, f"{table}T")())) + gap

    def start(builder):
        builder.StartObject(slot + 1)
        builder.PrependInt32Slot(slot, 1, 0)

    monkeypatch.setattr(schema, f"{table}Start", start)
    refused(file, f"field {slot} of {place} is unknown")


@pytest.mark.parametrize(
    ("name", "table", "options", "cause"),
    [
        ("ADD", "Add", {"fusedActivationFunction": 6}, "fused_activation_function=6"),
        ("MAX_POOL_2D", "Pool2D", {"padding": -1}, "padding=-1"),
        ("MIRROR_PAD", "MirrorPad", {"mode": 2}, "mode=2"),
        ("RANDOM_UNIFORM", "Random", {"seed": 2**60 + 1}, f"seed={2**60 + 1}"),
        ("ADD", "Mul", {"fusedActivationFunction": 1}, "table 21 of BuiltinOptions,"),
        ("EXP", "StablehloIota", {"iotaDimension": 1}, "of BuiltinOptions2"),
        ("WHILE", "If", {"elseSubgraphIndex": 1}, "table 92"),
        ("TFLite_Detection_PostProcess", None, {"customOptionsFormat": 1}, "custom_options_format"),
    ],
)
def test_an_option_that_would_be_lost_is_refused(name, table, options, cause):
    file = TfliteFile()
    x = file.main.input("float32", [1])
    file.main.returns(file.main.op(name, [x, x], file.main.tensor("float32", [1]), table, **options))
    refused(file, rf"{name} \(operator 0\): .*{cause}")


@pytest.mark.parametrize("tensor", [0, 1])
@pytest.mark.parametrize(
    ("kind", "word"), [("Custom", "custom"), ("Blockwise", "blockwise"), ("MultiAxis", "multi-axis")]
)
def test_other_kinds_of_quantization_are_refused(kind, word, tensor):
    file = layer()
    file.main.table.tensors[tensor].quantization = fill(
        schema.QuantizationParametersT(),
        detailsType=getattr(schema.QuantizationDetails, f"{kind}Quantization"),
        details=getattr(schema, f"{kind}QuantizationT")(),
    )
    refused(file, f"tensor {tensor}: {word} quantization is not supported")


def test_data_that_would_be_misread_is_refused():
    file = layer()
    file.main.table.tensors[1].isVariable = True
    refused(file, "tensor 0.1 is a variable with initial data")
    file = layer()
    file.model.metadata = [fill(schema.MetadataT(), name="COMPRESSION_METADATA")]
    refused(file, "COMPRESSION_METADATA")
    refused(dense(lambda main: main.constant(np.ones((4, 8), np.int8), scale=0, zero_point=3)), "scale of 0")


def test_operators_out_of_order_are_refused():
    file = TfliteFile()
    x = file.main.input("float32", [2])
    file.main.returns(add(file.main, add(file.main, x, x), x))
    file.main.table.operators.reverse()
    refused(file, r"ADD \(operator 0\): tensor 1 is read before it is written")


def test_an_index_type_that_contradicts_its_tensor_is_refused():
    file = TfliteFile()
    main = file.main
    inputs = [main.input("float32", [2, 3]), main.constant(1)]
    main.returns(main.op("ARG_MAX", inputs, main.tensor("int32", [2]), "ArgMax", outputType=4))
    with fails("INVALID_ARGUMENT", "output_type contradicts"):
        execute(import_tflite(bytes(file)), floats(2, 3))


def test_data_inside_the_flatbuffer_comes_before_data_past_it():
    file = layer()
    fill(file.model.buffers[1], offset=4096, size=32)
    assert_as_litert(bytes(file).ljust(8192, b"\7"), floats(2, 8))


def test_sparse_tensors_may_share_their_values_and_not_their_places():
    file = TfliteFile()
    main = file.main
    first, second = np.float32([[1, 0], [0, 2]]), np.float32([[0, 1], [2, 0]])
    a, b = sparse(main, first), sparse(main, second)
    main.table.tensors[b].buffer = main.table.tensors[a].buffer
    x = main.input("float32", [2, 2])
    dense_tensors = [main.op("DENSIFY", [each], main.tensor("float32", [2, 2])) for each in (a, b)]
    main.returns(*(add(main, x, each, shape=[2, 2]) for each in dense_tensors))
    assert_same(execute(import_tflite(bytes(file)), np.zeros((2, 2), np.float32)), [first, second])


def test_sparse_weights_that_litert_pairs_with_another_kernel_are_refused():
    file = dense(lambda main: sparse(main, np.eye(4, 8, dtype=np.int8), scale=0.1))
    refused(file, "sparse weights with float32 activations")


def with_packed_weights(name, bits, width, dtype, per_channel):
    """A file whose one operator reads four rows of weights, and an input for it."""
    file = TfliteFile()
    main, is_conv = file.main, name == "CONV_2D"
    codes = np.zeros((-(-4 * width * bits // 8), 8 // bits), int)
    codes.flat[: 4 * width] = RNG.integers(0, 2**bits, 4 * width)
    data = (codes << np.arange(0, 8, bits)).sum(1).astype(np.uint8)
    scale = np.array([0.1, 0.2, 0.3, 0.4] if per_channel else 0.1)
    weights = main.constant(data, f"int{bits}", [4, *[1, 1] * is_conv, width], scale=scale)
    if name == "EMBEDDING_LOOKUP":
        main.returns(main.op(name, [main.input("int32", [2]), weights], main.tensor("float32", [2, width])))
        return file, np.int32([1, 3])
    rows, steps = [2, *[1, 1] * is_conv], None if dtype == "float32" else 0.5
    bias_dtype = {"float32": "float32", "int8": "int32", "int16": "int64"}[dtype]
    bias = main.constant(np.zeros(4, bias_dtype), scale=steps and scale * steps)
    inputs = [main.input(dtype, [*rows, width], steps), weights, bias]
    options = {"strideW": 1, "strideH": 1} if is_conv else {}
    table = "Conv2D" if is_conv else "FullyConnected"
    main.returns(main.op(name, inputs, main.tensor(dtype, [*rows, 4], steps), table, **options))
    return file, (floats(*rows, width) * 9).astype(dtype)


@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP"])
def test_packed_weights_match_litert_or_are_refused(name):
    widths, refusals = [4] if name == "CONV_2D" else [4, 2], []
    cases = list(itertools.product(widths, [32, 7], ["float32", "int8", "int16"], [False, True]))
    for case in cases:
        file, x = with_packed_weights(name, *case)
        try:
            model = import_tflite(bytes(file))
        except HalError as error:
            refusals.append(error.message)
        else:
            [actual], [expected] = execute(model, x), Litert(file)(x)
            # LiteRT's kernels for 4-bit and 8-bit weights round an int8 result that is a tie differently.
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1 if x.dtype == np.int8 else 1e-5)
    assert 0 < len(refusals) <= len(cases) / 2
    assert all("-bit weights of shape" in message for message in refusals)


def named(graph, container, name):
    return graph.op(
        "VAR_HANDLE", [], graph.tensor("resource"), "VarHandle", container=container, sharedName=name
    )


def read(graph, variable):
    return graph.op("READ_VARIABLE", [variable], graph.tensor("float32", [2]))


@pytest.mark.parametrize("names", [[("a/b", "c"), ("a", "b/c")], [("", b"\xfe"), ("", b"\xff")]])
def test_variables_with_like_names_stay_apart(names):
    file = TfliteFile()
    main = file.main
    handles = [named(main, *each) for each in names]
    for variable in handles:
        main.op("ASSIGN_VARIABLE", [variable, main.input("float32", [2])], [])
    main.returns(*(read(main, variable) for variable in handles))
    inputs = [np.float32([1, 2]), np.float32([3, 4])]
    assert_same(execute(import_tflite(bytes(file)), *inputs), inputs)


def test_an_initializer_runs_once_and_overwrites_nothing():
    file = TfliteFile()
    main = file.main
    initialize(file, [1, 2])
    main.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    main.returns(add(main, main.input("float32", [2]), read(main, handle(main))))
    assert_as_litert(file, floats(2))
    initialize(file, [3, 4])
    refused(file, "CALL_ONCE .*: variable '/total' already has a value")


def test_handles_chosen_as_the_model_runs_are_refused():
    file = TfliteFile()
    main, branches = file.main, [file.subgraph(), file.subgraph()]
    for branch, name in zip(branches, "ab", strict=True):
        branch.returns(named(branch, "", name), branch.constant([1], "float32"))
    outputs = [main.tensor("resource"), main.tensor("float32", [1])]
    main.op("IF", [main.input("bool")], outputs, "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    main.returns(outputs[1])
    refused(file, "IF .*: its branches must give the same variables' handles")

    file = loop(TfliteFile(), lambda body, x, *_: x, handles=2)
    file.main.table.operators[1].builtinOptions.sharedName = "other"
    body = file.model.subgraphs[2]
    body.outputs[2:] = body.outputs[:1:-1]
    refused(file, "WHILE .*: the body must give what it takes")


def test_what_an_operator_writes_to_a_variable_tensor_is_state(prepare):
    file = TfliteFile()
    main = file.main
    x, last = main.input("float32", [2]), main.tensor("float32", [2], isVariable=True)
    main.returns(total := add(main, x, last))
    main.op("NEG", [total], last)
    with prepare(file) as model, model.burst(stateful=True) as burst:
        assert [burst.run(np.float32([n, 0]))[0][0] for n in (1, 5, 9)] == [1, 4, 5]


def test_an_input_that_a_recurrent_operator_updates_is_read_as_updated(prepare):
    file = TfliteFile()
    main = file.main
    x, state = main.input("float32", [1, 2]), main.input("float32", [1, 2], isVariable=True)
    weights = [main.constant(floats(*shape)) for shape in ([2, 2], [2, 2], [2])]
    y = main.op("RNN", [x, *weights, state], main.tensor("float32", [1, 2]), "RNN", fusedActivationFunction=4)
    main.returns(y, main.op("SIN", [state], main.tensor("float32", [1, 2])))
    inputs = floats(1, 2), floats(1, 2)
    with prepare(file) as model:
        assert not model.stateful
        assert_same(model.run(*inputs), Litert(file)(*inputs))


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_each_subgraph_scales_stored_numbers_in_its_own_way(side):
    file = TfliteFile()
    main, inner = file.main, file.subgraph()
    options = {"name": "inner", "decompositionSubgraphIndex": 1, "compositeAttributes": [0]}
    x, stored = main.input("int8", [2], 1.0), inner.input("int8", [2], 0.5 if side == "inside" else 1.0)
    if side == "inside":
        inner.returns(inner.op("DEQUANTIZE", [stored], inner.tensor("float32", [2])))
        y = main.op("STABLEHLO_COMPOSITE", [x], main.tensor("float32", [2]), "StableHLOComposite", **options)
    else:
        inner.returns(stored)
        y = main.op(
            "STABLEHLO_COMPOSITE", [x], main.tensor("int8", [2], 0.5), "StableHLOComposite", **options
        )
        y = main.op("DEQUANTIZE", [y], main.tensor("float32", [2]))
    main.returns(y)
    assert execute(import_tflite(bytes(file)), np.int8([2, 6]))[0].tolist() == [1, 3]


def passing_on(names):
    file = TfliteFile()
    file.main.returns(*(file.main.input("float32", [1], name=name) for name in names))
    return file


def test_outputs_that_hold_one_value_keep_their_own_names():
    file = TfliteFile()
    main = file.main
    main.op("ASSIGN_VARIABLE", [variable := handle(main), main.input("float32", [2], name="x")], [])
    main.returns(*(main.op("READ_VARIABLE", [variable], main.tensor("float32", [2], name=n)) for n in "yz"))
    assert import_tflite(bytes(file)).interface.output_names == ["y", "z"]


def test_a_made_up_name_never_takes_a_real_one():
    names = import_tflite(bytes(passing_on(["a", "a", "a_1", "", "input_3"]))).interface.input_names
    assert names == ["a", "a_1_1", "a_1", "input_3_3", "input_3"]


def test_a_signatures_names_come_before_the_tensors(prepare):
    file = passing_on("xy")
    file.sign("crossed", file.main, {"y": 0, "x": 1}, {})
    file.sign("straight", file.main, {"x": 0, "y": 1}, {})
    for signature, expected in ((None, [2, 1]), ("straight", [1, 2])):
        with prepare(file, signature=signature) as model:
            assert [each.item() for each in model.run(x=[1], y=[2])] == expected


def test_every_name_means_one_tensor():
    for seed in range(300):
        choose = random.Random(seed)
        words = ["", "a", "b", "a_1", "a_2", "input_0", "input_1"]
        file = passing_on(choose.choices(words, k=3))
        for key in "st":
            file.sign(key, file.main, dict(zip(choose.sample(words, 3), range(3), strict=True)), {})
        interface = import_tflite(bytes(file)).interface
        namings = [interface.input_names, *(each.input_names for each in interface.signatures)]
        meanings = {(name, position) for names in namings for position, name in enumerate(names) if name}
        assert len(dict(meanings)) == len(meanings)
        assert all(interface.input_names)
        assert interface.signatures[0].key == "s"


def test_a_signature_that_names_an_inner_tensor_is_refused():
    file = TfliteFile()
    x = file.main.input("float32", [2])
    inner = add(file.main, x, x)
    file.main.returns(add(file.main, inner, x))
    file.sign("peek", file.main, {"x": x}, {"hidden": inner})
    refused(file, "'hidden' of signature 'peek' is no output of its subgraph", signature="peek")
