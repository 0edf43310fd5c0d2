"""The results as Markdown tables and as a plot."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.race.clients import BURST, KSERVE_SINGLE, KSERVE_STREAM, SINGLE
from benchmarks.race.events import PERF_ANALYZER
from benchmarks.race.laps import LATENCY, THROUGHPUT, Entry, Event
from benchmarks.race.workloads import PAYLOADS, WORKLOADS

# How many times better than Triton a burst should be.
_TARGETS = {
    ("kws", THROUGHPUT): 5,
    ("kws", PERF_ANALYZER): 2,
    ("kws", LATENCY): 1.7,
    ("vww", THROUGHPUT): 2,
    ("vww", LATENCY): 1.4,
    ("mobilenet", THROUGHPUT): 1.1,
    ("mobilenet", LATENCY): 1.1,
    ("camera", THROUGHPUT): 2,
}
_SINGLE_CALL_TARGET = 1 / 1.15
_BLOCKING_TARGET = 1 / 1.3


@dataclass(frozen=True)
class Match:
    work: str
    figure: str
    ours: Entry
    theirs: Entry
    target: float | None = None
    limit: Entry | None = None

    @property
    def gain(self) -> float:
        ratio = self.ours.median / self.theirs.median
        return ratio if self.figure == THROUGHPUT else 1 / ratio

    def figures(self) -> list[str]:
        target = (
            f"{self.target:.2f}x, {'met' if self.gain >= self.target else 'MISSED'}" if self.target else ""
        )
        shown = [_show(self.figure, entry) for entry in (self.ours, self.theirs)]
        return [self.work, *shown, f"{self.gain:.2f}x", target]


def markdown(events: Sequence[Event]) -> str:
    def with_peer(matches: Iterator[Match]) -> list[list[str]]:
        return [[*x.figures(), _show(x.figure, x.limit), _describe(x.theirs)] for x in matches]

    heads = ["Work", "nnhal", "Triton", "Gain", "Target", "LiteRT in process", "Triton's best"]
    columns = [("nnhal", each) for each in (BURST, SINGLE, KSERVE_STREAM, KSERVE_SINGLE)]
    columns += [("Triton", KSERVE_STREAM), ("Triton", KSERVE_SINGLE)]
    payloads = [
        [PAYLOADS[event.workload].title]
        + [_show(LATENCY, event.ranked(server=server, interface=way)[0]) for server, way in columns]
        for event in events
        if event.workload in PAYLOADS
    ]
    return "\n".join(
        _table(*table)
        for table in (
            ("Bursts against Triton's best", heads, with_peer(_bursts(events))),
            ("Like for like", heads, with_peer(_like_for_like(events))),
            ("A tensor there and back", ["Size", *map(", ".join, columns)], payloads),
            (
                "The blocking client against the asyncio client",
                ["Work", "Blocking", "asyncio", "Gain", "Target"],
                [match.figures() for match in _blocking(events)],
            ),
            ("Starting and idling, with kws", ["", "nnhal", "Triton"], list(_footprint(events))),
        )
        if table[2]
    )


def plot(events: Sequence[Event]) -> str | None:
    """An SVG of the first table: a bar for each gain, and a line where Triton is."""
    if not (matches := list(_bursts(events))):
        return None
    left, step, bottom = 350, 28, 36 + 28 * len(matches)
    unit = 340 / max(1, *(match.gain for match in matches))
    shapes = []
    for i, match in enumerate(matches):
        y, width = 32 + step * i, match.gain * unit
        shapes += [
            f'<text x="{left - 10}" y="{y + 14}" text-anchor="end">{html.escape(match.work)}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="20" fill="#3b78b8"/>',
            f'<text x="{left + max(width, unit) + 6:.1f}" y="{y + 14}">{match.gain:.1f}x</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="750" height="{bottom + 24}" '
            'font-family="sans-serif" font-size="13" fill="#222">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="{left}" y="20" font-weight="bold">Times better than Triton at its best</text>',
            *shapes,
            f'<path d="M{left + unit:.1f} 28V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
            f'<text x="{left + unit:.1f}" y="{bottom + 15}" text-anchor="middle">Triton</text>',
            "</svg>\n",
        ]
    )


def _bursts(events: Sequence[Event]) -> Iterator[Match]:
    for event in events:
        if (name := event.workload) in WORKLOADS:
            ours, theirs = event.ranked(interface=BURST)[0], event.ranked(server="Triton")[0]
            target, limit = _TARGETS.get((name, event.figure)), event.ranked(server="LiteRT")[0]
            yield Match(_work(event), event.figure, ours, theirs, target, limit)
            for other in events:
                if other.workload == f"{name} {PERF_ANALYZER}" and event.figure == THROUGHPUT:
                    work, theirs = (
                        f"{_work(event)}, Triton under {PERF_ANALYZER}",
                        other.ranked(server="Triton")[0],
                    )
                    yield Match(work, THROUGHPUT, ours, theirs, _TARGETS.get((name, PERF_ANALYZER)), limit)


def _like_for_like(events: Sequence[Event]) -> Iterator[Match]:
    pairs = [(SINGLE, KSERVE_SINGLE), (KSERVE_SINGLE, KSERVE_SINGLE), (KSERVE_STREAM, KSERVE_STREAM)]
    for event in events:
        for own, peers in pairs if event.workload not in PAYLOADS else []:
            if ours := event.ranked(server="nnhal", interface=own):
                theirs = event.ranked(server="Triton", interface=peers)[0]
                target = _SINGLE_CALL_TARGET if (event.figure, peers) == (LATENCY, KSERVE_SINGLE) else None
                limit = next(iter(event.ranked(server="LiteRT")), None)
                yield Match(f"{_work(event)}, {own}", event.figure, ours[0], theirs, target, limit)


def _blocking(events: Sequence[Event]) -> Iterator[Match]:
    for event in events:
        for interface in (BURST, SINGLE):
            for blocking in event.ranked(interface=interface, client="blocking"):
                [awaited] = event.ranked(interface=interface, client="asyncio")
                yield Match(f"{_work(event)}, {interface}", event.figure, blocking, awaited, _BLOCKING_TARGET)


def _footprint(events: Sequence[Event]) -> Iterator[list[str]]:
    for event in events:
        medians = {(entry.server, entry.interface): entry.median for entry in event.entries}
        served = [medians.get((server, "serve")) for server in ("nnhal", "Triton")]
        if event.workload == "idle":
            yield [f"Idle: {event.figure}", *(f"{value:.1f}" for value in served)]
        elif event.workload == "start-up":
            yield ["From starting the server to its first answer", *(f"{value:.2f} s" for value in served)]
            yield ["All of `nnhal run`, which starts a server too", f"{medians['nnhal', 'run']:.2f} s", ""]


def _work(event: Event) -> str:
    name, _, driver = event.workload.partition(" ")
    workload = (WORKLOADS | PAYLOADS)[name]
    load = "one at a time" if event.figure == LATENCY else f"{workload.in_flight} in flight"
    return ", ".join(filter(None, [workload.title, load, driver]))


def _show(figure: str, entry: Entry | None) -> str:
    if entry is None:
        return ""
    return f"{entry.median:,.0f}/s" if figure == THROUGHPUT else f"{entry.median * 1e6:,.0f} µs"


def _describe(entry: Entry) -> str:
    return f"{entry.configuration}; {entry.interface.removeprefix('KServe ')}, {entry.client}"


def _table(title: str, heads: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (heads, ["---"] * len(heads), *rows)]
    return f"### {title}\n\n{''.join(lines)}"
