"""The fork server: it imports the runtimes once, so that every other engine process starts with them."""

import gc
import socket
import sys

from nnhal.server.engine.loader import Loader
from nnhal.server.kernels.compiler import load_runtimes
from nnhal.server.process import tuning
from nnhal.server.process.logs import configure_logs


def serve(channel: int) -> None:
    tuning.end_group_with(sys.stdin.fileno())
    tuning.name_process("nnhal-engine")
    gc.disable()  # collecting while a large graph is being built takes a third of the time
    load_runtimes()
    tuning.yield_to_front()
    tuning.dump_no_core()
    gc.freeze()
    tuning.trim_heap()
    Loader(socket.socket(fileno=channel), memory_limit=0).serve()


if __name__ == "__main__":
    configure_logs(*sys.argv[2:])
    serve(int(sys.argv[1]))
