"""Whatever the operator reference assigns to LiteRT runs there."""

import re
from dataclasses import replace

from nnhal.client.conformance import check_outputs, load_cases
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.validation import resolve, resolve_all
from nnhal.hal.ops.signature import is_attribute
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions
from nnhal.server.kernels.litert.coverage import LOWERED
from tests.data import data_file
from tests.programs import execute


def scalar(node, name):
    return node[name].array.item()


def given(node, name):
    return name in node.binding.positions and not node[name].omitted


MEETS = {
    "": lambda node: True,
    "no sigmoid activation": lambda node: scalar(node, "activation") != 6,
    "no sigmoid activation, layer norm or parallel linking": lambda node: (
        scalar(node, "activation") != 6
        and not given(node, "fw_forget_norm")
        and given(node, "aux_input") == (given(node, "fw_aux_weights") or given(node, "fw_aux_to_forget"))
    ),
    "constant weights": lambda node: node["input_to_forget"].data is not None,
    "not int32 to uint8": lambda node: (node["x"].dtype, node.outputs[0].dtype) != ("int32", "uint8"),
    "beta above 0": lambda node: scalar(node, "beta") > 0,
    "not the deprecated sparse kind": lambda node: scalar(node, "kind") != 1,
}


def is_assigned(node):
    coverage = LOWERED.get(node.operator.name)
    if coverage is None or node.inputs[0].type in coverage.except_types:
        return False
    for parameter, value in zip(node.binding.inputs, node.inputs, strict=True):
        named_int32 = parameter.type == "TENSOR_INT32" and parameter.name != "indices"
        if (
            (is_attribute(value) or named_int32 or parameter.omittable)
            and value.data is None
            and not value.omitted
        ):
            return False
    # The suite leaves a shape open only where it turns out empty, or follows from run-time parameters.
    shapes = [value.shape for value in node.inputs if not value.omitted]
    if any(shape is None or None in shape or len(shape) > 8 for shape in shapes):
        return False
    return MEETS[coverage.condition](node)


def with_constant_parameters(case):
    """The suite always feeds some operators' weights as inputs. In real models they are constants."""
    graph = resolve(case.model)
    for value, array in zip(graph.inputs[1:], case.inputs[1:], strict=True):
        value.data, value.omitted = array, array is None
    del graph.inputs[1:]
    return replace(case, model=to_model(graph), inputs=case.inputs[:1])


def test_every_case_that_the_reference_assigns_to_litert_runs_there():
    ran, elsewhere = set(), []
    for case in load_cases(data_file("conformance")):
        if case.expect_failure:
            continue
        if len(case.model.main.operations) == 1 and re.search("LSTM|RNN|LSH|TILE", str(case.operations)):
            case = with_constant_parameters(case)
            check_outputs(case, execute(case.model, *case.inputs))
        for partition in compile_model(case.model, CompileOptions()).partitions:
            if partition.engine == "litert":
                ran.update(partition.operators)
            elif partition.engine != "folded" and LOWERED.keys() & partition.operators:
                nodes = resolve_all(case.model)[partition.subgraph].nodes
                elsewhere += [
                    f"{case.name}: {nodes[at]}" for at in partition.operations if is_assigned(nodes[at])
                ]
    assert not elsewhere
    assert ran >= LOWERED.keys() - {"FILL"}  # whose small cases are folded
