"""A server as its operator sees it: logs, metrics and memory."""

import json
import socket
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.servers import Served

_SIZES = ("VmRSS:", "VmHWM:")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def scrape(port):
    """Values by name and label values."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *(v for _, v in sorted(each.labels.items()))): each.value for each in samples}


class Watched(Served):
    def __init__(self, folder, popen=None, **flags):
        self.log, self._metrics_port = folder / "log", free_port()
        self._log_file = self.log.open("a")
        flags = {"log_format": "json", "log_level": "info", "metrics_listen": self._metrics_port, **flags}
        super().__init__({"stderr": self._log_file, **(popen or {})}, **flags)

    def __exit__(self, *failure):
        super().__exit__(*failure)
        self._log_file.close()

    def records(self, level=None):
        """Native runtimes write lines of their own, which are left out."""
        records = [json.loads(line) for line in self.log.read_text().splitlines() if line.startswith("{")]
        return [record for record in records if level in (None, record["level"])]

    def metrics(self):
        return scrape(self._metrics_port)

    def metric(self, *key):
        return self.metrics().get(key, 0)

    def front_bytes(self):
        """The ledger without the engine processes, which stay for a while after their work."""
        metrics = self.metrics()
        engines = sum(metrics["nnhal_engine_memory_bytes", role] for role in ("loader", "worker"))
        return metrics["nnhal_memory_used_bytes",] - engines

    def peak_bytes(self):
        """Resident memory, with shared pages counted once and the front at its highest."""
        status = Path(f"/proc/{self.processes[1].pid}/status").read_text()
        now, highest = (int(status.partition(key)[2].split()[0]) * 1024 for key in _SIZES)
        return self.resident_bytes() + highest - now
