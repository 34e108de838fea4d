"""What the grids' runs reveal beyond their answers: undefined formulas, explosions and surprises."""

from collections.abc import Sequence

import numpy as np

from zakai.engine.plan import Undefined
from zakai.engine.sweep import Run
from zakai.methods.method import Report
from zakai.model.system import System


def _agreed(runs: Sequence[Run], reports: Sequence[Report], sign: str) -> np.ndarray:
    """For each row of the data, a mass that the finest and the coarsest run both found."""
    fine, coarse = (
        np.add.reduceat(getattr(reports[i].extra, sign), np.append(0, runs[i].real[:-1] + 1)) for i in (0, -1)
    )
    return np.where(abs(fine - coarse) < 0.7 * fine, fine, 0)


def require_defined(runs: Sequence[Run], reports: Sequence[Report], tol: float) -> None:
    """Refuse the model if it is undefined where there is enough mass to matter."""
    mass, signs = _agreed(runs, reports, "undefined"), reports[0].extra
    if mass.sum() > tol:
        step = np.argmax(signs.undefined >= min(0.1 * mass.max(), signs.undefined.max()))
        raise Undefined(runs[0].row_of(step), signs.undefined_at[step])


def explodes(runs: Sequence[Run], reports: Sequence[Report], tol: float) -> int | None:
    """The row before which enough mass to matter reaches infinity, if there is one."""
    mass = _agreed(runs, reports, "escaped")
    return int(np.argmax(mass > 0.1 * mass.max())) if mass.sum() > tol else None


def needed_depth(report: Report, system: System, whole: bool = False) -> float:
    """The most nats by which any stretch of rows favours states that were unlikely, beyond what chance explains.

    A mode that is dropped while it is faint can win only if later rows fit what was kept badly, by as much. It gains
    what chance was allowed too, so with `whole` a stretch that chance does not explain counts in full, up to fourfold.
    """
    informative = np.isfinite(report.extra.surprise) & (abs(report.loglik) > 1e-3)
    allowance = 1 + (system.dim + len(system.columns)) / 2
    total = np.cumsum(np.append(0, report.extra.surprise[informative] - allowance))
    excess, steps = total - np.minimum.accumulate(total), np.arange(len(total))
    length = steps - np.maximum.accumulate(steps * (excess == 0))
    return float((excess + whole * (excess > 7) * np.minimum(allowance * length, 3 * excess)).max())


def rises_again(values: np.ndarray) -> np.ndarray:
    """Where log-likelihoods, read outwards from a law along the last axis, have climbed out of a valley."""
    values = np.maximum(values, -1e200)  # lest a stand-in for -inf seem higher than a number below it
    valley = np.where(values < np.maximum.accumulate(values, -1) - 0.5, values, np.inf)
    return values > np.minimum.accumulate(valley, -1) + 1
