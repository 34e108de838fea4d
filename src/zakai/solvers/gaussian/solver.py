"""Plans for the Gaussian filters. Only time steps and quadrature are refined, and only if the user gave a tol."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.adapt import Refinement, adapt
from zakai.core.failures import Undefined
from zakai.core.laws import RunLaws
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.solver import ErrorKind, Form, Solver
from zakai.errors import ModelError
from zakai.laws import Censored, Custom, Stationary
from zakai.laws.moments import mean_and_cov
from zakai.laws.named import holds
from zakai.laws.state_space import StateSpace
from zakai.model.cache import cached, compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.structure import Structure
from zakai.model.system import System
from zakai.model.table import Steps, Table
from zakai.model.terms import Diffusion, MarkovChain
from zakai.numerics import cubature
from zakai.numerics.jaxprs import switches
from zakai.numerics.trees import join, take
from zakai.solvers.gaussian.kernel import GaussianFilter, ProjectedKalmanFilter
from zakai.solvers.gaussian.moment_ode import MomentODE
from zakai.solvers.gaussian.paths import draw_backwards
from zakai.solvers.gaussian.update import MeasurementUpdate
from zakai.solvers.kalman.kernel import KalmanFilter
from zakai.solvers.kalman.paths import draw_forwards
from zakai.solvers.kalman.solver import Kalman, matrix_chunk
from zakai.transitions.simulate import PathSimulator

ACCURACY, ROUGH = 1e-6, 1e-3
"""Of each step in sds, without a tol; and where that takes too many steps and the drift has a jump."""

FINEST = 1e-14

POINTS = (5, 8, 12, 18, 28)
"""In each panel of a matched update, from a rule that only checks to the finest."""

LIMITS = (32, 256, 2048, 2**20)
"""Steps in a gap. A gradient costs less to compile under a lower limit."""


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
        _require_moments(self, problem.fk)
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
        self.solver, self.problem, self.steps = solver, problem, solver.controlled_steps(problem, 1e-7)
        self.rounds = 1 if solver.tol is None else 6

    def first(self) -> Resolution:
        if self.solver.tol is None:
            return Resolution(ROUGH if _may_slide(self.problem.fk) else ACCURACY)
        return Resolution(min(self.problem.tol / 10, 1e-4))

    def solve(self, resolution: Resolution) -> Solution:
        (accuracy, level, _), problem = resolution, self.problem
        plan = Plan((self._run(level, accuracy),), wrap=problem.fk.space.wrap)
        if self.solver.tol is not None:
            check = self._run(level - 1, 10 * accuracy, checks=True)
            plan = replace(plan, runs=(*plan.runs, check), value=(1.0, 0.0), checks=[(1.0, -1.0)])
        estimate = plan.estimate(problem.params)
        return Solution(plan, estimate, _failure_reason(problem, plan.runs[0], estimate.loglik))

    def refine(self, resolution: Resolution, solution: Solution) -> Resolution | None:
        (accuracy, level, last_ratio), ratio = resolution, self.problem.error_ratio(solution.estimate)
        now, finer = (gaussian_filter(self.solver, self.problem, own) for own in (level, level + 1))
        has_finer_rule = (now.motion, now.sensors) != (finer.motion, finer.sensors)
        if ratio == np.inf or not (has_finer_rule or accuracy > FINEST and ratio < last_ratio / 2):
            return None
        return Resolution(max(accuracy / np.clip(3 * ratio, 10, 1000), FINEST), level + 1, ratio)

    def _run(self, level: int, accuracy: float, checks: bool = False) -> Run:
        problem, size = self.problem, max(self.problem.fk.dim, len(self.problem.fk.columns))
        kernel = replace(gaussian_filter(self.solver, problem, level, checks), accuracy=np.float64(accuracy))
        run = problem.run(kernel, self.steps, matrix_chunk(size))
        return _limited(run, problem.params) if problem.likelihood_only else run


def gaussian_filter(solver: GaussianSolver, problem: Problem, level: int = 1, checks: bool = False) -> GaussianFilter:
    """The solver's kernel at a level of quadrature, even for a linear model."""
    system, structure, space = problem.fk.system, problem.fk.structure, problem.fk.space
    rule = solver.rule(system.dim, level)
    wanted = solver.measures_residual and not system.discrete_time and not (problem.likelihood_only or checks)
    squares = cubature.positive(system.dim, rule) if wanted else None
    shapes = tuple((name, np.shape(value)) for name, value in problem.params.items())
    sensors = _sensors(system, structure, space, rule, shapes)
    sensors = replace(sensors, points=POINTS[min(level, len(POINTS) - 1)]) if sensors.blocks else sensors
    if structure.affine_transition and structure.affine_after_row and not space.bounded.any():
        rule = cubature.TANGENT
    motion = MomentODE(system, structure, space, rule, solver.substeps, LIMITS[-1], squares)
    return GaussianFilter(fk=problem.fk, motion=motion, sensors=sensors)


def _as_kalman(solver: GaussianSolver, problem: Problem) -> Iterator[Solution]:
    """On a linear Gaussian model each of these filters is the Kalman filter, whose steps are exact."""
    for solution in Kalman().solutions(problem):
        first, *others = solution.plan.runs
        if solver.measures_residual and not problem.likelihood_only:
            first = replace(first, kernel=ProjectedKalmanFilter(**vars(first.kernel)))
        yield solution._replace(plan=replace(solution.plan, runs=(first, *others)))


