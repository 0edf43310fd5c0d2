"""Compiled models run in process, for what a client cannot see."""

import contextlib
import pickle
import weakref

import pytest

from nnhal.hal import ErrorStatus, HalError
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run


class Budget:
    """A `reserve` that counts the claims that are still held."""

    class Claim:
        pass

    def __init__(self, limit=2**40):
        self.limit = limit
        self.claims = weakref.WeakKeyDictionary()

    @property
    def used(self):
        return sum(self.claims.values())

    def __call__(self, nbytes):
        if self.used + nbytes > self.limit:
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, f"no room for {nbytes} bytes")
        self.claims[claim := self.Claim()] = nbytes
        return claim


def compiled(model, **options):
    """The program as it arrives from the helper process."""
    buffers = []
    pickled = pickle.dumps(compile_model(model, CompileOptions(**options)), 5, buffer_callback=buffers.append)
    return pickle.loads(pickled, buffers=buffers)


def execute(model, *inputs, **options):
    return compiled(model, **options).instantiate(1, Budget())(inputs, Run())


def engines(program):
    return [(partition.engine, *partition.operators) for partition in program.partitions]


@contextlib.contextmanager
def fails(status, match=None):
    with pytest.raises(HalError, match=match) as raised:
        yield
    assert raised.value.status == ErrorStatus[status], raised.value
