"""Every final's samples, kept in a file so that events can be run again one by one."""

import dataclasses
import importlib.metadata
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from benchmarks import triton
from benchmarks.race.laps import Entry, Sample


def this_machine() -> str:
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    packages = ("ai-edge-litert", "onnxruntime", "tritonclient")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{triton.CORES} cores of {processor}, shared by client and server; {versions}"


@dataclass
class Results:
    machine: str = field(default_factory=this_machine)
    events: dict[str, list[Entry]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        events = {
            name: [Entry(**each | {"samples": [Sample(*x) for x in each["samples"]]}) for each in entries]
            for name, entries in saved["events"].items()
        }
        return cls(saved["machine"], events)

    def save(self, path: Path) -> None:
        (partial := path.with_suffix(".partial")).write_text(json.dumps(dataclasses.asdict(self)))
        partial.replace(path)
