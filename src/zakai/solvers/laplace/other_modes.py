"""A search for other modes of the path. A model that cannot tell two paths apart mostly shows it in its first rows."""

import numpy as np

from zakai.numerics.trees import PyTree
from zakai.solvers.laplace.path import Path, Window

SERIES, ROWS = 3, 12
"""The search takes so many rows of so many series."""

STARTS, SPREAD = 5, 1.5
"""Random starts, and their sds in those of the noise. The mirror image of the best so far is always tried too."""

DECREMENT = 0.01

APART = 4.0
"""Another mode is so many sds from the first, or more. A nearer one is within reach of the first's Gaussian."""


def other_mode(path: Path, tol: float) -> int | None:
    """A row up to which the path has a second mode with over `tol` of the first's mass. The path is overwritten."""
    rng = np.random.default_rng(0)
    for edges in path.series[:SERIES]:
        window = Window(edges[0], edges[: ROWS + 1][-1])
        own = slice(*window)
        modes: list[tuple[float, PyTree]] = []  # the cost of each, and its line and expansion
        noise = path.line.u[own]
        for start in range(STARTS + 2):
            path.expansion.control.gain[own] = 0
            if start:
                noise[:] = -modes[0][1][0].u if start == STARTS + 1 and modes else SPREAD * rng.normal(size=noise.shape)
            if path.climb(window, DECREMENT, quick=True):
                modes.append((path.expansion.cost_to_go.value[window.low], path.saved(window)))
                modes.sort(key=lambda mode: mode[0])
        for value, (line, _) in modes[1:]:
            least, (best, expansion) = modes[0]
            control, offset = expansion.control, path.form.fk.space.wrap(line.start - best.start)
            z = np.matvec(control.inverse_root, line.u - best.u - np.matvec(control.gain, offset))
            if least - value > np.log(tol) and (z**2).sum() > APART**2:
                return int(path.stages.is_row[: window.high].sum()) - 1
    return None
