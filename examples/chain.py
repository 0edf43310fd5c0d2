"""Three models in a row, in one round trip: the tensors between them stay on the server.

python examples/chain.py [HOST:PORT]
"""

import sys
import time

import numpy as np

from nnhal.client import connect, embedded
from nnhal.hal import ModelBuilder


def layer(inputs, outputs):
    rng, b = np.random.default_rng(inputs), ModelBuilder()
    weights = rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float32)
    return b.build(
        b.tanh(b.fully_connected(b.input("x", (1, inputs)), weights, np.zeros(outputs, np.float32)))
    )


class Chain:
    def __init__(self, device):
        self.first, self.second, self.third = (
            device.prepare(layer(*sizes)) for sizes in [(16, 1024), (1024, 512), (512, 4)]
        )
        self.a = device.create_buffer(output_of=[self.first], input_of=[self.second])
        self.b = device.create_buffer(output_of=[self.second], input_of=[self.third])

    def by_plain_calls(self, x):
        return self.third.run(*self.second.run(*self.first.run(x)))

    def by_fences(self, x):
        """`submit` does not wait for the server, so all three are on their way before the first arrives."""
        fence = self.first.submit(x, outputs=[self.a])
        fence = self.second.submit(self.a, outputs=[self.b], wait_for=[fence])
        return self.third.submit(self.b, wait_for=[fence]).wait()


if __name__ == "__main__":
    with connect(sys.argv[1]) if sys.argv[1:] else embedded() as device:
        chain = Chain(device)
        for way in (chain.by_plain_calls, chain.by_fences):
            start = time.perf_counter()
            [result] = way(np.ones((1, 16), np.float32))
            print(f"{way.__name__}: {result[0]} in {(time.perf_counter() - start) * 1e3:.1f} ms")
