import contextlib

import pytest

from benchmarks.proxy import Proxy
from nnhal.client._channels import pool
from tests.channels.rig import DIRECT, TRANSPORTS, RawChannel, Rig
from tests.client.conftest import client  # noqa: F401
from tests.server.specimens import Wire


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("channels"), max_message_mb=8, caller_memory_mb=512) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Whatever a test does, the server must meet no bug, and be left with nothing on its ledger."""
    yield shared_server
    shared_server.expect_clean()


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(params=DIRECT)
def direct(request):
    return request.param


@pytest.fixture
async def remote(server, client, transport):  # noqa: F811
    async with client.connect(server.target, token=server.token, transport=transport) as device:
        assert device.transport == transport
        yield device


@pytest.fixture
def grpc_proxy(server):
    """In front of the gRPC port alone."""
    with Proxy(server.target) as proxy:
        yield proxy


@pytest.fixture
def far(monkeypatch):
    """Clients take the server for another machine's, and so share no memory with it."""
    monkeypatch.setattr(pool, "is_local", lambda _: False)


@pytest.fixture
def detour(monkeypatch):
    """Sends clients to another port in place of the direct one, once `gate` is set if there is one."""
    dial_tcp = pool.dial_tcp

    def install(port, gate=None):
        async def dial(runtime, host, tls, ticket, deadline):
            if gate:
                await runtime.offload(lambda: gate.wait(15))
            ticket.tcp_port = port
            return await dial_tcp(runtime, host, tls, ticket, deadline)

        monkeypatch.setattr(pool, "dial_tcp", dial)

    return install


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def wire(server):
    with Wire(server.target, server.token) as wire:
        yield wire


@pytest.fixture
def channel(wire, direct):
    """A raw one, in a session of `wire`."""
    with wire.session(), RawChannel(wire.call("ISession/openChannel"), direct) as channel:
        assert channel.admitted
        yield channel
