"""nnhal conformance"""

import re
from collections import Counter
from pathlib import Path

import click
from tqdm import tqdm

from nnhal.cli.main import printable
from nnhal.cli.options import ServerOptions, server_options
from nnhal.client.conformance import MODES, load_cases, run_cases, select_cases, tally


def _modes(text: str) -> list[str]:
    modes = list(MODES) if text == "all" else text.split(",")
    if not set(modes) <= MODES.keys():
        raise ValueError(f"expected all, or some of {','.join(MODES)}")
    return modes


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(error) from error


@click.command()
@click.argument("cases", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--filter",
    "pattern",
    metavar="REGEX",
    type=_pattern,
    default="",
    help="Searched in each case's name and operations.",
)
@click.option("--modes", metavar="all|MODE,...", type=_modes, default="run", help=f"Of {', '.join(MODES)}.")
@click.option("--reference-kernels", is_flag=True, help="Switch the tuned engine off.")
@click.option(
    "--sample",
    metavar="FRACTION",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Run this share of the cases.",
)
@click.option("--seed", default=0, help="Chooses the sample.")
@server_options
def conformance(
    cases: Path,
    pattern: re.Pattern[str],
    modes: list[str],
    reference_kernels: bool,
    sample: float,
    seed: int,
    server: ServerOptions,
) -> None:
    """Run Android's NNAPI test cases, from the .jsonl and .jsonl.xz files of DIR."""
    chosen = select_cases(load_cases(cases), pattern, sample, seed)
    if not chosen:
        raise click.ClickException(printable(f"no case in {cases} matches {pattern.pattern!r}"))
    outcomes = []
    with server.open() as device:
        running = run_cases(device, chosen, modes, reference_kernels=reference_kernels)
        for outcome in tqdm(running, total=len(chosen), unit="case", leave=False, disable=None):
            outcomes.append(outcome)
            if outcome.failure:
                tqdm.write(printable(f"FAILED {outcome.case.name}, {outcome.failure}".replace("\n", " ")))
    _print_table(tally(outcomes))
    failed = sum(bool(outcome.failure) for outcome in outcomes)
    click.echo(f"\n{len(outcomes) - failed} passed, {failed} failed")
    raise SystemExit(1 if failed else 0)


def _print_table(rows: dict[str, Counter[str]]) -> None:
    columns = list(dict.fromkeys(["passed", "failed", *sorted(set().union(*rows.values()))]))
    width = max(map(len, ["operation", *rows]))
    click.echo(printable("operation".ljust(width) + "".join(f"{column:>10}" for column in columns)))
    for operation, counts in rows.items():
        click.echo(operation.ljust(width) + "".join(f"{counts[column] or '-':>10}" for column in columns))
