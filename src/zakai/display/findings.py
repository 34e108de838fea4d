"""What each result of a report means, in sentences for a reader who did not run it."""

import math
import textwrap
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from zakai.display.summary import count, only_if, printable, short, to_error
from zakai.io.export import times_as_text
from zakai.results.check import CheckData
from zakai.results.diagnosis import DiagnosisData
from zakai.results.report import ReportData
from zakai.solvers.references import REDUCE_TO_EXACT

HEADINGS = {
    "states": "The hidden state",
    "fit": "The fit",
    "residuals": "Residual checks",
    "error": "Error report",
    "forgetting": "Forgetting",
}
LEVEL = 0.01
"""Of each section's tests, all together."""


Status = Literal["result", "good", "caution", "problem", "omitted"]


class Finding(NamedTuple):
    status: Status
    text: str


def findings(report: ReportData) -> dict[str, Finding]:
    """One for each section, by its key in `HEADINGS`."""

    def omitted(part: str) -> Finding:
        return Finding("omitted", reason(report, part))

    return {
        "states": _states(report),
        "fit": _fit(report) if report.fit else omitted("fit"),
        "residuals": _residuals(report.diagnose) if report.diagnose else omitted("diagnose"),
        "error": _error(report),
        "forgetting": _forgetting(report) if report.stability else omitted("stability"),
    }


def summarise_report(report: ReportData, found: dict[str, Finding]) -> str:
    """The findings as plain text."""
    lines = [report.title, f"Computed at the {'fitted' if report.fitted else 'given'} parameter values."]
    for key, (status, text) in found.items():
        heading = HEADINGS[key] + only_if(status != "result", f" ({status})")
        lines += ["", heading, *textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="  ")]
    return printable(lines)


def reason(report: ReportData, part: str) -> str:
    """Why a part was omitted, without the folders of the user's files."""
    text = report.omitted[part]
    for source in sorted((report.given.source, report.filter.table.source), key=len, reverse=True):
        text = text.replace(source, Path(source).name)
    return text


def figure(value: float, digits: int = 2) -> str:
    """So many significant digits, with no exponent at everyday sizes."""
    if math.isnan(value):
        return "unknown"
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if 100 <= abs(rounded) < 1e9 else f"{rounded:.{digits}g}"


def chance(p: float) -> str:
    """A p-value."""
    return "< 0.0001" if p < 1e-4 else figure(p)


def _some(texts: list[str], most: int = 3) -> str:
    return "; ".join(texts[:most]) + only_if(len(texts) > most, f"; and {len(texts) - most:,} more")


def _states(report: ReportData) -> Finding:
    result, table = report.filter, report.filter.table
    series = "" if table.series is None else f"{short(table.series_name)} {short(table.series[-1])}, "
    last = []
    for name, mean, sd in zip(map(short, result.states), result.mean[-1], result.sd[-1], strict=True):
        if math.isfinite(mean + sd):
            last.append(f"{name} is {to_error(mean, sd / 10)} " + (f"± {to_error(sd, sd / 10)}" if sd else "exactly"))
        else:
            last.append(f"{name} has tails too heavy for {'an sd' if math.isfinite(mean) else 'a mean'}")
    text = f"At the last row ({series}{short(table.time_name)} = {times_as_text(table.times[-1:])[0]}), {_some(last)}."
    if report.smooth is None:
        return Finding("result", f"{text} There is no smoothed law. {reason(report, 'smooth')}")
    if (varies := (result.sd > 0) & np.isfinite(result.sd + report.smooth.sd)).any():
        gain = round(100 * (1 - np.median(report.smooth.sd[varies] / result.sd[varies])))
        change = f"typically {'narrows' if gain > 0 else 'widens'} the sd by {abs(gain)}%" if gain else "changes little"
        if len(table) > 1:
            text += f" At earlier rows, using the later data too {change}."
    return Finding("result", text)


