"""`nnhal demo`."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import click
import numpy as np

from nnhal.cli.digits import load_digits
from nnhal.cli.options import ServerOptions, server_options

_PASSES = 20


@click.command()
@server_options
def demo(server: ServerOptions) -> None:
    """Start a server and classify handwritten digits through it."""
    network, images, digits = load_digits()
    seconds: list[float] = []
    with _timed(seconds):
        device = server.open()
    with device:
        _show("server", f"{device.get_version_string()}, ready in {seconds.pop() * 1e3:.0f} ms")
        for attempt in ("prepare", "again"):
            with _timed(seconds):
                model = device.prepare(network)
            how = "cache hit, nothing uploaded" if model.from_cache else "uploaded and compiled"
            _show(attempt, f"{seconds.pop() * 1e3:.1f} ms, {how}")
        with model.burst() as burst:
            guesses = [scores.argmax() for [scores] in burst.map(images)]
            right = np.count_nonzero(guesses == digits)
            _show(
                "accuracy",
                f"{right / len(digits):.1%}: {right} of {len(digits)} digits held out from training",
            )
            for image in images:
                with _timed(seconds):
                    burst.run(image)
            _show(
                "latency",
                f"{statistics.median(seconds) * 1e6:.0f} us, the median of one at a time in a burst",
            )
            with _timed(seconds):
                count = sum(1 for _ in burst.map(np.tile(images, (_PASSES, 1, 1))))
            _show("throughput", f"{count / seconds.pop():,.0f} images a second, pipelined")


@contextlib.contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start)


def _show(heading: str, text: str) -> None:
    click.echo(f"{heading:12}{text}")
