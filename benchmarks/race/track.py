"""Both servers, started on one workload, and the contestants that can be entered on them."""

import contextlib
import ctypes
import functools
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from pathlib import Path

import psutil
import trustme

from benchmarks import triton
from benchmarks.race import kserve, limits
from benchmarks.race.laps import (
    BARE,
    CALLS,
    IN_PLACE,
    IN_PROCESS,
    KSERVE,
    KSERVE_SHM,
    NNHAL,
    TRITON,
    Contestant,
    Entry,
    Inputs,
    Lap,
    Sample,
    Way,
)
from benchmarks.race.native import NativeClients
from benchmarks.race.workloads import Workload
from nnhal.client import Tls
from nnhal.client.endpoint import Endpoint
from tests.servers import Served

MODEL = "model"
_WARM_UP_SECONDS = 0.02


@contextlib.contextmanager
def serve_nnhal(path: Path, **flags: object) -> Iterator[Served]:
    """With default flags, but for a free port and an empty cache."""
    with (
        tempfile.TemporaryDirectory() as cache,
        Served(cache_dir=cache, model=f"{MODEL}={path}", **flags) as server,
    ):
        yield server


def family(pid: int) -> list[psutil.Process]:
    return [parent := psutil.Process(pid), *parent.children(recursive=True)]


