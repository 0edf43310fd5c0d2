import codecs
import contextlib
import os
import re
import stat
import subprocess
from concurrent.futures import Future
from itertools import islice
from pathlib import Path

import grpc
import numpy as np
import pytest
import trustme
from click.testing import CliRunner
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given
from hypothesis import strategies as st

from nnhal.cli.main import main
from nnhal.client import Tls, aio, connect
from nnhal.client.endpoint import Endpoint
from nnhal.hal import HalError
from nnhal.hal.serde import to_proto
from nnhal.server.access import refuse_exposure
from nnhal.server.settings import Settings
from nnhal.server.tokens import fingerprint, parse_tokens
from tests.networks import adder
from tests.server.specimens import METHODS, SERVICES, Wire, X, request_of, specimens
from tests.server.watching import Watched
from tests.servers import NNHAL, Served, eventually

GUARDED = [name for name in METHODS if not name.startswith("Health/")]
NOTHING = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT)


def issue(folder, name):
    return CliRunner().invoke(main, ["token", name, "--tokens", str(folder / "tokens")]).output.strip()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    secrets = {name: issue(folder, name) for name in ("alice", "bob")}
    flags = {"tokens": folder / "tokens", "cache_dir": folder / "cache", "caller_memory_mb": 64}
    with Watched(folder, log_level="debug", **flags) as server:
        server.folder, server.secrets = folder, secrets
        yield server


@pytest.fixture
def callers(server):
    with (
        Wire(server.target, server.secrets["alice"]) as alice,
        Wire(server.target, server.secrets["bob"]) as bob,
    ):
        yield alice, bob


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code()


def test_these_tests_know_every_service(callers):
    reply = callers[0].call("ServerReflection/ServerReflectionInfo", list_services="")
    assert {each.name for each in reply.list_services_response.service} == {s.full_name for s in SERVICES}


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", "Basic {token}", "Bearer {hash}"])
def test_without_a_good_token_only_health_answers(server, callers, header):
    _, requests = specimens(callers[0])
    stored = (server.folder / "tokens").read_text().split()[1].removeprefix("sha256:")
    metadata = (
        [("authorization", header.format(token=server.secrets["alice"], hash=stored))] if header else []
    )
    with Wire(server.target) as stranger:
        for name in GUARDED:
            replies = stranger.start(name, [requests.get(name, b"")], metadata)
            assert refusal(replies.next) == grpc.StatusCode.UNAUTHENTICATED, name
        assert stranger.call("Health/Check").status == 1


def takes_a_name(message):
    return any(
        field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
        or (field.message_type and takes_a_name(field.message_type))
        for field in message.fields
    )


def test_another_callers_handle_or_cache_token_gives_nothing(callers):
    alice, bob = callers
    hers, her_requests = specimens(alice)
    own = {name for name, method in METHODS.items() if method.full_name.startswith("nnhal.")}
    # Named models are everyone's, and the session's stream has the next test.
    uncovered = {name for name in own if takes_a_name(METHODS[name].input_type)} - set(her_requests)
    assert uncovered == {"IDevice/openModel", "ISession/open"}

    tried = set()
    for kind in set(hers) - {"buffer token"}:
        his, his_requests = specimens(bob)
        old, new = (each if isinstance(each, bytes) else each.encode() for each in (his[kind], hers[kind]))
        for name, request in reversed(his_requests.items()):  # a failed copyFrom empties the buffer
            if old in (data := request.SerializeToString()):
                tried.add(name)
                try:
                    frames = bob.send(name, data.replace(old, new))
                except grpc.RpcError as error:
                    assert error.code() in NOTHING, (name, kind)  # noqa: PT017
                else:
                    [reply] = [reply for frame in frames for reply in frame.replies]
                    assert "no ServerMemory" in reply.error.message
    assert set(her_requests) - tried == {"IDevice/uploadModel", "IMemory/create", "IFence/create"}
    for name, request in her_requests.items():
        assert alice.send(name, request), f"{name} no longer works for its owner"


