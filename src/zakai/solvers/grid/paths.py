"""Whole paths of the state given all rows, drawn forwards through a grid smoother's laws.

Given its state x at one row, a path's law at the next is p(x' | x) g(x') β(x'), where g is that row's likelihood and β
that of the later rows. On a grid, β is the ratio of the smoothed to the filtered weights. Candidates are simulated from
the model, which needs no transition density, and one is picked in proportion to g β. That is sampling importance
resampling (Rubin, 1987), whose bias falls as one over the candidates' effective sample size.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from zakai.core.laws import RunLaws
from zakai.core.progress import progress
from zakai.core.run import Run
from zakai.laws.state_space import StateSpace
from zakai.model.cache import compiled
from zakai.model.table import Steps, Table
from zakai.numerics.scattered import interpolate
from zakai.numerics.trees import take
from zakai.solvers.grid.kernel import GridFilter
from zakai.transitions.simulate import PathSimulator

ENOUGH, FEWEST = 48, 16
"""Effective candidates that each step of a path aims at, and that the paths' harmonic mean must reach."""

BLOCK, BATCH = 8192, 64
"""Candidates drawn at once, and for one path at least."""

UNSEEN = 40.0
"""Where the grid does not know β, it is taken to be so many nats below its value at the mode."""


def draw_resampled(
    laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `Solver.draw_paths`. At a row that too few candidates reach, the paths start again from the smoothed law."""
    params, grid = laws.params, laws.run.kernel
    assert isinstance(grid, GridFilter)
    simulator = PathSimulator(grid.fk)
    route = Run(grid, simulator.with_smooth_steps(table.rows))
    paths = np.empty((count, len(table), grid.fk.dim))
    broken = np.zeros(len(table), bool)
    x = np.zeros(0)

    def propose(row: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for step in np.r_[route.steps_of(row)]:
            x, log_likelihood = _move(simulator, take(route.rows, step), x, rng.integers(2**62))
        return np.asarray(x), np.asarray(log_likelihood)

    for steps, kernel, _, snapshots, filtered in laws.run.in_order(params):
        for row in range(*np.searchsorted(laws.steps, (steps.start, steps.stop))):
            snapshot, before = take((snapshots, filtered), laws.steps[row] - steps.start)
            if not table.rows.starts_series[row]:
                later = _lookahead(*grid.nodes(before), grid.nodes(snapshot)[1], simulator.fk.space)
                x, ess = _select(partial(propose, row), later, x, rng, most)
                broken[row] = not ess.all() or (1 / ess).mean() > 1 / FEWEST
            if table.rows.starts_series[row] or broken[row]:
                x = np.reshape(kernel.law(snapshot).sample(count, int(rng.integers(2**31))), (count, -1))
            paths[:, row] = simulator.fk.space.wrap(jnp.asarray(x))
            x = np.asarray(_jump(simulator, take(table.rows, row), x))
            if tell := progress.get():
                tell(row + 1, len(table))
    return paths, broken


def _select(
    propose: Callable, later: Callable, x: np.ndarray, rng: np.random.Generator, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """One candidate for each path, and their effective number. Paths that have too few share the next block."""
    chosen, drawn = x.copy(), np.zeros(len(x))
    best, total, squares = np.full((3, len(x)), -np.inf)
    ess = np.zeros(len(x))
    while (unfinished := (ess < ENOUGH) & (drawn < most)).any():
        pending = np.flatnonzero(unfinished)[: BLOCK // BATCH]
        each = BLOCK // len(pending)
        candidates, log_likelihood = propose(np.resize(np.repeat(x[pending], each, 0), (BLOCK, x.shape[1])))
        sound = np.isfinite(candidates).all(1) & ~np.isnan(log_likelihood)
        logs = np.where(sound, log_likelihood + later(np.where(sound[:, None], candidates, x[0])), -np.inf)
        logs = logs[: each * len(pending)].reshape(-1, each)
        # The largest log weight plus Gumbel noise is a draw in proportion to the weights, however they are batched.
        scores = logs + rng.gumbel(size=logs.shape)
        wins = scores.max(1) > best[pending]
        chosen[pending[wins]] = candidates[each * np.arange(len(pending)) + scores.argmax(1)][wins]
        best[pending] = np.maximum(best[pending], scores.max(1))
        total[pending] = np.logaddexp(total[pending], logsumexp(logs, 1))
        squares[pending] = np.logaddexp(squares[pending], logsumexp(2 * logs, 1))
        ess = np.exp(2 * total - np.maximum(squares, -1e300))
        drawn[pending] += each
    return chosen, ess


def _lookahead(x: np.ndarray, filtered: np.ndarray, smoothed: np.ndarray, space: StateSpace) -> Callable:
    """log β as a function of states (n, states), interpolated in coordinates that whiten the filter's law."""
    x, filtered, smoothed = (a[filtered != 0] for a in (x, filtered, smoothed))
    with np.errstate(divide="ignore"):
        logs = np.log(np.maximum(smoothed / filtered, 0))
    floor, centre = logs[smoothed.argmax()] - UNSEEN, x[smoothed.argmax()]
    offsets = space.wrap(x - centre)
    mean, weights = filtered @ offsets, abs(filtered)
    sd = np.sqrt(weights @ (offsets - mean) ** 2)
    scale = np.where(sd > 1e-14 * abs(centre), sd, np.inf)
    _, spreads, turn = np.linalg.svd((offsets - mean) / scale * np.sqrt(weights)[:, None], full_matrices=False)
    if not (kept := spreads > 1e-7).any():
        return lambda points: np.zeros(len(points))
    axes = turn[kept].T / spreads[kept] / scale[:, None]
    return lambda points: np.maximum(interpolate(offsets @ axes, logs, space.wrap(points - centre) @ axes), floor)


@compiled()
def _move(simulator: PathSimulator, row: Steps, x: Array, seed: Array) -> tuple[Array, Array]:
    moved, _ = jax.vmap(partial(simulator.move, row))(x, jax.random.split(jax.random.key(seed), len(x)))
    return moved, jax.vmap(partial(simulator.fk.log_potential, row))(moved)


@compiled()
def _jump(simulator: PathSimulator, row: Steps, x: Array) -> Array:
    return jax.vmap(partial(simulator.after_row, row))(x)
