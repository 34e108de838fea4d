"""What a plan found, and how large its error may be."""

from typing import Any, NamedTuple

import jax
import numpy as np

from zakai.numerics.trees import Numbers

ROUNDING = 1e-12
"""Every result may be off by this fraction of its size, beyond the tolerance."""


class Estimate(NamedTuple):
    """A plan's answer for each row of the data."""

    loglik: Any  # (rows,)
    mean: Any  # (rows, states)
    sd: Any  # (rows, states)
    loglik_error: Any  # of the total
    moment_error: Any  # (rows,) of the worst mean or sd, in that row's sd
    local_error: Any  # (rows,) each row's part in loglik_error

    def gathered(self, wanted: np.ndarray, xp: Any = np) -> "Estimate":
        """At the rows that `Problem.save_at` names, which end with the last. It may have only those already."""
        if len(self.loglik) == len(wanted):
            return self
        owner = np.repeat(np.arange(len(wanted)), np.diff(wanted, prepend=-1))
        total: Any = (lambda a, owner, count: np.bincount(owner, a, count)) if xp is np else jax.ops.segment_sum
        loglik, local_error = (total(a, owner, len(wanted)) for a in (self.loglik, self.local_error))
        return Estimate(
            loglik, self.mean[wanted], self.sd[wanted], self.loglik_error, self.moment_error[wanted], local_error
        )


class Noise(NamedTuple):
    """The Monte Carlo error of a run."""

    variance: Numbers = 0.0  # of the log-likelihood
    moments: Numbers = 0.0  # (rows,) the largest standard error of a mean or an sd, in sds

    def at_least(self, other: "Noise", xp: Any = np) -> "Noise":
        return Noise(*map(xp.maximum, self, other))


SOUND = Noise(0.1, 0.125)
"""The most that is taken on a run's own word. Its 32 tribes cannot show a moment's error much above 32^(-1/2)."""


class Trust(NamedTuple):
    """How far the noise that a run reports holds on rows, or at parameter values, that its solver never saw."""

    most: Noise  # of its own noise, beyond which the solver must be asked again
    factor: Noise = Noise(1.0, 1.0)  # by which its own noise is too small

    @property
    def calibrated(self) -> bool:
        """Whether independent copies have shown the run's own noise to be too small, or let it grow further."""
        return self != Trust(SOUND)
