"""The asyncio client: the blocking one's names, awaited. `async with` needs no `await` of its own."""

from nnhal.client import Buffer, Burst, Device, Execution, Fence, Pending, PreparedModel, ServerMemory
from nnhal.client._runtime.aio import AsyncioRuntime
from nnhal.client._runtime.flavours import Asyncio, Awaited
from nnhal.client.device import CONNECT_TIMEOUT
from nnhal.client.endpoint import Endpoint, Tls
from nnhal.hal.ev import Preprocess

__all__ = [
    "Asyncio",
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
) -> Awaited[Device[Asyncio]]:
    """Takes what `nnhal.client.connect` takes."""
    return Awaited(
        Device[Asyncio]._connect(AsyncioRuntime(), Endpoint(target, token, tls, transport), timeout)
    )


def embedded(*, transport: str = "", **settings: object) -> Awaited[Device[Asyncio]]:
    """Starts a private server in a child process. The other keywords are the flags of `nnhal serve`."""
    return Awaited(Device[Asyncio]._embed(AsyncioRuntime(), settings, transport))
