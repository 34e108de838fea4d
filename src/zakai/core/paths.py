"""Draw whole paths through a table, in blocks of paths and chunks of steps of a few fixed sizes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.progress import progress
from zakai.model.cache import compiled
from zakai.model.table import Steps, pad
from zakai.numerics.chunking import CHUNKS, chunk_length
from zakai.numerics.trees import join, take
from zakai.transitions.simulate import PathSimulator

ENTRIES = 2**21
"""A block of paths over a chunk of steps holds about so many numbers at most."""


class Paths(NamedTuple):
    """Each field is paths × rows × its own width."""

    states: Any
    observations: Any


class PathUndefined(Exception):
    """A path had no finite state or observation at a row of the data. `x` is its last finite state, if it had one."""

    def __init__(self, row: int, x: np.ndarray) -> None:
        self.row, self.x = row, x


def draw_paths(simulator: PathSimulator, rows: Steps, count: int, seed: int, settled: Any = None) -> Paths:
    """`settled` is paths × series × states, for `PathSimulator.prior`. A path's draws depend only on its index and `seed`."""
    system, rows = simulator.fk.system, simulator.with_smooth_steps(rows)
    steps, series = len(rows.t), np.cumsum(rows.starts_series) - 1
    block = next((size for size in (1, *CHUNKS[:3]) if size >= count), CHUNKS[3])
    most = min(2 * steps, ENTRIES // (block * (system.dim + len(system.columns))), CHUNKS[2])
    size = chunk_length(most)
    blocks = []
    for first in range(0, count, block):
        paths, x, chunks = first + np.arange(block), np.zeros((block, system.dim)), []
        starts = None if settled is None else settled[np.minimum(paths, count - 1)]
        for start in range(0, steps, size):
            part, index = take(rows, slice(start, start + size)), start + np.arange(size)
            labels = index, series[np.minimum(index, steps - 1)]
            x, found = _advance(simulator, seed, pad(part, size), labels, paths, x, starts)
            states, y, last = (np.asarray(a)[: count - first, : len(part.t)].swapaxes(0, 1) for a in found)
            sound = np.isfinite(states).all(2) & (np.isfinite(y).all(2) | ~part.is_row[:, None])
            if not sound.all():
                step, path = np.argwhere(~sound)[0]
                at = states if np.isfinite(states[step, path]).all() else last
                raise PathUndefined(int(rows.is_row[: start + step].sum()), at[step, path])
            chunks.append(Paths(states[part.is_row], y[part.is_row]))
            if tell := progress.get():
                tell(first // block * steps + start + len(part.t), -(-count // block) * steps)
        blocks.append(jax.tree.map(lambda a: a.swapaxes(0, 1), join(chunks)))
    return join(blocks)


@compiled()
def _advance(
    simulator: PathSimulator, seed: Array, rows: Steps, labels: Any, paths: Array, x: Array, starts: Any
) -> tuple[Array, tuple[Array, ...]]:
    def path(number: Array, x: Array, starts: Array | None) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), number)

        def step(x: Array, inputs: tuple[Steps, tuple[Array, Array]]) -> tuple[Array, tuple[Array, ...]]:
            row, (index, series) = inputs
            keys = jax.random.split(jax.random.fold_in(key, index), 3)
            settled = None if starts is None else starts[series]
            x = lax.cond(row.starts_series, lambda: simulator.prior(row, keys[0], settled), lambda: x)
            x, last = simulator.move(row, x, keys[1])
            after = simulator.after_row(row, x)
            # A jump that is undefined is blamed on its own row.
            y = jnp.where(jnp.isfinite(after).all(), simulator.observe(row, x, keys[2]), jnp.nan)
            return after, (x, y, last)

        return lax.scan(step, x, (rows, labels))

    return jax.vmap(path)(paths, x, starts)