def _fit(report: ReportData) -> Finding:
    from scipy.special import chdtrc

    fit = report.fit
    assert fit is not None
    without_se = [
        f"{short(name)} is {fit.parameters[name].status}" for name in fit.names if fit.parameters[name].se is None
    ]
    caveat = f" But {_some(without_se)}: no standard error applies there." if without_se else ""
    free = count(len(fit.names), "free parameter")
    usual: Status = "caution" if without_se else "good"
    if report.fitted:
        text = f"With {free}, the log-likelihood reaches {fit.loglik:.2f}. The other results use these fitted values."
        return Finding(usual, text + caveat)
    gain = max(fit.loglik - report.filter.loglik, 0)
    p = chdtrc(len(fit.names), 2 * gain)
    text = f"Fitting the {free} raises the log-likelihood by {gain:.2f}"
    if gain < 0.005:
        return Finding(usual, f"Fitting the {free} gains nothing: the given values are already the best.{caveat}")
    if p >= LEVEL:
        return Finding(usual, f"{text}, which chance explains: the given values agree with the data.{caveat}")
    moves = {
        name: abs(found.value - report.given.values[name]) / found.se
        for name, found in fit.parameters.items()
        if found.se
    }
    text += f", more than chance explains (p {only_if(p >= 1e-4, '= ')}{chance(p)})."
    if moves:
        name = max(moves, key=lambda name: moves[name])
        text += f" {short(name)} moves most, from {report.given.values[name]:.4g} to {fit.parameters[name].value:.4g}."
    return Finding("caution", f"{text} The other results use the given values, which these data reject.{caveat}")


class Column(NamedTuple):
    """The normal scores of one observed column, and the p-values of their tests."""

    name: str
    size: int
    mean: float
    rms: float
    spread: float
    uniform: float
    white: float


def tested(diagnosis: DiagnosisData) -> list[Column]:
    """Kolmogorov's test is slow to see a wrong scale, so the sum of squares is tested too."""
    from scipy.special import chdtr, chdtrc

    found = []
    for name, scores in zip(diagnosis.columns, diagnosis.innovations.T, strict=True):
        z = scores[~np.isnan(scores)]
        if n := len(z):
            spread = 2 * min(chdtr(n, z @ z), chdtrc(n, z @ z))
            tests = spread, diagnosis.uniformity[name], diagnosis.whiteness[name]
            found.append(Column(name, n, z.mean(), np.sqrt(z @ z / n), *tests))
    return found


def _residuals(diagnosis: DiagnosisData) -> Finding:
    if not (columns := tested(diagnosis)):
        return Finding("omitted", "There is no reading whose predicted law has a distribution function.")
    level = LEVEL / (3 * len(columns) + 1)  # Bonferroni's share: three tests of each column, and one for outliers
    size = sum(column.size for column in columns)
    faults = []
    for column in columns:
        name = short(column.name)
        scale = max(column.rms**2 - column.mean**2, 0) ** 0.5
        if min(column.uniform, column.spread) < level:
            if abs(column.mean) > max(abs(scale - 1), 3 * column.size**-0.5):
                side = "above" if column.mean > 0 else "below"
                faults.append(f"{name} lies {side} its predictions, by {figure(abs(column.mean))} sd on average")
            elif column.spread < level:
                faults.append(f"{name} scatters {figure(column.rms, 3)} times as widely as predicted")
            else:
                faults.append(f"the errors of {name} have another shape than predicted")
        if column.white < level:
            faults.append(f"the errors of {name} are correlated from row to row, so some dynamics are missed")
    if (worst := diagnosis.surprising(1)[0]).tail * size < level:
        faults.append(
            f"{short(worst.column)} = {worst.value:.6g} at row {diagnosis.table.numbers[worst.row]} is an outlier"
        )
    if faults:
        return Finding("problem", f"The data speak against the model: {_some(faults, 4)}.")
    text = f"The model's predictions pass every test on {count(size, 'reading')}"
    if size < 30:
        return Finding("caution", f"{text}, but so few could reveal only a gross fault.")
    return Finding("good", f"{text}: no bias, wrong spread, outlier or pattern in time stands out.")


