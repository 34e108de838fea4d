"""The Gaussian filters as solvers. Only time steps and quadrature are refined, and only if the user gave a tol."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.adapt import Refinement, adapt
from zakai.core.laws import RunLaws
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.solver import ErrorKind, Form, Solver
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps, Table
from zakai.model.terms import Diffusion, MarkovChain, Values
from zakai.numerics import cubature
from zakai.numerics.jaxprs import switches
from zakai.solvers.gaussian.failures import require_moments, why_it_broke_down
from zakai.solvers.gaussian.kernel import GaussianFilter, ProjectedKalmanFilter
from zakai.solvers.gaussian.paths import draw_backwards
from zakai.solvers.gaussian.update import MeasurementUpdate
from zakai.solvers.kalman.kernel import KalmanFilter
from zakai.solvers.kalman.paths import draw_forwards
from zakai.solvers.kalman.solver import Kalman, matrix_chunk
from zakai.transitions.simulate import PathSimulator

DEFAULT_ACCURACY = 1e-6
"""Of each time step in sds, without a tol."""

SLIDING_ACCURACY = 1e-3
"""In its place if the drift may jump: a node that slides along a jump takes steps as short as their error."""

COARSEST_ACCURACY, FINEST_ACCURACY = 1e-4, 1e-14
"""With a tol. Above the first, a check with longer steps may not show the error. The second is about rounding."""

CHECK_LOOSENING = 10
"""The run that checks lets each step err so many times as much."""

TIGHTENING = (10, 1000)
"""The least and the most by which one round divides the accuracy. Between them it aims at a third of tol."""

MOST_ROUNDS = 6
"""Enough to pass through every rule and reach the finest accuracy."""

PANEL_POINTS = (5, 8, 12, 18, 28)
"""In each panel of a matched update, by level: from a rule that only checks to the finest."""

STEP_LIMITS = (32, 256, 2048, 2**20)
"""Steps in a gap. A gradient costs less to compile under a lower limit."""

HEADROOM = 4
"""A likelihood's limit allows so many times the steps that it took, since its parameters will move."""


@dataclass(frozen=True, kw_only=True)
class GaussianSolver(Solver):
    """A filter whose law is one Gaussian. Subclasses differ in their rule for expectations under it."""

    tol: float | None = None  # of its time steps and quadrature; without one it runs once

    terms = Diffusion, MarkovChain
    error_kind = ErrorKind.UNCONTROLLED
    form = Form.GAUSSIAN
    path_kind = "gaussian"

    @abstractmethod
    def rule(self, dim: int, level: int) -> cubature.Rule:
        """Its rule in so many states. One of a higher level may be more accurate."""

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        if problem.fk.linear_gaussian:
            return _as_kalman(self, problem)
        require_moments(self.name, problem.fk)
        return adapt(GaussianRefinement(self, problem))

    def draw_paths(
        self, laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int
    ) -> tuple[np.ndarray, None]:
        draw = draw_forwards if isinstance(laws.run.kernel, KalmanFilter) else draw_backwards
        return draw(laws, count, rng), None

    def controlled_steps(self, problem: Problem, accuracy: float) -> Steps:
        """The rows, cut so that step control cannot pass over a pulse in time, unless `substeps` have replaced it."""
        rows = problem.table.rows
        return rows if self.substeps else PathSimulator(problem.fk).with_smooth_steps(rows, accuracy)


class ExtendedKalman(GaussianSolver):
    """It linearises at the mean (Särkkä and Solin, 2019, section 10.6)."""

    name = "ekf"
    title = "extended Kalman filter"

    def rule(self, dim: int, level: int) -> cubature.Rule:
        return cubature.TANGENT


class UnscentedKalman(GaussianSolver):
    """It linearises by regression on sigma points (Julier and Uhlmann, 2004)."""

    name = "ukf"
    title = "unscented Kalman filter"

    def rule(self, dim: int, level: int) -> cubature.Rule:
        return cubature.UNSCENTED


class Resolution(NamedTuple):
    """How finely a Gaussian filter works."""

    accuracy: float  # of each time step, in sds
    level: int = 1  # of the quadrature
    last_ratio: float = np.inf  # the error ratio of the resolution before


