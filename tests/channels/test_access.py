"""Nobody gets onto a channel, or stays on one, who could not call by gRPC."""

import contextlib
import socket
import ssl
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from numpy.testing import assert_array_equal

from benchmarks.proxy import Proxy
from nnhal.client import Tls, connect
from nnhal.hal import HalError
from nnhal.server.rpc.channels.listener import MOST_CHANNELS, TICKET_SECONDS
from tests.channels.rig import DIRECT, LARGE, MB, TRANSPORTS, RawChannel, Rig, cut_channels, dial, large
from tests.client.either import error_of, value_of
from tests.networks import ENDLESS, adder, counter, row
from tests.server.specimens import Wire, X
from tests.server.test_access import NOTHING, certify, refusal
from tests.servers import eventually


def test_a_ticket_admits_once_and_only_while_its_session_lasts(server, wire, direct):
    with wire.session():
        ticket, spare = wire.call("ISession/openChannel"), wire.call("ISession/openChannel")
        forged = type(ticket)(**{field.name: value for field, value in ticket.ListFields()})
        forged.ticket = ticket.ticket[:-1] + bytes([ticket.ticket[-1] ^ 1])
        channels = [wire.enter_context(RawChannel(each, direct)) for each in (forged, ticket, ticket)]
        assert [each.admitted for each in channels] == [False, True, False]
    assert channels[1].receive() is None
    assert not wire.enter_context(RawChannel(spare, direct)).admitted


def test_tickets_are_for_ones_own_session_and_are_limited(server, wire):
    with wire.session() as session, Wire(server.target, server.tokens["bob"]) as bob:
        for metadata in ([], [("nnhal-session", session)]):
            assert refusal(lambda: bob.send("ISession/openChannel", b"", metadata=metadata)) in NOTHING  # noqa: B023
        for _ in range(MOST_CHANNELS - 1):
            wire.call("ISession/openChannel")
        assert refusal(lambda: wire.call("ISession/openChannel")).name == "RESOURCE_EXHAUSTED"


def test_a_channel_reaches_only_its_callers_objects(server, channel):
    with Wire(server.target, server.tokens["bob"]) as bob, bob.session():
        channel.send(burst=bob.prepare(adder()), ids=[1], inputs=[X.tobytes()])
        assert channel.receive().replies[0].not_found
        channel.send(method="IDevice/prepareModel", ids=[2], inputs=[b""])
        assert "has no method" in channel.receive().replies[0].error.message


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """With client certificates as well as tokens."""
    folder, authority = tmp_path_factory.mktemp("secure"), trustme.CA()
    for name in ("root", "trusted"):
        authority.cert_pem.write_to_path(folder / f"{name}.pem")
    own = certify(authority, folder, "server", "127.0.0.1")
    flags = {"tls_cert": own["cert"], "tls_key": own["key"], "tls_client_ca": folder / "trusted.pem"}
    with Rig(folder, max_message_mb=8, **flags) as server:
        server.folder, server.authority = folder, authority
        server.tls = Tls(ca=folder / "root.pem", **certify(authority, folder, "alice", "team.example"))
        yield server
        server.expect_clean()


@pytest.fixture(scope="module")
def neglected(secure):
    """Made early, so that the other tests fill the time that they take to run out."""
    with Wire(secure.target, secure.token, secure.tls) as wire, wire.session():
        tickets = [wire.call("ISession/openChannel") for _ in DIRECT]
        silent = [wire.enter_context(dial(tickets[0], each)) for each in DIRECT]
        yield time.monotonic(), tickets, silent


async def test_work_under_tls(secure, neglected, client, transport):
    async with client.connect(
        secure.target, token=secure.token, tls=secure.tls, transport=transport
    ) as device:
        model = await value_of(device.prepare(adder(shape=(1, None))))
        burst, inputs = await value_of(model.burst()), [row(1), large(0).repeat(20, axis=1), large(1)] * 3
        for x, pending in [(x, burst.submit(x)) for x in inputs]:
            assert_array_equal(
                [await value_of(pending.result()), await value_of(model.run(x))], [[x + 1]] * 2
            )


def test_under_tls_the_port_takes_only_trusted_certificates(secure, tmp_path):
    outsider = Tls(ca=secure.tls.ca, **certify(trustme.CA(), tmp_path, "outsider", "team.example"))
    contexts = [None, Tls(ca=secure.tls.ca).context(), outsider.context(), secure.tls.context()]
    with Wire(secure.target, secure.token, secure.tls) as wire, wire.session():
        ticket = wire.call("ISession/openChannel")
        channels = [wire.enter_context(RawChannel(ticket, "tcp", each)) for each in contexts]
        assert [each.admitted for each in channels] == [False, False, False, True]
        with contextlib.suppress(OSError):
            channels[-1].socket.sendall(struct.pack("<I", 9 * MB) + bytes(MB))
            assert "--max-message-mb" in channels[-1].receive().failure.message


