"""What `check` and `report` must know of particular methods.

A filter's error is measured against a reference. That is a better filter where one serves. Otherwise it is two Monte
Carlo estimates of the optimal filter: the "probe", a backward Feynman–Kac estimator along a Gaussian filter's own
laws, and the "scout", a reference particle filter.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from jax import Array

from zakai.arguments import one_of
from zakai.core.laws import RunLaws
from zakai.core.problem import Problem
from zakai.core.solver import Solver
from zakai.errors import InputError
from zakai.model.model import Model
from zakai.numerics.trees import take
from zakai.solvers import solver_class
from zakai.solvers.auto import choose
from zakai.solvers.gaussian import bounds, probe
from zakai.solvers.gaussian.bounds import Budget
from zakai.solvers.gaussian.kernel import GaussianFilter
from zakai.solvers.gaussian.probe import Probed, spread_out
from zakai.solvers.gaussian.residuals import Trace
from zakai.solvers.gaussian.solver import GaussianSolver
from zakai.solvers.kalman.kernel import KalmanFilter
from zakai.solvers.options import Options
from zakai.solvers.particle.scout import RUNS as SCOUT_RUNS
from zakai.solvers.particle.scout import Frame, Scouted, scout

__all__ = ["SCOUT_RUNS", "Budget", "Probed", "Scouted", "spread_out"]

APPROXIMATIONS = ("projection", "ekf", "ukf", "laplace", "enkf")
"""The methods with no control of their error, as messages list them."""

REFERENCES = ("auto", "grid", "probe", "projection")

GRID_TOL = {1: 1e-3, 2: 1e-2}
"""A reference grid's tol by the number of states: well below the errors that it grades. Three take the default."""

PROJECTION_TOL = 0.01
"""For a projection filter that checks another. Both would share the error of their steps unless it shortened these."""

USUAL_DEGREE, HIGHEST_DEGREE = 4, 8
"""Of a projection filter's polynomials. Its reference has a degree two higher."""

SIMULATED, FEWEST_SIMULATED = 16_000, 800
"""Rows times states that are simulated for the budget by default, and the fewest rows: enough for a standard error."""

SCOUT_WORK = 2e8
"""Particles times rows times states that a scout may take by default."""

REDUCE_TO_EXACT = "The extended and unscented Kalman filters reduce to it."
"""Why a report on an exact filter has no comparison."""


class Reference(NamedTuple):
    """What stood in for the optimal filter, and the advice that goes with it."""

    name: str
    title: str | None  # as in "the grid filter"; None for a Monte Carlo estimate
    better: str  # what to use in place of the filter under test
    if_unresolved: str  # what to try if the reference is too inexact


def require_approximate(method: str | Solver, or_monte_carlo: bool = False) -> None:
    """Refuse a method whose error is controlled, as there is nothing to check."""
    if not isinstance(method, Solver):
        one_of("approximate method", method, (*APPROXIMATIONS, "particle") if or_monte_carlo else APPROXIMATIONS)
    elif not (method.approximate or (or_monte_carlo and method.monte_carlo)):
        raise InputError(f"The {method.title} controls its own error, and only an approximate method can be checked.")


def require_reference(model: Model, options: Options, reference: str) -> None:
    """Refuse a reference that cannot check the filter that has these options."""
    one_of("reference", reference, REFERENCES)
    if reference == "projection" and (model.fk.dim > 2 or (_degree(options) or 0) >= HIGHEST_DEGREE):
        raise InputError('The reference "projection" needs one or two states, and a filter of degree below 8.')


def described(name: str, subject: Solver, dim: int, grid_failed: bool = False, own: Solver | None = None) -> Reference:
    """The reference of this name, for a filter of so many states. `own` is its solver, if it is a filter."""
    if own is not None and own.exact:
        better = f"{own.name}, which is exact here"
    elif (own is not None and not own.monte_carlo) or (dim <= 3 and not grid_failed):
        better = "the grid"
    else:
        better = "more particles" if subject.monte_carlo else "the particle filter"
    if own is None:
        return Reference(name, None, better, "Raise scouts, or check a smaller model.")
    return Reference(name, own.title, better, "Try the reference probe.")


def _degree(options: Options) -> int | None:
    return getattr(options.method, "degree", options.degree)


class Bounds(NamedTuple):
    """What can be proven of one filter. The arrays have the shape (rows,), and are NaN where a condition fails."""

    hellinger: np.ndarray  # on the distance that each gap adds
    time_step_error: np.ndarray  # in sds, between the filter as it was run and its equations
    log_evidence: np.ndarray  # log ∫ g q⁻, for each row's likelihood g and the filter's prediction q⁻
    budget: Budget | str  # or why there is none


