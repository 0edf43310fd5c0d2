import numpy as np

from benchmarks.proxy import Proxy
from examples.chain import Chain
from nnhal.client import connect
from tests.servers import Served


def test_the_chain_needs_no_reply_and_moves_no_intermediate_tensor():
    x = np.ones((1, 16), np.float32)
    with Served() as server, Proxy(server.target) as proxy, connect(proxy.target, transport="grpc") as device:
        chain = Chain(device)
        expected = chain.by_plain_calls(x)
        sent, received = proxy.bytes_to_server, proxy.bytes_to_client
        np.testing.assert_array_equal(chain.by_fences(x), expected)
        smallest_intermediate = 512 * 4
        assert max(proxy.bytes_to_server - sent, proxy.bytes_to_client - received) < smallest_intermediate

        proxy.stall(60)
        fence = chain.first.submit(x, outputs=[chain.a])
        assert chain.second.submit(chain.a, outputs=[chain.b], wait_for=[fence]).handle
