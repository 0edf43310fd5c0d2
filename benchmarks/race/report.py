"""The results as one Markdown table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from benchmarks.race.events import CLIENTS, FRAMES_IN_FLIGHT, IN_FLIGHT
from benchmarks.race.laps import (
    BARE,
    CALLS,
    IN_PLACE,
    IN_PROCESS,
    KSERVE,
    KSERVE_SHM,
    NNHAL,
    STREAM,
    TRITON,
    Entry,
    ranked,
)
from benchmarks.race.workloads import WORKLOADS

Entries = Sequence[Entry]
Events = Mapping[str, Entries]
LIMIT, TCP, SHM, GRPC = "Limit", "`tcp`", "`shm`", "`grpc`"
TRITON_STREAM, TRITON_CALLS = "Triton stream", "Triton calls"
_COLUMNS = {
    LIMIT: {"server": IN_PROCESS},
    TRITON_STREAM: {"server": TRITON, "transport": KSERVE, "interface": STREAM},
    TRITON_CALLS: {"server": TRITON, "transport": KSERVE, "interface": CALLS},
    TCP: {"server": NNHAL, "transport": "tcp"},
    SHM: {"server": NNHAL, "transport": "shm"},
    GRPC: {"server": NNHAL, "transport": "grpc"},
    STREAM: {"server": NNHAL, "transport": KSERVE, "interface": STREAM},
    CALLS: {"server": NNHAL, "transport": KSERVE, "interface": CALLS},
}
_IN_PLACE_COLUMNS = {
    TRITON_STREAM: {"server": TRITON, "transport": KSERVE_SHM, "interface": STREAM},
    TRITON_CALLS: {"server": TRITON, "transport": KSERVE_SHM, "interface": CALLS},
    SHM: {"server": NNHAL, "transport": IN_PLACE},
    STREAM: {"server": NNHAL, "transport": KSERVE_SHM, "interface": STREAM},
    CALLS: {"server": NNHAL, "transport": KSERVE_SHM, "interface": CALLS},
}


@dataclass(frozen=True)
class Row:
    work: str
    costs: Mapping[str, Sequence[float]]  # by column: the best, or each of nnhal's ways. Less is better
    show: Callable[[float], str]
    rates: bool = False

    @property
    def triton(self) -> float:
        return min(cost for column in (TRITON_STREAM, TRITON_CALLS) for cost in self.costs.get(column, ()))

    @property
    def gain(self) -> float | None:
        """Of the slowest way in nnhal's first column, over Triton's best. Noise can leave it undefined."""
        ours = next(max(self.costs[column]) for column in (TCP, SHM, CALLS) if column in self.costs)
        return self.triton / ours if min(self.triton, ours) > 0 else None

    def cell(self, column: str) -> str:
        if not (costs := self.costs.get(column)):
            return ""
        text = "\N{EN DASH}".join(dict.fromkeys(map(self.show, (min(costs), max(costs)))))
        if self.rates and column in (TCP, TRITON_STREAM, TRITON_CALLS) and LIMIT in self.costs:
            return f"{text} ({percent(self.costs[LIMIT][0] / costs[0])})"
        return text


def sections(events: Events) -> Iterator[tuple[str, list[Row]]]:
    for title, rows in (
        ("One at a time: µs added to the model's own", _by_model(events, "latency", added_latency)),
        (f"{IN_FLIGHT} in flight: answers a second", _in_flight(events)),
        (f"{CLIENTS} clients: answers a second", _by_model(events, "clients", throughput)),
        ("A KServe call: µs of server CPU", _by_model(events, "flight", _call_cpu, tls=False)),
        (f"1080p NV12 to MobileNet scores, {FRAMES_IN_FLIGHT} in flight", _camera(events)),
        ("6 MB there and back: µs", _echo(events)),
        ("A server with kws", _footprint(events)),
    ):
        if rows := list(rows):
            yield title, rows


def markdown(events: Events) -> str:
    lines = [["Work", *_COLUMNS, "Gain"], ["---", *["--:"] * (len(_COLUMNS) + 1)]]
    for title, rows in sections(events):
        lines.append([f"**{title}**", *[""] * (len(_COLUMNS) + 1)])
        lines += [
            [row.work, *map(row.cell, _COLUMNS), f"{row.gain:.2f}x" if row.gain else ""] for row in rows
        ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f}" if abs(seconds) >= 1e-5 else f"{seconds * 1e6:.1f}"


def _costs(
    entries: Entries,
    columns: Mapping[str, Mapping[str, str]] = _COLUMNS,
    cost: Callable[[Entry], float] = lambda entry: entry.cost,
    every_way: bool = False,
) -> dict[str, list[float]]:
    """Each column's best, or with `every_way` all that nnhal's own clients did."""
    found = {column: sorted(map(cost, ranked(entries, **traits))) for column, traits in columns.items()}
    return {
        column: costs if every_way and column in (TCP, SHM, GRPC) else costs[:1]
        for column, costs in found.items()
        if costs
    }


def _by_model(
    events: Events, kind: str, row: Callable[[str, Entries], Row], tls: bool = True
) -> Iterator[Row]:
    for suffix, remark in [("", ""), ("-tls", ", TLS")][: 1 + tls]:
        for name, workload in WORKLOADS.items():
            if entries := events.get(f"{name}-{kind}{suffix}"):
                yield row(workload.title + remark, entries)


def added_latency(work: str, entries: Entries) -> Row:
    own = ranked(entries, IN_PROCESS)[0].cost
    added = _costs(entries, cost=lambda entry: entry.cost - own, every_way=True)
    return Row(work, added | {LIMIT: [own]}, _microseconds)


def throughput(work: str, entries: Entries) -> Row:
    return Row(work, _costs(entries), lambda cost: f"{1 / cost:,.0f}", rates=True)


def _in_flight(events: Events) -> Iterator[Row]:
    yield from _by_model(events, "flight", throughput)
    if entries := events.get("perf-analyzer"):
        yield throughput(f"{WORKLOADS['kws'].title}, KServe under perf_analyzer", entries)


def _call_cpu(work: str, entries: Entries) -> Row:
    """The limit is a bare grpc.aio handler plus the model."""
    costs = _costs(entries, cost=lambda entry: entry.cpu)
    limit = costs[LIMIT][0] + ranked(entries, BARE)[0].cpu
    return Row(work, {LIMIT: [limit], TRITON_CALLS: costs[TRITON_CALLS], CALLS: costs[CALLS]}, _microseconds)


def _camera(events: Events) -> Iterator[Row]:
    if not (entries := events.get("camera")):
        return
    network = min(entry.cpu for entry in ranked(entries, IN_PROCESS))
    for remark, columns in (("", _COLUMNS), (", read in place", _IN_PLACE_COLUMNS)):
        yield replace(throughput(f"Frames a second{remark}", entries), costs=_costs(entries, columns))
        outside = _costs(entries, columns, lambda entry: entry.cpu - network)
        yield Row(
            f"µs of server CPU outside the network{remark}", outside | {LIMIT: [network]}, _microseconds
        )


def _echo(events: Events) -> Iterator[Row]:
    if entries := events.get("echo"):
        yield Row("Ordinary arrays", _costs(entries, every_way=True), _microseconds)
        yield Row("Read in place", _costs(entries, _IN_PLACE_COLUMNS, every_way=True), _microseconds)


def _footprint(events: Events) -> Iterator[Row]:
    if entries := events.get("start"):
        yield Row("Seconds from its start to its first answer", _costs(entries), "{:.2f}".format)
    if entries := events.get("memory"):
        yield Row("MB of memory at rest", _costs(entries), lambda size: f"{size / 1e6:.0f}")
