"""What the grids' runs reveal beyond their answers: undefined formulas and explosions."""

from collections.abc import Sequence

import numpy as np

from zakai.engine.plan import Undefined
from zakai.engine.sweep import Run
from zakai.methods.method import Report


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