def _may_slide(fk: FeynmanKac) -> bool:
    """Whether the drift may jump in the state. A node that slides along a jump takes steps as short as their error."""
    return not (fk.discrete_time or fk.structure.affine_drift) and _switches.eval_shape(fk).size > 0


@compiled()
def _switches(fk: FeynmanKac) -> Array:
    def drift(x: Array, step: Steps, fk: FeynmanKac) -> Array:
        return fk.transition(step).b(x, step.t)

    return switches(drift)(jnp.zeros(fk.dim), jax.tree.map(jnp.asarray, fk.blank_step), fk)


@cached
def _sensors(
    system: System, structure: Structure, space: StateSpace, rule: cubature.Rule, shapes: Any
) -> MeasurementUpdate:
    """Reading the observations' form takes longer than a pass over thousands of rows, and only shapes matter to it."""
    return MeasurementUpdate.of(system, structure, space, {name: np.zeros(shape) for name, shape in shapes}, rule)


def _require_moments(solver: GaussianSolver, fk: FeynmanKac) -> None:
    name, laws = solver.name, fk.law_shapes

    def refuse(cause: str) -> ModelError:
        other = "the grid" if fk.dim <= 3 else "particle"
        return ModelError(f"{name} needs the mean and covariance of {cause}. Use {other}, or another law.")

    if fk.discrete_time and not fk.structure.gaussian_steps:
        for law in laws.steps:
            if holds(law, Custom) or holds(law, Censored):
                raise refuse("the next state, and cannot find those of a Custom or Censored law")
    if fk.structure.gaussian_prior and not fk.space.bounded.any():
        return
    for law in laws.priors:
        if holds(law, Censored) or (holds(law, Custom) and (law.size > 1 or not isinstance(law, Custom))):
            raise refuse("the prior, and cannot find those of a Censored law, or of a joint or mixed Custom one")
        linear = fk.structure.affine_transition and not fk.space.bounded.any()
        if isinstance(law, Stationary) and fk.dim > 1 and not linear:
            raise ModelError('With several states, prior = "stationary" needs linear dynamics without bounds.')


def _limited(run: Run, params: Any) -> Run:
    """The run under the lowest limit on steps that leaves the parameters room to move."""
    kernel: Any = run.kernel
    if kernel.exact or kernel.motion.substeps or kernel.fk.discrete_time:
        return run
    steps = max(chunk.snapshots.steps.max() for chunk in run.chunks(params, snapshots=True))
    most = next((limit for limit in LIMITS if limit >= 4 * steps), LIMITS[-1])
    return replace(run, kernel=replace(kernel, motion=replace(kernel.motion, most=most)))


def _failure_reason(problem: Problem, run: Run, loglik: np.ndarray) -> str:
    """Why the filter broke down, or else what limits its accuracy. Raises `Undefined` if a formula is to blame."""
    if not np.isnan(loglik).any():
        return "The time steps and the quadrature were refined as far as they go; the filter may be unstable here."
    system, kernel = problem.fk.system, run.kernel
    assert isinstance(kernel, GaussianFilter)
    chunks = list(replace(run, smoothed=False).chunks(problem.params, snapshots=True))
    step = int(np.isnan(join([chunk.info.loglik for chunk in chunks])).argmax())
    snapshots, row = join([chunk.snapshots for chunk in chunks]), take(run.rows, step)
    snapshot = take(snapshots, step)
    if snapshot.steps >= kernel.motion.most:
        return f"The dynamics are too fast: this gap takes over {snapshot.steps:,} steps. Check the units, or use the grid."
    moved = np.isfinite(snapshot.predicted.mean).all() and np.isfinite(snapshot.predicted.P.D).all()
    first = kernel.prepare(problem.params).init(row).law if row.starts_series else take(snapshots, step - 1)
    if not np.isfinite(first.mean).all():
        return "The prior has no mean and covariance, or the dynamics settle to none."
    law = snapshot.predicted if moved else first
    spread = np.sqrt(law.P.D)[:, None] * law.P.T
    values = system.values(problem.params, row.inputs if moved else row.inputs_during)

    def sound(x: Any) -> Any:
        if moved:
            return ~jnp.isnan(system.log_likelihood(x, row.t, values, row.y))
        if system.next is not None:
            return ~sum(law._invalid().any() for law in system.next(x, row.start, values)).astype(bool)  # type: ignore
        return ~jnp.isnan(sum(a.sum() for a in kernel.motion.coefficients(x, row.start, values)))

    reach = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4])[:, None, None] * spread
    x = np.asarray(problem.fk.space.clamp(law.mean + reach.reshape(-1, system.dim)))
    if not (defined := np.asarray(jax.jit(jax.vmap(sound))(x))).all():
        raise Undefined(run.row_of(step), x[defined.argmin()])
    if system.next and not np.isfinite(mean_and_cov(system.next(x[0], row.t, values))[1]).all():
        return "The law of the next state has no mean and covariance."
    fixed = "Take more substeps, or leave them to step control." if kernel.motion.substeps else ""
    return f"Its mean or covariance grew without bound, or reached states where a formula is undefined. {fixed}".strip()
