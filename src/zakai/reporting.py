"""All that there is to say of a model and its data, as one web page."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from zakai.arguments import one_of, whole
from zakai.core.laws import RunLaws
from zakai.core.progress import announce
from zakai.core.solver import Solver
from zakai.diagnostics.approximation_error.check import Check, check_of
from zakai.diagnostics.residuals import Diagnosis, diagnose
from zakai.diagnostics.stability.stability import Stability, stability, stability_of
from zakai.display.findings import Finding, findings, summarise_report
from zakai.errors import InputError, ZakaiError
from zakai.estimation.fit import fit
from zakai.estimation.result import Fit
from zakai.inference.filter import filter, infer
from zakai.inference.result import Result
from zakai.inference.smooth import Smoothed, smooth
from zakai.io.outputs import check_output, replacing
from zakai.io.tables import read_table
from zakai.model.model import Model
from zakai.model.names import suggest
from zakai.model.table import Table
from zakai.numerics.precision import float64
from zakai.results.report import ReportData
from zakai.solvers import CHEAPEST, SURROGATE
from zakai.solvers.options import Options
from zakai.solvers.references import require_approximate

PARTS = ("smooth", "fit", "diagnose", "check", "stability")
"""What a report adds to the filter, each by the name of the function that gives it."""

PAGE_SUFFIXES = (".html", ".htm")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Report(ReportData):
    """The results behind the page. One that is None has its reason in `omitted`."""

    filter: Result
    smooth: Smoothed | None
    fit: Fit | None
    diagnose: Diagnosis | None
    check: Check | None
    stability: Stability | None

    @cached_property
    def findings(self) -> dict[str, Finding]:
        """What each section of the page means for these data."""
        return findings(self)

    @cached_property
    @float64
    def html(self) -> str:
        """The whole page."""
        from zakai.display.page import render

        announce("drawing")
        return render(self, self.findings)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a .html file."""
        check_output(Path(path), PAGE_SUFFIXES, [Path(self.given.source), Path(self.filter.table.source)])
        with replacing(Path(path)) as draft:
            draft.write_bytes(self.html.encode())

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints: each result's own, and the findings."""
        return {
            "fitted": self.fitted,
            **{name: (part := getattr(self, name)) and part.to_dict() for name in ("filter", *PARTS)},
            "omitted": dict(self.omitted),
            "findings": {name: found._asdict() for name, found in self.findings.items()},
        }

    def __repr__(self) -> str:
        return summarise_report(self, self.findings)

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="Report" style="width: 100%; height: 80vh; border: 0"'
        return f'<iframe {frame} srcdoc="{escape(self.html)}"></iframe>'


@float64
def report(
    model: Model,
    data: Any,
    *,
    fitted: bool = False,
    skip: str | Iterable[str] = (),
    compare: str | Solver = CHEAPEST,
    title: str | None = None,
    rows: tuple[int, int] | None = None,
    series: Any = None,
    **options: Any,
) -> Report:
    """Filter, smooth, fit, diagnose, check and measure the stability, for one web page.

    A part that has no answer is left out with its reason.

    Args:
        model: The model.
        data: The table, as in `filter`.
        fitted: Compute all but the fit at the fitted values, in place of the model's own.
        skip: Parts to leave out: "smooth", "fit", "diagnose", "check" or "stability".
        compare: The approximate method that is checked against an exact filter.
        title: The page's heading. By default it names the two files.
        rows: The first and the last row, counted from 1, on which the states are drawn.
        series: The labels of the series for which they are drawn.
        **options: `method`, `tol` and the method's settings, as in `filter`.

    Returns:
        Each part's result under the name of its function, the `findings` in words, and the page, which `save` writes.
    """
    asked = Options.of(**options)
    given = model
    skipped = [one_of("part to skip", name, PARTS) for name in ([skip] if isinstance(skip, str) else skip)]
    require_approximate(compare)
    if fitted and "fit" in skipped:
        raise InputError("A report at the fitted values cannot skip the fit.")
    table = read_table(data, model.layout, model.system.columns)
    shown = _chosen(table, rows, series)
    omitted = dict.fromkeys(skipped, "It was skipped on request.")

    def attempt(name: str, job: Callable[[], Any]) -> Any:
        if name in omitted:
            return None
        announce(name)
        try:
            return job()
        except ZakaiError as error:
            cause = str(error).removeprefix(f"{given.source}: ").rstrip(".")
            omitted[name] = f"It could not be computed: {cause}."
            return None

    estimates = fit(model, table, **options) if fitted else None
    model = estimates.model if estimates else model
    announce("filter")
    result = filter(model, table, **options)
    solver, automatic = result.solver, asked.method == "auto"
    # An approximation that the user asked for is itself checked. Any other filter stands for the optimal one.
    optimal = automatic or not (solver.approximate or solver.monte_carlo)

    def checked() -> Check:
        known = result if isinstance(result.laws, RunLaws) else None  # a check needs one plan for all series
        if not optimal:
            return check_of(known or infer(Result, "filtered", model, table, asked), asked, simulated=0)
        cheaper = Options(compare, seed=asked.seed)
        subject = infer(Result, "filtered", model, table, cheaper)
        return check_of(subject, cheaper, simulated=0, optimal=None if solver.monte_carlo else known)

    def forgetting() -> Stability:
        return stability(model, table, method=SURROGATE) if automatic and solver.random else stability_of(result)

    if solver.exact:
        omitted["check"] = f"An approximation has nothing to offer where the {solver.title} is exact."
    files = Path(given.source), Path(table.source)
    return Report(
        title=title or (" on ".join(file.name for file in files) if all(file.suffix for file in files) else "Report"),
        fitted=fitted,
        given=given,
        filter=result,
        smooth=attempt("smooth", lambda: smooth(model, table, **options)),
        fit=estimates or attempt("fit", lambda: fit(model, table, **options)),
        diagnose=attempt("diagnose", lambda: diagnose(model, table, **options)),
        check=attempt("check", checked),
        stability=attempt("stability", forgetting),
        omitted=omitted,
        rows=shown,
    )


def _chosen(table: Table, rows: Any, series: Any) -> np.ndarray:
    """The indices of the rows to draw."""
    kept = np.ones(len(table), bool)
    if rows is not None:
        if np.shape(rows) != (2,):
            raise InputError(f"rows is {rows!r:.60}: it must be the first and the last row to draw, such as (1, 500).")
        first, last = (whole("a row", row) for row in rows)
        kept = (first <= table.numbers) & (table.numbers <= last)
    if series is not None:
        if table.series is None:
            raise InputError("The model has no series to choose among. Their column is named in [data] series.")
        labels, wanted = list(map(str, table.series)), dict.fromkeys(map(str, np.ravel(series)))
        for name in wanted.keys() - set(labels):
            raise InputError(f"{table.source}: there is no series {name!r}. {suggest(name, dict.fromkeys(labels))}")
        kept &= np.array([label in wanted for label in labels])
    if not kept.any():
        raise InputError(f"{table.source}: none of its {len(table):,} rows is among those to draw.")
    return np.flatnonzero(kept)
