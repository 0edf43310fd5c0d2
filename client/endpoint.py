"""Where a server is, and how gRPC is set up to reach it."""

from dataclasses import dataclass

from nnhal.client.runtime import Metadata

# A lost server is noticed within the sum of these two. The server permits pings this frequent.
_PING_AFTER_MS, _PING_TIMEOUT_MS = 4000, 5000

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_time_ms", _PING_AFTER_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),  # each channel has its own connection, and so its own replica
    ("grpc.enable_retries", 0),  # which would keep a copy of every request
]


@dataclass(frozen=True)
class Endpoint:
    target: str

    @property
    def metadata(self) -> Metadata:
        """Sent with every call."""
        return ()
