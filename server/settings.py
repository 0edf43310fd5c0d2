"""Everything about a server that can be set. `nnhal serve` makes a flag and a variable of each field."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

MB = 2**20


class SettingsError(ValueError):
    pass


def _setting(default: Any, description: str, *, choices: tuple[str, ...] = (), positive: bool = False) -> Any:
    metadata = {"help": description, "choices": choices, "positive": positive}
    return dataclasses.field(default=default, metadata=metadata)


def _limit(default: float, description: str) -> Any:
    return _setting(default, description, positive=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str = _setting("127.0.0.1:50051", "HOST:PORT or unix:PATH. Port 0 picks a free one.")
    direct_listen: str = _setting(
        "", "PORT or HOST:PORT for direct channels, or off. Empty is a free port on the host of --listen."
    )
    cache_dir: str = _setting("", "Where models are kept by cache token. Empty keeps them in memory only.")
    model: tuple[str, ...] = _setting((), "NAME=PATH of a model that clients may open by name. Repeatable.")
    models_dir: str = _setting("", "A folder of models, each served under its file's or subfolder's name.")
    threads: int = _setting(0, "Cores that run models. 0 follows CPU affinity and the cgroup quota.")
    poll_us: int = _setting(
        600, "Microseconds to stay awake after a reply, while requests follow that closely."
    )

    tokens: str = _setting("", "The file of bearer tokens' hashes that `nnhal token` writes.")
    tls_cert: str = _setting("", "The server's certificate chain, as a PEM file.")
    tls_key: str = _setting("", "Its private key.")
    tls_client_ca: str = _setting("", "Require client certificates signed by one of these authorities.")
    behind_tls_proxy: bool = _setting(False, "A proxy ends TLS, so plain connections may come off loopback.")

    metrics_listen: str = _setting("", "Serve Prometheus metrics on PORT of loopback, or on HOST:PORT.")
    health_listen: str = _setting("", "Also serve health alone and without TLS, on PORT or HOST:PORT.")
    log_level: str = _setting("info", "debug logs every call.", choices=("debug", "info", "warning", "error"))
    log_format: str = _setting("text", "One record a line, either way.", choices=("text", "json"))

    memory_mb: int = _setting(0, "Memory for models, tensors and queued work. 0 is 70% of what there is.")
    caller_memory_mb: int = _setting(0, "One caller's share of that. 0 is 3/4, or all without tokens.")
    memory_cache_mb: int = _setting(1024, "Memory for models that nobody holds.")
    disk_cache_mb: int = _setting(10_240, "Size of the cache directory.")
    max_message_mb: int = _limit(256, "Largest gRPC message. It is lowered to 1/32 of the machine's memory.")
    max_model_mb: int = _limit(4096, "Largest model.")
    max_tensor_mb: int = _limit(2047, "Largest tensor.")
    max_operations: int = _limit(200_000, "Most operations in a model.")
    max_subgraph_depth: int = _limit(32, "Deepest nesting of IF and WHILE.")
    max_objects: int = _limit(65_536, "Most handles that one caller may hold.")
    max_queued: int = _limit(8192, "Most executions that one caller may have waiting.")
    max_calls: int = _limit(16_384, "Most gRPC calls and streams that one caller may have open.")
    max_connections: int = _limit(8192, "Most connections.")

    prepare_timeout: float = _limit(300.0, "Seconds that compiling one model may take.")
    fence_timeout: float = _limit(60.0, "Seconds that a client's fence may stay pending.")
    idle_timeout: float = _limit(600.0, "Seconds after which an unused object outside a session is released.")
    session_grace: float = _setting(2.0, "Seconds for which objects outlive a broken session.")
    max_connection_age: float = _setting(
        0.0, "Seconds after which clients are asked to reconnect. 0 is never."
    )
    drain_delay: float = _setting(0.0, "Seconds between failing readiness on SIGTERM and starting to drain.")
    drain_timeout: float = _setting(20.0, "Seconds that work in flight gets to finish on SIGTERM.")
    stuck_timeout: float = _limit(30.0, "Seconds of silence after which the serving process is replaced.")
    execution_timeout: float = _limit(600.0, "Seconds that one execution may run.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if expected := _fault(field, value := getattr(self, field.name)):
                raise SettingsError(f"{flag(field.name)} takes {expected}, got {value!r}")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SettingsError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise SettingsError("--tls-client-ca needs --tls-cert and --tls-key")

    @property
    def direct_address(self) -> str:
        """Empty if there is to be no direct port."""
        on_unix = self.listen.startswith("unix")
        if self.direct_listen == "off" or (not self.direct_listen and (on_unix or self.behind_tls_proxy)):
            return ""
        if not self.direct_listen or self.direct_listen.isdecimal():
            return f"{'127.0.0.1' if on_unix else self.listen.rpartition(':')[0]}:{self.direct_listen or 0}"
        return self.direct_listen

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str | bytes) -> "Settings":
        values = json.loads(text)
        return Settings(**{key: tuple(v) if isinstance(v, list) else v for key, v in values.items()})  # type: ignore[arg-type]


def _fault(field: dataclasses.Field[Any], value: Any) -> str | None:
    """What was expected, if the value is not that."""
    if choices := field.metadata["choices"]:
        return None if value in choices else f"one of {', '.join(choices)}"
    if field.type in (int, float):
        positive, whole = field.metadata["positive"], field.type is int
        if type(value) in (int, field.type) and 0 <= value < 2**31 and (value or not positive):
            return None
        return f"a {'whole ' * whole}number {'above' if positive else 'from'} 0 and below 2**31"
    if field.type in (str, bool):
        return None if type(value) is field.type else f"a {type(field.default).__name__}"
    listed = isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
    return None if listed else "a list of strings"
