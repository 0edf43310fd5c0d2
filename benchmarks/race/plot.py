"""The three main events as an SVG: a panel for each, with a group of bars for each model."""

import html
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.race import report
from benchmarks.race.events import CLIENTS, IN_FLIGHT
from benchmarks.race.workloads import WORKLOADS

_COLOURS = {"nnhal, tcp": "#1f62a8", "nnhal, grpc": "#93bce4", "Triton at its best": "#e08a2e"}
_LEFT, _TOP, _PANEL, _LONGEST, _BAR, _GROUP = 165, 84, 245, 175, 13, 54


class _Panel(NamedTuple):
    kind: str
    title: str
    unit: str


_PANELS = (
    _Panel("latency", "One at a time", "µs added to the model; less is better"),
    _Panel("flight", f"{IN_FLIGHT} in flight", "share of what all cores compute"),
    _Panel("clients", f"{CLIENTS} clients, one request each", "share of what all cores compute"),
)


def svg(events: report.Events) -> str:
    width, height = _LEFT + _PANEL * len(_PANELS), _TOP + _GROUP * len(WORKLOADS)
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    for i, (name, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 120 * i
        shapes += [f'<rect x="{x}" y="12" width="12" height="12" fill="{colour}"/>', _text(x + 18, 23, name)]
    for i, workload in enumerate(WORKLOADS.values()):
        shapes.append(_text(_LEFT - 12, _TOP + _GROUP * i + 25, workload.title, 'text-anchor="end"'))
    for i, panel in enumerate(_PANELS):
        shapes += _panel(events, panel, _LEFT + _PANEL * i)
    head = f'width="{width}" height="{height}" font-family="sans-serif" font-size="12" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *shapes, "</svg>\n"])


def _panel(events: report.Events, panel: _Panel, left: int) -> Iterator[str]:
    yield _text(left, _TOP - 28, panel.title, 'font-weight="bold" font-size="13"')
    yield _text(left, _TOP - 12, panel.unit, 'fill="#666"')
    bars = {
        place: _bars(panel, entries)
        for place, name in enumerate(WORKLOADS)
        if (entries := events.get(f"{name}-{panel.kind}"))
    }
    longest = max((length for group in bars.values() for length, _ in group), default=1)
    for place, group in bars.items():
        for i, (colour, (length, label)) in enumerate(zip(_COLOURS.values(), group, strict=True)):
            y, width = _TOP + _GROUP * place + (_BAR + 1) * i, max(length / longest * _LONGEST, 1)
            yield f'<rect x="{left}" y="{y}" width="{width:.1f}" height="{_BAR}" fill="{colour}"/>'
            yield _text(left + width + 5, y + _BAR - 2, label, 'font-size="11"')


def _bars(panel: _Panel, entries: report.Entries) -> list[tuple[float, str]]:
    """Lengths and labels, in the order of the colours. One at a time, nnhal's is its slowest way."""
    row = (report.added_latency if panel.kind == "latency" else report.throughput)("", entries)
    costs = [max(row.costs[report.TCP]), max(row.costs[report.GRPC]), row.triton]
    if not row.rates:
        return [(cost, row.show(cost)) for cost in costs]
    [limit] = row.costs[report.LIMIT]
    return [(limit / cost, report.percent(limit / cost)) for cost in costs]


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{html.escape(words)}</text>'
