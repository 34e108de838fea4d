"""Whole paths of the state given all rows. Particles' and Gaussian smoothers' are drawn backwards, others forwards.

Given its state x at one row, a path's law at the next is p(x' | x) g(x') β(x'), where g is that row's likelihood and β
that of the later rows. The Kalman smoother has this law in closed form. On a grid, β is the ratio of the smoothed to
the filtered weights. Candidates come from the model's own sampler, which needs no transition density, and one is picked
in proportion to g β. That is importance resampling, whose bias falls as one over the candidates' effective number.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import logsumexp

from zakai.engine.genealogy import draw_ancestors
from zakai.engine.laws import RunLaws
from zakai.engine.paths import resolved
from zakai.engine.sweep import Run, pad, progress, take
from zakai.errors import InputError
from zakai.methods.gaussian.filter import Gaussian
from zakai.methods.grid.common import Region, likelihood_at
from zakai.methods.grid.nodes import OnNodes
from zakai.methods.kalman import Kalman
from zakai.methods.particles import Particles
from zakai.methods.sampler import Sampler
from zakai.model.cache import compiled
from zakai.model.structure import structure
from zakai.model.system import Values
from zakai.model.table import Rows, Table
from zakai.numerics.scattered import interpolate

ENOUGH, FEWEST = 48, 16
"""Effective candidates that each step of a path aims at, and that the paths' harmonic mean must reach."""

BLOCK, BATCH = 8192, 64
"""Candidates drawn at once, and for one path at least."""

UNSEEN = 40.0
"""Where the grid does not know β, it is taken to be so many nats below its value at the mode."""


