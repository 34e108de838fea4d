"""What a plan found, and how large its error may be."""

from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np

from zakai.numerics.trees import Numbers

ROUNDING = 1e-12
"""Every result may be off by this fraction of its size, beyond the tolerance."""


class Estimate(NamedTuple):
    """A plan's answer for each row of the data, with its errors."""

    loglik: Numbers  # (rows,) the log of each row's predictive density
    mean: Numbers  # (rows, states)
    sd: Numbers  # (rows, states)
    loglik_error: Numbers  # of the total
    moment_error: Numbers  # (rows,) of the worst mean or sd, in that row's sd
    local_error: Numbers  # (rows,) each row's part in loglik_error

    def gathered(self, rows: np.ndarray, xp: ModuleType = np) -> "Estimate":
        """At these increasing rows, which end with the last, each with the log-likelihood since the one before.

        An estimate that has only those rows already is returned as it is.
        """
        if len(self.loglik) == len(rows):
            return self
        owner = np.repeat(np.arange(len(rows)), np.diff(rows, prepend=-1))

        def summed(values: Numbers) -> Numbers:
            return np.bincount(owner, values) if xp is np else jax.ops.segment_sum(values, owner, len(rows))

        return self._replace(
            loglik=summed(self.loglik),
            mean=self.mean[rows],
            sd=self.sd[rows],
            moment_error=self.moment_error[rows],
            local_error=summed(self.local_error),
        )

    def of_rows(self, rows: slice) -> "Estimate":
        """A stretch of its rows. `loglik_error` stays that of the whole."""
        return Estimate(*(field[rows] if np.ndim(field) else field for field in self))


class Noise(NamedTuple):
    """The Monte Carlo error of a run."""

    variance: Numbers = 0.0  # of the log-likelihood
    moments: Numbers = 0.0  # (rows,) the largest standard error of a mean or an sd, in sds

    def at_least(self, other: "Noise", xp: ModuleType = np) -> "Noise":
        return Noise(*map(xp.maximum, self, other))


SOUND = Noise(0.1, 0.125)
"""The most noise that a run can measure for itself. From 32 blocks of ancestors, a moment's error cannot much exceed
32^(-1/2)."""


class Trust(NamedTuple):
    """How far the noise that a run reports holds on rows, or at parameter values, that its solver never saw."""

    most: Noise  # of its own noise, beyond which the solver must be asked again
    factor: Noise = Noise(1.0, 1.0)  # by which its own noise is too small

    @property
    def calibrated(self) -> bool:
        """Whether independent copies have shown the run's own noise to be too small, or let it grow further."""
        return self != Trust(SOUND)
