"""What a solver is asked."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from zakai.core.checkpoint import Checkpoint
from zakai.core.error import ROUNDING, Estimate
from zakai.core.hints import NO_HINTS, Hints
from zakai.core.kernel import Kernel, Smoother
from zakai.core.run import Run
from zakai.core.substeps import WHOLE, Substeps
from zakai.errors import InputError
from zakai.model import continuous_observation
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps, Table
from zakai.model.terms import Values
from zakai.numerics.trees import Numbers


class Purpose(Enum):
    """What the answer is for."""

    FILTER = auto()
    SMOOTH = auto()  # the laws, and so the moments that are held to tol, are those given all rows
    LIKELIHOOD = auto()  # the plan will give many log-likelihoods, so a faster one is worth a longer search
    OPTIMISE = auto()  # and it should last as the parameters move, and share its programs with its successors


@dataclass(frozen=True)
class Problem:
    """A model, its data and a tolerance."""

    fk: FeynmanKac
    table: Table
    tol: float  # for the total log-likelihood, and for each row's means and sds in units of those sds
    purpose: Purpose = Purpose.FILTER
    strict: bool = True  # the user set tol, so solvers may go past their default amount of work
    save_at: Numbers = None  # if only some rows' laws matter, which: a solver may estimate those alone
    heterogeneous: bool = False  # the series could be solved apart, so nodes that they share need not grow for long
    streaming: bool = False  # the plan will also serve rows that are yet to come
    checkpoint: Checkpoint | None = None  # a stream's stored law, which stands in place of the prior
    hints: Hints = NO_HINTS

    @property
    def params(self) -> Values:
        return self.fk.params

    @property
    def continuous(self) -> bool:
        """Whether some column is observed continuously. A solver is then asked for the levels of `core.splitting`."""
        return bool(continuous_observation.columns(self.fk.system, self.params).any())

    @property
    def smoothed(self) -> bool:
        return self.purpose is Purpose.SMOOTH

    @property
    def likelihood_only(self) -> bool:
        """Whether the moments are of no interest."""
        return self.purpose in (Purpose.LIKELIHOOD, Purpose.OPTIMISE)

    @property
    def optimised(self) -> bool:
        return self.purpose is Purpose.OPTIMISE

    @property
    def resumed(self) -> bool:
        return self.checkpoint is not None

    def run(
        self, kernel: Kernel, steps: Steps, longest: int = 4096, substeps: Substeps = WHOLE, kind: type[Run] = Run
    ) -> Run:
        """The kernel's run through these steps, at most `longest` in a call. `substeps` is for gaps yet to come."""
        if self.smoothed and not isinstance(kernel, Smoother):
            raise InputError("This method cannot smooth. Use another, or filter.")
        return kind(kernel, steps, longest, self.smoothed, self.checkpoint, substeps)

    def error_ratio(self, estimate: Estimate) -> float:
        """The error as a multiple of what is allowed."""
        total = estimate.loglik.sum()
        moments = 0 if self.likelihood_only else estimate.moment_error.max() / self.tol
        worst = np.maximum(estimate.loglik_error / (self.tol + ROUNDING * abs(total)), moments)
        return float(worst) if np.isfinite(total + worst) else np.inf

    def accepts(self, estimate: Estimate) -> bool:
        """Whether it meets the tolerance or, if the user set none, can be trusted."""
        ratio = self.error_ratio(estimate)
        return ratio <= 1 or not self.strict and ratio * self.tol <= 1


SMALLEST_TOL = 1e-12
