"""The rates at which a filter forgets, and the distances between two filters of the same data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from zakai.core.solver import Solver
from zakai.io.inserting import series_spans
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.riccati import Steady
from zakai.results.result import ResultData

ADMITTED = {
    "riccati": "Gaussian priors of full rank and, if noise reaches every mode that grows, any within a bounded set",
    "published": "any record, and priors whose ratio to the filter's limit on a flat record is bounded above and below",
    "convexity": "any priors within a bounded set; or almost surely, priors that have a mean and cover the true one",
}


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """Rates are per unit of time. No `rate` means no conclusion, and never that the filter is unstable."""

    rate: float | None = None
    theorem: str | None = None  # "riccati", "published" or "convexity"
    kappa_squared: float | None = None  # a proven lower bound on the Hessian of W, in units of the noise
    sharper_rate: float | None = None  # κ/√2, where `rate` is κ/2
    checks: dict[str, str] = field(default_factory=dict)  # each hypothesis, and what was found of it
    failed: str | None = None  # what stands in the way of a conclusion
    continuous: bool = False  # every observation is a path
    steady: Steady | None = None  # of a linear model
    # (rows,) proven: the filters from two known starts are at most this times as far apart
    contraction: np.ndarray | None = None

    @property
    def priors(self) -> str | None:
        """Those for which the rate holds."""
        return self.theorem and ADMITTED[self.theorem]


@dataclass(frozen=True, kw_only=True, eq=False)
class Accounts:
    """Of the gap before each row. KL is KL(true‖wrong), and the bounds are proven for that gap on these data."""

    before: np.ndarray  # KL at the gap's start
    after: np.ndarray  # KL at its end, before any discrete observation
    supplied: np.ndarray  # by the wrong coefficients: after - before = supplied - dissipated
    dissipated: np.ndarray  # by the noise
    bound: np.ndarray  # on after - before
    reverse_bound: np.ndarray  # on the growth of KL(wrong‖true)
    hellinger_bound: np.ndarray  # on the growth of the squared Hellinger distance
    error: np.ndarray  # estimated, of the integrals over time
    additive_bound: np.ndarray  # the priors' KL plus the bounds so far


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ComparisonData(ABC):
    """The numbers of a `Comparison`. Each divergence has the shape (rows,)."""

    results: tuple[ResultData, ResultData]
    accounts: Accounts | None = None  # for a wrong drift or diffusion
    note: str | None = None  # why there are no accounts

    @cached_property
    def hellinger(self) -> np.ndarray:
        return self._divergence("hellinger")

    @cached_property
    def tv(self) -> np.ndarray:
        return self._divergence("tv")

    @cached_property
    def kl(self) -> np.ndarray:
        return self._divergence("kl")

    @property
    def loglik_loss(self) -> np.ndarray:
        """By how much the second filter's log-likelihood trails the first's, up to each row of its series."""
        return running(self.results[0].row_loglik - self.results[1].row_loglik, self.results[0].table)

    @property
    def total_bound(self) -> float:
        """The additive bound at the end of each series, summed."""
        assert self.accounts is not None
        return float(self.accounts.additive_bound[np.roll(self.results[0].table.rows.starts_series, -1)].sum())

    @property
    @abstractmethod
    def merged_after(self) -> int | None:
        """The number of rows from which on the two count as one."""

    @abstractmethod
    def _divergence(self, kind: str) -> np.ndarray:
        """Of the first filter from the second."""


def running(values: np.ndarray, table: Table) -> np.ndarray:
    """The cumulative sum of values (rows,) within each series."""
    return np.concatenate([np.cumsum(values[span]) for span in series_spans(table)])


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class StabilityData:
    """The numbers of a `Stability`."""

    model: Model
    proof: Guarantee
    table: Table | None = None
    solver: Solver | None = None  # of the filter on which the rate was measured
    measured_rate: float | None = None  # an estimate, on the data
    measured_error: float | None = None  # infinite if the rate is too fast to follow, and so only a lower bound
    forgotten_after: int | None = None  # rows of a series, after which a change at its first has shrunk to 1%
    log_perturbation: np.ndarray | None = None  # (rows,) the log of what is left of that change
    priors: ComparisonData | None = None
    wrong: ComparisonData | None = None

    @property
    def method(self) -> str | None:
        """The name of the filter on which the rate was measured."""
        return None if self.solver is None else self.solver.name

    @property
    def guaranteed_rate(self) -> float | None:
        """Proven. None means no conclusion, for the `reason` given."""
        return self.proof.rate

    @property
    def sharper_rate(self) -> float | None:
        """κ/√2, where the guaranteed rate is the published κ/2."""
        return self.proof.sharper_rate

    @property
    def kappa_squared(self) -> float | None:
        return self.proof.kappa_squared

    @property
    def theorem(self) -> str | None:
        return self.proof.theorem

    @property
    def checks(self) -> dict[str, str]:
        """Each hypothesis, and what was found of it."""
        return self.proof.checks

    @property
    def reason(self) -> str | None:
        return self.proof.failed

    @property
    def covariance(self) -> np.ndarray | None:
        """The stationary covariance of a linear model's filter: just after an observation, if they are discrete."""
        return self.proof.steady and self.proof.steady.covariance

    @property
    def gain(self) -> np.ndarray | None:
        """The stationary Kalman gain, (states, columns)."""
        return self.proof.steady and self.proof.steady.gain[:, : len(self.model.system.columns)]
