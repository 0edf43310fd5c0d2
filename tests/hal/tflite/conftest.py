import pytest


@pytest.fixture
def prepare(device, tmp_path):
    """Prepares the bytes of a .tflite file as a user would: from a path, on a server."""

    def prepare(file, **options):
        path = tmp_path / "model.tflite"
        path.write_bytes(bytes(file))
        return device.prepare(path, **options)

    return prepare
