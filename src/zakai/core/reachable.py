"""A proof that a row is impossible, by following a box that holds every state which the earlier rows allow.

This is set-membership estimation by interval arithmetic (Jaulin, Kieffer, Didrit and Walter, 2001): the dynamics map
the box to one that holds its image, and each row cuts off the slices in which its likelihood is certainly zero.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.problem import Problem
from zakai.laws import Censored, Law, Stationary
from zakai.laws.named import holds
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.ranges import Formulas, arguments, ranges_of
from zakai.model.table import Steps
from zakai.model.terms import Diffusion, MarkovChain
from zakai.numerics.jaxprs import ZERO, degrees
from zakai.numerics.proofs.intervals import Interval
from zakai.numerics.trees import take

TERMS = Diffusion, MarkovChain
"""The kinds of dynamics whose reach is known here. Any other might take the state anywhere."""

LOOK_BACK = 0, 1, 32
"""The numbers of earlier rows from which a proof is tried."""

MOST_STATES = 8

SLICES, ROUNDS = 128, 4
"""Each side of the box is cut into so many slices, so many times, and loses those that cannot give a row."""


def impossible(problem: Problem, row: int) -> bool:
    """Whether it is proven that no path of the model gives this row after the ones before."""
    fk, rows = problem.fk, problem.table.rows
    if fk.dim > MOST_STATES or any(type(term) not in TERMS for term in fk.terms):
        return False
    first = np.flatnonzero(rows.starts_series[: row + 1])[-1]
    starts = dict.fromkeys(max(row - back, first) for back in LOOK_BACK)
    return any(_excluded(fk, take(rows, slice(start, row + 1))) for start in starts)


def _excluded(fk: FeynmanKac, rows: Steps) -> bool:
    """Whether these rows of one series leave no state, of all that there could be before them."""
    box = everywhere = _everywhere(fk)
    constant = None if fk.discrete_time else _constant_states(fk)
    for k in range(len(rows.t)):
        row = take(rows, k)
        if row.starts_series:
            box = _image(fk, _prior, everywhere, row, at_start=True)
        if fk.discrete_time and (row.dt > 0 or not row.starts_series):
            box = _image(fk, _next, box, row, at_start=True)
        elif row.dt > 0:
            box = box.where(constant, everywhere)
        contracted = _contracted(fk, box.where(~fk.space.periodic, everywhere), row)
        if contracted is None:
            return True
        box = contracted
        if fk.has_after_row and row.applies_after_row:
            box = _image(fk, _after_row, box, row, at_start=False)
    return False


def _contracted(fk: FeynmanKac, box: Interval, row: Steps) -> Interval | None:
    """A smaller box that holds all of its states which could give the row. None if there are none."""
    whole_numbers = fk.law_shapes.discrete == {True} and fk.discrete_time
    unchanged_sides = 0
    for axis in np.tile(np.arange(fk.dim), ROUNDS):
        slices = _slices(box, axis, whole_numbers)
        ruled_out = (_bounds(fk, _log_likelihoods, slices, row, at_start=False).high == -np.inf).any(1)
        possible = ~ruled_out & (slices.low <= slices.high).all(1)
        if not possible.any():
            return None
        box = Interval(slices.low[possible].min(0), slices.high[possible].max(0))
        unchanged_sides = unchanged_sides + 1 if possible[[0, -1]].all() else 0
        if unchanged_sides == fk.dim:
            break
    return box


def _everywhere(fk: FeynmanKac) -> Interval:
    return Interval(np.array(fk.space.low), np.array(fk.space.high))


def _bounds(fk: FeynmanKac, f: Formulas, boxes: Interval, row: Steps, at_start: bool) -> Interval:
    """(boxes, results)."""
    rest = [np.broadcast_to(a, (len(boxes.low), *np.shape(a))) for a in arguments(row, at_start)]
    return ranges_of(fk, f).results(boxes, rest, fk.params)


def _image(fk: FeynmanKac, f: Formulas, box: Interval, row: Steps, at_start: bool) -> Interval:
    """The hull over a box of what f gives: the lower ends of the states, and then their upper ends."""
    found = _bounds(fk, f, Interval(box.low[None], box.high[None]), row, at_start)
    low, high = found.low[0, : fk.dim], found.high[0, fk.dim :]
    return Interval(np.fmax(low, fk.space.low), np.fmin(high, fk.space.high))


def _slices(box: Interval, axis: int, whole_numbers: bool) -> Interval:
    """They widen away from 0 if the side is unbounded. With whole numbers, some may be empty."""
    low, high = box.low[axis], box.high[axis]
    if high - low < 1e6:
        edges = np.linspace(low, high, SLICES + 1)
    else:
        first, last = np.arcsinh([max(low, -1e30), min(high, 1e30)])
        edges = np.sinh(np.linspace(first, last, SLICES + 1)).clip(low, high)
    edges[[0, -1]] = low, high
    ends = (np.ceil(edges[:-1]), np.floor(edges[1:])) if whole_numbers else (edges[:-1], edges[1:])
    own = np.arange(len(box.low)) == axis
    return Interval(np.where(own, ends[0][:, None], box.low), np.where(own, ends[1][:, None], box.high))


def _constant_states(fk: FeynmanKac) -> np.ndarray:
    """The states of an SDE whose drift and noise are literally zero."""

    def coefficients(x: Array, fk: FeynmanKac, step: Steps) -> list[Array]:
        return fk.transition(step).coefficients(x, step.t)

    return np.column_stack(degrees(coefficients, np.zeros(fk.dim), fk, fk.blank_step)).max(1) == ZERO


def _supports(laws: Sequence[Law]) -> list[Array]:
    ends = [(-np.inf, np.inf) if isinstance(law, Stationary) else law.support for law in laws]
    return [jnp.broadcast_to(jnp.ravel(end[k]), law.size) for k in (0, 1) for law, end in zip(laws, ends, strict=True)]


def _prior(fk: FeynmanKac, step: Steps, x: Array) -> list[Array]:
    return _supports(fk.initial(step, x))


def _next(fk: FeynmanKac, step: Steps, x: Array) -> list[Array]:
    return _supports(fk.transition(step).laws(x))


def _after_row(fk: FeynmanKac, step: Steps, x: Array) -> list[Array]:
    return 2 * [fk.after_row(step, x)]


def _log_likelihoods(fk: FeynmanKac, step: Steps, x: Array) -> list[Array]:
    """The whole, and -inf for each cell outside its law's support, which wide boxes show more plainly."""
    found, start = [fk.log_potential(step, x)], 0
    for law in fk.observation_laws(step, x):
        cells = step.y[start : start + law.size]
        start += law.size
        if not holds(law, Censored):
            low, high = law.support
            found.append(jnp.where((cells < low) | (cells > high), -np.inf, 0))
    return found
