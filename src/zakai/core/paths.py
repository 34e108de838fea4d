"""Draw whole paths through a table, in blocks of paths and chunks of steps of a few fixed sizes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.progress import progress
from zakai.model.cache import compiled
from zakai.model.table import Steps, pad
from zakai.numerics.chunking import chunk_length
from zakai.numerics.trees import Numbers, join, take
from zakai.transitions.simulate import PathSimulator

ENTRIES = 2**21
"""A block of paths over a chunk of steps holds about so many numbers at most."""

BLOCKS = (1, 8, 64, 512, 4096)
"""Paths are padded to one of these numbers, so that one more compiles nothing new."""

LONGEST = 512
"""The most steps in a chunk, after each of which the paths are checked and progress is shown."""


class Paths(NamedTuple):
    states: np.ndarray  # (paths, rows, states)
    observations: np.ndarray  # (paths, rows, columns)


class PathUndefined(Exception):
    """A path had no finite state or observation at a row of the data. `x` is its last finite state, if it had one."""

    def __init__(self, row: int, x: np.ndarray) -> None:
        self.row, self.x = row, x


class _Drawn(NamedTuple):
    """What a step draws, or several steps of several paths along leading axes."""

    x: Numbers
    y: Numbers
    last_finite: Numbers  # state on the way


def draw_paths(
    simulator: PathSimulator, steps: Steps, count: int, seed: int, settled: np.ndarray | None = None
) -> Paths:
    """So many paths, at the steps that are rows. A path's draws depend only on its index and `seed`.

    `settled` is (paths, series, states), for `PathSimulator.prior`. Raises `PathUndefined`.
    """
    fk = simulator.fk
    steps = simulator.with_smooth_steps(steps)
    total = len(steps.t)
    series = np.cumsum(steps.starts_series) - 1
    width = next((size for size in BLOCKS if size >= count), BLOCKS[-1])
    length = chunk_length(min(2 * total, ENTRIES // (width * (fk.dim + len(fk.columns))), LONGEST))

    def block(first: int) -> Paths:
        paths = first + np.arange(width)
        starts = None if settled is None else settled[np.minimum(paths, count - 1)]
        x, chunks = np.zeros((width, fk.dim)), []
        for start in range(0, total, length):
            part = take(steps, slice(start, start + length))
            index = start + np.arange(length)
            labels = index, series[np.minimum(index, total - 1)]
            x, padded = _advance(simulator, seed, pad(part, length), labels, paths, x, starts)
            drawn = _Drawn(*(np.asarray(a)[: count - first, : len(part.t)].swapaxes(0, 1) for a in padded))
            _require_finite(drawn, steps.is_row, start)
            chunks.append(Paths(drawn.x[part.is_row], drawn.y[part.is_row]))
            if tell := progress.get():
                tell(first // width * total + start + len(part.t), -(-count // width) * total)
        return jax.tree.map(lambda a: a.swapaxes(0, 1), join(chunks))

    return join([block(first) for first in range(0, count, width)])


def _require_finite(drawn: _Drawn, is_row: np.ndarray, start: int) -> None:
    """For draws (steps, paths, ...) that begin at this step."""
    finite_x = np.isfinite(drawn.x).all(2)
    finite_y = np.isfinite(drawn.y).all(2) | ~is_row[start : start + len(finite_x), None]
    if not (finite_x & finite_y).all():
        step, path = np.argwhere(~(finite_x & finite_y))[0]
        states = drawn.x if finite_x[step, path] else drawn.last_finite
        raise PathUndefined(int(is_row[: start + step].sum()), states[step, path])


@compiled()
def _advance(
    simulator: PathSimulator,
    seed: Array,
    steps: Steps,
    labels: tuple[Array, Array],
    paths: Array,
    x: Array,
    starts: Array | None,
) -> tuple[Array, _Drawn]:
    """Take the numbered paths from x (paths, states) through the steps. `labels` are each step's index and series."""

    def path(number: Array, x: Array, starts: Array | None) -> tuple[Array, _Drawn]:
        key = jax.random.fold_in(jax.random.key(seed), number)

        def advance(x: Array, inputs: tuple[Steps, tuple[Array, Array]]) -> tuple[Array, _Drawn]:
            step, (index, series) = inputs
            keys = jax.random.split(jax.random.fold_in(key, index), 3)
            settled = None if starts is None else starts[series]
            x = lax.cond(step.starts_series, lambda: simulator.prior(step, keys[0], settled), lambda: x)
            x, last_finite = simulator.move(step, x, keys[1])
            after = simulator.after_row(step, x)
            # An `after_row` that is undefined is blamed on its own row.
            y = jnp.where(jnp.isfinite(after).all(), simulator.observe(step, x, keys[2]), jnp.nan)
            return after, _Drawn(x, y, last_finite)

        return lax.scan(advance, x, (steps, labels))

    return jax.vmap(path)(paths, x, starts)
