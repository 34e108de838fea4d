"""Plans for the Kalman filter. Only coefficients that vary in time leave anything to refine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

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
from zakai.numerics.trees import take
from zakai.numerics.xla import UNSPLIT_STACK
from zakai.solvers.kalman.kernel import KalmanFilter
from zakai.solvers.kalman.paths import draw_forwards
from zakai.transitions import affine
from zakai.transitions.time_grid import most_steps, resolve_time, subdivide

ROUNDING = "rounding limits the accuracy; measuring the states from a nearer origin may help"

CHUNK_ENTRIES = 2**18
"""A chunk of steps holds about so many entries of each matrix."""

TABLE_SIZES = (2, 4, 16, 64, 512)
"""Tables of transitions are padded to one of these, so that other data compile nothing new."""

TRACK = 256
"""Steps from the prior whose covariances many series may share."""

CHECK_STAGES = 8

SWING = 3.0
"""Radians of oscillation, or e-folds of growth, in one step of collocation."""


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
        return super().refusal(fk) or fault and f"the Kalman filter is not exact for this model, as {fault}. Use auto."

    def default_tol(self, fk: FeynmanKac) -> float:
        return DEFAULT_TOL[1]

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        fk, rows = problem.fk, problem.table.rows
        kernel = KalmanFilter(fk=fk)
        if rows.starts_series[1:].any() and _fixed(affine.prior, fk, rows):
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
        counts = np.ceil(_swing(fk, rows) / SWING)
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

        # Fewer stages too: a stiff system's pieces near the end of a step do not change when the step is halved.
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


def _tabulated(kernel: KalmanFilter, rows: Steps) -> KalmanFilter:
    """Let steps share their transitions where few gaps occur, and their gains where most are like the one before."""
    fk = kernel.fk
    if fk.structure.time_dependent or fk.structure.input_dependent:
        return kernel
    gap = rows.dt if not fk.discrete_time else fk.moves(rows).astype(float)
    gaps = np.union1d(gap, [0.0])
    size = next((size for size in TABLE_SIZES if size >= len(gaps)), len(gaps))
    if size > max(min(len(gap) // 2, TABLE_SIZES[-1], 4 * CHUNK_ENTRIES // fk.dim**2), TABLE_SIZES[1]):
        return kernel
    gaps = np.pad(gaps, (0, size - len(gaps)), "edge")
    alike = (np.diff(gap) == 0) & ~np.isnan(rows.y[1:]).any(1) & ~rows.starts_series[1:]
    settles = len(gap) > 512 and alike.mean() > 0.98
    usual = _usual(gap, rows) if kernel.same_prior and fk.dim <= 32 and len(gap) > 16 * TRACK else None

    def H_and_R(fk: FeynmanKac, row: Steps) -> Any:
        return affine.observation_model(fk, row)[::2]

    if (settles or usual is not None) and fk.dim > 1 and not fk.has_after_row and _fixed(H_and_R, fk, rows):
        kernel = replace(kernel, settles=bool(settles), usual=usual)
    return replace(kernel, gaps=gaps)


def _usual(gap: np.ndarray, rows: Steps) -> np.ndarray | None:
    """The gaps from the prior onwards, if nearly all series have the same and few readings are missing."""
    first, later = (np.quantile(own, 0.5, method="lower") for own in (gap[rows.starts_series], gap))
    kept = (gap == np.where(rows.starts_series, first, later)) & ~np.isnan(rows.y).any(1)
    return np.append(first, np.full(TRACK - 1, later)) if kept.mean() > 0.9 else None


def _fixed(f: Callable[[FeynmanKac, Steps], Any], fk: FeynmanKac, rows: Steps) -> bool:
    """Whether f(fk, row) is the same on every row."""
    return degree(lambda row, fk: f(fk, row), take(rows, 0), fk) <= CONSTANT


def _swing(fk: FeynmanKac, rows: Steps) -> np.ndarray:
    """How far each step turns or grows the fastest mode. Collocation would damp a mode that it did not resolve."""
    swing = np.zeros(len(rows.t))
    varies = fk.structure.time_dependent_slope or fk.structure.input_dependent
    for fraction in (0.1, 0.5, 0.9) if fk.structure.time_dependent_slope else (0.5,):
        t = rows.t - fraction * rows.dt
        for start in range(0, len(t), CHUNKS[1]) if varies else (0,):
            index = np.minimum(start + np.arange(CHUNKS[1]), len(t) - 1)
            slopes = np.nan_to_num(_slopes(fk, t[index], rows.inputs_during[index]), posinf=0, neginf=0)
            index = index if varies else np.arange(len(t))
            modes, gap = np.linalg.eigvals(slopes if varies else slopes[:1]), rows.dt[index, None]
            # A mode that dies within a few turns is resolved by the pieces that double in length.
            turning = np.where(abs(modes.imag) > -modes.real, abs(modes), 0)
            swing[index] = np.maximum(swing[index], (turning * gap).max(1))
    return swing


@compiled()
def _slopes(fk: FeynmanKac, times: Array, inputs: Array) -> Array:
    def at(t: Array, inputs: Array) -> Array:
        return jax.jacfwd(fk.transition(Steps.at(t, inputs)).b)(jnp.zeros(fk.dim), t)

    return jax.vmap(at)(times, inputs)
