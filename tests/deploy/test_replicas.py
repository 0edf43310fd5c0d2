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


@pytest.fixture
def cluster(tmp_path):
    authority, (token, line) = trustme.CA(), new_token("tester")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "own.pem"
    )
    (tmp_path / "tokens").write_text(line)
    flags = {"tokens": tmp_path / "tokens", "tls_cert": pem, "tls_key": pem, "drain_delay": 1.5}
    variables, replicas = {"LISTEN": f"127.0.0.1:{free_port()}"}, []
    with contextlib.ExitStack() as stack:
        for name in "AB":
            (tmp_path / name).mkdir()
            port = free_port()
            replicas.append(stack.enter_context(Watched(tmp_path / name, health_listen=port, **flags)))
            variables |= {f"REPLICA_{name}": replicas[-1].target, f"HEALTH_{name}": str(port)}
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


def test_stateless_work_survives_a_rolling_restart_and_a_kill(cluster):
    target, access, replicas, log = cluster
    with Traffic(target, copies=2, **access) as traffic:
        assert all(map(executions, replicas))
        steps = [(signal.SIGTERM, replicas[0]), (signal.SIGTERM, replicas[1]), (signal.SIGKILL, replicas[0])]
        for count, (how, replica) in enumerate(steps, 1):
            assert executions(replica), "the replica that goes must be in use"
            replica.stop(how)
            traffic.progress(200)
            eventually(lambda: log.read_text().count("is DOWN") >= count)  # noqa: B023
            replica.start()
            eventually(lambda: log.read_text().count("is UP") >= count)  # noqa: B023
    print(f"{traffic.answers.total():,} right answers, no failure")
    assert not any(replica.records("error") for replica in replicas)


def test_what_lived_on_a_killed_replica_is_unavailable_and_never_hangs(cluster):
    target, access, replicas, _ = cluster
    with connect(target, **access) as device:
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
