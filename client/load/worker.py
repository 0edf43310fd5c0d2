"""A client process. It obeys the tester over the socket that is its standard input, and ends with it."""

import asyncio
import gc
import os
from multiprocessing.connection import Connection
from typing import Any

import uvloop

from nnhal.client.endpoint import Endpoint
from nnhal.client.load.generator import Generator
from nnhal.client.load.kserve import KServeSender, KServeStreamSender
from nnhal.client.load.plan import Workload, share
from nnhal.client.load.records import Start, Stop
from nnhal.client.load.samples import samples_for
from nnhal.client.load.senders import BurstSender, Sender, SingleSender
from nnhal.hal import HalError

_SENDERS: dict[str, type[Sender]] = {
    "burst": BurstSender,
    "single": SingleSender,
    "kserve": KServeSender,
    "kserve-stream": KServeStreamSender,
}
# At a fixed rate, a request waits unmade while this many, or this many bytes, are unanswered.
_MOST_OUTSTANDING = 4096
_MOST_OUTSTANDING_BYTES = 256 * 2**20


async def _serve(pipe: Connection, endpoint: Endpoint, workload: Workload, index: int) -> None:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(_fail)
    commands: asyncio.Queue[Start | Stop] = asyncio.Queue()
    loop.add_reader(pipe.fileno(), lambda: commands.put_nowait(pipe.recv()))
    os.set_blocking(pipe.fileno(), True)  # which add_reader undid
    count = max(share(workload.connections, index, workload.processes), 1)
    senders = [_SENDERS[workload.protocol](endpoint, workload) for _ in range(count)]
    try:
        for sender in senders:
            await sender.open()
        arrays = samples_for(workload, senders[0].inputs)
        samples = [senders[0].encode(sample) for sample in arrays]
    except (HalError, OSError) as error:
        pipe.send(error)
        return
    nbytes = sum(array.nbytes for array in arrays[0])
    most_outstanding = min(_MOST_OUTSTANDING, _MOST_OUTSTANDING_BYTES // (nbytes + 1) + 2)
    gc.freeze()  # a full collection would show in the percentiles
    pipe.send(nbytes)
    while True:
        command = await commands.get()
        if isinstance(command, Start):
            generator = Generator(workload, index, command, senders, samples, most_outstanding, pipe.send)
            running = asyncio.create_task(generator.run())
            running.add_done_callback(lambda task: pipe.send(task.result()))
        else:
            generator.stop(command.end)


def _fail(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Either the tester has gone, or this is a bug, after which the figures could not be trusted."""
    if not isinstance(context.get("exception"), EOFError | ConnectionError):
        loop.default_exception_handler(context)
    os._exit(1)


if __name__ == "__main__":
    parent = Connection(0)
    try:
        uvloop.run(_serve(parent, *parent.recv()))
    except (EOFError, ConnectionError):
        os._exit(1)
