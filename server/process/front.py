"""The front, which holds the sockets. It gets its settings from its supervisor, and ends with it.

Its imports are most of the time to a first answer. Those that the fork server needs too are done once, before
that is forked. Then each does the rest of its own, side by side.
"""

import gc
import importlib
import sys

from nnhal.server.process import launch, tuning
from nnhal.server.process.logs import configure_logs
from nnhal.server.settings import Settings

_COMMON = ["nnhal.hal", "nnhal.server.engine.messages", "nnhal.server.process.host", "importlib.metadata"]


def main() -> None:
    gc.disable()  # imports leave little garbage, and scanning what they make would slow them
    settings, reports = Settings.from_json(sys.stdin.buffer.readline()), int(sys.argv[1])
    configure_logs(settings.log_level, settings.log_format)
    tuning.allow_all_open_files()
    tuning.adopt_orphans()
    for module in _COMMON:
        importlib.import_module(module)
    launch.fork_ahead(_become_fork_server, private=reports)

    from nnhal.server.process import serving

    gc.freeze()
    gc.enable()
    serving.run(settings)


def _become_fork_server(channel: int) -> None:
    from nnhal.server.engine import fork_server

    fork_server.serve(channel)


if __name__ == "__main__":
    main()
