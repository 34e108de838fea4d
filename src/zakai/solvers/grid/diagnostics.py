"""What the grids' runs reveal beyond their answers: undefined formulas and explosions."""

from collections.abc import Sequence

import numpy as np

from zakai.core.failures import Undefined
from zakai.core.kernel import StepInfo
from zakai.core.run import Run


def _agreed(runs: Sequence[Run], infos: Sequence[StepInfo], sign: str) -> np.ndarray:
    """For each row of the data, a mass that the finest and the coarsest run both found."""
    fine, coarse = (
        np.add.reduceat(getattr(infos[i].diagnostics, sign), np.append(0, runs[i].row_steps[:-1] + 1)) for i in (0, -1)
    )
    return np.where(abs(fine - coarse) < 0.7 * fine, fine, 0)


def require_defined(runs: Sequence[Run], infos: Sequence[StepInfo], tol: float) -> None:
    """Refuse the model if it is undefined where there is enough mass to matter."""
    mass, diagnostics = _agreed(runs, infos, "undefined"), infos[0].diagnostics
    if mass.sum() > tol:
        step = np.argmax(diagnostics.undefined >= min(0.1 * mass.max(), diagnostics.undefined.max()))
        raise Undefined(runs[0].row_of(step), diagnostics.undefined_at[step])


def explodes(runs: Sequence[Run], infos: Sequence[StepInfo], tol: float) -> int | None:
    """The row before which enough mass to matter reaches infinity, if there is one."""
    mass = _agreed(runs, infos, "escaped")
    return int(np.argmax(mass > 0.1 * mass.max())) if mass.sum() > tol else None
