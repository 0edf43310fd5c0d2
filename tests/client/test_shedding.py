import pytest

from benchmarks.proxy import Proxy
from nnhal.client import connect, embedded
from nnhal.hal import ErrorStatus
from tests.networks import adder, row, status_of


@pytest.fixture
def stalled():
    """A burst that has had one answer, and whose link has then stopped."""
    with (
        embedded(listen="127.0.0.1:0") as server,
        Proxy(server.target) as proxy,
        connect(proxy.target, transport="grpc") as device,
        device.prepare(adder()).burst() as burst,
    ):
        burst.run(row(0), timeout=30)
        proxy.stall(60)
        yield burst, proxy


def test_a_backlog_is_refused_at_once_only_while_calls_are_late(stalled):
    burst, proxy = stalled
    first = burst.submit(row(0), timeout=0.3)
    waiting = [burst.submit(row(0), timeout=30) for _ in range(100)]
    assert not any(call.done for call in waiting)
    assert status_of(first.result) == "MISSED_DEADLINE_TRANSIENT"

    refused = burst.submit(row(0), timeout=0.3)
    assert refused.outcome.status == ErrorStatus.MISSED_DEADLINE_TRANSIENT
    waiting += [burst.submit(row(0)), burst.submit(row(0), timeout=600)]

    proxy.stall(0)
    assert all(call.result()[0].sum() == 4 for call in waiting)
    burst.run(row(0), timeout=30)
    assert len(list(burst.map([row(0)] * 200, timeout=30))) == 200
