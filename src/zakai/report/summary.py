"""A result in a few lines of plain text."""

import math
from typing import TYPE_CHECKING

import numpy as np

from zakai.io.export import dates_as_text

if TYPE_CHECKING:
    from zakai.inference.result import Result

MOST_STATES = 12


def summarise(result: "Result") -> str:
    """What was run, the log-likelihood with its error, and the state at the last row."""
    table = result.table
    ends = np.array([table.times.min(), table.times.max(), table.times[-1]])
    start, end, last = dates_as_text(ends) if ends.dtype.kind == "M" else (str(t).removesuffix(".0") for t in ends)
    count = int(table.rows.first.sum())
    rows = f"{len(table):,} row{'s' * (len(table) > 1)}" + (f" in {count:,} series" if count > 1 else "")
    error = "unknown" if result.loglik_error is None else f"{result.loglik_error:.1e}"
    facts = [
        ("data", f"{table.source}: {rows}, {table.time_name} from {start} to {end}"),
        ("method", result.method),
        ("log-likelihood", f"{_to_error(result.loglik, result.loglik_error)}  (estimated error {error})"),
    ]
    states = [("state", "mean", "sd")] + [
        (name, _to_error(mean, sd / 1000), _to_error(sd, sd / 1000))
        for name, mean, sd in zip(result.states, result.mean[-1], result.sd[-1], strict=True)
    ][:MOST_STATES]
    widths = [max(map(len, column)) for column in zip(*states, strict=True)]
    series = "" if table.series is None else f"{table.series_name} {table.series[-1]}, "
    lines = [
        *(f"{label:<16}{text}" for label, text in facts),
        "",
        f"{result.kind.capitalize()} law at the last row ({series}{table.time_name} {last}):",
        *(f"  {name:<{widths[0]}}   {mean:>{widths[1]}}   {sd:>{widths[2]}}" for name, mean, sd in states),
    ]
    if len(result.states) > MOST_STATES:
        lines.append(f"  and {len(result.states) - MOST_STATES} more")
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _to_error(value: float, error: float | None) -> str:
    """The digits of a value down to the size of its error."""
    if not math.isfinite(value):
        return "undefined"
    if not value or not error or not math.isfinite(error):
        return f"{value:.10g}"
    size, place = (math.floor(math.log10(abs(x))) for x in (value, error))
    place = max(place, size - 11)
    return f"{value:.{max(-place, 0)}f}" if place >= -12 and size < 15 else f"{value:.{max(size - place, 0)}e}"
