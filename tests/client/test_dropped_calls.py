"""A call that gRPC or a proxy drops costs neither the session nor its objects."""

import collections
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.client.either import error_of, value_of
from tests.networks import accumulator, adder, row


class DroppingProxy(grpc.GenericRpcHandler):
    """Forwards every call, but ends the next `drops[method]` calls of a method with `code`."""

    def __init__(self, upstream, code):
        self.upstream, self.code, self.drops = upstream, code, collections.Counter()

    def service(self, details):
        def forward(requests, context):
            if self.drops[method := details.method.rpartition("/")[2]]:
                self.drops[method] -= 1
                context.abort(self.code, "dropped")
            metadata = [(key, value) for key, value in details.invocation_metadata if key.startswith("nnhal")]
            call = self.upstream.stream_stream(details.method)(requests, metadata=metadata)
            context.add_callback(call.cancel)
            try:
                yield from call
            except grpc.RpcError as error:
                context.set_trailing_metadata(error.trailing_metadata())
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)


@pytest.fixture(params=[grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL], ids=lambda code: code.name)
def proxy(request, device):
    with grpc.insecure_channel(device.target) as upstream, ThreadPoolExecutor(8) as threads:
        proxy = DroppingProxy(upstream, request.param)
        server = grpc.server(threads, [proxy])
        proxy.target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield proxy
        server.stop(None).wait()


async def test_dropped_calls_are_sent_again_and_lose_nothing(client, proxy):
    async with client.connect(proxy.target, transport="grpc") as device:
        model = await value_of(device.prepare(adder()))
        buffer = await value_of(device.create_buffer(input_of=[model]))
        await value_of(buffer.write(row(5)))
        stateful = await value_of((await value_of(device.prepare(accumulator()))).burst(stateful=True))
        await value_of(stateful.run([1]))

        proxy.drops.update(executeSynchronously=2, getType=1, exchange=1, executeSynchronouslyWithConfig=1)
        assert (await value_of(model.run(row(1))))[0][0, 0] == 2
        await value_of(device.get_type())
        assert [out[0, 0] async for [out] in model.map([row(1), row(2)])] == [2, 3]
        assert "RESOURCE_EXHAUSTED_TRANSIENT" in await error_of(model.run, buffer)
        assert not +proxy.drops

        assert (await value_of(model.run(buffer)))[0][0, 0] == 6
        assert (await value_of(stateful.run([1])))[0] == 2


@pytest.mark.parametrize("proxy", [grpc.StatusCode.CANCELLED], indirect=True)
async def test_resending_ends(client, proxy):
    async with client.connect(proxy.target, transport="grpc") as device:
        model = await value_of(device.prepare(adder()))
        proxy.drops["executeSynchronously"] = 100
        assert "MISSED_DEADLINE" in await error_of(model.run, row(1), timeout=0.05)
        assert "the connection is intact" in await error_of(model.run, row(1))
