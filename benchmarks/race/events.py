"""The events of the race: who is entered in each, and on what work."""

import dataclasses
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from benchmarks import triton
from benchmarks.race import kserve
from benchmarks.race.laps import (
    CALLS,
    KSERVE,
    NNHAL,
    PERF_ANALYZER,
    STREAM,
    TRITON,
    Contestant,
    Entry,
    Pace,
    Sample,
    compete,
)
from benchmarks.race.track import MODEL, Track, family, serve_nnhal
from benchmarks.race.workloads import CAMERA, ECHO, WORKLOADS, Workload

IN_FLIGHT, CLIENTS, FRAMES_IN_FLIGHT = 64, 100, 16
WITH_TLS = ("kws", "vww", "mobilenet")
_PERF_ANALYZER_FLAGS = {STREAM: ["--streaming"], CALLS: []}
_PERF_ANALYZER_SECONDS = 0.6  # whatever the pace: it gives up on a window with no answer in it


class Event(NamedTuple):
    workload: Workload
    contestants: Callable[[Track], Iterable[Contestant]]
    stretch: float = 1  # work in flight needs longer laps, so that filling the pipeline counts for little
    tls: bool = False

    def run(self, track: Track, pace: Pace) -> list[Entry]:
        pace = dataclasses.replace(pace, seconds=pace.seconds * self.stretch)
        with track.clients:
            return compete(list(self.contestants(track)), pace)


def _direct(in_flight: int, clients: int, track: Track) -> Iterator[Contestant]:
    yield from track.native("tcp", in_flight, clients)
    yield from track.peer(in_flight, clients)
    yield from track.in_process(in_flight)


def _one_client(in_flight: int, track: Track) -> Iterator[Contestant]:
    yield from _direct(in_flight, 1, track)
    yield from track.native("shm", in_flight)
    yield from track.native("grpc", in_flight)
    yield from track.nnhal_kserve(in_flight)
    if in_flight > 1:
        yield from track.bare_handler(in_flight)


def _many_clients(track: Track) -> Iterator[Contestant]:
    yield from _direct(CLIENTS, CLIENTS, track)
    yield from track.native("grpc", CLIENTS, CLIENTS)


def _large_tensors(in_flight: int, track: Track) -> Iterator[Contestant]:
    for transport in ("tcp", "shm", "grpc"):
        yield from track.native(transport, in_flight)
    yield from track.native_in_place(in_flight)
    yield from track.peer(in_flight)
    yield from track.peer(in_flight, shm=True)


def _camera(track: Track) -> Iterator[Contestant]:
    yield from _large_tensors(FRAMES_IN_FLIGHT, track)
    yield from track.in_process(FRAMES_IN_FLIGHT, WORKLOADS["mobilenet"])  # the network alone


def _echo(track: Track) -> Iterator[Contestant]:
    yield from _large_tensors(1, track)
    yield from track.nnhal_kserve(1)
    yield from track.nnhal_kserve(1, shm=True)


def _under_perf_analyzer(track: Track) -> Iterator[Contestant]:
    """A native client leaves more of the cores to the server. nnhal's burst is still its Python client's."""

    def ours(flags: list[str], _: float) -> Sample:
        return Sample(
            1 / triton.perf_analyzer(track.nnhal.target, MODEL, *flags, seconds=_PERF_ANALYZER_SECONDS)
        )

    def theirs(configuration: triton.Configuration, flags: list[str], _: float) -> Sample:
        """This build now and then dies under perf_analyzer, so each lap has a new one."""
        for _attempt in range(4):
            with triton.serve({MODEL: track.workload.for_triton(configuration)}) as peer:
                try:
                    return Sample(
                        1 / triton.perf_analyzer(peer.target, MODEL, *flags, seconds=_PERF_ANALYZER_SECONDS)
                    )
                except (subprocess.TimeoutExpired, RuntimeError) as error:
                    print(f"Running a lap of Triton's again: {error}", file=sys.stderr)
        raise RuntimeError("perf_analyzer keeps failing against Triton")

    yield from track.native("tcp", IN_FLIGHT)
    yield from track.in_process(IN_FLIGHT)
    for interface, flags in _PERF_ANALYZER_FLAGS.items():
        yield Contestant(Entry(NNHAL, KSERVE, interface, PERF_ANALYZER), functools.partial(ours, flags))
        for each in triton.CONFIGURATIONS:
            entry = Entry(TRITON, KSERVE, interface, PERF_ANALYZER, str(each))
            yield Contestant(entry, functools.partial(theirs, each, flags))


def _from_start(measure: Callable[[float, int], float], track: Track) -> Iterator[Contestant]:
    """`measure` is given a new server's time of start and process id, once it has answered."""
    workload = track.workload

    def ours(_: float) -> Sample:
        started = time.perf_counter()
        with serve_nnhal(workload.path) as server:
            return Sample(once_answered(server.target, started, server.process.pid))

    def theirs(_: float) -> Sample:
        with triton.serve({MODEL: workload.for_triton(triton.Configuration())}) as peer:
            return Sample(once_answered(peer.target, peer.started, peer.process.pid))

    def once_answered(target: str, started: float, pid: int) -> float:
        with kserve.connect(target) as client:
            codec = kserve.Codec(client, MODEL, workload.inputs)
            output = codec.output(client.infer(**codec.request(workload.inputs)))
            cost = measure(started, pid)
        workload.check(output, target)
        return cost

    yield Contestant(Entry(NNHAL, KSERVE, CALLS), ours)
    yield Contestant(Entry(TRITON, KSERVE, CALLS), theirs)


def _seconds_since(started: float, pid: int) -> float:
    return time.perf_counter() - started


def _bytes_at_rest(started: float, pid: int) -> float:
    """Pages that the processes share count once."""
    time.sleep(1)
    return sum(process.memory_full_info().pss for process in family(pid))


def _events() -> Iterator[tuple[str, Event]]:
    """Those that can share their servers follow each other."""
    partial, kws = functools.partial, WORKLOADS["kws"]
    for name, workload in WORKLOADS.items():
        yield f"{name}-latency", Event(workload, partial(_one_client, 1))
        yield f"{name}-flight", Event(workload, partial(_one_client, IN_FLIGHT), 2)
        yield f"{name}-clients", Event(workload, _many_clients, 2)
    yield "camera", Event(CAMERA, _camera, 3)
    yield "echo", Event(ECHO, _echo)
    yield "start", Event(kws, partial(_from_start, _seconds_since))
    yield "memory", Event(kws, partial(_from_start, _bytes_at_rest))
    for name in WITH_TLS:
        workload = WORKLOADS[name]
        yield f"{name}-latency-tls", Event(workload, partial(_direct, 1, 1), tls=True)
        yield f"{name}-flight-tls", Event(workload, partial(_direct, IN_FLIGHT, 1), 2, tls=True)
        yield f"{name}-clients-tls", Event(workload, partial(_direct, CLIENTS, CLIENTS), 2, tls=True)
    yield "perf-analyzer", Event(kws, _under_perf_analyzer, 2)


EVENTS = dict(_events())
