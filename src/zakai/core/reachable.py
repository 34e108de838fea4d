"""A proof that a row is impossible, by following a box that holds every state which the earlier rows allow."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.problem import Problem
from zakai.laws import Censored, Stationary
from zakai.laws.named import holds
from zakai.model.cache import cached
from zakai.model.ranges import ranges_of
from zakai.model.system import System
from zakai.model.terms import Values, compact
from zakai.numerics.jaxprs import ZERO, degrees
from zakai.numerics.proofs.intervals import Interval

LOOK_BACK = 0, 1, 32
"""The numbers of earlier rows from which a proof is tried."""

MOST_STATES = 8

PIECES, ROUNDS = 128, 4
"""Each side of the box is cut into so many pieces, so many times, and loses those that cannot give a row."""


def impossible(problem: Problem, row: int) -> bool:
    """Whether it is proven that no path of the model gives this row after the ones before."""
    first = np.flatnonzero(problem.table.rows.starts_series[: row + 1])[-1]
    starts = dict.fromkeys(max(row - back, first) for back in LOOK_BACK)
    return problem.fk.dim <= MOST_STATES and any(_excluded(problem, start, row) for start in starts)


def _excluded(problem: Problem, start: int, last: int) -> bool:
    """Whether no state is left by the last row, of all that there could be at the start."""
    system, rows, space = problem.fk.system, problem.table.rows, problem.fk.space
    everywhere, laws = Interval(np.array(space.low), np.array(space.high)), problem.fk.law_shapes
    whole = laws.discrete == {True} and bool(laws.steps)

    def bounds(f: Any, boxes: Interval, k: int, before: bool) -> Interval:
        cells = (
            (rows.t[k] - rows.dt[k], rows.inputs_during[k], rows.y[k])
            if before
            else (rows.t[k], rows.inputs[k], rows.y[k])
        )
        rest = [np.broadcast_to(a, (len(boxes.low), *np.shape(a))) for a in cells]
        return ranges_of(system, tuple(problem.params), f).results(boxes, rest, problem.params)

    def image(f: Any, box: Interval, k: int, before: bool = True) -> Interval:
        """The hull of the lower and the upper ends that f gives."""
        found = bounds(f, Interval(box.low[None], box.high[None]), k, before)
        low, high = found.low[0, : system.dim], found.high[0, system.dim :]
        return Interval(np.fmax(low, everywhere.low), np.fmin(high, everywhere.high))

    box = image(_prior, everywhere, start) if rows.starts_series[start] else everywhere
    for k in range(start, last + 1):
        if system.discrete_time and (rows.dt[k] > 0 or not rows.starts_series[k]):
            box = image(_next, box, k)
        elif rows.dt[k] > 0:
            box = box.where(_still(system, tuple(problem.params)), everywhere)
        box, unchanged = box.where(~space.periodic, everywhere), 0
        for axis in np.tile(np.arange(system.dim), ROUNDS):
            pieces = _pieces(box, axis, whole)
            ruled_out = (bounds(_log_likelihoods, pieces, k, False).high == -np.inf).any(1)
            if not (possible := ~ruled_out & (pieces.low <= pieces.high).all(1)).any():
                return True
            box = Interval(pieces.low[possible].min(0), pieces.high[possible].max(0))
            if (unchanged := unchanged + 1 if possible[[0, -1]].all() else 0) == system.dim:
                break
        if system.after_row and rows.applies_after_row[k]:
            box = image(_after_row, box, k, False)
    return False


def _pieces(box: Interval, axis: int, whole: bool) -> Interval:
    """They widen away from 0 if the side is unbounded. With `whole` numbers, some may be empty."""
    low, high = box.low[axis], box.high[axis]
    edges = np.linspace(low, high, PIECES + 1)
    if not high - low < 1e6:
        edges = np.sinh(np.linspace(np.arcsinh(max(low, -1e30)), np.arcsinh(min(high, 1e30)), PIECES + 1)).clip(
            low, high
        )
    edges[[0, -1]] = low, high
    ends = (np.ceil(edges[:-1]), np.floor(edges[1:])) if whole else (edges[:-1], edges[1:])
    own = np.arange(len(box.low)) == axis
    return Interval(np.where(own, ends[0][:, None], box.low), np.where(own, ends[1][:, None], box.high))


@cached
def _still(system: System, parameters: tuple[str, ...]) -> np.ndarray:
    """The states of an SDE whose drift and noise are literally zero."""
    params = dict.fromkeys(parameters, np.zeros(()))

    def coefficients(x: Array, t: Array, params: Values, inputs: Array) -> list[Array]:
        return [f(x, t, system.values(params, inputs)) for f in (system.drift, compact(system.diffusion))]

    found = degrees(coefficients, np.zeros(system.dim), np.zeros(()), params, np.zeros(len(system.inputs)))
    return np.column_stack(found).max(1) == ZERO


def _supports(laws: Any) -> list[Array]:
    ends = [(-np.inf, np.inf) if isinstance(law, Stationary) else law.support for law in laws]
    return [jnp.broadcast_to(jnp.ravel(end[k]), law.size) for k in (0, 1) for law, end in zip(laws, ends, strict=True)]


def _prior(system: System, x: Array, t: Array, inputs: Array, y: Array, params: Values) -> list[Array]:
    return _supports(system.prior(x, t, system.values(params, inputs)))


def _next(system: System, x: Array, t: Array, inputs: Array, y: Array, params: Values) -> list[Array]:
    return _supports(system.next(x, t, system.values(params, inputs))) if system.next else [x, x]


def _after_row(system: System, x: Array, t: Array, inputs: Array, y: Array, params: Values) -> list[Array]:
    return 2 * [system.after_row(x, t, system.values(params, inputs)) if system.after_row else x]


def _log_likelihoods(system: System, x: Array, t: Array, inputs: Array, y: Array, params: Values) -> list[Array]:
    """The whole, and -inf for each cell outside its law's support, which wide boxes show more plainly."""
    values, start = system.values(params, inputs), 0
    found = [system.log_likelihood(x, t, values, y)]
    for law in (function(x, t, values) for _, function in system.observations):
        cells, (low, high) = y[start : (start := start + law.size)], law.support
        found += [] if holds(law, Censored) else [jnp.where((cells < low) | (cells > high), -np.inf, 0)]
    return found
