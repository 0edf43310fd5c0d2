"""A whole load test, as JSON and as one HTML page that needs no network."""

import dataclasses
import json
from dataclasses import dataclass
from importlib import resources

from nnhal.client.load.results import Bounds, Result, figure
from nnhal.client.load.search import best_result

_PERCENTILES = ("p50", "p90", "p99", "p99.9", "max")
COLUMNS = (
    "load",
    "per second",
    *(f"{name} ms" for name in _PERCENTILES),
    "errors",
    "retries",
    "unsent",
    "network",
    "queue",
    "device",
)


@dataclass(kw_only=True)
class Report:
    model: str
    started: str
    settings: dict[str, str | float | None]
    bounds: Bounds
    searched: bool  # whether the results are the trials of a search for the highest rate
    results: list[Result]

    @property
    def highest_rate(self) -> float | None:
        best = best_result(self.results, self.bounds) if self.searched else None
        return best.load.rate if best else None

    @property
    def misses(self) -> list[str]:
        if not self.searched:
            missed = [(result.load, self.bounds.missed_by(result)) for result in self.results]
            return [f"{load}: {'; '.join(misses)}" for load, misses in missed if misses]
        return [] if self.highest_rate else ["none of the rates that were tried met the bounds"]

    def to_json(self) -> str:
        verdict = {"highest_rate": self.highest_rate, "misses": self.misses}
        return json.dumps(verdict | dataclasses.asdict(self), indent=1) + "\n"

    def to_html(self) -> str:
        import jinja2
        from plotly.offline import get_plotlyjs

        from nnhal.client.load.plots import plots_of

        source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
        page: jinja2.Template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        return page.render(
            report=self,
            peak=max(self.results, key=lambda result: result.throughput),
            plots=plots_of(self.results, self.bounds),
            plotly=get_plotlyjs(),
            columns=COLUMNS,
            cells=cells,
            remarks=remarks,
            figure=figure,
        )


def cells(result: Result) -> list[str]:
    """A row under COLUMNS."""
    split = dataclasses.astuple(result.split_ms) if result.split_ms else (None,) * 4
    return [
        str(result.load),
        figure(result.throughput),
        *(figure(result.latency_ms.get(name)) for name in _PERCENTILES),
        f"{figure(100 * result.error_share)}%" if result.failed else "0",
        f"{result.retries:,}",
        *map(figure, split),
    ]


def remarks(result: Result) -> list[str]:
    """What its row cannot say."""
    lines = [f"{errors.count:,} {name}: {errors.message}" for name, errors in result.errors.items()]
    if took := result.failure_ms:
        lines.append(f"failures took {figure(took['p50'])} ms at p50 and {figure(took['p99'])} ms at p99")
    if result.generator_limit:
        lines.append(
            f"the generator was the limit: {result.generator_limit}; give it more processes or cores"
        )
    if result.interrupted:
        lines.append(f"interrupted after {result.seconds:.1f} s")
    return lines
