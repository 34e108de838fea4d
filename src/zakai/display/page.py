"""A report as one web page, whose policy lets it load nothing and run nothing but its own script."""

import base64
import hashlib
import json
import math
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from zakai.display import findings
from zakai.display.axis import Axis, numeric
from zakai.display.charts import Chart, chart
from zakai.display.findings import chance, figure
from zakai.display.panels import Dots, Line, Panel, data_dots, expected, pit_histogram
from zakai.display.rates import THEOREMS, floored
from zakai.display.summary import describe, short, to_error
from zakai.display.templating import asset, fill
from zakai.display.timeline import timeline
from zakai.io.inserting import series_spans
from zakai.model.table import Table
from zakai.model.written import Written
from zakai.results.check import CheckData
from zakai.results.diagnosis import DiagnosisData
from zakai.results.report import ReportData
from zakai.results.stability import StabilityData

MOST_COLUMNS, MOST_TESTS, MOST_SERIES, MOST_PARAMETERS = 4, 24, 12, 200


def render(report: ReportData, found: dict[str, findings.Finding]) -> str:
    """The page's HTML, with the finding of each section."""
    result, written = report.filter, Written(report.filter.model)
    surprising = report.diagnose.surprising() if report.diagnose else []
    states = timeline([result, *filter(None, [report.smooth])], report.rows, [cell.row for cell in surprising])
    records = json.dumps(states.records, separators=(",", ":"), allow_nan=False)
    style, script = asset("page.css", "chart.css"), asset("page.js")
    return fill(
        "page.html",
        report=report,
        table=result.table,
        files=[short(Path(source).name) for source in (report.given.source, result.table.source)],
        extent=describe(result.table),
        version=version("zakai"),
        equations={heading: list(map(Markup, lines)) for heading, lines in written.groups().items()},
        conventions=written.conventions(),
        parameters=[_parameter(report, name, written) for name in list(report.given.values)[:MOST_PARAMETERS]],
        states=states,
        surprising=surprising,
        tests=findings.tested(report.diagnose)[:MOST_TESTS] if report.diagnose else [],
        residuals=_residuals(report.diagnose) if report.diagnose else [],
        distances=_distances(report.check) if report.check else [],
        decay=_decay(report.stability, result.table, findings.unit(report)) if report.stability else None,
        proven=_proven(report.stability) if report.stability else None,
        unit=findings.unit(report),
        records=base64.b64encode(zlib.compress(records.encode())).decode(),
        style=style,
        script=script,
        policy=Markup(
            f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}; "
            "base-uri 'none'; form-action 'none'"
        ),
        HEADINGS=findings.HEADINGS,
        findings=found,
        figure=figure,
        chance=chance,
        short=short,
        to_error=to_error,
    )


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _parameter(report: ReportData, name: str, written: Written) -> dict[str, Any]:
    found = {"symbol": Markup(written.symbol(name)), "given": f"{report.given.values[name]:.10g}"}
    found["used"] = f"{report.filter.model.values[name]:.{6 if report.fitted else 10}g}"
    if report.fit is None:
        return found
    estimate = report.fit.parameters[name]
    if estimate.se is None:
        return found | {"value": f"{estimate.value:.6g}", "se": estimate.status}
    return found | {key: to_error(estimate[key], estimate.se / 10) for key in ("value", "se")}


def _residuals(diagnosis: DiagnosisData) -> list[tuple[Chart, Chart]]:
    """For each column, its normal scores over time and a histogram of its PIT values."""
    charts, x, axis = [], numeric(diagnosis.times), Axis.along(diagnosis.times)
    for c in np.flatnonzero(~np.isnan(diagnosis.pit).all(0))[:MOST_COLUMNS]:
        z = diagnosis.innovations[:, c]
        marks = expected(axis.low, axis.high, -1.96, 1.96), Dots("residual", "filtered", x, z)
        scores = Panel(f"{short(diagnosis.columns[c])}: residual, in sds", marks)
        over_time = chart(scores, axis, short(diagnosis.table.time_name), Axis.around(z, -z, 3, -3))
        ranks = chart(pit_histogram("readings by rank", diagnosis.pit[:, c]), Axis.of(0, 1), "rank in the prediction")
        charts.append((over_time, ranks))
    return charts


def _distances(check: CheckData) -> list[Chart]:
    """Rows at which a mode is lost have a colour of their own."""
    table, charts = check.result.table, []
    x, lost = numeric(table.times), np.isin(np.arange(len(table)), check.lost_rows)
    curves = {
        f"the {check.result.solver.title}'s error in the mean, in sds": np.fmax.reduce(abs(check.shift), 1),
        "Hellinger distance of its law from the optimal one": check.hellinger,
    }
    for title, values in curves.items():
        if np.isfinite(values).any():
            kept = Dots("residual", "filtered", x, np.where(lost, np.nan, values))
            panel = Panel(title, [kept, data_dots(0, x, np.where(lost, values, np.nan))])
            charts.append(chart(panel, Axis.along(table.times), short(table.time_name), Axis.around(values, 0)))
    return charts


def _decay(found: StabilityData, table: Table, unit: str) -> Chart | None:
    """Until a hundred millionth is left, in the first few series."""
    if found.measured_rate is None or found.log_perturbation is None:
        return None
    curves = []
    for span in series_spans(table)[:MOST_SERIES]:
        t = table.rows.t[span] - table.rows.t[span.start]
        left = found.log_perturbation[span] / math.log(10)
        end = max(int(np.append(left < -8, True).argmax()) + 1, 4)
        curves.append((t[:end], left[:end]))
    times, logs = np.concatenate(curves, 1)
    y = Axis.around(logs, -2.0, 0.0)
    step = math.ceil((y.high - y.low) / 5)
    powers = range(math.ceil(y.low / step) * step, math.floor(y.high) + 1, step)
    y = Axis(y.low, y.high, {power: f"1e{power}".replace("-", "−") if power else "1" for power in powers})
    x = Axis.along(times)
    marks = [Line("guide", "", np.array([x.low, x.high]), np.full(2, -2.0))]
    marks += [Line("mean", "filtered", t, left) for t, left in curves]
    return chart(Panel("share of a small change that is left", marks), x, f"{unit}s since the first row", y)


def _proven(found: StabilityData) -> dict[str, str] | None:
    proof = found.proof
    if proof.rate is None or proof.theorem is None:
        return None
    return {"rate": floored(proof.rate), "theorem": THEOREMS[proof.theorem], "priors": str(proof.priors)}
