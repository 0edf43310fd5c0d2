"""A private server for the process that started it, which it does not outlive.

Its settings come as a line of JSON on standard input, and its address or its failure leaves as one on
standard output. The end of standard input, however the parent went, stops it.
"""

import dataclasses
import json
import os
import sys
import tempfile
import threading

from nnhal.server.process.supervisor import StartError, Supervisor
from nnhal.server.settings import Settings, SettingsError


def main() -> None:
    line = sys.stdin.buffer.readline()
    with tempfile.TemporaryDirectory(prefix="nnhal-") as folder:  # which only this user can enter
        try:
            settings = dataclasses.replace(
                Settings(listen=f"unix:{folder}/socket", log_level="warning"), **json.loads(line)
            )
            supervisor = Supervisor(
                settings, lambda address: print(json.dumps({"address": address}), flush=True)
            )
            threading.Thread(target=_stop_with_parent, args=(supervisor,), daemon=True).start()
            supervisor.run()
        except (StartError, SettingsError, TypeError) as error:
            print(json.dumps({"error": str(error)}), flush=True)


def _stop_with_parent(supervisor: Supervisor) -> None:
    os.read(sys.stdin.fileno(), 1)
    supervisor.stop(at_once=True)


if __name__ == "__main__":
    main()
