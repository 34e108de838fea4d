"""The whole law at one row of a projection filter, on the host."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from zakai.laws.on_grid.law import Joint, Marginal
from zakai.numerics.trees import Numbers


@dataclass(frozen=True, eq=False, repr=False)
class Line(Marginal):
    """Of one state, with the family's own density."""

    log_density: Callable[[np.ndarray], np.ndarray]  # of points (states, n)

    def logpdf(self, x: Numbers) -> Numbers:
        return self.log_density(np.reshape(x, (1, -1)).astype(float)).reshape(np.shape(x))[()]

    def pdf(self, x: Numbers) -> Numbers:
        return np.exp(self.logpdf(x))

    def __repr__(self) -> str:
        return f"<projected law: mean {self.mean}, sd {self.sd}>"


@dataclass(frozen=True, eq=False, repr=False)
class Surface(Joint):
    """Of two."""

    log_density: Callable[[np.ndarray], np.ndarray]

    def logpdf(self, x: Numbers) -> Numbers:
        return self.log_density(np.reshape(x, (-1, 2)).T.astype(float)).reshape(np.shape(x)[:-1])[()]

    pdf, __repr__ = Line.pdf, Line.__repr__
