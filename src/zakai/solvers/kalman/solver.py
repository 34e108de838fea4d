"""The Kalman filter as a solver. Only coefficients that vary in time leave anything to refine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.adapt import Refinement, adapt
from zakai.core.laws import RunLaws
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.solver import DEFAULT_TOL, ErrorKind, Form, Solver
from zakai.core.substeps import Substeps
from zakai.errors import AccuracyError
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps, Table
from zakai.model.terms import Diffusion, MarkovChain
from zakai.numerics.chunking import CHUNKS, chunk_within
from zakai.numerics.jaxprs import CONSTANT, degree
from zakai.numerics.trees import PyTree, take
from zakai.numerics.xla import UNSPLIT_STACK
from zakai.solvers.kalman.kernel import KalmanFilter, effective_gap
from zakai.solvers.kalman.paths import draw_forwards
from zakai.transitions import affine
from zakai.transitions.time_grid import most_steps, resolve_time, subdivide

ROUNDING = "rounding limits the accuracy; measuring the states from a nearer origin may help"

CHUNK_ENTRIES = 2**18
"""A chunk of steps holds about so many entries of each matrix."""

TABLE_SIZES = (2, 4, 16, 64, 512)
"""Tables of transitions are padded to one of these, so that other data compile nothing new."""

STEADY_STEPS, STEADY_SHARE = 512, 0.98
"""Watching for a steady state slows each step. It pays beyond so many steps, if this share are like the one before."""

SHARED_STEPS = 256
"""Steps from the prior whose covariances many series may share. That pays in a table with 16 times as many."""

SHARED_SHARE = 0.9
"""And only if this share of its steps have the usual gap and no missing cell."""

SHARED_STATES = 32
"""With more states, those covariances would take too much memory."""

CHECK_STAGES = 8
"""Of collocation in the run that checks: a stiff system's pieces near the end of a step do not halve with the step."""

MOST_PHASE = 3.0
"""Radians of oscillation, or e-folds of growth, in one step. Collocation would damp a mode that it did not resolve."""


@dataclass(frozen=True, kw_only=True)
class Kalman(Solver):
    """For a model that is linear and Gaussian."""

    substeps: None = field(default=None, init=False)

    name = "kalman"
    title = "Kalman filter"
    terms = Diffusion, MarkovChain
    error_kind = ErrorKind.ROUNDING
    form = Form.GAUSSIAN
    path_kind = "exact"

    def refusal(self, fk: FeynmanKac) -> str | None:
        faults = {
            "its dynamics are not linear with constant noise": not fk.structure.affine_transition,
            "its prior is not Gaussian": not fk.structure.gaussian_prior,
            "its observations are not linear with Gaussian noise": not fk.structure.gaussian_observations,
            "its after_row is not linear": not fk.structure.affine_after_row,
            "a state has a bound or a period": (fk.space.bounded | fk.space.periodic).any(),
        }
        fault = next((words for words, holds in faults.items() if holds), None)
        inexact = fault and f"the Kalman filter is not exact for this model, as {fault}. Use auto."
        return super().refusal(fk) or inexact

    def default_tol(self, fk: FeynmanKac) -> float:
        return DEFAULT_TOL[1]

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        fk, rows = problem.fk, problem.table.rows
        kernel = KalmanFilter(fk=fk)
        if rows.starts_series[1:].any() and _is_constant(affine.prior, fk, rows):
            kernel = replace(kernel, same_prior=True)
        if fk.structure.time_dependent and not fk.discrete_time:
            yield from adapt(CollocationRefinement(problem, kernel))
            return
        kernel = _tabulated(kernel, rows)
        plan = Plan((problem.run(kernel, rows, _chunk_length(kernel)),))
        yield Solution(plan, plan.estimate(problem.params), ROUNDING)

    def draw_paths(
        self, laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int
    ) -> tuple[np.ndarray, None]:
        return draw_forwards(laws, count, rng), None


@dataclass
class CollocationRefinement(Refinement[Steps, Solution]):
    """For coefficients that vary in time. A resolution is the steps of the run that checks, which the other halves."""

    problem: Problem
    kernel: KalmanFilter

    rounds = 4

    def first(self) -> Steps:
        fk, rows = self.problem.fk, self.problem.table.rows
        most = most_steps(rows)
        # An affine function is known from its values at the origin and along each axis.
        rows = resolve_time(fk, rows, np.eye(fk.dim + 1, fk.dim, -1), accuracy=1e-7)
        counts = np.ceil(_phases(fk, rows) / MOST_PHASE)
        if counts.sum() > most:
            raise AccuracyError(
                f"The state oscillates or grows too fast near t = {rows.t[counts.argmax()]:.6g} for coefficients that "
                f"depend on time: following it would take more than {most:,} steps. Check the units of time."
            )
        return subdivide(rows, counts)

    def solve(self, steps: Steps) -> Solution:
        def run(kernel: KalmanFilter, pieces: int) -> Run:
            substeps = Substeps(float(steps.dt.max()), partial(subdivide, counts=pieces))
            return self.problem.run(kernel, substeps.cut(steps), _chunk_length(kernel), substeps)

        runs = run(self.kernel, 2), run(replace(self.kernel, stages=CHECK_STAGES), 1)
        plan = Plan(runs, value=(1.0, 0.0), checks=((2.0, -2.0),))
        return Solution(
            plan, plan.estimate(self.problem.params), f"the coefficients vary too fast in time, or {ROUNDING}"
        )

    def refine(self, steps: Steps, solution: Solution) -> Steps | None:
        halved = solution.plan.runs[0].rows
        return halved if len(halved.t) <= most_steps(self.problem.table.rows) else None


