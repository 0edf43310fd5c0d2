import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    """A blocking client of a real server, shared by the tests that leave it as they found it."""
    from nnhal.client import embedded

    with embedded() as device:
        yield device
