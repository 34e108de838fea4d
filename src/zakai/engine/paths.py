"""Draw whole paths through a table, in blocks of paths and chunks of steps of a few fixed sizes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.engine.knots import resolve_time
from zakai.engine.plan import Problem
from zakai.engine.sweep import CHUNKS, join, pad, progress, take
from zakai.methods.sampler import Sampler
from zakai.model.cache import compiled
from zakai.model.system import Values
from zakai.model.table import Rows

ENTRIES = 2**21
"""A block of paths over a chunk of steps holds about so many numbers at most."""


class Paths(NamedTuple):
    """Each field is paths × rows × its own width."""

    states: Any
    observations: Any


class Broke(Exception):
    """A path had no finite state or observation at a row of the data. `x` is its last finite state, if it had one."""

    def __init__(self, row: int, x: np.ndarray) -> None:
        self.row, self.x = row, x


def resolved(sampler: Sampler, params: Values, rows: Rows, accuracy: float = 1e-7) -> Rows:
    """The rows, with such steps between them that the sampler meets only coefficients that are smooth in time."""
    system, (low, high, _) = sampler.system, np.array(sampler.region)
    if not (sampler.structure.timed and system.next is None and (sampler.exact or not sampler.substeps)):
        return rows
    # Off the walls, where a coefficient such as rate(t) * x would be zero at every time.
    z = np.random.default_rng(0).normal(size=(min(system.dim + 1, 4), system.dim))
    depth = 1 / (1 / abs(z) + 1 / (high - low))
    points = np.where(low > -np.inf, low + depth, np.where(high < np.inf, high - depth, z))
    return resolve_time(system, params, rows, points, accuracy)


def sampler_for(problem: Problem) -> Sampler:
    options = problem.options
    return Sampler(problem.system, problem.structure, problem.region, options.scheme, options.substeps)


def controlled_steps(problem: Problem, accuracy: float) -> Rows:
    """For a method whose step control could pass over a pulse in time, unless `substeps` have replaced that."""
    rows = problem.table.rows
    return rows if problem.options.substeps else resolved(sampler_for(problem), problem.params, rows, accuracy)


def draw_paths(sampler: Sampler, params: Values, rows: Rows, count: int, seed: int, settled: Any = None) -> Paths:
    """`settled` is paths × series × states, for `Sampler.prior`. A path's draws depend only on its index and `seed`."""
    system, rows = sampler.system, resolved(sampler, params, rows)
    steps, series = len(rows.t), np.cumsum(rows.first) - 1
    block = next((size for size in (1, *CHUNKS[:3]) if size >= count), CHUNKS[3])
    most = min(2 * steps, ENTRIES // (block * (system.dim + len(system.columns))), CHUNKS[2])
    size = max((size for size in CHUNKS if size <= most), default=CHUNKS[0])
    blocks = []
    for first in range(0, count, block):
        paths, x, chunks = first + np.arange(block), np.zeros((block, system.dim)), []
        starts = None if settled is None else settled[np.minimum(paths, count - 1)]
        for start in range(0, steps, size):
            part, index = take(rows, slice(start, start + size)), start + np.arange(size)
            labels = index, series[np.minimum(index, steps - 1)]
            x, found = _advance(sampler, params, seed, pad(part, size), labels, paths, x, starts)
            states, y, last = (np.asarray(a)[: count - first, : len(part.t)].swapaxes(0, 1) for a in found)
            sound = np.isfinite(states).all(2) & (np.isfinite(y).all(2) | ~part.real[:, None])
            if not sound.all():
                step, path = np.argwhere(~sound)[0]
                at = states if np.isfinite(states[step, path]).all() else last
                raise Broke(int(rows.real[: start + step].sum()), at[step, path])
            chunks.append(Paths(states[part.real], y[part.real]))
            if tell := progress.get():
                tell(first // block * steps + start + len(part.t), -(-count // block) * steps)
        blocks.append(jax.tree.map(lambda a: a.swapaxes(0, 1), join(chunks)))
    return join(blocks)


@compiled(static_argnums=0)
def _advance(
    sampler: Sampler, params: Values, seed: Array, rows: Rows, labels: Any, paths: Array, x: Array, starts: Any
) -> tuple[Array, tuple[Array, ...]]:
    def path(number: Array, x: Array, starts: Array | None) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), number)

        def step(x: Array, inputs: tuple[Rows, tuple[Array, Array]]) -> tuple[Array, tuple[Array, ...]]:
            row, (index, series) = inputs
            keys = jax.random.split(jax.random.fold_in(key, index), 3)
            settled = None if starts is None else starts[series]
            x = lax.cond(row.first, lambda: sampler.prior(params, row, keys[0], settled), lambda: x)
            x, last = sampler.move(params, row, x, keys[1])
            after = sampler.after_row(params, row, x)
            # A jump that is undefined is blamed on its own row.
            y = jnp.where(jnp.isfinite(after).all(), sampler.observe(params, row, x, keys[2]), jnp.nan)
            return after, (x, y, last)

        return lax.scan(step, x, (rows, labels))

    return jax.vmap(path)(paths, x, starts)
