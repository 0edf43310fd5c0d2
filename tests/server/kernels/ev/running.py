"""Runs one operator as the server would, but in this process, for tests that make hundreds of models."""

import numpy as np

from nnhal.hal.graph.single_op import single_op_model
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run


def instantiate(model):
    instance = compile_model(model, CompileOptions()).instantiate()
    return lambda *inputs: instance(inputs, Run())


def run_op(name, inputs, **attributes):
    model, arrays = single_op_model(name, inputs, **attributes)
    return instantiate(model)(*arrays)


def raw(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
