"""The events: both servers started on one workload, and everything that can be entered against them."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import grpc
import numpy as np
import psutil
from tritonclient.utils import InferenceServerException

from benchmarks import triton
from benchmarks.race import clients
from benchmarks.race.laps import LATENCY, THROUGHPUT, Contestant, Entry, Event, Lap, Pace, compete
from benchmarks.race.workloads import WORKLOADS, Workload
from nnhal.client import connect
from tests.servers import NNHAL, Served

PERF_ANALYZER = "perf_analyzer"
_MODEL = "model"


def served(name: str, workload: Workload, kinds: Sequence[str], pace: Pace) -> Iterator[Event]:
    """An event of each kind: LATENCY, THROUGHPUT or PERF_ANALYZER."""
    tried = triton.CONFIGURATIONS if workload.path else [triton.Configuration()]
    configurations = {f"{_MODEL}{i}": configuration for i, configuration in enumerate(tried)}
    with contextlib.ExitStack() as stack:
        path = workload.for_nnhal(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        served = stack.enter_context(_nnhal(path))
        ours = served.target
        models = {model: workload.for_triton(each) for model, each in configurations.items()}
        peer = stack.enter_context(contextlib.ExitStack())
        theirs = peer.enter_context(triton.serve(models)).target

        def lap(
            entry: Entry, style: Callable[[Lap], None], x: np.ndarray, in_flight: int, seconds: float
        ) -> float:
            """This Triton build now and then dies as a stream closes. A failure of nnhal ends the race."""
            for _ in range(5 if entry.server == "Triton" else 0):
                try:
                    return _lap(workload, entry, style, x, in_flight, seconds)
                except (grpc.RpcError, InferenceServerException):
                    print("a lap failed against Triton; restarting it", file=sys.stderr)
                    peer.close()
                    peer.enter_context(triton.serve(models, int(theirs.rpartition(":")[2])))
                    time.sleep(2)  # for its clients to reconnect
                    with contextlib.suppress(grpc.RpcError, InferenceServerException):
                        _lap(workload, entry, style, x, in_flight, seconds)  # warms it again
            return _lap(workload, entry, style, x, in_flight, seconds)

        # Server, address, model and configuration. A frame's preprocessing is asked for by a native client.
        over_kserve = [("Triton", theirs, model, str(each)) for model, each in configurations.items()]
        over_kserve += [] if workload.preprocess else [("nnhal", ours, _MODEL, "")]
        for kind in kinds:
            if kind == PERF_ANALYZER:
                contestants = [*_under_perf_analyzer("nnhal", lambda: contextlib.nullcontext(served), "")]
                for each in tried:
                    fresh = functools.partial(triton.serve, {_MODEL: workload.for_triton(each)})
                    contestants += _under_perf_analyzer("Triton", fresh, str(each))
                yield compete(f"{name} {PERF_ANALYZER}", THROUGHPUT, contestants, pace)
                continue
            in_flight = 1 if kind == LATENCY else workload.in_flight
            with contextlib.ExitStack() as connections:
                ways = _ways(connections, workload, path, ours, over_kserve, in_flight)
                contestants = [
                    (entry, functools.partial(lap, entry, style, x, in_flight)) for entry, style, x in ways
                ]
                yield compete(name, kind, contestants, pace)


def start_up(pace: Pace) -> Event:
    """From starting a process to the first answer of kws."""
    workload, scratch = WORKLOADS["kws"], tempfile.TemporaryDirectory()
    np.save(file := Path(scratch.name, "x.npy"), workload.x)

    def serve(start: Callable[[], contextlib.AbstractContextManager[Served | triton.Triton]]) -> float:
        began = time.perf_counter()
        with start() as server:
            _ask_once(server.target, workload)
            return time.perf_counter() - began

    def run() -> float:
        began = time.perf_counter()
        subprocess.run([NNHAL, "run", str(workload.path), file], check=True, capture_output=True)
        return time.perf_counter() - began

    ways = [
        (Entry("Triton", "serve"), lambda: serve(lambda: _plain_triton(workload))),
        (Entry("nnhal", "serve"), lambda: serve(lambda: _nnhal(workload.path))),
        (Entry("nnhal", "run"), run),
    ]
    with scratch:
        for _ in range(pace.rounds):
            for entry, measure in ways:
                entry.samples.append(measure())
    return Event("start-up", "seconds", [entry for entry, _ in ways])


def idle(pace: Pace) -> Iterator[Event]:
    """Each server's processes together, from a second after kws has given an answer."""
    workload = WORKLOADS["kws"]
    with _nnhal() as ours, _plain_triton(workload) as theirs, connect(ours.target) as device:
        model = device.prepare(workload.path)
        workload.check(model.run(workload.x)[0], "nnhal")
        _ask_once(theirs.target, workload)
        time.sleep(1)
        peer = psutil.Process(theirs.pid)
        families = {"nnhal": ours.processes, "Triton": [peer, *peer.children(recursive=True)]}
        before = {name: _usage(family) for name, family in families.items()}
        time.sleep(seconds := pace.rounds * 2)
        after = {name: _usage(family) for name, family in families.items()}
    for name in families:
        after[name][0] = (after[name][0] - before[name][0]) / seconds
    for i, figure in enumerate(["CPU, % of a core", "resident MB", "resident MB, shared pages once"]):
        yield Event("idle", figure, [Entry(name, "serve", samples=[after[name][i]]) for name in families])


