"""Runs of the twisted filter: through the whole table at once, and row by row for the filter's own laws.

Both take one stage in each call, so that they share one program.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from zakai.core import scan
from zakai.core.error import Estimate
from zakai.core.kernel import StepInfo
from zakai.core.progress import progress
from zakai.core.run import Chunk, Run
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.trees import Numbers, take
from zakai.solvers.laplace import traced
from zakai.solvers.laplace.horizon import Horizon
from zakai.solvers.laplace.newton import CostToGo
from zakai.solvers.laplace.path import Path, Window
from zakai.solvers.laplace.run import LaplaceRun, with_totals
from zakai.solvers.particle.plan import MonteCarloPlan
from zakai.solvers.particle.state import Snapshot, State
from zakai.solvers.particle.twisted import TwistedFilter, with_twist
from zakai.transitions.noise_form import NoiseForm

T = TypeVar("T")

DECREMENT = 0.01
"""To which a mode is sought for a twist. The proposal adds the step that is left."""

FITTING = 0.05
"""A saved law is out of date if a new twist leaves it less than this share of its effective sample size."""

PASSES, SPARE = 6, 4000
"""Each row is held to the aim until the filter has taken each stage so many times, and so many stages × states more."""

SLACK = 1.2
"""After that it may have so many times the error of any row that came from the prior, which no lag could lower."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TwistedRun(Run):
    """Its steps are the stages of `mode`. Its total is the log-likelihood, but its laws are twisted or smoothed."""

    mode: LaplaceRun

    def chunks(self, params: Values, snapshots: bool = False) -> Iterator[Chunk]:
        path = self.mode.solved(params).path
        stages = _twisted(path, 0, len(path.stages.t), len(path.stages.t))
        return Run(self.kernel, stages, 1, self.smoothed).chunks(params, snapshots=True)

    def shared(self, job: Callable[[Run, Values], T], params: Values) -> None:
        return None

    def traced(self, params: Values) -> StepInfo:
        form, start = NoiseForm(self.kernel.fk.with_params(params)), self.mode.start
        assert start is not None
        line, found = traced.settled(form, start.stages, start.line, start.expansion.control.gain, DECREMENT)
        linear = jax.vmap(form.affine)(start.stages)
        stages = with_twist(start.stages, linear, line, found, CostToGo.zero(form.fk.dim))
        return scan.through(self.kernel, params, jax.tree.map(lambda a: jnp.asarray(a)[None], stages), False)


@dataclass(frozen=True, eq=False, kw_only=True)
class FilteringRun(TwistedRun):
    """Its steps are the table's rows. Each row's law is the end of a twisted run through the last few."""

    aim: float  # for the error of each row's moments

    def chunks(self, params: Values, snapshots: bool = False) -> Iterator[Chunk]:
        path = self.mode.blank(params)
        kernel, prior = scan.begin(self.kernel, params, take(_twisted(path, 0, 1, 1), 0), 1)
        assert isinstance(kernel, TwistedFilter)
        total = np.zeros(1)
        for row, law in enumerate(_ParticleHorizon(path, kernel, prior, self.aim)):
            snapshot = jax.device_get(law.snapshot)
            before, total = total * ~self.rows.starts_series[row], np.asarray(law.state.particles.loglik)[None]
            diagnostics = snapshot.info.diagnostics._replace(moment_error=np.array([law.error]))
            info = snapshot.info._replace(loglik=total - before, diagnostics=diagnostics)
            yield Chunk(slice(row, row + 1), kernel, info, snapshot._replace(info=info), None)
            if tell := progress.get():
                tell(row + 1, len(self.rows.t))


@dataclass(frozen=True)
class TwistedPlan(MonteCarloPlan):
    """The rows' shares of the log-likelihood come from a `FilteringRun`, if it has one."""

    mode_bias: Numbers = 0.0  # of each row's moments, as Laplace's approximation shows it

    @property
    def filter_run(self) -> Run:
        return next((run for run in self.runs if isinstance(run, FilteringRun)), self.runs[0])

    def moment_bias(self, fine: StepInfo, coarse: StepInfo, xp: ModuleType) -> Numbers:
        """Twisted moments are too noisy to compare. A bias of δ sds in each of n rows moves the total by about δ √n."""
        change = abs(fine.loglik.sum() - coarse.loglik.sum())
        return xp.maximum(self.mode_bias, self.checks[0][self.main] * change / len(fine.loglik) ** 0.5)

    def combine(self, infos: Sequence[StepInfo], xp: ModuleType = np) -> Estimate:
        estimate = super().combine(infos, xp)
        for run, info in zip(self.runs, infos, strict=True):
            if isinstance(run, FilteringRun):
                totals = np.add.reduceat(estimate.loglik, np.flatnonzero(run.rows.starts_series))
                return estimate._replace(loglik=with_totals(info.loglik, totals, run.rows))
        return estimate


class _Cloud(NamedTuple):
    state: State
    snapshot: Snapshot | None = None  # of the last stage, along a first axis of one

    @property
    def error(self) -> float:
        """Of its moments. Where one particle has all the weight, their blocks show none."""
        assert self.snapshot is not None
        diagnostics = self.snapshot.info.diagnostics
        return max(np.asarray(diagnostics.moment_error)[0], max(np.asarray(diagnostics.ess)[0], 1) ** -0.5)


class _ParticleHorizon(Horizon[_Cloud]):
    """The weights of a window's first stage take off the old twist and put on the new."""

    decrement = DECREMENT

    def __init__(self, path: Path, kernel: TwistedFilter, prior: State, aim: float) -> None:
        super().__init__(path)
        self.kernel, self.prior, self.aim = kernel, prior, aim
        self.restarts = bool(path.stages.starts_series[1:].any())
        self._trusting = kernel
        self.taken = 0  # stages
        self.unavoidable = 0.0  # the largest error of a row that came from the prior

    def _climb(self, window: Window) -> bool:
        """From the prior, a window that has no clear mode is run without the twist."""
        found = super()._climb(window)
        self.kernel = self._trusting if found else replace(self._trusting, defence=0 * self._trusting.defence + 1)
        expanded = self.path.expansion.control.root[window.high - 1].any()
        return found or bool(expanded and self.path.stages.starts_series[window.low])

    def begin(self, saved: _Cloud | None, window: Window) -> _Cloud:
        if saved is not None:
            return saved
        return _Cloud(self.prior._replace(clock=np.asarray(window.low, int)))  # each series has its own draws

    def carry(self, law: _Cloud, stages: range, window: Window) -> _Cloud | None:
        state = law.state
        for k in stages:
            self.taken += 1
            stage = _twisted(self.path, k, k + 1, window.high)
            state, info, snapshot = scan.advance(self.kernel, state, stage, self.restarts, True)
            first = k == window.low and not stage.starts_series[0]
            if first and np.asarray(info.diagnostics.ess_ratio)[0] < FITTING:
                return None
        return _Cloud(state, snapshot._replace(info=info))

    def suffices(self, law: _Cloud, window: Window) -> bool:
        if self.path.stages.starts_series[window.low]:
            self.unavoidable = max(self.unavoidable, law.error)
        thrifty = self.taken > PASSES * window.high + SPARE / self.kernel.fk.dim
        return law.error <= max(self.aim, thrifty * SLACK * self.unavoidable)


def _twisted(path: Path, low: int, high: int, end: int) -> Steps:
    """These stages with their twist, which was found for a window that has this end."""
    stages, linear, line, expansion = take((path.stages, path.linear, path.line, path.expansion), slice(low, high))
    return with_twist(stages, linear, line, expansion, path.cost_to_go(high, end))