@dataclass(frozen=True)
class Subject:
    """The filter under test. Its run may have more rows than the user's table, and a model of its own."""

    solver: Solver
    laws: RunLaws
    mean: np.ndarray  # (rows, states)
    sd: np.ndarray  # (rows, states)
    problem: Problem  # that the run solves
    picked: np.ndarray  # (rows,) where each of the user's rows is among the problem's

    @property
    def gaussian(self) -> bool:
        """Whether its laws are Gaussian, as those of a projection filter may be too."""
        return isinstance(self.laws.run.kernel, GaussianFilter | KalmanFilter)

    def in_sds(self, mean: np.ndarray | Array, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Other means (rows, states) less the filter's, in its sds. A state that has no sd gives 0."""
        offset = np.asarray(self.problem.fk.space.wrap(mean - self.mean[rows]))
        return offset / np.where(self.sd[rows] > 0, self.sd[rows], np.inf)

    def mass_outside(self, laws: RunLaws) -> np.ndarray:
        """At each row, the mass of these laws where the filter's has next to none."""
        return self._frame.mass_outside(laws)

    def better_filter(self, model: Model, options: Options, reference: str) -> tuple[str, Options] | None:
        """The name and options of the filter that `reference` stands for, or None if it is left to Monte Carlo.

        `options` are those of the filter under test.
        """
        name = choose(model, Options(reference)).name if reference in ("auto", "grid") else reference
        if name == "particle" and self.solver.name == "laplace":  # whose Gaussian twists the particles
            return name, Options(name, seed=self.solver.seed)
        if name in ("probe", "particle"):
            return None
        if name != "projection":
            return name, Options(name, GRID_TOL.get(model.fk.dim) if name == "grid" else None)
        polynomial = isinstance(self.solver, solver_class(name)) and not self.gaussian
        degree = (_degree(options) or USUAL_DEGREE) if polynomial else 2
        return name, Options(name, PROJECTION_TOL if degree > 2 else None, degree=degree + 2)

    def probe(self, most: int | None) -> Probed | None:
        """The probe at up to `most` rows, if it applies. Its shifts are in sds, and its loglik the optimal filter's."""
        trace = self._trace
        if trace is None or most == 0 or not probe.applies(trace):
            return None
        found = probe.probe(trace, most, self.solver.seed)
        optimal_mean = trace.nodes.after.mean[trace.picked[found.rows]] + found.shift
        loglik = found.loglik + trace.nodes.loglik.sum()
        return found._replace(shift=self.in_sds(optimal_mean, found.rows), loglik=loglik)

    def scout(self, most: int | None, confirm: bool) -> Scouted:
        """The scout with a third of `most` particles, or with all of them to `confirm` an alarm."""
        if most is None:
            rows, dim = self.sd.shape
            affordable = np.clip(min(2048 * (1 + dim), SCOUT_WORK / (rows * dim)), 1024, 8192)
            most = 3 * 2 ** int(np.log2(affordable))
        return scout(self.problem, self.picked, self._frame, most if confirm else most // 3, self.solver.seed)

    def bounds(self, log_evidence: np.ndarray, own_bound: np.ndarray | None, simulated: int | None) -> Bounds:
        """From the filter's log-likelihood of each row, and its bound on each gap's Hellinger distance if it has one.

        The budget simulates so many rows.
        """
        fk, trace, unknown = self.problem.fk, self._trace, np.full(len(self.sd), np.nan)
        only_diffuses = not fk.discrete_time and self.laws.finer is None  # in the gaps
        if trace is None:
            if own_bound is None or not only_diffuses or fk.space.bounded.any():
                own_bound = unknown
            if self.solver.name == "enkf" and not fk.structure.gaussian_observations:
                log_evidence = unknown
            return Bounds(own_bound, unknown, log_evidence, "it is proven only for Gaussian filters")
        hellinger = unknown
        if only_diffuses:
            hellinger = bounds.local(trace) if own_bound is None else own_bound
            hellinger = np.where(trace.by_row(~trace.smooth), np.nan, hellinger)
        if simulated is None:
            simulated = max(SIMULATED // fk.dim, FEWEST_SIMULATED)
        budget = bounds.budget(trace, simulated, self.solver.seed) if simulated else "it was not asked for"
        return Bounds(hellinger, bounds.apart(trace, self.mean, self.sd), bounds.evidence(trace), budget)

    @cached_property
    def _trace(self) -> Trace | None:
        return Trace.of(cast(GaussianSolver, self.solver), self.problem, self.laws) if self.gaussian else None

    @cached_property
    def _frame(self) -> Frame:
        whiten = None
        if self._trace is not None:
            T, D, _ = take(self._trace.nodes.after.P, self._trace.picked)
            whiten = np.linalg.inv(T) / np.sqrt(np.where(D > 0, D, np.inf))[:, None]
        return Frame(self.mean, self.sd, whiten, self.problem.fk.space)