def _usage(family: Sequence[psutil.Process]) -> list[float]:
    totals = [0.0, 0.0, 0.0]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):  # nnhal's helper leaves when it has nothing to do
            memory = process.memory_full_info()
            used = sum(process.cpu_times()[:4]) * 100, memory.rss / 1e6, memory.pss / 1e6
            totals = [total + each for total, each in zip(totals, used, strict=True)]
    return totals


@contextlib.contextmanager
def _nnhal(path: Path | None = None) -> Iterator[Served]:
    """With default flags, but for a free port and an empty cache."""
    with (
        tempfile.TemporaryDirectory() as cache,
        Served(cache_dir=cache, model=[f"{_MODEL}={path}"] if path else []) as server,
    ):
        yield server


def _plain_triton(workload: Workload) -> contextlib.AbstractContextManager[triton.Triton]:
    return triton.serve({_MODEL: workload.for_triton(triton.Configuration())})


def _ask_once(target: str, workload: Workload) -> None:
    with clients.kserve(target) as styles:
        single = styles(_MODEL, workload.x)[clients.KSERVE_SINGLE, "blocking"]
        _lap(workload, target, single, workload.x, in_flight=1, seconds=0)


def _ways(
    connections: contextlib.ExitStack,
    workload: Workload,
    path: Path,
    ours: str,
    over_kserve: Sequence[tuple[str, str, str, str]],
    in_flight: int,
) -> Iterator[tuple[Entry, Callable[[Lap], None], np.ndarray]]:
    x = workload.x
    native = connections.enter_context(clients.native(ours, path, workload.preprocess, in_flight))
    for traits, style in native.items():
        yield Entry("nnhal", *traits), style, x[0] if workload.preprocess else x
    connected = functools.cache(lambda target: connections.enter_context(clients.kserve(target)))
    for server, target, model, configuration in over_kserve:
        for traits, style in connected(target)(model, x).items():
            yield Entry(server, *traits, configuration), style, x
    if workload.path:
        for instances, threads in {(1, 1) if in_flight == 1 else (triton.CORES, 1), (1, triton.CORES)}:
            entry = Entry("LiteRT", "in process", "", str(triton.Configuration(instances, threads)))
            yield entry, clients.in_process([workload.in_process(threads) for _ in range(instances)]), x


def _lap(
    workload: Workload,
    who: object,
    style: Callable[[Lap], None],
    x: np.ndarray,
    in_flight: int,
    seconds: float,
) -> float:
    # Work in flight needs longer, so that filling and emptying the pipeline count for little.
    style(lap := Lap(x, in_flight, seconds if in_flight == 1 else seconds * 2))
    workload.check(lap.output, who)
    return lap.figure()


def _under_perf_analyzer(
    server: str,
    start: Callable[[], contextlib.AbstractContextManager[Served | triton.Triton]],
    configuration: str,
) -> Iterator[Contestant]:
    """This Triton build now and then dies under perf_analyzer, so each of its laps has a new one."""

    def once(flags: list[str], seconds: float) -> float:
        with start() as started:
            return triton.perf_analyzer(started.target, _MODEL, *flags, seconds=seconds * 3)

    def run(flags: list[str], seconds: float) -> float:
        for _ in range(3 if server == "Triton" else 0):
            try:
                return once(flags, seconds)
            except (subprocess.TimeoutExpired, RuntimeError):
                print("perf_analyzer failed against Triton; running that lap again", file=sys.stderr)
        return once(flags, seconds)

    for interface, flags in ((clients.KSERVE_STREAM, ["--streaming"]), (clients.KSERVE_SINGLE, [])):
        yield Entry(server, interface, PERF_ANALYZER, configuration), functools.partial(run, flags)
