"""How the time to prepare a model grows with its length: chains of 1,000 and 10,000 operations."""

import statistics
import time

from nnhal.client import embedded
from nnhal.hal import Model, ModelBuilder

SHORT, LONG = 1_000, 10_000
ROUNDS = 5


def chain(length: int, batch: int | None, offset: float) -> Model:
    """`offset` makes it a model that the server has not seen."""
    b = ModelBuilder()
    y = b.add(b.input("x", (batch, 8)), offset)
    for index in range(1, length):
        y = b.add(y, 0.5) if index % 2 else b.tanh(y)
    return b.build(y)


def main() -> None:
    print(f"| Chain | {SHORT:,} operations, ms | {LONG:,} operations, ms | Ratio |\n|---|---|---|---|")
    with embedded(cache_dir="") as device:
        for name, batch, reference in [
            ("LiteRT", 1, False),
            ("LiteRT, open batch", None, False),
            ("numpy", 1, True),
        ]:
            seconds: dict[int, list[float]] = {SHORT: [], LONG: []}
            for turn in range(ROUNDS):
                for length, times in seconds.items():
                    model = chain(length, batch, turn)
                    start = time.perf_counter()
                    with device.prepare(model, reference_kernels=reference):
                        times.append(time.perf_counter() - start)
            short, long = (statistics.median(times) for times in seconds.values())
            print(f"| {name} | {short * 1e3:,.0f} | {long * 1e3:,.0f} | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    main()