class GaussianRefinement(Refinement[Resolution, Solution]):
    """Each run is checked by one with longer steps and a coarser rule. Without a tol there is just one run."""

    def __init__(self, solver: GaussianSolver, problem: Problem) -> None:
        self.solver = solver
        self.problem = problem
        self.steps = solver.controlled_steps(problem, 1e-7)
        self.rounds = 1 if solver.tol is None else MOST_ROUNDS

    def first(self) -> Resolution:
        if self.solver.tol is None:
            return Resolution(SLIDING_ACCURACY if _may_slide(self.problem.fk) else DEFAULT_ACCURACY)
        return Resolution(min(self.problem.tol / 10, COARSEST_ACCURACY))

    def solve(self, resolution: Resolution) -> Solution:
        accuracy, level, _ = resolution
        run = self._run(level, accuracy)
        plan = Plan((run,), wrap=self.problem.fk.space.wrap)
        if self.solver.tol is not None:
            check = self._run(level - 1, CHECK_LOOSENING * accuracy, checks=True)
            plan = replace(plan, runs=(run, check), value=(1.0, 0.0), checks=[(1.0, -1.0)])
        estimate = plan.estimate(self.problem.params)
        if np.isnan(estimate.loglik).any():
            return Solution(plan, estimate, why_it_broke_down(run, self.problem.params))
        limit = "The time steps and the quadrature were refined as far as they go; the filter may be unstable here."
        return Solution(plan, estimate, limit)

    def refine(self, resolution: Resolution, solution: Solution) -> Resolution | None:
        accuracy, level, last_ratio = resolution
        ratio = self.problem.error_ratio(solution.estimate)
        steps_still_gain = accuracy > FINEST_ACCURACY and ratio < last_ratio / 2
        if ratio == np.inf or not (steps_still_gain or self._rules(level) != self._rules(level + 1)):
            return None
        return Resolution(max(accuracy / np.clip(3 * ratio, *TIGHTENING), FINEST_ACCURACY), level + 1, ratio)

    def _rules(self, level: int) -> tuple[cubature.Rule, cubature.Rule | None, MeasurementUpdate]:
        kernel = gaussian_filter(self.solver, self.problem, level)
        return kernel.rule, kernel.residual_rule, kernel.measurement

    def _run(self, level: int, accuracy: float, checks: bool = False) -> Run:
        problem = self.problem
        kernel = replace(gaussian_filter(self.solver, problem, level, checks), accuracy=np.float64(accuracy))
        run = problem.run(kernel, self.steps, matrix_chunk(max(problem.fk.dim, len(problem.fk.columns))))
        return _with_step_limit(run, problem.params) if problem.likelihood_only else run


def gaussian_filter(solver: GaussianSolver, problem: Problem, level: int = 1, checks: bool = False) -> GaussianFilter:
    """The solver's kernel at a level of quadrature, even for a linear model. One that `checks` has no residual."""
    fk = problem.fk
    rule = solver.rule(fk.dim, level)
    measurement = MeasurementUpdate.of(fk, rule)
    if measurement.blocks:
        measurement = replace(measurement, points=PANEL_POINTS[min(level, len(PANEL_POINTS) - 1)])
    wants_residual = solver.measures_residual and not (fk.discrete_time or problem.likelihood_only or checks)
    linear = fk.structure.affine_transition and fk.structure.affine_after_row and not fk.space.bounded.any()
    return GaussianFilter(
        fk=fk,
        rule=cubature.TANGENT if linear else rule,
        measurement=measurement,
        substeps=solver.substeps,
        most_steps=STEP_LIMITS[-1],
        residual_rule=cubature.positive(fk.dim, rule) if wants_residual else None,
    )


def _as_kalman(solver: GaussianSolver, problem: Problem) -> Iterator[Solution]:
    """On a linear Gaussian model each of these filters is the Kalman filter, whose steps are exact."""
    for solution in Kalman().solutions(problem):
        first, *others = solution.plan.runs
        if solver.measures_residual and not problem.likelihood_only:
            first = replace(first, kernel=ProjectedKalmanFilter(**vars(first.kernel)))
        yield solution._replace(plan=replace(solution.plan, runs=(first, *others)))


def _may_slide(fk: FeynmanKac) -> bool:
    """Whether the drift may jump in the state."""
    return not (fk.discrete_time or fk.structure.affine_drift) and _switches.eval_shape(fk).size > 0


@compiled()
def _switches(fk: FeynmanKac) -> Array:
    def drift(x: Array, step: Steps, params: Values) -> Array:
        return fk.with_params(params).transition(step).b(x, step.t)

    return switches(drift)(jnp.zeros(fk.dim), jax.tree.map(jnp.asarray, fk.blank_step), fk.params)


def _with_step_limit(run: Run, params: Values) -> Run:
    """The run under the lowest limit on steps that leaves the parameters room to move."""
    kernel = run.kernel
    assert isinstance(kernel, GaussianFilter)
    if kernel.exact or kernel.substeps or kernel.fk.discrete_time:
        return run
    steps = max(chunk.snapshots.steps.max() for chunk in run.chunks(params, snapshots=True))
    most = next((limit for limit in STEP_LIMITS if limit >= HEADROOM * steps), STEP_LIMITS[-1])
    return replace(run, kernel=replace(kernel, most_steps=most))
