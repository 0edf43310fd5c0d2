"""Both flavours offer the same names."""

import nnhal.client
import nnhal.client.aio


def test_both_flavours_have_the_same_names():
    assert set(nnhal.client.__all__) ^ set(nnhal.client.aio.__all__) == {"Blocking", "Asyncio"}
