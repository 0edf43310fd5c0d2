"""Two replicas behind HAProxy, as deploy/haproxy.cfg sets it up. `make replicas` runs it."""

import contextlib
import os
import signal
import subprocess
import time

import numpy as np
import pytest
import trustme

from nnhal.client import Tls, connect
from nnhal.hal import ErrorStatus, HalError
from nnhal.server.tokens import new_token
from tests.data import ROOT
from tests.networks import accumulator, adder
from tests.server.specimens import X
from tests.server.traffic import Traffic
from tests.server.watching import Watched, free_port
from tests.servers import eventually

pytestmark = pytest.mark.slow

HOSTS = "127.0.0.2", "127.0.0.3"
# Left to choose, a client on loopback would share memory, and go around HAProxy.
each_transport = pytest.mark.parametrize("transport", ["tcp", "grpc"])


@pytest.fixture
def cluster(tmp_path, request):
    """Each replica has an address of its own, since HAProxy takes the number of its direct port too."""
    authority, (token, line) = trustme.CA(), new_token("tester")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "own.pem"
    )
    (tmp_path / "tokens").write_text(line)
    flags = {"tokens": tmp_path / "tokens", "tls_cert": pem, "tls_key": pem, "drain_delay": 1.5}
    variables, replicas = {"LISTEN": f"127.0.0.1:{free_port()}"}, []
    with contextlib.ExitStack() as stack:
        for name, host, route in zip("AB", HOSTS, getattr(request, "param", "AB"), strict=True):
            (tmp_path / name).mkdir()
            health, direct = free_port(), free_port()
            ports = {"listen": f"{host}:0", "health_listen": f"{host}:{health}", "direct_listen": direct}
            replicas.append(stack.enter_context(Watched(tmp_path / name, **ports, **flags)))
            variables |= {
                f"REPLICA_{name}": replicas[-1].target,
                f"HEALTH_{name}": str(health),
                f"LISTEN_{name}": f"127.0.0.1:{direct}",
                f"DIRECT_{route}": f"{host}:{direct}",
            }
        log = tmp_path / "haproxy.log"
        command = ["haproxy", "-f", ROOT / "deploy/haproxy.cfg"]
        haproxy = subprocess.Popen(
            command, env={**os.environ, **variables}, stdout=stack.enter_context(log.open("w"))
        )
        stack.enter_context(haproxy)
        stack.callback(haproxy.kill)
        time.sleep(1.5)  # long enough for a health check that cannot pass to show
        assert "DOWN" not in log.read_text()
        yield variables["LISTEN"], {"token": token, "tls": Tls(ca=tmp_path / "ca.pem")}, replicas, log


def executions(replica):
    return sum(value for key, value in replica.metrics().items() if key[0] == "nnhal_executions_total")


def test_each_replica_has_a_direct_port_behind_the_one_address(cluster):
    target, access, replicas, _ = cluster
    with contextlib.ExitStack() as stack:
        for _ in replicas:
            device = stack.enter_context(connect(target, transport="tcp", **access))
            np.testing.assert_array_equal(device.prepare(adder()).run(X), [X + 1])
            assert device.transport == "tcp"
        assert [executions(replica) for replica in replicas] == [1, 1]


@pytest.mark.parametrize("cluster", ["BA"], indirect=True, ids=["crossed"])
def test_a_direct_port_that_leads_to_another_replica_leaves_the_client_on_grpc(cluster, monkeypatch):
    """As a Kubernetes Service's often does."""
    target, access, _, _ = cluster
    with pytest.raises(HalError, match="there is no tcp channel"):
        connect(target, transport="tcp", **access)
    monkeypatch.setattr("nnhal.client._channels.pool.is_local", lambda _: False)
    with connect(target, **access) as device:
        model = device.prepare(adder())
        assert all(np.array_equal(model.run(X + n), [X + n + 1]) for n in range(200))
        assert device.transport == "grpc"


@each_transport
def test_stateless_work_survives_a_rolling_restart_and_a_kill(cluster, transport):
    target, access, replicas, log = cluster
    with Traffic(target, copies=2, transport=transport, **access) as traffic:
        assert all(map(executions, replicas))
        steps = [(signal.SIGTERM, replicas[0]), (signal.SIGTERM, replicas[1]), (signal.SIGKILL, replicas[0])]
        for count, (how, replica) in enumerate(steps, 1):
            assert executions(replica), "the replica that goes must be in use"
            replica.stop(how)
            traffic.progress(200)
            eventually(lambda: log.read_text().count("is DOWN") >= count)  # noqa: B023
            replica.start()
            eventually(lambda: log.read_text().count("is UP") >= count)  # noqa: B023
        assert {device.transport for device in traffic.devices} == {transport}
    print(f"{traffic.answers.total():,} right answers, no failure")
    assert not any(replica.records("error") for replica in replicas)


@each_transport
def test_what_lived_on_a_killed_replica_is_unavailable_and_never_hangs(cluster, transport):
    target, access, replicas, _ = cluster
    with connect(target, transport=transport, **access) as device:
        model, summing = device.prepare(adder()), device.prepare(accumulator()).burst(stateful=True)
        buffer, fence = device.create_buffer(output_of=[model]), device.create_fence()
        waiting = model.submit(X, wait_for=[fence])
        summing.run(np.float32([1]))
        next(filter(executions, replicas)).stop(signal.SIGKILL)
        for call in (
            waiting.wait,
            lambda: model.run(X, outputs=[buffer]),
            lambda: summing.run(np.float32([1])),
        ):
            with pytest.raises(HalError) as caught:
                call()
            assert caught.value.status == ErrorStatus.DEVICE_UNAVAILABLE
        np.testing.assert_array_equal(model.run(X), [X + 1])
        assert device.transport == transport
