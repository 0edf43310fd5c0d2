"""A raw client, and a valid call of every method that takes a handle, a cache token or a model."""

import contextlib
import itertools
import queue

import numpy as np
from google.protobuf import message_factory

from nnhal.client.endpoint import Endpoint
from nnhal.hal.serde import to_proto
from nnhal.server.rpc.discovery import HealthServicer, ReflectionServicer
from nnhal.server.rpc.kserve.servicer import KServeServicer
from nnhal.server.rpc.server import SERVICERS
from tests.networks import adder

SERVICES = [kind.service for kind in (*SERVICERS, KServeServicer, HealthServicer, ReflectionServicer)]
METHODS = {f"{service.name}/{method.name}": method for service in SERVICES for method in service.methods}
X = np.arange(4, dtype=np.float32)[None]


def request_of(name, **fields):
    return message_factory.GetMessageClass(METHODS[name].input_type)(**fields)


class Wire(contextlib.ExitStack):
    def __init__(self, target, token=None, tls=None):
        super().__init__()
        endpoint = Endpoint(target, token, tls)
        self.channel, self.metadata = self.enter_context(endpoint.channel()), endpoint.metadata

    def start(self, name, requests, metadata=(), timeout=60):
        """The replies, as they come. On the wire any call is a pair of streams."""
        method = METHODS[name]
        return self.channel.stream_stream(
            f"/{method.containing_service.full_name}/{method.name}",
            lambda request: request if isinstance(request, bytes) else request.SerializeToString(),
            message_factory.GetMessageClass(method.output_type).FromString,
        )(iter(requests), timeout, (*self.metadata, *metadata))

    def send(self, name, *requests, **options):
        return list(self.start(name, requests, **options))

    def call(self, name, /, **fields):
        [reply] = self.send(name, request_of(name, **fields))
        return reply

    def prepare(self, model, token=b""):
        return self.call("IDevice/prepareModel", model=to_proto(model), token=token).prepared_model

    @contextlib.contextmanager
    def session(self):
        """What is made meanwhile belongs to it. Gives its handle."""
        commands, outside = queue.SimpleQueue(), self.metadata
        events = self.start("ISession/open", iter(commands.get, None), timeout=None)
        handle = next(events).opened
        self.metadata = (*outside, ("nnhal-session", handle))
        try:
            yield handle
        finally:
            self.metadata = outside
            commands.put(None)
            list(events)


_tokens = itertools.count(1)


def specimens(wire):
    """New objects by kind, and for each method a request that uses them and succeeds."""
    token = next(_tokens).to_bytes(32)
    model = wire.prepare(adder(), token)
    image = to_proto(adder()).SerializeToString()
    role = [{"model_index": 0, "io_index": 0}]
    allocation = {"prepared_models": [{"prepared_model": model}], "input_roles": role}
    buffer = wire.call("IDevice/allocate", **allocation)
    wire.call("IBuffer/copyFrom", buffer=buffer.buffer, src={"data": X.tobytes()})
    memory = wire.call("IMemory/create", size=16).memory
    request = {
        "inputs": [{"location": {"pool_index": 0, "length": 16}, "dimensions": [1, 4]}],
        "outputs": [{"location": {"pool_index": 1, "length": 16}}],
        "pools": [{"pool": {"handle": memory}}, {"pool": {"size": 16}}],
    }
    run = {"prepared_model": model, "request": request}
    done = wire.call("IPreparedModel/executeFenced", **run).sync_fence
    wire.call("IFence/waitOnHost", fence=done)
    fenced = {**run, "wait_for": [done]}

    def new_burst():
        return wire.call("IPreparedModel/configureExecutionBurst", prepared_model=model).burst

    objects = {
        "token": token,
        "model": model,
        "upload": wire.call("IDevice/uploadModel", size=len(image), data=image).upload,
        "buffer": buffer.buffer,
        "memory": memory,
        "done": done,
        "fence": wire.call("IFence/create").fence,
        "burst": new_burst(),
        "streamed burst": new_burst(),
        "execution": wire.call("IPreparedModel/createReusableExecution", **run).execution,
        "spare": wire.call("IMemory/create", size=1).memory,
    }
    in_burst = {"request": request, "memory_identifier_tokens": [-1, -1]}
    upload, burst, execution = objects["upload"], objects["burst"], objects["execution"]
    fields = {
        "IDevice/getSupportedOperations": {"upload": upload},
        "IDevice/prepareModel": {"upload": upload},
        "IDevice/prepareModelWithConfig": {"upload": upload, "config": {"priority": 1}},
        "IDevice/prepareModelFromCache": {"token": token},
        "IDevice/allocate": allocation,
        "IDevice/uploadModel": {"size": len(image), "data": image},
        "IPreparedModel/executeSynchronously": run,
        "IPreparedModel/executeSynchronouslyWithConfig": {**run, "config": {"measure_timing": True}},
        "IPreparedModel/executeFenced": fenced,
        "IPreparedModel/executeFencedWithConfig": fenced,
        "IPreparedModel/configureExecutionBurst": {"prepared_model": model},
        "IPreparedModel/createReusableExecution": run,
        "IBurst/exchange": {
            "burst": objects["streamed burst"],
            "calls": [{"id": 1, "execute": in_burst}],
            "ids": [2, 3],
            "inputs": [X.tobytes()] * 2,
        },
        "IBurst/executeSynchronously": {"burst": burst, **in_burst},
        "IBurst/executeSynchronouslyWithConfig": {"burst": burst, **in_burst},
        "IBurst/releaseMemoryResource": {"burst": burst},
        "IExecution/executeSynchronously": {"execution": execution},
        "IExecution/executeFenced": {"execution": execution, "wait_for": [done]},
        "IFencedExecutionCallback/getExecutionInfo": {"callback": done},
        "IBuffer/copyFrom": {"buffer": buffer.buffer, "src": {"handle": memory}},
        "IBuffer/copyTo": {"buffer": buffer.buffer, "dst": {"handle": memory}},
        "IMemory/create": {"size": 16},
        "IMemory/write": {"memory": memory, "data": X.tobytes()},
        "IMemory/read": {"memory": memory, "length": 16},
        "IFence/create": {"deadline_ns": 10**9},
        "IFence/activate": {"fence": objects["fence"], "after": done},
        "IFence/waitOnHost": {"fence": done},
        "ISession/release": {"handles": [objects["spare"]]},
    }
    objects["buffer token"] = buffer.token
    return objects, {name: request_of(name, **each) for name, each in fields.items()}
