"""The process that serves. It reads its settings from its supervisor, reports to it, and ends with it."""

import asyncio
import ctypes
import gc
import json
import logging
import os
import resource
import signal
import sys
import threading
import time

import uvloop

from nnhal.hal import HalError
from nnhal.server.logs import configure_logs
from nnhal.server.server import Server
from nnhal.server.settings import Settings

log = logging.getLogger("nnhal")

_TRIM_SECONDS = 1.0
_BUSY_SECONDS_BETWEEN_TRIMS = 60.0


def main() -> None:
    settings = Settings.from_json(sys.stdin.buffer.readline())
    configure_logs(settings.log_level, settings.log_format)
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    threading.Thread(target=_return_free_memory, daemon=True).start()
    _allow_all_open_files()
    sys.setswitchinterval(0.0005)  # a numpy kernel on a worker may keep the event loop waiting this long
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    try:
        server = Server(settings)
        beating = asyncio.create_task(_beat(server))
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
    os._exit(0)  # a worker may be inside a native call, which nothing can interrupt


async def _beat(server: Server) -> None:
    settings = server.settings
    while server.device.scheduler.workers.longest_run() < settings.execution_timeout:
        _report(alive=True)
        await asyncio.sleep(settings.stuck_timeout / 4)
    log.error("an execution has run for over %g s, so this process is given up", settings.execution_timeout)
    os._exit(1)


def _report(**news: object) -> None:
    os.write(int(sys.argv[1]), json.dumps(news).encode() + b"\n")


def _exit_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)  # the supervisor holds the other end, and writes no more
    os._exit(1)


def _return_free_memory() -> None:
    """glibc keeps what is freed in mid-heap, so a busy moment would otherwise stay resident for good."""
    trim, trimmed_at = getattr(ctypes.CDLL(None), "malloc_trim", None), 0.0
    while trim:
        before = time.process_time()
        time.sleep(_TRIM_SECONDS)
        worked = time.process_time()
        quiet = worked - before < _TRIM_SECONDS / 20
        if worked - trimmed_at > (0.02 if quiet else _BUSY_SECONDS_BETWEEN_TRIMS):
            trim(0)
            trimmed_at = time.process_time()


def _allow_all_open_files() -> None:
    """Every connection and every model held takes a descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


if __name__ == "__main__":
    main()