def draw_bridges(laws: RunLaws, table: Table, count: int, seed: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Paths × rows × states, from the laws of a smoother; and the rows that `most` candidates a path did not bridge."""
    rng, method, whole = np.random.default_rng(seed), laws.run.method, np.zeros(len(table), bool)
    if isinstance(method, Particles):
        return draw_ancestors(laws, count, rng), whole
    if isinstance(method, Kalman):
        return _exact(laws, count, rng), whole
    if isinstance(method, Gaussian):
        return _backwards(laws, count, rng), whole
    if isinstance(method, OnNodes):
        return _resampled(laws, table, count, rng, most)
    raise InputError(
        "This smoother gives the law at each row but not whole paths. Draw them with the method kalman, grid, "
        "particle, ekf or ukf."
    )


def _backwards(laws: RunLaws, count: int, rng: np.random.Generator) -> np.ndarray:
    """A Gaussian smoother's paths, from the last row to the first, as departures from its means."""
    method: Any = laws.run.method
    found, departure = [], np.zeros((count, method.system.dim))
    for steps, _, _, notes, _ in laws.run.chunks(laws.params, notes=True):
        spreads = np.sqrt(notes.rest.D)[..., None] * notes.rest.T
        if steps.stop == len(laws.run.rows.t):
            spreads[-1] = np.sqrt(notes.P.D[-1])[:, None] * notes.P.T[-1]
        for k, real in reversed(list(enumerate(laws.run.rows.real[steps]))):
            departure = departure @ notes.gain[k].T + rng.standard_normal(departure.shape) @ spreads[k]
            if real:
                found.append(notes.mean[k] + departure)
    region = method.motion.region
    return region.wrap(np.clip(np.stack(found[::-1], 1), region.low, region.high))


def _exact(laws: RunLaws, count: int, rng: np.random.Generator) -> np.ndarray:
    rows, found, x = laws.run.rows, [], np.zeros((count, laws.run.method.system.dim))
    for steps, method, _, notes, _ in laws.run.in_order(laws.params):
        for start in range(steps.start, steps.stop, BATCH):
            part = take(rows, slice(start, min(start + BATCH, steps.stop)))
            held = take(notes, start - steps.start + np.minimum(np.arange(BATCH), len(part.t) - 1))
            noise = rng.standard_normal((BATCH, *x.shape))
            x, states = _bridges(method, held, pad(part, BATCH), x, noise)
            found.append(np.asarray(states)[: len(part.t)][part.real])
    return np.concatenate(found).swapaxes(0, 1)


@compiled()
def _bridges(method: Kalman, notes: Any, rows: Rows, x: Array, noise: Array) -> tuple[Array, Array]:
    bridge = jax.vmap(method.bridge, (None, None, 0, 0))
    return lax.scan(lambda x, step: bridge(step[0], step[1], x, step[2])[::-1], x, (notes, rows, noise))


def _resampled(laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int) -> Any:
    params, grid = laws.params, laws.run.method
    assert isinstance(grid, OnNodes)
    sampler = Sampler(grid.system, structure(grid.system, params), Region.of(grid.system, params))
    route = Run(grid, resolved(sampler, params, table.rows))
    paths, x, broken = np.empty((count, len(table), grid.system.dim)), np.zeros(0), np.zeros(len(table), bool)

    def propose(row: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for step in np.r_[route.steps_of(row)]:
            x, log_likelihood = _move(sampler, params, take(route.rows, step), x, rng.integers(2**62))
        return np.asarray(x), np.asarray(log_likelihood)

    for steps, method, _, notes, filtered in laws.run.in_order(params):
        for row in range(*np.searchsorted(laws.steps, (steps.start, steps.stop))):
            note, before = take((notes, filtered), laws.steps[row] - steps.start)
            if not table.rows.first[row]:
                later = _lookahead(*grid.nodes(before), grid.nodes(note)[1], sampler.region)
                x, effective = _select(partial(propose, row), later, x, rng, most)
                broken[row] = not effective.all() or (1 / effective).mean() > 1 / FEWEST
            if table.rows.first[row] or broken[row]:
                x = np.reshape(method.law(note).sample(count, int(rng.integers(2**31))), (count, -1))
            paths[:, row] = sampler.region.wrap(jnp.asarray(x))
            x = np.asarray(_jump(sampler, params, take(table.rows, row), x))
            if tell := progress.get():
                tell(row + 1, len(table))
    return paths, broken


def _select(propose: Callable, later: Callable, x: np.ndarray, rng: np.random.Generator, most: int) -> Any:
    """One candidate for each path, and their effective number. Paths that have too few share the next block."""
    chosen, drawn = x.copy(), np.zeros(len(x))
    best, total, squares = np.full((3, len(x)), -np.inf)
    effective = np.zeros(len(x))
    while len(pending := np.flatnonzero((effective < ENOUGH) & (drawn < most))[: BLOCK // BATCH]):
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
        effective, drawn[pending] = np.exp(2 * total - np.maximum(squares, -1e300)), drawn[pending] + each
    return chosen, effective


def _lookahead(x: Any, filtered: np.ndarray, smoothed: np.ndarray, region: Region) -> Callable:
    """log β as a function of states (n, states), interpolated in coordinates that whiten the filter's law."""
    x, filtered, smoothed = (a[filtered != 0] for a in (x, filtered, smoothed))
    with np.errstate(divide="ignore"):
        logs = np.log(np.maximum(smoothed / filtered, 0))
    floor, centre = logs[smoothed.argmax()] - UNSEEN, x[smoothed.argmax()]
    offsets = region.wrap(x - centre)
    mean, weights = filtered @ offsets, abs(filtered)
    sd = np.sqrt(weights @ (offsets - mean) ** 2)
    scale = np.where(sd > 1e-14 * abs(centre), sd, np.inf)
    _, spreads, turn = np.linalg.svd((offsets - mean) / scale * np.sqrt(weights)[:, None], full_matrices=False)
    if not (kept := spreads > 1e-7).any():
        return lambda points: np.zeros(len(points))
    axes = turn[kept].T / spreads[kept] / scale[:, None]
    return lambda points: np.maximum(interpolate(offsets @ axes, logs, region.wrap(points - centre) @ axes), floor)


@compiled(static_argnums=0)
def _move(sampler: Sampler, params: Values, row: Rows, x: Array, seed: Array) -> tuple[Array, Array]:
    moved, _ = jax.vmap(partial(sampler.move, params, row))(x, jax.random.split(jax.random.key(seed), len(x)))
    return moved, jax.vmap(likelihood_at(sampler.system, params, row))(moved)


@compiled(static_argnums=0)
def _jump(sampler: Sampler, params: Values, row: Rows, x: Array) -> Array:
    return jax.vmap(partial(sampler.after_row, params, row))(x)
