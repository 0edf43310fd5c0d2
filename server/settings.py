"""Everything about a server that can be set. `nnhal serve` makes a flag and a variable of each field."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

MB = 2**20


def _setting(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str = _setting("127.0.0.1:50051", "HOST:PORT or unix:PATH. Port 0 picks a free one.")
    cache_dir: str = _setting("", "Where models are kept by cache token. Empty keeps them in memory only.")
    model: tuple[str, ...] = _setting((), "NAME=PATH of a model that clients may open by name. Repeatable.")
    models_dir: str = _setting("", "A folder of models, each served under its file's or subfolder's name.")
    threads: int = _setting(0, "Threads that run models. 0 follows CPU affinity and the cgroup quota.")
    log_level: str = _setting("info", "debug, info, warning or error.")

    memory_mb: int = _setting(0, "Memory for models, tensors and queued work. 0 is 70% of what there is.")
    caller_memory_mb: int = _setting(0, "One caller's share of that. 0 is all of it.")
    memory_cache_mb: int = _setting(1024, "Memory for models that nobody holds.")
    disk_cache_mb: int = _setting(10_240, "Size of the cache directory.")
    max_message_mb: int = _setting(256, "Largest gRPC message, and so the largest inline request.")
    max_model_mb: int = _setting(4096, "Largest model.")
    max_tensor_mb: int = _setting(2047, "Largest tensor.")
    max_operations: int = _setting(200_000, "Most operations in a model.")
    max_subgraph_depth: int = _setting(32, "Deepest nesting of IF and WHILE.")
    max_objects: int = _setting(65_536, "Most handles that one caller may hold.")
    max_queued: int = _setting(8192, "Most executions that one caller may have waiting.")

    prepare_timeout: float = _setting(300.0, "Seconds that compiling one model may take.")
    fence_timeout: float = _setting(60.0, "Seconds that a client's fence may stay pending.")
    idle_timeout: float = _setting(
        600.0, "Seconds after which an unused object outside a session is released."
    )
    session_grace: float = _setting(2.0, "Seconds for which objects outlive a broken session.")
    max_connection_age: float = _setting(
        0.0, "Seconds after which clients are asked to reconnect. 0 is never."
    )
    drain_delay: float = _setting(0.0, "Seconds between failing readiness on SIGTERM and starting to drain.")
    drain_timeout: float = _setting(20.0, "Seconds that work in flight gets to finish on SIGTERM.")
    stuck_timeout: float = _setting(30.0, "Seconds of silence after which the serving process is replaced.")
    execution_timeout: float = _setting(600.0, "Seconds after which one execution counts as a stuck process.")

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str | bytes) -> "Settings":
        values = json.loads(text)
        return Settings(**{key: tuple(v) if isinstance(v, list) else v for key, v in values.items()})  # type: ignore[arg-type]
