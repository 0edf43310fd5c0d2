"""Compiled models run in process, for what a client cannot see."""

import contextlib

import pytest

from nnhal.hal import ErrorStatus, HalError
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run


def compiled(model, **options):
    return compile_model(model, CompileOptions(**options))


def execute(model, *inputs, **options):
    return compiled(model, **options).instantiate()(inputs, Run())


def engines(program):
    return [(partition.engine, *partition.operators) for partition in program.partitions]


@contextlib.contextmanager
def fails(status, match=None):
    with pytest.raises(HalError, match=match) as raised:
        yield
    assert raised.value.status == ErrorStatus[status], raised.value
