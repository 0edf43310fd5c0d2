"""Device buffers, as the vendor suite checks them."""

import numpy as np
import pytest

from nnhal.client import connect
from nnhal.hal import BufferDesc, BufferRole, Memory, ModelBuilder, Quantization
from tests.networks import adder, floats, request_for, row, status_of, sum_and_product

ROLE = BufferRole()
TYPES = [("float32", None), ("float16", None), ("uint8", Quantization(1.0)), ("int8", Quantization(1.0))]
INVALID = "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ([], []),
        ([BufferRole(model_index=2)], []),
        ([BufferRole(model_index=-1)], []),
        ([BufferRole(io_index=1)], []),
        ([], [BufferRole(io_index=-1)]),
        *(([BufferRole(probability=probability)], []) for probability in (10, 0, -0.5)),
        ([ROLE, ROLE], []),
        ([], [ROLE, BufferRole(model_index=1)]),
    ],
)
def test_bad_roles(device, inputs, outputs):
    model = device.prepare(adder())
    assert status_of(device.allocate, BufferDesc(), [model, model], inputs, outputs) == INVALID


def test_a_null_released_or_foreign_model(device):
    with connect(device.target) as other:
        (released := device.prepare(adder())).release()
        for model in (None, released, other.prepare(adder())):
            assert status_of(device.allocate, BufferDesc(), [model], [ROLE]) == INVALID


@pytest.mark.parametrize(
    "other",
    [
        {"dtype": "int8"},
        {"quantization": Quantization(2.0)},
        {"quantization": Quantization(1.0, 3)},
        {"shape": (4,)},
        {"shape": (2, 4)},
    ],
)
def test_roles_that_disagree(device, other):
    base = {"dtype": "uint8", "quantization": Quantization(1.0)}
    models = [device.prepare(adder(**base)), device.prepare(adder(**base | other))]
    assert status_of(device.create_buffer, input_of=models) == INVALID


def test_a_descriptor_that_disagrees(device):
    for shape in ([4], [2, 4], [1, -4]):
        assert status_of(device.create_buffer, input_of=[device.prepare(adder())], shape=shape) == INVALID
    network = adder()
    [activation] = [index for index, each in enumerate(network.main.operands) if not each.dimensions]
    operand = network.main.operands[activation]
    operand.lifetime, operand.location = (
        network.main.operands[network.main.input_indexes[0]].lifetime,
        type(operand.location)(),
    )
    network.main.input_indexes = [*network.main.input_indexes, activation]
    network.interface.input_names = ["x", "activation"]
    scalar_role = [(device.prepare(network), 1)]
    assert status_of(device.create_buffer, input_of=scalar_role, shape=[1]) == INVALID
    assert status_of(device.create_buffer(input_of=scalar_role).copy_from, Memory(data=bytes(4))) == "NONE"


@pytest.mark.parametrize(("dtype", "quantization"), TYPES)
def test_copying_in_and_out(device, dtype, quantization):
    buffer = device.create_buffer(input_of=[device.prepare(adder(1, (None, 4), dtype, quantization))])
    data = np.arange(8, dtype=dtype).tobytes()
    assert status_of(buffer.copy_to, Memory(size=len(data))) == "GENERAL_FAILURE"
    for size, dimensions in [
        (0.5, [2, 4]),
        (2, [2, 4]),
        (1, [8]),
        (1, [4, 2]),
        (1, [0, 4]),
        (1, [3, 4]),
        (1, []),
    ]:
        buffer.copy_from(Memory(data=data), [2, 4])
        assert status_of(buffer.copy_from, Memory(data=bytes(int(len(data) * size))), dimensions) == INVALID
        assert status_of(buffer.read) == "GENERAL_FAILURE"
    buffer.copy_from(Memory(data=data), [2, 4])
    assert buffer.copy_to(Memory(size=len(data))) == data
    for size in (len(data) // 2, len(data) * 2):
        assert status_of(buffer.copy_to, Memory(size=size)) == INVALID
    buffer.copy_to((memory := device.create_memory(len(data))).memory)
    assert memory.read() == data


@pytest.mark.parametrize(("dtype", "quantization"), TYPES)
def test_an_output_initialises_a_buffer(device, execute, dtype, quantization):
    model, ones = device.prepare(adder(1, (1, 4), dtype, quantization)), np.ones((1, 4), dtype)
    buffer = device.create_buffer(input_of=[model], output_of=[model])
    reading = request_for([buffer], [ones.nbytes])
    assert status_of(execute, model, reading) == "GENERAL_FAILURE"
    assert execute(model, request_for([ones], [buffer])).outputs == [b""]
    assert execute(model, reading).outputs == [(ones * 3).tobytes()]


def test_a_buffer_serves_only_its_roles(device, execute):
    model, twin = device.prepare(sum_and_product()), device.prepare(sum_and_product())
    buffer = device.create_buffer(input_of=[model])
    buffer.write(row(2))
    assert status_of(execute, model, request_for([buffer, row(1)], [16, 16])) == "NONE"
    assert status_of(execute, twin, request_for([buffer, row(1)], [16, 16])) == INVALID
    assert status_of(execute, model, request_for([row(1), buffer], [16, 16])) == INVALID
    assert status_of(execute, model, request_for([row(1), row(1)], [buffer, 16])) == INVALID
    request = request_for([buffer, row(1)], [16, 16])
    buffer.release()
    assert status_of(execute, model, request) == INVALID


def test_one_buffer_in_two_places(device, execute):
    model = device.prepare(sum_and_product())
    both = [(model, 0), (model, 1)]
    buffer = device.create_buffer(input_of=both, output_of=both)
    buffer.write(row(3))
    assert status_of(execute, model, request_for([buffer, row(1)], [buffer, 16])) == INVALID
    assert status_of(execute, model, request_for([row(1), row(1)], [buffer, buffer])) == INVALID
    assert floats(execute(model, request_for([buffer, buffer], [16, 16])).outputs[1]) == [9] * 4


def test_shapes_at_odds_with_a_buffer(device, execute):
    model = device.prepare(adder(shape=(None, 4)))
    buffer = device.create_buffer(input_of=[model], output_of=[model], shape=[2, 4])
    buffer.write(np.zeros((2, 4), np.float32))
    request = request_for([row(1)], [buffer])
    request.outputs[0].dimensions = [1, 4]
    assert status_of(execute, model, request) == INVALID
    assert status_of(buffer.read) == "NONE"
    assert status_of(execute, model, request_for([row(1)], [buffer])) == "GENERAL_FAILURE"
    assert status_of(buffer.read) == "GENERAL_FAILURE"


def test_an_open_buffer_takes_each_new_shape(device):
    b = ModelBuilder()
    x = b.input("x", (None, 4))
    model = device.prepare(b.build(b.concatenation(x, x, axis=0)))
    first, second = (device.create_buffer(input_of=[model], output_of=[model]) for _ in range(2))
    assert model.run(row(1), outputs=[first]) == [first]
    model.run(first, outputs=[second])
    model.run(second, outputs=[first])
    assert (second.read().shape, first.read().shape) == ((4, 4), (8, 4))
