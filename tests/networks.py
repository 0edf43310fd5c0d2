"""Small models with known answers, and requests for them."""

import numpy as np

from nnhal.hal import (
    DataLocation,
    HalError,
    Memory,
    ModelBuilder,
    Request,
    RequestArgument,
    RequestMemoryPool,
)


def adder(addend=1, shape=(1, 4), dtype="float32", quantization=None):
    """x + addend."""
    b = ModelBuilder()
    x = b.input("x", shape, dtype, quantization)
    return b.build(sum=b.add(x, b.constant(np.full(1, addend, dtype), quantization), **_output(quantization)))


def _output(quantization):
    return {"quantization": quantization} if quantization else {}


def sum_and_product(shape=(1, 4)):
    b = ModelBuilder()
    x, y = b.input("x", shape), b.input("y", shape)
    return b.build(sum=b.add(x, y), product=b.mul(x, y))


def heavy(layers=12):
    """Gives back its [1, 96, 96, 64] input, after many milliseconds in one native call."""
    b = ModelBuilder()
    identity = np.zeros((64, 3, 3, 64), np.float32)
    identity[range(64), 1, 1, range(64)] = 1
    x, weights, bias = (
        b.input("x", (1, 96, 96, 64)),
        b.constant(identity),
        b.constant(np.zeros(64, np.float32)),
    )
    for _ in range(layers):
        x = b.conv_2d(x, weights, bias, padding=1)
    return b.build(x)


def counter():
    """Counts up to its input: quick for a small one, and endless for infinity."""
    b = ModelBuilder()
    limit = b.input("limit", (1,))
    return b.build(b.while_(lambda n, limit: b.less(n, limit), lambda n, limit: b.add(n, 1.0), [0.0], limit))


def accumulator():
    """Stateful: the sum of all inputs so far."""
    b = ModelBuilder()
    total = b.state(np.zeros(1, np.float32))
    updated = b.add(total, b.input("x", (1,)))
    b.set_state(total, updated)
    return b.build(updated)


ENDLESS = np.float32([np.inf])


def row(value):
    return np.full((1, 4), value, np.float32)


def request_for(inputs, outputs):
    """A pool for each argument: an array (input), a size in bytes (output), or a buffer."""
    request = Request()
    for arguments, items in ((request.inputs, inputs), (request.outputs, outputs)):
        for item in items:
            if isinstance(item, np.ndarray):
                pool, length = RequestMemoryPool(pool=Memory(data=item.tobytes())), item.nbytes
            elif isinstance(item, int):
                pool, length = RequestMemoryPool(pool=Memory(size=item)), item
            else:
                pool, length = RequestMemoryPool(token=item.token), 0
            location = DataLocation(pool_index=len(request.pools), length=length)
            arguments.append(RequestArgument(location=location, dimensions=getattr(item, "shape", [])))
            request.pools.append(pool)
    return request


def floats(data):
    return np.frombuffer(data, np.float32).tolist()


def status_of(call, *args, **kwargs):
    """The name of the status that the call ends in."""
    try:
        call(*args, **kwargs)
    except HalError as error:
        return error.status.name
    return "NONE"