def matrix_chunk(size: int) -> int:
    """The steps in a chunk of a filter whose matrices have so many lines."""
    longest = chunk_within(CHUNK_ENTRIES, size**2)
    return min(longest, UNSPLIT_STACK) if size > 2 else longest


def _chunk_length(kernel: KalmanFilter) -> int:
    size = max(kernel.fk.dim, len(kernel.fk.columns))
    if kernel.fk.structure.time_dependent:
        size *= kernel.stages
    return matrix_chunk(size)


def _tabulated(kernel: KalmanFilter, steps: Steps) -> KalmanFilter:
    """Let steps share their transitions where few gaps occur, and their gains where most are like the one before."""
    fk = kernel.fk
    if fk.structure.inhomogeneous:
        return kernel
    gaps = effective_gap(fk, steps)
    distinct = np.union1d(gaps, [0.0])
    size = next((size for size in TABLE_SIZES if size >= len(distinct)), len(distinct))
    worth_tabulating = min(len(gaps) // 2, TABLE_SIZES[-1], 4 * CHUNK_ENTRIES // fk.dim**2)
    if size > max(worth_tabulating, TABLE_SIZES[1]):
        return kernel
    kernel = replace(kernel, gaps=np.pad(distinct, (0, size - len(distinct)), "edge"))
    return _sharing_gains(kernel, steps, gaps) if fk.dim > 1 and not fk.has_after_row else kernel


def _sharing_gains(kernel: KalmanFilter, steps: Steps, gaps: np.ndarray) -> KalmanFilter:
    """Along a series once it is in a steady state, and between series that begin alike."""
    alike = (np.diff(gaps) == 0) & ~np.isnan(steps.y[1:]).any(1) & ~steps.starts_series[1:]
    settles = len(gaps) > STEADY_STEPS and alike.mean() > STEADY_SHARE
    usual_gaps = None
    if kernel.same_prior and kernel.fk.dim <= SHARED_STATES and len(gaps) > 16 * SHARED_STEPS:
        usual_gaps = _usual_gaps(gaps, steps)

    def H_and_R(fk: FeynmanKac, step: Steps) -> tuple[Array, Array]:
        H, _, R = affine.observation_model(fk, step)
        return H, R

    if (settles or usual_gaps is not None) and _is_constant(H_and_R, kernel.fk, steps):
        return replace(kernel, settles=bool(settles), usual_gaps=usual_gaps)
    return kernel


def _usual_gaps(gaps: np.ndarray, steps: Steps) -> np.ndarray | None:
    """The gaps from the prior onwards, if nearly all series have the same and few cells are missing."""
    first = np.quantile(gaps[steps.starts_series], 0.5, method="lower")
    later = np.quantile(gaps, 0.5, method="lower")
    usual = (gaps == np.where(steps.starts_series, first, later)) & ~np.isnan(steps.y).any(1)
    return np.append(first, np.full(SHARED_STEPS - 1, later)) if usual.mean() > SHARED_SHARE else None


def _is_constant(f: Callable[[FeynmanKac, Steps], PyTree], fk: FeynmanKac, steps: Steps) -> bool:
    """Whether f(fk, step) is the same on every step, whatever the parameters."""
    return degree(lambda step, params: f(fk.with_params(params), step), take(steps, 0), fk.params) <= CONSTANT


def _phases(fk: FeynmanKac, steps: Steps) -> np.ndarray:
    """How far each step turns or grows the fastest mode."""
    fractions = (0.1, 0.5, 0.9) if fk.structure.time_dependent_slope else (0.5,)
    rates = [_fastest_modes(fk, steps.t - fraction * steps.dt, steps.inputs_during) for fraction in fractions]
    return np.max(rates, 0) * steps.dt


def _fastest_modes(fk: FeynmanKac, times: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """The rate of the fastest lasting mode at each time, or just at the first if the drift's slope is constant."""
    varies = fk.structure.time_dependent_slope or fk.structure.input_dependent
    count = len(times) if varies else 1
    rates = []
    for start in range(0, count, CHUNKS[1]):
        padded = np.minimum(start + np.arange(CHUNKS[1]), count - 1)
        slopes = np.nan_to_num(_slopes(fk, times[padded], inputs[padded]), posinf=0, neginf=0)
        modes = np.linalg.eigvals(slopes[: count - start])
        # A mode that dies within a few turns is resolved by the pieces that double in length.
        rates.append(np.where(abs(modes.imag) > -modes.real, abs(modes), 0).max(1))
    return np.concatenate(rates)


@compiled()
def _slopes(fk: FeynmanKac, times: Array, inputs: Array) -> Array:
    def at(t: Array, inputs: Array) -> Array:
        return jax.jacfwd(fk.transition(Steps.at(t, inputs)).b)(jnp.zeros(fk.dim), t)

    return jax.vmap(at)(times, inputs)