class Track:
    """`servers` stops what is started here. `clients` is for connections, which last for one event."""

    def __init__(self, servers: contextlib.ExitStack, workload: Workload, tls: bool) -> None:
        self.workload = workload
        self.clients = servers.enter_context(contextlib.ExitStack())
        self._servers = servers
        self._scratch = Path(servers.enter_context(tempfile.TemporaryDirectory()))
        self._path = workload.for_nnhal(self._scratch)
        self._ca, self._pem = _certificates(self._scratch) if tls else (None, None)
        tried = triton.CONFIGURATIONS if workload.path else triton.CONFIGURATIONS[:1]
        self._configurations = {f"{MODEL}{i}": each for i, each in enumerate(tried)}

    @functools.cached_property
    def nnhal(self) -> Served:
        flags = {"tls_cert": self._pem, "tls_key": self._pem} if self._pem else {}
        return self._servers.enter_context(serve_nnhal(self._path, **flags))

    @functools.cached_property
    def triton(self) -> triton.Triton:
        models = {name: self.workload.for_triton(each) for name, each in self._configurations.items()}
        tls = ["--grpc-use-ssl=true", f"--grpc-server-cert={self._pem}", f"--grpc-server-key={self._pem}"]
        return self._servers.enter_context(triton.serve(models, *(tls if self._pem else [])))

    def native(self, transport: str, in_flight: int, clients: int = 1) -> Iterator[Contestant]:
        """One at a time, each of nnhal's ways is in the final, so that the slowest can be reported."""
        native, inputs = self._native_clients(transport)
        ways = self.clients.enter_context(native.awaited(inputs, in_flight, clients))
        if clients == 1:
            ways += self.clients.enter_context(native.blocking(inputs, in_flight))
        for contestant in self._enter(NNHAL, transport, ways, in_flight, self.nnhal.process.pid):
            yield contestant._replace(apart=in_flight == 1)

    def native_in_place(self, in_flight: int) -> Iterator[Contestant]:
        native, inputs = self._native_clients("shm")
        ways = self.clients.enter_context(native.blocking(inputs, in_flight, in_place=True))
        return self._enter(NNHAL, IN_PLACE, ways, in_flight, self.nnhal.process.pid)

    def nnhal_kserve(self, in_flight: int, shm: bool = False) -> Iterator[Contestant]:
        [ways] = self._kserve_ways(self.nnhal.target, [MODEL], in_flight, shm=shm)
        return self._enter(NNHAL, KSERVE_SHM if shm else KSERVE, ways, in_flight, self.nnhal.process.pid)

    def peer(self, in_flight: int, clients: int = 1, shm: bool = False) -> Iterator[Contestant]:
        """Triton, in every configuration and with every kind of client."""
        all_ways = self._kserve_ways(self.triton.target, self._configurations, in_flight, clients, shm)
        transport, pid = KSERVE_SHM if shm else KSERVE, self.triton.process.pid
        for configuration, ways in zip(self._configurations.values(), all_ways, strict=True):
            yield from self._enter(TRITON, transport, ways, in_flight, pid, str(configuration))

    def bare_handler(self, in_flight: int) -> Iterator[Contestant]:
        """It repeats what nnhal has answered."""
        inputs = self.workload.inputs
        with kserve.connect(self.nnhal.target) as client:
            result = client.infer(**kserve.Codec(client, MODEL, inputs).request(inputs))
            replies = {"ModelMetadata": client.get_model_metadata(MODEL), "ModelInfer": result.get_response()}
        child = self.clients.enter_context(limits.child_process())
        serialized = {method: reply.SerializeToString() for method, reply in replies.items()}
        target = child.submit(limits.start_bare_handler, serialized).result()
        [ways] = self._kserve_ways(target, [MODEL], in_flight)
        calls = [way for way in ways if way.interface == CALLS]
        return self._enter(BARE, KSERVE, calls, in_flight, child.submit(os.getpid).result())

    def in_process(self, in_flight: int, workload: Workload | None = None) -> Iterator[Contestant]:
        """One-thread instances, on every core if there is work for them, and one instance on all cores."""
        workload = workload or self.workload

        def run(configuration: triton.Configuration, seconds: float) -> Sample:
            terms = str(workload.path), configuration.threads, workload.inputs, in_flight
            children = self._children[: configuration.instances]
            for length in (0, seconds):  # the first loads the model, so that the instances start together
                laps = [child.submit(limits.in_process, *terms, length) for child in children]
                samples, outputs = zip(*(lap.result() for lap in laps), strict=True)
            workload.check(outputs[0], IN_PROCESS)
            rate = sum(1 / sample.cost for sample in samples)
            return Sample(1 / rate, sum(sample.cpu / sample.cost for sample in samples) / rate)

        for each in {
            triton.Configuration(min(in_flight, triton.CORES)),
            triton.Configuration(1, triton.CORES),
        }:
            entry = Entry(IN_PROCESS, configuration=str(each))
            yield Contestant(entry, functools.partial(run, each), apart=True)

    @functools.cached_property
    def _children(self) -> list[Executor]:
        return [self._servers.enter_context(limits.child_process()) for _ in range(triton.CORES)]

    def _native_clients(self, transport: str) -> tuple[NativeClients, Inputs]:
        endpoint = Endpoint(self.nnhal.target, tls=self._ca and Tls(ca=self._ca), transport=transport)
        inputs = self.workload.inputs
        if preprocess := self.workload.preprocess:
            return NativeClients(endpoint, self._path, preprocess), (inputs[0][0],)  # a frame has no batch
        return NativeClients(endpoint, MODEL), inputs

    def _kserve_ways(
        self, target: str, models: Iterable[str], in_flight: int, clients: int = 1, shm: bool = False
    ) -> Iterator[list[Way]]:
        inputs = self.workload.inputs
        blocking = kserve.BlockingClient(self.clients.enter_context(kserve.connect(target, self._ca)))
        awaited = self.clients.enter_context(kserve.asyncio_clients(target, self._ca, clients))
        for model in models:
            if shm:
                y = self.workload.expected if in_flight == 1 else None
                codec = kserve.SharedMemoryCodec(self.clients, blocking.client, model, inputs, y)
            else:
                codec = kserve.Codec(blocking.client, model, inputs)
            ways = kserve.asyncio_ways(awaited, codec, inputs, in_flight)
            yield ways + blocking.ways(codec, inputs) if clients == 1 else ways

    def _enter(
        self, server: str, transport: str, ways: list[Way], in_flight: int, pid: int, configuration: str = ""
    ) -> Iterator[Contestant]:
        def run(entry: Entry, way: Way, seconds: float) -> Sample:
            before = _cpu_seconds(pid)
            way.run(lap := Lap(way.inputs, in_flight, seconds))
            used = sum(now - before.get(process, 0) for process, now in _cpu_seconds(pid).items())
            self.workload.check(lap.output, entry)
            return Sample(lap.seconds_each(), used / lap.answers)

        for way in ways:
            entry = Entry(server, transport, way.interface, way.client, configuration)
            way.run(Lap(way.inputs, min(in_flight, 2 * triton.CORES), _WARM_UP_SECONDS))
            yield Contestant(entry, functools.partial(run, entry, way))


def _certificates(folder: Path) -> tuple[Path, Path]:
    """An authority's certificate, and a file with the server's key and certificate."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return folder / "ca.pem", folder / "server.pem"


def _cpu_seconds(pid: int) -> dict[int, float]:
    """By process. The figures in /proc count in hundredths of a second, which is too coarse for a lap."""
    used, clock = {}, ctypes.c_int()
    for process in family(pid):
        if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
            with contextlib.suppress(OSError):
                used[process.pid] = time.clock_gettime(clock.value)
    return used
