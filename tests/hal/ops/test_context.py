import numpy as np
import pytest

from nnhal.hal import HalError
from nnhal.hal.ops.context import MemsetWorkspace, OpArg, OpArgDef, OpArgType, OpContext, OpImplMode

X = np.zeros((2, 3))


def test_every_kind_of_value_has_its_tag():
    values = [X, [X, None], np.array(1), "a", True, -1, np.uint32(1), np.float32(1), 1.0, X.dtype]
    values += [(1, 2), [np.uint8(1)], (1, 2.5), [False], OpImplMode.HIGH_PRECISION, MemsetWorkspace([X])]
    assert [OpArg.of(value).type for value in values] == list(OpArgType)
    with pytest.raises(HalError, match="labels must be"):
        OpArg.of(["a", "b"], "labels")


def test_lists_keep_their_order_and_their_gaps():
    context = OpContext(node=None, inputs=[X, None, X], outputs=[X], attributes={"b": 1, "a": "x"})
    inputs = context.get_op_arg(OpArgDef.INPUT)
    assert [(arg.type, arg.value is None) for arg in inputs] == [(0, False), (0, True), (0, False)]
    assert context.get_op_arg(OpArgDef.ATTR) == ((OpArgType.INT, 1, "b"), (OpArgType.STRING, "x", "a"))
    assert [arg.value for arg in context.get_op_arg(OpArgDef.OUTSHAPE)] == [(2, 3)]
    assert [context.get_op_arg(kind) is None for kind in (-1, 6, 7, 8)] == [True, False, True, True]
    assert [kind for kind in OpArgDef if context.contains_op_arg_type(kind)] == [0, 1, 2, 4]
    with pytest.raises(HalError, match="input 1 may not be omitted"):
        context.tensor(1)

    seen = []
    assert inputs.visit_by(lambda index, arg: seen.append(index) or 7 * (arg.value is None)) == 7
    assert inputs.visit_by(lambda index, arg: seen.append(index)) == 0
    assert inputs.visit_at(2, lambda index, arg: index + arg.value.size) == 8
    assert seen == [0, 1, 0, 1, 2]


def test_only_the_first_workspace_is_taken():
    context, first = OpContext(node=None, inputs=[], outputs=[]), [X]
    context.append_op_workspace_arg(first)
    context.append_op_workspace_arg([X, X])
    [workspace] = context.get_op_arg(OpArgDef.WORKSPACE)
    assert workspace.type == OpArgType.TENSOR_LIST
    assert workspace.value is first
