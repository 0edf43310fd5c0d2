"""A whole load test, as JSON and as one HTML page that needs no network."""

import dataclasses
import json
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from nnhal.client.load.bounds import FEWEST_REQUESTS, Bounds, Outcome, Verdict
from nnhal.client.load.histogram import PERCENTILES, Histogram
from nnhal.client.load.results import Result, figure
from nnhal.client.load.search import best_result, lowest_rate
from nnhal.client.load.trials import MAX_DURATION, without_superseded

COLUMNS = (
    "load",
    "requests",
    "offered",
    "answered",
    *PERCENTILES,
    "errors",
    "unsent",
    "network",
    "queue",
    "device",
    "verdict",
)
# The headings above them, each with the number of columns that it spans.
GROUPS = (("", 2), ("per second", 2), ("latency, ms", 5), ("", 1), ("its mean, in parts", 4), ("", 1))
FOOTNOTE = "A percentile with ? rests on too few requests, and may well be higher."


@dataclass(kw_only=True)
class Report:
    model: str
    started: str
    settings: dict[str, str | float | None]
    bounds: Bounds
    searched: bool  # whether the results are the trials of a search for the highest rate
    max_duration: float = MAX_DURATION
    runs: list[Result] = field(default_factory=list)
    finished: bool = False

    @property
    def results(self) -> list[Result]:
        return without_superseded(self.runs, self.bounds)

    @property
    def best(self) -> Result | None:
        """The trial at the rate that a search found."""
        return best_result(self.results, self.bounds) if self.searched else None

    @property
    def misses(self) -> list[str]:
        misses = [] if self.finished else ["the test did not run to its end"]
        if not self.searched:
            missed = [(result.load, self.bounds.missed_by(result)) for result in self.results]
            return misses + [f"{load}: {'; '.join(reasons)}" for load, reasons in missed if reasons]
        if misses or self.best:
            return misses
        miss, last = "no rate met the bounds twice", self.runs[-1].load
        if 0 < last.rate <= lowest_rate(last, self.max_duration):
            miss += f", and one under {last} would not reach {FEWEST_REQUESTS} requests in --max-duration"
        return [miss]

    def verdict(self, result: Result) -> Verdict | None:
        """A search measures the peak only to know where to start."""
        return None if self.searched and result.load.in_flight else self.bounds.judge(result)

    def cells(self, result: Result) -> list[str]:
        """A row under COLUMNS."""
        split = dataclasses.astuple(result.split_ms) if result.split_ms else (None,) * 4
        verdict = self.verdict(result)
        return [
            str(result.load),
            f"{result.requests:,}",
            figure(result.offered_rate),
            figure(result.throughput),
            *map(result.latency_text, PERCENTILES),
            f"{figure(100 * result.error_share)}%" if result.failed else "0",
            *map(figure, split),
            verdict.outcome if verdict else "-",
        ]

    def conclusion(self) -> str | None:
        """What passed, or what to do about a sample that was too small."""
        if best := self.best:
            rate = f"{figure(best.load.rate)} a second" + (" while traffic is on" if best.load.on_off else "")
            p50, p99 = map(best.latency_text, ("p50", "p99"))
            return f"The highest rate within bounds is {rate}, with p50 at {p50} ms and p99 at {p99} ms."
        verdicts = filter(None, map(self.verdict, self.results))
        if self.finished and any(verdict.outcome is Outcome.UNPROVEN for verdict in verdicts):
            return "To settle what is unproven, raise --max-duration."
        return "Every bound was met." if self.bounds.stated and not self.misses else None

    def to_json(self) -> str:
        best, results = self.best, self.results
        fields = {
            "highest_rate": best and best.load.rate,
            "highest_rate_latency_ms": best and best.latency_ms,
            "misses": self.misses,
            **{name: value for name, value in vars(self).items() if name != "runs"},
            "results": [self._fields_of(result) for result in results],
            "superseded": [self._fields_of(result) for result in self.runs if result not in results],
        }
        return json.dumps(fields, indent=1, default=vars) + "\n"

    def to_html(self) -> str:
        import jinja2
        from plotly.offline import get_plotlyjs

        from nnhal.client.load.plots import plots_of

        source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
        page: jinja2.Template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        return page.render(
            report=self,
            peak=max(self.results, key=lambda each: (not each.interrupted, each.throughput), default=None),
            plots=self.runs and plots_of(self.results, self.bounds),
            plotly=get_plotlyjs(),
            columns=COLUMNS,
            groups=GROUPS,
            footnote=FOOTNOTE,
            remarks=remarks,
            figure=figure,
        )

    def _fields_of(self, result: Result) -> dict[str, Any]:
        fields = {name: value for name, value in vars(result).items() if not isinstance(value, Histogram)}
        return fields | {"verdict": self.verdict(result)}


def remarks(result: Result) -> list[str]:
    """What its row cannot say."""
    lines = [f"{errors.count:,} {name}: {errors.message}" for name, errors in result.errors.items()]
    if took := result.failure_ms:
        lines.append(f"failures took {figure(took['p50'])} ms at p50 and {figure(took['p99'])} ms at p99")
    if result.warmup_failures:
        lines.append(f"{result.warmup_failures:,} failed within the warm-up, which is not counted")
    if result.retries:
        lines.append(f"{result.retries:,} had to be sent again, after a connection was lost")
    if result.generator_limit:
        lines.append(
            f"the generator was the limit: {result.generator_limit}; give it more processes or cores"
        )
    if result.interrupted:
        lines.append(f"interrupted after {result.seconds:.1f} s")
    return lines
