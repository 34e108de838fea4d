"""A result in a few lines of plain text."""

import math
from collections.abc import Sequence

import numpy as np

from zakai.io.export import times_as_text
from zakai.model.table import Table
from zakai.results.diagnosis import DiagnosisData
from zakai.results.estimates import EstimatesData
from zakai.results.forecast import ForecastData
from zakai.results.result import ResultData

MOST_STATES = 12


def summarise(result: ResultData) -> str:
    """What was run, the log-likelihood with its error, and the state at the last row."""
    failed = {"failed": f"{len(result.failed):,} more series, so there is no total"} if result.failed else {}
    return printable([*_heading(result, failed), *_last(result)])


def summarise_forecast(forecast: ForecastData) -> str:
    """The same for the data, and then the states, the columns and any events at the last time."""
    columns = _moments("column", forecast.columns, forecast.observation_mean[-1], forecast.observation_sd[-1])
    lines = [
        *_heading(forecast.history or forecast, {"forecast": describe(forecast.table)}),
        *_last(forecast),
        *columns,
    ]
    if chances := forecast.event_chances:
        known = {event: f"{p[-1]:.4f}" if np.isfinite(p[-1]) else "undefined" for event, p in chances.items()}
        lines += aligned([("event", "probability"), *known.items()])
    return printable(lines)


def summarise_diagnosis(diagnosis: DiagnosisData) -> str:
    """Whether each column's PIT values look uniform, and the most surprising rows."""
    tests = [(name, _chance(p), _chance(diagnosis.whiteness[name])) for name, p in diagnosis.uniformity.items()]
    rows = [
        (row.where, row.time, row.column, f"{row.value:.10g}", _chance(row.tail), f"{row.loglik:.2f}")
        for row in diagnosis.surprising()
    ]
    lines = [
        *_heading(diagnosis, {}),
        "Are the PIT values uniform, and uncorrelated? A small p-value speaks against the model.",
        *aligned([("column", "p-value: uniform", "uncorrelated"), *tests[:MOST_STATES]]),
        "",
        "The most surprising rows, given those before them:",
        *aligned([("", diagnosis.table.time_name, "column", "value", "tail probability", "log density"), *rows]),
    ]
    return printable(lines)


def _last(result: ResultData) -> list[str]:
    table = result.table
    series = "" if table.series is None else f"{table.series_name} {table.series[-1]}, "
    return [
        f"{result.kind.capitalize()} law at the last row ({series}{table.time_name} {_times(table)[2]}):",
        *_moments("state", result.states, result.mean[-1], result.sd[-1]),
    ]


def _moments(heading: str, names: Sequence[str], means: np.ndarray, sds: np.ndarray) -> list[str]:
    rows = [
        (name, to_error(mean, sd / 1000), to_error(sd, sd / 1000))
        for name, mean, sd in zip(names, means, sds, strict=True)
    ]
    more = [f"  and {len(names) - MOST_STATES} more"] if len(names) > MOST_STATES else []
    return aligned([(heading, "mean", "sd"), *rows[:MOST_STATES]]) + more


def _chance(p: float) -> str:
    return "unknown" if math.isnan(p) else f"{p:.2g}"


def summarise_fit(fit: EstimatesData) -> str:
    """The estimates, their correlations, and whatever must be said about them."""
    rows = [("parameter", *fit.headings, f"{100 * fit.level:g}% interval" if fit.level else "")]
    for name, estimate in fit.parameters.items():
        place = estimate.se and estimate.se / 100
        value, *ends = (
            to_error(x, place) if place and math.isfinite(x) else f"{x:.6g}".replace("nan", "unknown")
            for x in (estimate.value, *(estimate.interval or ()))
        )
        rows.append((name, value, to_error(estimate.se, place) if estimate.se else estimate.status, " to ".join(ends)))
    lines = [*_heading(fit, fit.remarks), *aligned(rows)]
    known = np.flatnonzero(np.isfinite(np.diag(fit.covariance)))
    if 1 < len(known) <= MOST_STATES:
        pairs = [
            (fit.names[i], *(only_if(j < i, f"{fit.correlation[i, j]:.2f}") for j in known[:-1])) for i in known[1:]
        ]
        lines += ["", *aligned([("correlation", *(fit.names[j] for j in known[:-1])), *pairs])]
    return printable(lines + paragraph(fit.notes))


def describe(table: Table) -> str:
    """A table's size and span."""
    start, end, _ = _times(table)
    series = int(table.rows.starts_series.sum())
    rows = count(len(table), "row") + only_if(series > 1, f" in {series:,} series")
    return f"{rows}, {table.time_name} from {start} to {end}" + only_if(table.zone is not None, " UTC")


def _times(table: Table) -> list[str]:
    """The earliest, the latest, and the last row's."""
    return times_as_text(np.array([table.times.min(), table.times.max(), table.times[-1]]))


def _heading(result: ResultData | EstimatesData | DiagnosisData, more: dict[str, str]) -> list[str]:
    error = "unknown" if result.loglik_error is None else f"{result.loglik_error:.1e}"
    facts = {
        "data": f"{result.table.source}: {describe(result.table)}",
        "method": result.method,
        "log-likelihood": f"{to_error(result.loglik, result.loglik_error)}  (estimated error {error})",
    }
    return labelled(facts | more)


def only_if(condition: object, text: str) -> str:
    """The text, or nothing."""
    return text if condition else ""


def paragraph(lines: Sequence[str]) -> list[str]:
    """An empty line and then these, if there are any."""
    return ["", *lines] if lines else []


def count(number: int, thing: str) -> str:
    """Such as "1 row" or "1,000 rows"."""
    return f"{number:,} {thing}{only_if(number != 1, 's')}"


def labelled(facts: dict[str, str]) -> list[str]:
    """A line for each, and an empty one."""
    return [*(f"{label:<16}{text}" for label, text in facts.items()), ""]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["   ".join([f"  {name:<{first}}", *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]


def printable(lines: list[str]) -> str:
    """As one text, in which no name from a user's file can send a terminal a control code."""
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def to_error(value: float, error: float | None) -> str:
    """The digits of a value down to the size of its error."""
    if not math.isfinite(value):
        return "undefined"
    if not value or not error or not math.isfinite(error):
        return f"{value:.10g}"
    size, place = (math.floor(math.log10(abs(x))) for x in (value, error))
    place = max(place, size - 11)
    return f"{value:.{max(-place, 0)}f}" if place >= -12 and size < 15 else f"{value:.{max(size - place, 0)}e}"


def short(name: object) -> str:
    """At most 60 characters of it."""
    text = str(name)
    return text if len(text) <= 60 else f"{text[:45]}…{text[-12:]}"
