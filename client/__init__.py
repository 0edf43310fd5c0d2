"""The blocking client. `nnhal.client.aio` has the same names, awaited."""

from nnhal.client._runtime.blocking import BlockingRuntime, finish
from nnhal.client._runtime.flavours import Blocking
from nnhal.client.burst import Burst
from nnhal.client.device import CONNECT_TIMEOUT, Device
from nnhal.client.endpoint import Endpoint, Tls
from nnhal.client.execution import Execution
from nnhal.client.fence import Fence
from nnhal.client.model import PreparedModel
from nnhal.client.pending import Pending
from nnhal.client.storage import Buffer, ServerMemory
from nnhal.hal.ev import Preprocess

__all__ = [
    "Blocking",
    "Buffer",
    "Burst",
    "Device",
    "Execution",
    "Fence",
    "Pending",
    "PreparedModel",
    "Preprocess",
    "ServerMemory",
    "Tls",
    "connect",
    "embedded",
]


def connect(
    target: str = "127.0.0.1:50051",
    *,
    token: str | None = None,
    tls: Tls | bool | None = None,
    timeout: float = CONNECT_TIMEOUT,
    transport: str = "",
) -> Device[Blocking]:
    """`timeout` is the time allowed for reaching the server, now and whenever the connection is lost.

    `tls=True` trusts the public authorities, and a `Tls` names other files. A `token` for another machine
    turns TLS on by itself: only `tls=False` sends it in clear.

    `transport` is what carries executions: "shm", "tcp", "grpc", or "auto" for the quickest that can be had.
    It defaults to the variable NNHAL_TRANSPORT, or else "auto".
    """
    return finish(
        Device[Blocking]._connect(BlockingRuntime(), Endpoint(target, token, tls, transport), timeout)
    )


def embedded(*, transport: str = "", **settings: object) -> Device[Blocking]:
    """Starts a private server in a child process. The other keywords are the flags of `nnhal serve`."""
    return finish(Device[Blocking]._embed(BlockingRuntime(), settings, transport))
