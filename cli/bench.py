"""`nnhal bench`."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from nnhal.cli.inputs import load_inputs
from nnhal.cli.main import printable
from nnhal.cli.options import ServerOptions, server_options
from nnhal.client.endpoint import Endpoint
from nnhal.client.load import PROTOCOLS, Bounds, Load, LoadTester, Result, Workload, run_trial, search_rate
from nnhal.client.load.bounds import Outcome
from nnhal.client.load.plan import LONGEST_RUN
from nnhal.client.load.report import COLUMNS, FOOTNOTE, GROUPS, Report, remarks
from nnhal.client.load.results import figure
from nnhal.client.load.tally import Tally
from nnhal.client.load.trials import MAX_DURATION
from nnhal.hal import Priority

_MISSED_BOUND, _INTERRUPTED = 3, 130
_SWEEP = (1, 8, 64)
_SECONDS_IN = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_WIDTHS = (14, 9, 8, 9, 7, 7, 7, 7, 7, 7, 7, 8, 7, 7, 9)  # of COLUMNS
_COLOURS = {Outcome.PASS: "green", Outcome.UNPROVEN: "yellow", Outcome.FAIL: "red"}
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


def _time(text: str, default_unit: str = "s") -> float:
    match = re.fullmatch(r"(\d{0,9}\.?\d{1,9}) ?(us|ms|s|m|h)?", text)
    if not (match and (unit := match[2] or default_unit)):
        raise click.BadParameter(f"expected a time such as 20ms or 5s, got {text!r}")
    return float(match[1]) * _SECONDS_IN[unit]


def _milliseconds(text: str) -> float:
    """It needs its unit: a bound that was read as seconds would pass unnoticed."""
    return round(_time(text, "") * 1e3, 6)


def _list_of(kind: click.ParamType[Any]) -> Callable[[str], list[Any]]:
    return lambda text: [kind.convert(each, None, None) for each in text.split(",")]


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, extents = text.rpartition("=")
    return name, tuple(_list_of(click.IntRange(min=0))(extents.replace("x", ",")) if extents else ())


@click.command()
@click.argument("model")
@click.option("--protocol", type=click.Choice(PROTOCOLS), default="burst", help="How requests are sent.")
@click.option(
    "--in-flight",
    "-n",
    type=_list_of(click.IntRange(min=1)),
    metavar="N,...",
    help="Keeps this many requests unanswered.  [default: 1,8,64]",
)
@click.option(
    "--rate",
    "-r",
    type=_list_of(click.FloatRange(min=0, min_open=True)),
    metavar="R,...",
    help="Sends this many a second, answered or not.",
)
@click.option("--poisson", is_flag=True, help="Spaces them at random.")
@click.option("--on-off", type=(_time, _time), metavar="ON OFF", help="Sends for a time, rests, and repeats.")
@click.option("--find-rate", is_flag=True, help="Finds the highest rate that meets --max-p99.")
@click.option("--duration", "-d", type=_time, default="5s", metavar="TIME", help="Of each load.")
@click.option(
    "--max-duration",
    type=_time,
    default=f"{MAX_DURATION:g}s",
    metavar="TIME",
    help="Of a load that needs more requests to settle --max-p99.",
)
@click.option("--warmup", type=_time, default="1s", metavar="TIME", help="Before each load, and not counted.")
@click.option("--patience", type=_time, default="5s", metavar="TIME", help="For late sends and last replies.")
@click.option("--connections", "-c", default=1, help="In all; at least one for each process.")
@click.option("--processes", "-p", default=1, help="Client processes.")
@click.option(
    "--input",
    "input_files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A .npy, .npz or image file, in place of random data. Repeatable.",
)
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    type=_shape,
    metavar="[NAME=]1,128",
    help="Of a random input, or of all open ones. Repeatable.",
)
@click.option("--timeout", type=_time, metavar="TIME", help="Each request's deadline.")
@click.option("--priority", type=click.Choice(Priority, case_sensitive=False), default="medium")
@click.option("--max-batch", default=0, help="Lets the server stack this many requests.")
@click.option("--signature", help="Which of a .tflite file's signatures to run.")
@click.option("--max-p99", type=_milliseconds, metavar="TIME", help="A bound, such as 20ms.")
@click.option("--min-throughput", type=click.FloatRange(min=0), metavar="R", help="A bound.")
@click.option(
    "--max-errors", type=click.FloatRange(0, 100), metavar="PERCENT", help="A bound; 1 with any other."
)
@click.option("--json", "json_path", type=_OUTPUT, help="Writes the results here.")
@click.option("--html", "html_path", type=_OUTPUT, help="Writes a report with plots here.")
@server_options
def bench(
    server: ServerOptions, model: str, json_path: Path | None, html_path: Path | None, **flags: Any
) -> None:
    """Load-test MODEL: a file, or the name of one of the server's models.

    Exits with status 3 if a bound is missed or unproven. Ctrl-C reports what has been measured.
    """
    for path in (json_path, html_path):
        if path and not path.parent.is_dir():
            raise click.UsageError(f"there is no folder {path.parent} for the report")
    workload, loads = _workload(model, flags, private=not server.target), _loads(flags)
    if workload.kserve and server.transport in ("shm", "tcp"):
        raise click.UsageError(f"KServe goes by grpc, and cannot use --transport {server.transport}")
    report = Report(
        model=printable(Path(model).name),
        started=datetime.datetime.now().astimezone().isoformat(" ", "seconds"),
        settings=_settings(server, workload, loads[0], flags),
        bounds=_bounds(flags),
        searched=flags["find_rate"],
        max_duration=min(flags["max_duration"], LONGEST_RUN),
    )
    try:
        with _endpoint(server, workload, model) as endpoint, LoadTester(endpoint, workload) as tester:
            report.settings["request_bytes"] = tester.request_bytes
            click.echo(
                f"{report.model} on {endpoint.target}: {workload.protocol}, {tester.request_bytes:,} bytes in"
            )
            _print_headings()
            with _first_ctrl_c(tester.interrupt):
                _measure(tester, loads, report, poisson=flags["poisson"])
            report.finished = not tester.interrupted
    finally:  # even with no results, or an earlier test's report would pass for this one's
        if json_path:
            json_path.write_text(report.to_json(), "utf-8")
        if html_path:
            html_path.write_text(report.to_html(), "utf-8")
    _print_conclusion(report)
    if report.misses:
        raise SystemExit(_MISSED_BOUND if report.finished else _INTERRUPTED)


def _workload(model: str, flags: dict[str, Any], *, private: bool) -> Workload:
    path = Path(model)
    source: Path | str = path if private or path.is_file() or "/" in model else model
    if private:
        path.stat()  # a private server has no models of its own
        source = "model" if flags["protocol"].startswith("kserve") else path
    given = {field.name: flags[field.name] for field in dataclasses.fields(Workload) if field.name in flags}
    given["shapes"] = dict(given["shapes"])
    if flags["input_files"]:
        given["read_inputs"] = functools.partial(load_inputs, flags["input_files"])
    return Workload(source, **given)


def _loads(flags: dict[str, Any]) -> list[Load]:
    in_flight, rates, searching = flags["in_flight"] or [], flags["rate"] or [], flags["find_rate"]
    if flags["poisson"] and not (rates or searching):
        raise click.UsageError("--poisson needs --rate or --find-rate")
    if searching and (flags["max_p99"] is None or flags["min_throughput"] or len(in_flight + rates) > 1):
        raise click.UsageError(
            "--find-rate needs --max-p99, takes one load to start from, and no --min-throughput"
        )
    if not (in_flight or rates):
        in_flight = _SWEEP[-1:] if searching else _SWEEP
    shared = {name: flags[name] for name in ("on_off", "duration", "warmup", "patience")}
    return [Load(in_flight=count, **shared) for count in in_flight] + [
        Load(rate=rate, poisson=flags["poisson"], **shared) for rate in rates
    ]


def _bounds(flags: dict[str, Any]) -> Bounds:
    error_share = flags["max_errors"] and flags["max_errors"] / 100
    return Bounds(p99_ms=flags["max_p99"], throughput=flags["min_throughput"], error_share=error_share)


def _settings(server: ServerOptions, workload: Workload, load: Load, flags: dict[str, Any]) -> dict[str, Any]:
    return {
        "target": printable(server.target or "a private server"),
        "protocol": workload.protocol,
        "transport": None,  # until a load has run
        "arrivals": ("Poisson" if flags["poisson"] else "even")
        if flags["rate"] or flags["find_rate"]
        else None,
        "on_off": load.on_off and "{:g} s on, {:g} s off".format(*load.on_off),
        "duration": f"{load.duration:g} s after {load.warmup:g} s of warm-up",
        "max_duration": None if flags["max_p99"] is None else f"{flags['max_duration']:g} s",
        "inputs": printable(", ".join(path.name for path in flags["input_files"])) or "random",
        "timeout": workload.timeout and f"{workload.timeout * 1e3:g} ms",
        "priority": workload.priority.name.lower(),
        "max_batch": workload.max_batch or None,
        "connections": max(workload.connections, workload.processes),
        "processes": workload.processes,
    }


@contextlib.contextmanager
def _endpoint(server: ServerOptions, workload: Workload, model: str) -> Iterator[Endpoint]:
    if server.target:
        yield server.endpoint(server.target)
    else:
        with server.open(model=[f"{workload.model}={model}"] if workload.kserve else []) as device:
            yield Endpoint(device.target, transport=server.transport)


@contextlib.contextmanager
def _first_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        action()

    usual = signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _measure(tester: LoadTester, loads: Sequence[Load], report: Report, *, poisson: bool) -> None:
    def run(load: Load) -> Result:
        result = _run_with_progress(tester, load)
        report.settings["transport"] = " and ".join(sorted(tester.transports))
        if result.seconds:  # or it was interrupted while warming up
            report.runs.append(result)
            _print_result(report, result)
        return result

    if not report.searched:
        for load in loads:
            if not tester.interrupted:
                run_trial(run, load, report.bounds, report.max_duration)
    elif (rate := loads[0].rate or run(loads[0]).throughput) and not tester.interrupted:
        first = dataclasses.replace(loads[0], in_flight=0, rate=rate, poisson=poisson)
        search_rate(run, first, report.bounds, report.max_duration)


def _run_with_progress(tester: LoadTester, load: Load) -> Result:
    layout = "{desc:<15}{bar:20} {n:.0f}/{total:.0f} s{postfix}"
    total = load.warmup + load.duration
    with tqdm(
        desc=str(load),
        total=total,
        bar_format=layout,
        leave=False,
        disable=None,
        miniters=0,
        mininterval=0.25,
    ) as bar:

        def show(tally: Tally) -> None:
            now = time.monotonic()
            state = f"{figure(tally.throughput)}/s, {tally.failed:,} failed" + (
                ", finishing" if now > tally.end else ""
            )
            bar.set_postfix_str("warming up" if now < tally.start else state, refresh=False)
            bar.update(min(max(now - tally.begin, 0), total) - bar.n)

        return tester.run(load, show)


def _print_headings() -> None:
    widths = iter(_WIDTHS)
    spans = [(title, sum(itertools.islice(widths, columns))) for title, columns in GROUPS]
    rules = [
        f" {title} ".center(width - 2, "-").rjust(width) if title else " " * width for title, width in spans
    ]
    click.echo("".join(rules).rstrip())
    _print_row(COLUMNS)


def _print_result(report: Report, result: Result) -> None:
    _print_row(report.cells(result))
    if verdict := report.verdict(result):
        click.secho(f"  {'; '.join(verdict.reasons)}", fg=_COLOURS[verdict.outcome])
    for remark in remarks(result):
        click.secho(f"  {printable(remark)}", fg="yellow")


def _print_row(row: Sequence[str]) -> None:
    cells = [f" {cell:>{width - 1}}" for cell, width in zip(row[1:], _WIDTHS[1:], strict=True)]
    click.echo(row[0].ljust(_WIDTHS[0]) + "".join(cells))


def _print_conclusion(report: Report) -> None:
    if transport := report.settings["transport"]:
        click.echo(f"Requests went by {transport}.")
    if any(result.unsupported for result in report.runs):
        click.secho(FOOTNOTE, dim=True)
    for miss in report.misses:
        click.secho(f"Missed: {miss}", fg="red", err=True)
    if conclusion := report.conclusion():
        click.echo(conclusion)
