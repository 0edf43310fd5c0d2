"""examples/chain.py behind a proxy that adds 20 ms each way, in round trips."""

import statistics
import time

import numpy as np

from benchmarks.proxy import Proxy
from examples.chain import Chain
from nnhal.client import connect, embedded

DELAY = 0.02
RUNS = 20


def main():
    x = np.ones((1, 16), np.float32)
    print("| Three models in a row | Round trips | Bytes on the network |\n|---|---|---|")
    with (
        embedded(listen="127.0.0.1:0") as server,
        Proxy(server.target, delay=DELAY) as proxy,
        connect(proxy.target, transport="grpc") as device,  # a direct channel would go around the proxy
    ):
        chain = Chain(device)
        for name, way in (("plain calls", chain.by_plain_calls), ("buffers and fences", chain.by_fences)):
            seconds, before = [], proxy.bytes_to_server + proxy.bytes_to_client
            for _ in range(RUNS):
                start = time.perf_counter()
                way(x)
                seconds.append(time.perf_counter() - start)
            traffic = (proxy.bytes_to_server + proxy.bytes_to_client - before) / RUNS
            print(f"| {name} | {statistics.median(seconds) / (2 * DELAY):.2f} | {traffic:,.0f} |")


if __name__ == "__main__":
    main()
