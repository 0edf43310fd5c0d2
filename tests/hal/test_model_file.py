import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnhal.hal import ErrorStatus, HalError, Memory, Model, serde
from nnhal.hal.wire.model_file import decode_model, encode_model
from nnhal.hal.wire.short_form import flatten_shapes, split_shapes
from tests.networks import counter


def example():
    model = counter()
    model.pools += [Memory(data=b"weights"), Memory(handle="h")]
    return model


def test_the_file_is_the_wire_protobuf(tmp_path):
    example().save(path := tmp_path / "model.nnhal")
    assert serde.to_proto(example()).FromString(path.read_bytes()) == serde.to_proto(example())
    assert serde.to_bytes(Model.load(path)) == serde.to_bytes(decode_model(serde.to_bytes(example())))


def test_no_truncated_file_passes_for_a_model():
    data = b"".join(encode_model(example()))
    for length in range(len(data)):
        with pytest.raises(HalError, match="truncated"):
            decode_model(data[:length])


@given(st.binary(max_size=64))
def test_foreign_bytes_are_refused(data):
    with pytest.raises(HalError) as raised:
        decode_model(b"\x0a\x7f" + data)
    assert raised.value.status == ErrorStatus.INVALID_ARGUMENT


@given(st.lists(st.lists(st.integers(0, 1000), max_size=5).map(tuple), max_size=5).map(tuple))
def test_shapes_round_trip(shapes):
    assert split_shapes(flatten_shapes(shapes)) == shapes