def test_sessions_buffer_tokens_and_model_pools_are_the_callers_own(server, callers):
    alice, _ = callers
    with Wire(server.target, issue_and_wait(server, "carol")) as carol, alice.session() as session:
        hers, requests = specimens(alice)
        intruding = [("nnhal-session", session)]
        create = request_of("IMemory/create", size=1)
        assert refusal(lambda: carol.send("IMemory/create", create, metadata=intruding)) in NOTHING

        run = requests["IPreparedModel/executeSynchronously"]
        run.prepared_model, run.request.pools[0].token = carol.prepare(adder()), hers["buffer token"]
        assert refusal(lambda: carol.send("IPreparedModel/executeSynchronously", run)) in NOTHING

        model = to_proto(adder())
        model.pools.add(handle=hers["memory"])
        assert refusal(lambda: carol.call("IDevice/prepareModel", model=model)) in NOTHING

        def commands():
            yield request_of("ISession/open", release={"handles": [session, hers["memory"]]})
            execute = requests["IPreparedModel/executeFencedWithConfig"]
            for owner in (session, opened.result(30)):
                yield request_of("ISession/open", submit={"fence": f"{owner}/1", "execute": execute})
            finished.result(30)

        opened, finished = Future(), Future()
        events = carol.start("ISession/open", commands())
        opened.set_result(next(events).opened)
        outcomes = [event.outcome for event in islice(events, 4) if event.HasField("outcome")]
        finished.set_result(None)
        assert [outcome.WhichOneof("outcome") for outcome in outcomes] == ["error", "error"]
        assert alice.call("IMemory/read", memory=hers["memory"], length=16).data == bytes(16)


def test_one_cache_token_is_a_different_entry_for_each_caller(server):
    token = b"t" * 32
    with connect(server.target, token=server.secrets["alice"]) as alice:
        alice.prepare_model(adder(1), token=token)
        with connect(server.target, token=server.secrets["bob"]) as bob:
            assert not bob.prepare(adder(2), cache_token=token).from_cache
        np.testing.assert_array_equal(alice.prepare_model_from_cache(token).run(X), [X + 1])
    for path in (server.folder / "cache/v1").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_a_quota_binds_only_its_caller(callers):
    alice, bob = callers
    with alice.session(), bob.session():
        alice.call("IMemory/create", size=40 * 2**20)
        code = refusal(lambda: alice.call("IMemory/create", size=40 * 2**20))
        assert code == grpc.StatusCode.RESOURCE_EXHAUSTED
        bob.call("IMemory/create", size=40 * 2**20)


def issue_and_wait(server, name):
    reloads = server.log.read_text().count("reloaded")
    token = issue(server.folder, name)
    eventually(lambda: server.log.read_text().count("reloaded") > reloads)
    return token


def test_tokens_reload_and_revoking_one_ends_its_streams(server):
    file = server.folder / "tokens"
    before = file.read_text()
    with (
        connect(server.target, token=server.secrets["alice"]) as alice,
        connect(server.target, token=issue_and_wait(server, "dave")) as dave,
    ):
        kept = alice.upload(X)
        burst = dave.prepare(adder()).burst()
        file.write_text("a-secret-pasted-by-mistake\n" + before)
        with pytest.raises(HalError, match="token"):
            eventually(lambda: not burst.run(X))
        assert "line 1 is not" in server.records("error")[-1]["message"]
        file.write_text(before)
        np.testing.assert_array_equal(alice.prepare(adder()).run(kept), [X + 1])
    assert "pasted" not in server.log.read_text()


def test_a_missing_tokens_file_admits_nobody_until_it_is_back(tmp_path):
    def admitted():
        with contextlib.suppress(grpc.RpcError):
            return wire.send("IDevice/getType", b"")
        return False

    token, file = issue(tmp_path, "alice"), tmp_path / "tokens"
    with Served(tokens=file) as server, Wire(server.target, token) as wire:
        assert admitted()
        file.rename(tmp_path / "away")
        eventually(lambda: not admitted())
        (tmp_path / "away").rename(file)
        eventually(admitted)


