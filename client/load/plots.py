"""The report's plots. No text in them comes from a user or a server."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from nnhal.client.load.bounds import Bounds
from nnhal.client.load.results import Result, Split

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_BLUE, _ORANGE, _RED, _GREEN, _GREY = "#0072b2", "#e69f00", "#d55e00", "#009e73", "#9aa3ad"
_MOST_LEVEL_LABELS = 8
_LATENCY_AXIS = {
    "title": "latency, ms",
    "type": "log",
    "dtick": "D2",
    "tickformat": ",~g",
    "minorloglabels": "complete",
}


def plots_of(results: Sequence[Result], bounds: Bounds) -> dict[str, str]:
    """Fragments of HTML, for a page that has loaded plotly.js."""
    by_load = sorted(results, key=lambda result: (result.load.rate, result.load.in_flight))
    figures = {"curve": _curve(by_load, bounds), "split": _split(by_load), "timeline": _timeline(results)}
    for figure in figures.values():
        figure.update_layout(
            template="plotly_white",
            font={"family": "system-ui, sans-serif", "size": 12, "color": "#1f2933"},
            margin={"l": 10, "r": 10, "t": 80 if figure is figures["timeline"] else 30, "b": 10},
            legend={
                "orientation": "h",
                "yref": "container",
                "y": 1,
                "yanchor": "top",
                "x": 0,
                "traceorder": "normal",
            },
        )
    config = {"displayModeBar": False, "responsive": True}
    return {
        name: each.to_html(config, include_plotlyjs=False, full_html=False) for name, each in figures.items()
    }


def _curve(results: Sequence[Result], bounds: Bounds) -> Any:
    figure = go.Figure(
        layout={
            "height": 340,
            "xaxis": {"title": "answered per second", "rangemode": "tozero"},
            "yaxis": _LATENCY_AXIS,
        }
    )
    repeats = len({(result.load.rate, result.load.in_flight) for result in results}) < len(results)
    for name, colour in (("p50", _BLUE), ("p99", _ORANGE), ("p99.9", _GREY)):
        for at_a_rate in (False, True):
            if series := [result for result in results if bool(result.load.rate) == at_a_rate]:
                shape = "circle" if at_a_rate else "square"
                hollow = [name in each.unsupported or bounds.missed_by(each) for each in series]
                figure.add_scatter(
                    x=[result.throughput for result in series],
                    y=[result.latency_ms.get(name) for result in series],
                    text=[str(result.load) for result in series],
                    name=name,
                    showlegend=series[0] is results[0],
                    legendgroup=name,
                    mode="markers" if repeats else "lines+markers",
                    line_color=colour,
                    marker={"size": 8, "symbol": [f"{shape}-open" if each else shape for each in hollow]},
                    hovertemplate="%{text}<br>%{x:,.0f} a second<br>%{y:,.3~f} ms",
                )
    if bounds.p99_ms:
        ends = [0, max(result.throughput for result in results)]
        line = {"color": _RED, "dash": "dash", "width": 1.5}
        figure.add_scatter(x=ends, y=[bounds.p99_ms] * 2, name="bound on p99", mode="lines", line=line)
    return figure


def _split(results: Sequence[Result]) -> Any:
    layout = {"height": 340, "barmode": "stack", "barnorm": "percent", "bargap": 0.4}
    figure = go.Figure(layout=layout | {"xaxis": {"title": "share of mean latency", "ticksuffix": "%"}})
    timed = [result for result in results if result.split_ms]
    figure.update_yaxes(
        autorange="reversed", tickvals=list(range(len(timed))), ticktext=[f"{each.load} " for each in timed]
    )
    for part, colour in zip(dataclasses.fields(Split), (_GREY, _BLUE, _ORANGE, _GREEN), strict=True):
        times = [getattr(result.split_ms, part.name) for result in timed]
        figure.add_bar(
            x=times,
            customdata=times,
            name=part.name,
            orientation="h",
            marker_color=colour,
            hovertemplate="%{customdata:,.3~f} ms",
        )
    return figure


def _timeline(results: Sequence[Result]) -> Any:
    figure = make_subplots(rows=2, shared_xaxes=True, vertical_spacing=0.06)
    series = {
        "throughput": ("answered", _GREEN, 1),
        "error_rate": ("failed", _RED, 1),
        "p50_ms": ("p50", _BLUE, 2),
        "p99_ms": ("p99", _ORANGE, 2),
    }
    offset = 0.0
    for number, result in enumerate(results):
        times = [offset + moment.until for moment in result.timeline]
        for field, (name, colour, row) in series.items():
            values = [getattr(moment, field) for moment in result.timeline]
            style = {"mode": "lines+markers", "marker_size": 3, "line": {"color": colour, "width": 1.5}}
            figure.add_scatter(
                x=times,
                y=values,
                name=name,
                legendgroup=name,
                showlegend=not number,
                yhoverformat=",.4~r",
                row=row,
                col=1,
                **style,
            )
        end = offset + result.seconds
        label = {"text": str(result.load), "textangle": -45 if len(results) > _MOST_LEVEL_LABELS else 0}
        figure.add_annotation(
            label, x=(offset + end) / 2, y=1, yref="paper", yanchor="bottom", showarrow=False
        )
        if number % 2:
            figure.add_shape(
                type="rect",
                x0=offset,
                x1=end,
                y0=0,
                y1=1,
                yref="paper",
                fillcolor=_GREY,
                opacity=0.12,
                line_width=0,
                layer="below",
            )
        offset = end
    figure.update_layout(height=480, hovermode="x unified", margin_autoexpand=True)
    figure.update_layout(
        yaxis={"title": "per second", "rangemode": "tozero", "domain": [0.53, 1]}, yaxis2=_LATENCY_AXIS
    )
    figure.update_xaxes(range=[0, offset])
    figure.update_xaxes(title="measured seconds", row=2)
    return figure
