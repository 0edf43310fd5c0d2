"""What the front does: it starts the server, reports to its supervisor, and drains on SIGTERM."""

import asyncio
import gc
import json
import logging
import os
import signal
import sys
import threading
import time

import uvloop

from nnhal.hal import HalError
from nnhal.server.process import tuning
from nnhal.server.rpc.server import Server
from nnhal.server.settings import Settings

log = logging.getLogger("nnhal")

_TRIM_SECONDS = 1.0
_BUSY_SECONDS_BETWEEN_TRIMS = 60.0


def run(settings: Settings) -> None:
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    threading.Thread(target=_return_free_memory, daemon=True).start()
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    try:
        server = Server(settings)
        beating = asyncio.create_task(_beat(settings))
        await server.start()
    except HalError as error:
        _report(error=error.message)
        os._exit(1)
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    gc.freeze()  # what start-up made need never be scanned again
    gc.set_threshold(5000)  # nor a frame's jobs, which go by themselves
    _report(ready=server.address)
    log.info("ready", extra={"fields": server.summary()})
    await terminated.wait()
    log.info("draining")
    await server.drain()
    server.close()
    beating.cancel()
    os._exit(0)  # gRPC is left running, since stopping it would cancel calls


async def _beat(settings: Settings) -> None:
    while True:
        _report(alive=True)
        await asyncio.sleep(settings.stuck_timeout / 4)


def _report(**news: object) -> None:
    os.write(int(sys.argv[1]), json.dumps(news).encode() + b"\n")


def _exit_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)  # the supervisor holds the other end, and writes no more
    os._exit(1)


def _return_free_memory() -> None:
    trimmed_at = 0.0
    while True:
        before = time.process_time()
        time.sleep(_TRIM_SECONDS)
        worked = time.process_time()
        quiet = worked - before < _TRIM_SECONDS / 20
        if worked - trimmed_at > (0.02 if quiet else _BUSY_SECONDS_BETWEEN_TRIMS):
            tuning.trim_heap()
            trimmed_at = time.process_time()
