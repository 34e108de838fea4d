"""How runs of the particle filter combine into an answer and its error: their noise, and the bias of their steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Self

import numpy as np

from zakai.core.error import SOUND, Estimate, Noise, Trust
from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan
from zakai.model.terms import Values
from zakai.numerics.trees import Numbers, take
from zakai.solvers.particle.kernel import ParticleFilter

GROWTH = 1.5
"""A variance that replicates have confirmed may grow by this factor before they are needed again."""

MOST_CORRECTION = 100
"""The largest factor on a run's own noise, which may be zero by chance."""


@dataclass(frozen=True)
class MonteCarloPlan(Plan):
    """The first run gives the moments, and the one that `value` picks the log-likelihood. A check is a bias."""

    steps: tuple[np.ndarray, ...] = ()  # for each run, the steps that stand for the table's rows
    replicated: Noise = Noise()  # what independent replicates showed, if there were any
    reused: Trust | None = None  # if it is evaluated at other parameter values

    @property
    def row_steps(self) -> Sequence[np.ndarray]:
        return self.steps

    @property
    def main(self) -> int:
        """The index of the run that gives the log-likelihood."""
        return list(self.value).index(1)

    def trust(self, params: Values) -> Trust:
        """For the main run: its own word is scaled by what the replicates showed."""
        if not self.replicated.variance:
            return Trust(SOUND)
        diagnostics = self.runs[self.main].infos(params).diagnostics
        moment_error = diagnostics.moment_error[self.steps[self.main]].max()
        factor = Noise(
            _correction(diagnostics.variance[-1], self.replicated.variance),
            _correction(moment_error, np.max(self.replicated.moments)),
        )
        most = Noise(GROWTH * diagnostics.variance.max(), GROWTH**0.5 * moment_error).at_least(SOUND)
        return Trust(Noise(*map(float, most)), factor)

    def for_reuse(self, params: Values) -> Self:
        return replace(self, reused=self.trust(params))

    def combine(self, infos: Sequence[StepInfo], xp: ModuleType = np) -> Estimate:
        rows = [take(info, steps) for info, steps in zip(infos, self.steps, strict=True)]
        laws, fine, coarse = rows[0], rows[self.main], rows[-1]
        main = infos[self.main]

        own_variance = main.diagnostics.variance[-1] * (self.reused.factor.variance if self.reused else 1)
        variance, moment_error = Noise(own_variance, laws.diagnostics.moment_error).at_least(self.replicated, xp)
        if self.checks:
            moment_error = xp.hypot(moment_error, self.moment_bias(fine, coarse, xp))

        lost = main.error_floor.sum() + self.overlooked
        # The log of an unbiased estimate is too low by half its variance.
        error = xp.sqrt(variance + variance**2 / 4 + self.bias(infos) ** 2) + lost
        error = xp.where(self._void(main), np.inf, error)
        local_error = xp.diff(fine.diagnostics.variance, prepend=0)
        return Estimate(fine.loglik, laws.mean, laws.sd, error, moment_error, local_error)

    def across(self, found: Sequence[Estimate], xp: ModuleType = np) -> Estimate:
        """The first plan answers. The bias that the checks show adds to its noise as an independent error."""
        moved = super().across([part._replace(moment_error=0) for part in found], xp)
        return found[0]._replace(
            loglik_error=xp.hypot(found[0].loglik_error, self.bias(found)),
            moment_error=xp.hypot(found[0].moment_error, moved.moment_error),
        )

    def bias(self, infos: Sequence[StepInfo | Estimate]) -> Numbers:
        """The size of the log-likelihood's bias, summed over the checks."""

        def shown_by(check: Sequence[float]) -> Numbers:
            return sum(weight * info.loglik.sum() for weight, info in zip(check, infos, strict=True) if weight)

        return sum(abs(shown_by(check)) for check in self.checks)

    def moment_bias(self, fine: StepInfo, coarse: StepInfo, xp: ModuleType) -> Numbers:
        """The bias of each row's moments in sds, from the main run and the one with longer steps."""
        shift = (self.wrap or np.positive)(fine.mean - coarse.mean)
        change = xp.maximum(abs(shift), abs(fine.sd - coarse.sd)) / xp.where(fine.sd > 0, fine.sd, np.inf)
        return self.checks[0][self.main] * xp.nan_to_num(change).max(1)

    def _void(self, main: StepInfo) -> Numbers:
        """Whether the main run's own error cannot be trusted."""
        kernel = self.runs[self.main].kernel
        assert isinstance(kernel, ParticleFilter)
        void = kernel.collapsed(main.diagnostics).any()
        if self.reused:
            void |= main.diagnostics.variance.max() > self.reused.most.variance
        return void


def _correction(own: float, replicated: float) -> float:
    """The factor by which a run's own noise is too small."""
    return float(max(replicated / max(own, replicated / MOST_CORRECTION), 1)) if replicated else 1.0