@given(st.binary(), st.sampled_from([b"\n", b"\r\n"]), st.sampled_from([b"", codecs.BOM_UTF8]))
def test_whatever_is_on_other_lines_a_token_has_just_its_own(junk, newline, mark):
    alice, bob, carol = (fingerprint(name).encode() for name in ("alice", "bob", "carol"))
    lines = [b"alice sha256:" + alice, junk, b"# caf\xe9 \x0cbob sha256:" + bob]
    lines += [b"carol sha256:" + carol, b"mallory sha256:" + carol]
    names, faults = parse_tokens(mark + newline.join(lines))
    assert names == {fingerprint("alice"): "alice"}
    assert "second name" in faults[-1]


def test_a_faulty_tokens_file_stops_the_start(tmp_path):
    (tmp_path / "tokens").write_text("# callers\nalice sha256:12\n")
    for name, message in {"tokens": "line 2 is not", "absent": "No such file"}.items():
        command = [NNHAL, "serve", "--listen=127.0.0.1:0", f"--tokens={tmp_path / name}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode == 1
        assert message in result.stderr


def test_a_faulty_line_does_not_keep_a_serving_process_from_being_replaced(tmp_path):
    token, file = issue(tmp_path, "alice"), tmp_path / "tokens"
    with Watched(tmp_path, tokens=file) as server:
        file.write_text(file.read_text() + "bob sha256:12\n")
        server.processes[1].kill()
        eventually(lambda: [each["message"] for each in server.records()].count("ready") == 2)
        with connect(server.target, token=token) as device:
            assert device.list_models() == []
        assert "line 2 is not" in server.records("error")[-1]["message"]


def test_secrets_stay_out_of_logs_errors_and_process_listings(server):
    token = server.secrets["alice"]
    with pytest.raises(HalError, match="does not know this token") as caught:
        connect(server.target, token=token + "x")
    with connect(server.target, token=token) as device:
        device.get_type()
    commands = [" ".join(process.cmdline()) for process in server.processes]
    texts = [server.log.read_text(), str(caught.value), repr(Endpoint("a:1", token)), *commands]
    assert not any(token in text for text in [*texts, (server.folder / "tokens").read_text()])


def test_commands_take_a_token_from_a_file_or_a_variable(server, tmp_path):
    def info(*flags, **variables):
        return CliRunner().invoke(main, ["info", "--target", server.target, *flags], env=variables)

    (file := tmp_path / "token").write_text(server.secrets["bob"] + "\n")
    assert info("--token-file", str(file)).exit_code == 0
    assert info(NNHAL_TOKEN=server.secrets["bob"]).exit_code == 0
    assert "NNHAL_TOKEN" in info().output


@pytest.mark.parametrize(
    ("target", "local"),
    [
        *(
            (each, True)
            for each in ("127.0.0.1:1", "localhost:1", "[::1]:1", "unix:/s", "dns:///localhost:1")
        ),
        *(
            (each, False)
            for each in ("0.0.0.0:1", "[::]:1", "localhost.example:1", "ipv4:127.0.0.1:1,192.0.2.1:1")
        ),
    ],
)
def test_a_token_leaves_the_machine_in_clear_only_on_request(target, local):
    assert Endpoint(target, "secret").encrypted != local
    assert not Endpoint(target, "secret", tls=False).encrypted
    assert not Endpoint(target).encrypted


def test_off_loopback_the_server_refuses_and_its_commands_fix_that(tmp_path):
    def complaint(**settings):
        with pytest.raises(HalError) as caught:
            refuse_exposure(Settings(listen="0.0.0.0:50051", **settings))
        return caught.value.message

    assert "needs TLS." in complaint(tokens="file")
    assert "needs authentication." in complaint(behind_tls_proxy=True)
    refuse_exposure(Settings(listen="0.0.0.0:50051", tokens="file", behind_tls_proxy=True))
    *commands, flags = re.findall(r"^  (.*)", complaint(), re.MULTILINE)
    path = f"{Path(NNHAL).parent}:{os.environ['PATH']}"
    for command in commands:
        subprocess.run(command, shell=True, cwd=tmp_path, env={"PATH": path}, check=True, capture_output=True)
    settings = {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", flags)}
    refuse_exposure(Settings(listen="0.0.0.0:50051", **settings))

    token, tls = (
        (tmp_path / "alice.token").read_text(),
        Tls(ca=tmp_path / "cert.pem", server_name="localhost"),
    )
    with (
        Served({"cwd": tmp_path}, **settings) as server,
        connect(server.target, token=token, tls=tls) as device,
    ):
        np.testing.assert_array_equal(device.prepare(adder()).run(X), [X + 1])


def certify(authority, folder, name, *identities, **fields):
    """Writes a certificate and its key, and returns their paths."""
    certificate = authority.issue_cert(*identities, **fields)
    paths = {"cert": folder / f"{name}.pem", "key": folder / f"{name}.key"}
    certificate.cert_chain_pems[0].write_to_path(paths["cert"])
    certificate.private_key_pem.write_to_path(paths["key"])
    return paths


async def test_mutual_tls_names_callers_and_certificates_reload(tmp_path):
    first, second, ca = trustme.CA(), trustme.CA(), tmp_path / "ca.pem"
    first.cert_pem.write_to_path(ca)
    second.cert_pem.write_to_path(other_ca := tmp_path / "other.pem")
    own = certify(first, tmp_path, "server", "127.0.0.1")
    alice = certify(first, tmp_path, "alice", "team.example", common_name="alice")
    bob = certify(first, tmp_path, "bob", "team.example")
    outsider = certify(second, tmp_path, "outsider", "team.example", common_name="alice")

    with Watched(tmp_path, tls_cert=own["cert"], tls_key=own["key"], tls_client_ca=ca) as server:
        for tls in (False, True, Tls(ca=ca), Tls(ca=ca, **outsider), Tls(ca=other_ca, **alice)):
            with pytest.raises(HalError, match="cannot connect"):
                connect(server.target, tls=tls)
        async with aio.connect(server.target, tls=Tls(ca=ca, **alice)) as device:
            model = await device.prepare(adder())
            with Wire(server.target, tls=Tls(ca=ca, **bob)) as wire:
                assert refusal(lambda: wire.call("ISession/release", handles=[model.handle])) in NOTHING
            flags = [
                "--target",
                server.target,
                "--tls-ca",
                ca,
                "--tls-cert",
                bob["cert"],
                "--tls-key",
                bob["key"],
            ]
            assert CliRunner().invoke(main, ["health", *map(str, flags)]).output == "SERVING\n"

            own["key"].write_bytes(alice["key"].read_bytes())  # as if half renewed
            eventually(lambda: server.records("error"))
            connect(server.target, tls=Tls(ca=ca, **alice)).close()
            certify(second, tmp_path, "server", "127.0.0.1")
            eventually(lambda: "reloaded" in server.log.read_text())
            for _ in range(2):
                connect(server.target, tls=Tls(ca=other_ca, **alice)).close()
            np.testing.assert_array_equal(await model.run(X), [X + 1])


def test_an_authority_that_is_not_in_the_file_is_never_trusted(tmp_path):
    def admitted():
        names = []
        for name, files in callers.items():
            with Wire(server.target, tls=Tls(ca=root, **files)) as wire, contextlib.suppress(grpc.RpcError):
                wire.call("IDevice/getType")
                names.append(name)
        return names

    first, second, root, trusted = trustme.CA(), trustme.CA(), tmp_path / "root.pem", tmp_path / "trusted.pem"
    first.cert_pem.write_to_path(root)
    trusted.write_bytes(first.cert_pem.bytes() + second.cert_pem.bytes())
    own = certify(first, tmp_path, "server", "127.0.0.1")
    callers = {
        name: certify(authority, tmp_path, name, "team.example")
        for name, authority in {"alice": first, "bob": second}.items()
    }
    with Served(tls_cert=own["cert"], tls_key=own["key"], tls_client_ca=trusted) as server:
        assert admitted() == ["alice", "bob"]
        own["key"].write_text("half renewed")
        for spoil in (trusted.unlink, lambda: trusted.write_text("")):
            first.cert_pem.write_to_path(trusted)
            eventually(lambda: admitted() == ["alice"])
            spoil()
            eventually(lambda: admitted() == [])


def test_the_embedded_servers_socket_is_private(device):
    assert stat.S_IMODE(Path(device.target.removeprefix("unix:")).parent.stat().st_mode) == 0o700
