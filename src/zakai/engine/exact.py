"""Plans for the Kalman filter. Only coefficients that vary in time leave anything to refine."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.knots import most_steps, resolve_time, subdivide
from zakai.engine.plan import Attempt, Plan, Problem
from zakai.engine.sweep import CHUNKS, Run, take
from zakai.errors import AccuracyError
from zakai.methods import affine
from zakai.methods.kalman import Kalman
from zakai.model.cache import compiled
from zakai.model.structure import structure
from zakai.model.system import System, Values
from zakai.model.table import Rows
from zakai.numerics.jaxprs import CONSTANT, degree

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


def attempts(problem: Problem) -> Iterator[Attempt]:
    """For a model that is `linear_gaussian`, with no bounds or periods."""
    system, params, rows = problem.system, problem.params, problem.table.rows
    method = Kalman(system=system, structure=structure(system, params))
    if rows.first[1:].any() and _fixed(partial(affine.prior, system, method.structure), params, rows):
        method = replace(method, same_prior=True)
    if not method.structure.timed or system.next is not None:
        plan = Plan("kalman", (_run(problem, _tabulated(method, params, rows), rows),))
        yield Attempt(plan, plan.estimate(params), ROUNDING)
        return

    most = most_steps(rows)
    # An affine function is known from its values at the origin and along each axis.
    rows = resolve_time(system, params, rows, np.eye(system.dim + 1, system.dim, -1), accuracy=1e-7)
    counts = np.ceil(_swing(method, params, rows) / SWING)
    if counts.sum() > most:
        raise AccuracyError(
            f"The state oscillates or grows too fast near t = {rows.t[counts.argmax()]:.6g} for coefficients that "
            f"depend on time: following it would take more than {most:,} steps. Check the units of time."
        )
    coarse = subdivide(rows, counts)
    for _ in range(4):
        fine = subdivide(coarse, 2)
        # Fewer stages too: a stiff system's pieces near the end of a step do not change when the step is halved.
        runs = _run(problem, method, fine), _run(problem, replace(method, stages=CHECK_STAGES), coarse)
        plan = Plan("kalman", runs, value=(1.0, 0.0), checks=((2.0, -2.0),))
        yield Attempt(plan, plan.estimate(params), f"the coefficients vary too fast in time, or {ROUNDING}")
        if len(fine.t) > most:
            return
        coarse = fine


def _run(problem: Problem, method: Kalman, rows: Rows) -> Run:
    size = max(method.system.dim, len(method.system.columns))
    if method.structure.timed:
        size *= method.stages
    longest = max((n for n in CHUNKS[:-1] if n * size**2 <= CHUNK_ENTRIES), default=CHUNKS[0])
    # Given several cores, XLA splits the writing of longer stacks of matrices, and a sweep is ten times slower.
    return problem.run(method, rows, min(longest, CHUNKS[2]) if size > 2 else longest)


def _tabulated(method: Kalman, params: Values, rows: Rows) -> Kalman:
    """Let steps share their transitions where few gaps occur, and their gains where most are like the one before."""
    system = method.system
    if method.structure.timed or method.structure.driven:
        return method
    gap = rows.gap if system.next is None else affine.chain_moves(rows).astype(float)
    gaps = np.union1d(gap, [0.0])
    size = next((size for size in TABLE_SIZES if size >= len(gaps)), len(gaps))
    if size > max(min(len(gap) // 2, TABLE_SIZES[-1], 4 * CHUNK_ENTRIES // system.dim**2), TABLE_SIZES[1]):
        return method
    gaps = np.pad(gaps, (0, size - len(gaps)), "edge")
    alike = (np.diff(gap) == 0) & ~np.isnan(rows.y[1:]).any(1) & ~rows.first[1:]
    settles = len(gap) > 512 and alike.mean() > 0.98
    usual = _usual(gap, rows) if method.same_prior and system.dim <= 32 and len(gap) > 16 * TRACK else None

    def H_and_R(params: Values, row: Rows) -> Any:
        return affine.sensor(system, row.t, system.values(params, row.inputs))[::2]

    if (settles or usual is not None) and system.dim > 1 and system.after_row is None and _fixed(H_and_R, params, rows):
        method = replace(method, settles=bool(settles), usual=usual)
    return replace(method, gaps=gaps)


def _usual(gap: np.ndarray, rows: Rows) -> np.ndarray | None:
    """The gaps from the prior onwards, if nearly all series have the same and few readings are missing."""
    first, later = (np.quantile(own, 0.5, method="lower") for own in (gap[rows.first], gap))
    kept = (gap == np.where(rows.first, first, later)) & ~np.isnan(rows.y).any(1)
    return np.append(first, np.full(TRACK - 1, later)) if kept.mean() > 0.9 else None


def _fixed(f: Callable[[Values, Rows], Any], params: Values, rows: Rows) -> bool:
    """Whether f(params, row) is the same on every row."""
    return degree(lambda row, params: f(params, row), take(rows, 0), params) <= CONSTANT


def _swing(method: Kalman, params: Values, rows: Rows) -> np.ndarray:
    """How far each step turns or grows the fastest mode. Collocation would damp a mode that it did not resolve."""
    swing = np.zeros(len(rows.t))
    varies = method.structure.timed_slope or method.structure.driven
    for fraction in (0.1, 0.5, 0.9) if method.structure.timed_slope else (0.5,):
        t = rows.t - fraction * rows.gap
        for start in range(0, len(t), CHUNKS[1]) if varies else (0,):
            index = np.minimum(start + np.arange(CHUNKS[1]), len(t) - 1)
            slopes = np.nan_to_num(_slopes(method.system, params, t[index], rows.held[index]), posinf=0, neginf=0)
            index = index if varies else np.arange(len(t))
            modes, gap = np.linalg.eigvals(slopes if varies else slopes[:1]), rows.gap[index, None]
            # A mode that dies within a few turns is resolved by the pieces that double in length.
            turning = np.where(abs(modes.imag) > -modes.real, abs(modes), 0)
            swing[index] = np.maximum(swing[index], (turning * gap).max(1))
    return swing


@compiled(static_argnums=0)
def _slopes(system: System, params: Values, times: Array, held: Array) -> Array:
    slope = jax.jacfwd(system.drift)
    return jax.vmap(lambda t, held: slope(jnp.zeros(system.dim), t, system.values(params, held)))(times, held)
