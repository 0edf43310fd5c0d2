"""Whatever the operator reference assigns to LiteRT runs there."""

import re
from dataclasses import replace

from nnhal.client.conformance import check_outputs, load_cases
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.validation import resolve, resolve_all
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions
from nnhal.server.kernels.litert.coverage import LOWERED
from tests.data import data_file
from tests.programs import execute
from tests.server.kernels.litert.assignment import is_assigned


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