async def test_a_tls_client_takes_neither_a_plain_port_nor_an_untrusted_one(secure, client, detour, stack):
    def listen(tls):
        connection = stack.enter_context(listener.accept()[0])
        if not tls:
            connection.sendall(bytes(32))
            return connection.recv(1)
        with pytest.raises(ssl.SSLError):
            tls.wrap_socket(connection, server_side=True)
        return b"\x16"

    impostors = [None]
    for authority, name in [(trustme.CA(), "127.0.0.1"), (secure.authority, "other.example")]:
        impostors.append(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        authority.issue_cert(name).configure_cert(impostors[-1])
    listener, thread = (
        stack.enter_context(socket.create_server(("127.0.0.1", 0))),
        stack.enter_context(ThreadPoolExecutor(1)),
    )
    detour(listener.getsockname()[1])
    for impostor in impostors:
        heard = thread.submit(listen, impostor)
        error = await error_of(
            client.connect, secure.target, token=secure.token, tls=secure.tls, transport="tcp"
        )
        assert "there is no tcp channel" in error
        assert heard.result() == b"\x16"  # how a TLS handshake starts, and a greeting does not


def test_revoking_a_token_ends_its_work_on_every_transport(secure, stack):
    def attach(name, transport):
        device = connect(secure.target, token=secure.tokens[name], tls=secure.tls, transport=transport)
        return stack.enter_context(device).prepare(counter())

    models, bystander = [attach("carol", each) for each in TRANSPORTS], attach("alice", "tcp")
    endless = [model.burst().submit(ENDLESS, loop_timeout=15) for model in models]
    wire = stack.enter_context(Wire(secure.target, secure.tokens["carol"], secure.tls))
    with pytest.raises(grpc.RpcError, match="revoked"), wire.session():  # noqa: PT012
        tickets = [wire.call("ISession/openChannel") for _ in range(3)]
        stubborn = [
            wire.enter_context(RawChannel(tickets[0], "tcp", secure.tls.context())),
            wire.enter_context(RawChannel(tickets[1], "shm")),
        ]
        assert all(each.admitted for each in stubborn)
        lines = secure.tokens_file.read_text().splitlines(keepends=True)
        secure.tokens_file.write_text("".join(line for line in lines if not line.startswith("carol")))
        assert [each.receive() for each in stubborn] == [None, None]
        assert not wire.enter_context(RawChannel(tickets[2], "shm")).admitted
    for model, pending in zip(models, endless, strict=True):
        for call in (pending.result, lambda: model.run([1])):  # noqa: B023
            with pytest.raises(HalError, match="token"):
                call()
    assert bystander.run([3]) == [3]


def test_renewed_certificates_count_for_new_channels_and_leave_open_ones_alone(secure, stack, far):
    def on_a_channel():
        before = proxy.bytes_to_server
        assert_array_equal(model.run(large(0)), [large(1)])
        return proxy.bytes_to_server - before < large(0).nbytes

    def admitted(context):
        with RawChannel(wire.call("ISession/openChannel"), "tcp", context) as channel:
            return channel.admitted

    proxy, wire = map(
        stack.enter_context, [Proxy(secure.target), Wire(secure.target, secure.token, secure.tls)]
    )
    stack.enter_context(wire.session())
    device = stack.enter_context(connect(proxy.target, token=secure.token, tls=secure.tls, transport="tcp"))
    model, old, successor = device.prepare(adder(shape=LARGE)), secure.tls.context(), trustme.CA()
    old.load_verify_locations(cadata=successor.cert_pem.bytes().decode())
    assert admitted(old)

    for name in ("root", "trusted"):
        successor.cert_pem.write_to_path(secure.folder / f"{name}.pem")
    certify(successor, secure.folder, "server", "127.0.0.1")
    certify(successor, secure.folder, "alice", "team.example")
    eventually(lambda: admitted(secure.tls.context()))
    assert not admitted(old)
    assert on_a_channel()
    cut_channels(device)
    eventually(on_a_channel)


def test_tickets_expire_and_strangers_who_say_nothing_are_dropped(secure, neglected):
    issued, tickets, silent = neglected
    assert [each.recv(1) for each in silent] == [b"", b""]
    time.sleep(max(issued + TICKET_SECONDS + 0.1 - time.monotonic(), 0))
    for ticket, transport, tls in zip(tickets, DIRECT, [secure.tls.context(), None], strict=True):
        with RawChannel(ticket, transport, tls) as channel:
            assert not channel.admitted
