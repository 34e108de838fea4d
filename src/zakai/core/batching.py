"""Series side by side, so that one step of the loop serves many of them.

They are sorted by length and go in waves, a batch at a time. All of a batch then start afresh at the same step, so a
restart stays a true branch under `jax.vmap`, and what the series' priors share is computed once for a wave.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from zakai.model.table import Steps
from zakai.numerics.precision import on_cpu
from zakai.numerics.trees import PyTree


class Backend(NamedTuple):
    """What batching is worth on one kind of device."""

    counts: tuple[int, ...]  # of series in a batch, from a short ladder so that programs are reused
    overhead: float  # of a step of the loop, in the work of one series
    least: int  # steps; a shorter run keeps to the program of one series
    room: int  # a chunk may hold so many times the steps that its solver allows


CPU = Backend((32,), 0.5, 4096, 1)
ACCELERATOR = Backend((8, 64, 512, 4096), 1000, 256, 32)

AXES = Steps(*[1] * len(Steps._fields))._replace(starts_series=None)
"""Packed rows are steps × series, but for `starts_series`."""


def backend() -> Backend:
    """That of JAX's default device."""
    return CPU if on_cpu() else ACCELERATOR


def cuts(first: np.ndarray, size: float) -> list[slice]:
    """Stretches of whole series, of about equal length and not much more than `size` steps."""
    starts, steps = np.append(np.flatnonzero(first), len(first)), len(first)
    ends = np.unique(starts[np.searchsorted(starts, np.linspace(0, steps, int(np.ceil(steps / size)) + 1))]).tolist()
    return [slice(*pair) for pair in zip(ends, ends[1:], strict=False)]


def lengths(first: np.ndarray) -> np.ndarray:
    """Of each series."""
    return np.diff(np.flatnonzero(first), append=len(first))


def best_count(first: np.ndarray, blocks: list[slice], most: int) -> int:
    """The size of batch, up to `most`, that should be fastest through these blocks. Idle places cost as others do."""
    device = backend()
    if len(first) < device.least:
        return 1
    falling = [np.sort(lengths(first[block]))[::-1] for block in blocks]
    counts = [count for count in (1, *device.counts) if count <= max(most, 1)]
    return min(counts, key=lambda count: sum(own[::count].sum() for own in falling) * (device.overhead + count))


def pack(rows: Steps, count: int) -> tuple[Steps, np.ndarray]:
    """The steps in batches of `count` series, and each one's place among steps × series. Idle places change nothing."""
    sizes = lengths(rows.starts_series)
    order = np.argsort(-sizes, kind="stable")
    tops = np.append(0, np.cumsum(sizes[order[::count]]))
    wave, column = np.divmod(np.argsort(order), count)
    starts = (tops[wave] - np.flatnonzero(rows.starts_series)) * count + column
    places = np.repeat(starts, sizes) + count * np.arange(len(rows.t))
    source, idle, first = np.zeros(tops[-1] * count, int), np.ones((tops[-1], count), bool), np.zeros(tops[-1], bool)
    source[places], idle.ravel()[places], first[tops[:-1]] = np.arange(len(rows.t)), False, True
    packed = jax.tree.map(lambda a: a.take(source.reshape(idle.shape), 0), rows._replace(starts_series=None))
    # An empty column still needs a prior that is defined, so it keeps the gap of the step that it copies.
    packed.dt[idle & ~first[:, None]], packed.is_row[idle], packed.y[idle] = 0, False, np.nan
    return packed._replace(starts_series=first), places


def across(f: Callable[..., Any], rows: Steps, inputs: PyTree, outputs: PyTree) -> Callable[..., Any]:
    """f(rows, ...) for each series if the rows are packed. `inputs` and `outputs` are its axes in the rest."""
    return f if rows.t.ndim == 1 else jax.vmap(f, (AXES, *inputs), outputs)


def apart(tree: PyTree) -> tuple[list[PyTree], PyTree]:
    """Under `jax.vmap`, the leaves that differ by series and the tree of those that do not, so that none is copied."""
    leaves, shape = jax.tree.flatten(tree)
    varies = [False] * len(leaves)

    @custom_vmap
    def probe(leaves: list[Any]) -> list[Any]:
        return leaves

    @probe.def_vmap
    def _(size: int, batched: list[Any], leaves: list[Any]) -> tuple[Any, Any]:
        (varies[:],) = batched
        return leaves, varies

    probe(leaves)
    pairs = list(zip(leaves, varies, strict=True))
    shared = jax.tree.unflatten(shape, [0 if own else leaf for leaf, own in pairs])
    return [leaf if own else None for leaf, own in pairs], shared


def together(own: list[PyTree], shared: PyTree) -> PyTree:
    """The tree that `apart` took."""
    leaves, shape = jax.tree.flatten(shared)
    return jax.tree.unflatten(shape, [same if leaf is None else leaf for leaf, same in zip(own, leaves, strict=True)])
