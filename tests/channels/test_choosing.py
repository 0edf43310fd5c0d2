"""Which channel a client gets, and which ports a server opens."""

import asyncio
import socket
import threading
import time

import psutil
import pytest
from numpy.testing import assert_array_equal

from nnhal.client import aio, connect
from nnhal.client._channels import pool
from nnhal.hal import HalError
from nnhal.server.access import refuse_exposure
from nnhal.server.settings import Settings
from tests.channels.rig import LARGE, large, links_of
from tests.client.either import error_of, until, value_of
from tests.networks import accumulator, adder, row
from tests.servers import Served


def test_on_one_host_memory_is_shared_unless_the_variable_says_otherwise(server, device, monkeypatch):
    assert device.transport == "shm"  # an embedded one
    for variable, expected in {"": "shm", "tcp": "tcp", "grpc": "grpc"}.items():
        monkeypatch.setenv("NNHAL_TRANSPORT", variable)
        with connect(server.target, token=server.token) as remote:
            assert remote.transport == expected
    with pytest.raises(HalError, match="one of auto, shm, tcp, grpc"):
        connect(server.target, transport="udp")


@pytest.fixture(params=["closed", "filtered", "silent"])
def useless_port(request, stack):
    listener = stack.enter_context(socket.socket())
    listener.bind(("127.0.0.1", 0))
    if request.param != "closed":
        listener.listen(0 if request.param == "filtered" else 8)
    if request.param == "filtered":  # with its queue full, the kernel drops what else comes
        stack.enter_context(socket.create_connection(listener.getsockname()))
    return listener.getsockname()[1]


async def test_no_call_waits_for_a_useless_port(server, client, far, detour, useless_port, monkeypatch):
    monkeypatch.setattr(pool, "_DIAL_SECONDS", 3600)  # so a call that waited would never end
    detour(useless_port)
    async with client.connect(server.target, token=server.token) as device:
        model = await value_of(device.prepare(adder()))
        burst, fence = await value_of(model.burst()), await value_of(model.submit(row(1)))
        results = [model.run(row(1)), burst.run(row(1)), burst.submit(row(1)).result(), fence.wait()]
        assert_array_equal([await value_of(each) for each in results], [[row(2)]] * 4)
        assert device.transport == "grpc"


def test_an_asyncio_programs_exit_does_not_wait_for_one(server, far, detour, useless_port, monkeypatch):
    async def main():
        async with aio.connect(server.target, token=server.token) as device:
            await device.prepare(adder())

    monkeypatch.setattr(pool, "_DIAL_SECONDS", 15)
    detour(useless_port)
    started = time.monotonic()
    asyncio.run(main())
    assert time.monotonic() - started < 15


async def test_a_named_transport_that_cannot_be_had_is_an_error(
    server, client, far, detour, useless_port, monkeypatch
):
    monkeypatch.setattr(pool, "_DIAL_SECONDS", 0.1)
    detour(useless_port)
    for name in ("tcp", "shm"):
        error = await error_of(client.connect, server.target, token=server.token, transport=name)
        assert f"there is no {name} channel" in error


async def test_another_service_on_the_port_is_sent_no_tensor(server, far, detour, stack):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    detour(listener.getsockname()[1])
    with connect(server.target, token=server.token) as device, listener.accept()[0] as impostor:
        assert len(impostor.recv(100)) == 40
        impostor.sendall(bytes(32))
        assert_array_equal(device.prepare(adder()).run(row(1)), [row(2)])
        assert impostor.recv(100) == b""
        assert device.transport == "grpc"


async def test_bursts_move_to_a_channel_in_mid_work(server, grpc_proxy, client, far, detour):
    async def one_round():
        nonlocal total
        before = grpc_proxy.bytes_to_server
        sums = [stateful.submit([1]) for _ in range(20)]
        copies = [burst.submit(large(total)) for burst in plain]
        reachable.set() if total else None
        for pending in copies:
            assert_array_equal(await value_of(pending.result()), [large(total + 1)])
        assert [(await value_of(each.result()))[0][0] for each in sums] == [total + n + 1 for n in range(20)]
        total += 20
        return grpc_proxy.bytes_to_server - before

    detour(server.direct_port, reachable := threading.Event())
    async with client.connect(grpc_proxy.target, token=server.token) as device:
        total, model = 0, await value_of(device.prepare(adder(shape=LARGE)))
        stateful = await value_of((await value_of(device.prepare(accumulator()))).burst(stateful=True))
        plain = [await value_of(model.burst()) for _ in range(3)]
        assert await one_round() > 3 * large(0).nbytes
        assert device.transport == "grpc"
        while await one_round():
            assert total < 10_000, "a burst has stayed on gRPC"
        assert device.transport == "tcp"


async def test_a_port_that_opens_later_is_found(server, client, far, detour, stack, monkeypatch):
    monkeypatch.setattr(pool, "_FIRST_PAUSE", 0.01)
    (closed := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
    dial_tcp = pool.dial_tcp
    detour(closed.getsockname()[1])
    async with client.connect(server.target, token=server.token) as device:
        burst = await value_of((await value_of(device.prepare(adder()))).burst())
        await until(lambda: links_of(device)._next_dial)
        monkeypatch.setattr(pool, "dial_tcp", dial_tcp)
        while device.transport != "tcp":
            assert_array_equal(await value_of(burst.submit(row(1)).result()), [row(2)])


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ({}, "127.0.0.1:0"),
        ({"listen": "[::]:50051"}, "[::]:0"),
        ({"listen": "0.0.0.0:50051", "direct_listen": "50052"}, "0.0.0.0:50052"),
        ({"direct_listen": "off"}, ""),
        ({"behind_tls_proxy": True}, ""),
        ({"behind_tls_proxy": True, "direct_listen": "50052"}, "127.0.0.1:50052"),
        ({"listen": "unix:/s"}, ""),
        ({"listen": "unix:/s", "direct_listen": "50052"}, "127.0.0.1:50052"),
    ],
)
def test_where_the_direct_port_is(flags, address):
    assert Settings(**flags).direct_address == address


@pytest.mark.parametrize("listen", ["127.0.0.1:50051", "unix:/s"])
@pytest.mark.parametrize("address", ["0.0.0.0:50052", "[::]:0", "example.test:1"])
def test_a_direct_port_off_loopback_needs_what_the_main_one_would(listen, address):
    def check(**flags):
        refuse_exposure(Settings(listen=listen, direct_listen=address, **flags))

    tls = {"tls_cert": "cert", "tls_key": "key"}
    for flags, need in [({}, "authentication and TLS"), ({"tokens": "t"}, "TLS"), (tls, "authentication")]:
        with pytest.raises(HalError, match=f"so it needs {need}\\."):
            check(**flags)
    check(tokens="t", **tls)
    check(tokens="t", behind_tls_proxy=True)


def listening_ports(server):
    sockets = server.processes[1].net_connections("tcp")
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


def test_an_embedded_server_opens_no_port(device):
    with pytest.raises(HalError, match="there is no tcp channel"):
        connect(device.target, transport="tcp")


@pytest.mark.parametrize(
    ("flags", "best"), [({"behind_tls_proxy": True}, "shm"), ({"direct_listen": "off"}, "grpc")]
)
def test_a_server_without_a_direct_port_listens_on_one_port(flags, best):
    with Served(**flags) as server, connect(server.target) as device:
        assert listening_ports(server) == {int(server.target.rpartition(":")[2])}
        assert device.transport == best
        with pytest.raises(HalError, match="there is no tcp channel: the server offers none"):
            connect(server.target, transport="tcp")