def _error(report: ReportData) -> Finding:
    result, check = report.filter, report.check
    name, loglik, moments = result.solver.title, result.loglik_error, result.moment_error
    if loglik is None or moments is None:
        text = f"These results come from the {name}, an approximation"
        if check is None:
            return Finding("caution", f"{text} with no measure of its error. {reason(report, 'check')}")
        grades: dict[str, Status] = {"exact": "good", "close": "good", "unresolved": "caution"}
        biased = check.grade == "close" and check.loglik_error > 1
        return Finding("caution" if biased else grades.get(check.grade, "problem"), f"{text}. It {_graded(check)}")
    sizes = f"{figure(loglik, 1)} in the log-likelihood and {figure(max(moments, 1e-12), 1)} sd in any mean or sd"
    if result.solver.exact:
        return Finding(
            "good",
            f"The model is linear and Gaussian, so the {name} is exact: its error is about {figure(loglik, 1)} "
            f"in the log-likelihood. {REDUCE_TO_EXACT}",
        )
    sampled = result.solver.monte_carlo
    text = f"The {name}'s own {'standard error is' if sampled else 'error is estimated at'} {sizes}"
    fine = max(loglik, moments) <= 0.1
    text += ", too little to matter." if fine else ", so read only the leading digits."
    if check is None:
        text += f" There is no comparison with another filter. {reason(report, 'check')}"
    elif check.method == result.method:
        return Finding(
            "good" if fine and check.grade in ("exact", "close") else "caution", f"{text} It {_graded(check)}"
        )
    else:
        text += f" The cheaper {check.result.solver.title}, which these results do not use, {_graded(check)}"
    return Finding("good" if fine else "caution", text)


def _graded(check: CheckData) -> str:
    if check.grade == "unresolved":
        return "could not be judged, as no reference is accurate enough here."
    how = {
        "exact": "matches the optimal filter",
        "close": "is close to the optimal filter",
        "poor": "falls short of the optimal filter" + only_if(not check.mean_error > 0.1, " in the shape of its law"),
        "lost": f"misses a peak or a tail of the optimal law on {count(len(check.lost_rows), 'row')}",
    }[check.grade]
    hidden = check.mean_error < check.resolution
    noise = 2 * np.nan_to_num(check.optimal_loglik_error)
    text = (
        f"{how}: its means are off by {only_if(hidden, 'under ')}{figure(max(check.mean_error, check.resolution))} sd"
    )
    if math.isfinite(error := check.loglik_error):
        text += f", and its log-likelihood by {only_if(error < noise, 'under ')}{figure(max(error, noise))}"
    return f"{text}."


def unit(report: ReportData) -> str:
    """Of time."""
    return report.given.layout.unit or "time unit"


def _forgetting(report: ReportData) -> Finding:
    found = report.stability
    assert found is not None and found.solver is not None
    rate, error, rows = found.measured_rate, found.measured_error, found.forgotten_after
    if rate is None or error is None:
        return Finding("omitted", "No time passes between the rows, or the state is known throughout.")
    if math.isinf(error):
        speed = "The filter forgets where it started too fast for a rate to be measured."
    elif rate > error:
        speed = f"The prior's influence halves about every {figure(math.log(2) / rate)} {unit(report)}s."
    elif rate < -error:
        speed = f"A change in the prior grows: it doubles about every {figure(math.log(2) / -rate)} {unit(report)}s."
    else:
        speed = "Forgetting is too uneven on these data, or they are too few, to give it a rate."
    series = " of each series" if report.filter.table.rows.starts_series[1:].any() else ""
    if rows:
        left = f"From row {rows:,}{series} on, under 1% of a small change at the first row is left."
    else:
        end = f"the end{series.replace('each', 'some')}"
        left = f"Over 1% of a small change at the first row is left at {end}, so the choice of prior matters."
    other = f" This is measured on the {found.solver.title}." if found.method != report.filter.method else ""
    early = rows and 2 * rows <= len(report.filter.table) / report.filter.table.rows.starts_series.sum()
    return Finding("good" if early else "caution", f"{speed} {left}{other}")
