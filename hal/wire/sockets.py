"""How both ends set up a direct channel's TCP socket."""

import socket
import sys

# With these, a peer that has gone silent is noticed within about ten seconds, as it is by gRPC's pings.
_PROBE_AFTER_SECONDS, _PROBE_EVERY_SECONDS, _PROBES = 4, 2, 3


def tune_tcp(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_AFTER_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_EVERY_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)


def give_up_unacknowledged(connection: socket.socket, wanted: bool) -> None:
    """Probes are sent only on an idle connection, so this covers one that has data in flight.

    It also gives up on a live peer that reads nothing for as long, and so must be off under back-pressure.
    """
    if sys.platform == "linux" and connection.family != socket.AF_UNIX:
        seconds = _PROBE_AFTER_SECONDS + _PROBES * _PROBE_EVERY_SECONDS if wanted else 0
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000)
