"""One step of the sweep as a program with one array in and one out, which is what makes a call cheap."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.projecting import ROUGH
from zakai.engine.sampling import collapsed
from zakai.engine.sweep import scan, take
from zakai.methods.grid.common import likelihood_at
from zakai.methods.grid.fixed import FixedGrid
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.method import Method, Report
from zakai.methods.particles import Particles
from zakai.methods.projection.filter import Projection
from zakai.model.table import Rows

LOGLIK, DOUBT, ALARM, ODD, VARIANCE, NOISE, MOMENTS = range(7)
"""What a step finds. The first four add up over steps. Means and then sds start at MOMENTS."""


class Packing(NamedTuple):
    """How a tree of arrays lies in one vector of floats."""

    tree: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]  # each one's shape and type

    @classmethod
    def of(cls, example: Any) -> "Packing":
        leaves, tree = jax.tree.flatten(example)
        return cls(tree, tuple((np.shape(leaf), np.asarray(leaf).dtype) for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(prod(shape) for shape, _ in self.leaves)

    def unpack(self, vector: Any) -> Any:
        leaves, end = [], 0
        for shape, kind in self.leaves:
            leaves.append(vector[end : (end := end + prod(shape))].reshape(shape).astype(kind))
        return jax.tree.unflatten(self.tree, leaves)


def pack(tree: Any, xp: Any = np) -> Any:
    return xp.concatenate([xp.ravel(xp.asarray(leaf)) for leaf in jax.tree.leaves(tree)], dtype=float)


def pack_steps(rows: Rows) -> np.ndarray:
    """A line for each step."""
    whole = rows._replace(inserted=np.zeros(len(rows.t), bool)) if rows.inserted is None else rows
    return np.column_stack(jax.tree.leaves(whole)).astype(float)


def bare(state: Any) -> Any:
    """Without the mesh's copy of its matrices, which serves only gradients."""
    return state._replace(ledger=None) if "ledger" in state._fields else state


class Shapes(NamedTuple):
    """All that a run's program has built in."""

    method: Any  # the tree of its arrays
    state: Packing
    row: Packing


@lru_cache(maxsize=64)
def program(runs: tuple[Shapes, ...], restarts: bool) -> Callable[..., Array]:
    """From the runs' states and then their steps, and their methods' arrays, to their states and then what they found.

    Whatever is not finite is found as NaN.
    """

    def step(vector: Array, *arrays: Array) -> Array:
        pieces = jnp.split(vector, np.cumsum([run.state.size for run in runs] + [run.row.size for run in runs[:-1]]))
        states, found, rest = [], [], iter(arrays)
        for run, packed, line in zip(runs, pieces, pieces[len(runs) :], strict=False):
            method = jax.tree.unflatten(run.method, [next(rest) for _ in range(run.method.num_leaves)])
            row = run.row.unpack(line)
            state, report, note = advance(method, run.state.unpack(packed), row, restarts)
            states.append(pack(bare(state), jnp))
            found.append(_found(method, row, report, note, checks=not found))
        return jnp.concatenate(states + found)

    return jax.jit(step)


def advance(method: Method, state: Any, row: Rows, restarts: bool = False) -> tuple[Any, Report, Any]:
    """The sweep over one step, from a `bare` state."""
    state = state._replace(ledger=method.matrices) if isinstance(method, FixedGrid) else state
    state, *found = scan(method, state, take(row, None), restarts)
    report, note = take(found, 0)
    return state, report, note


def _found(method: Method, row: Rows, report: Report, note: Any, checks: bool) -> Array:
    loglik, mean, sd, doubt, signs = report
    system, variance, noise = method.system, 0.0, 0.0
    likelihood = likelihood_at(system, method.params or {}, row)
    alarm: Any = 0.0
    # An alarm's sum over a stretch of rows is the depth that it asks for: see `signs.needed_depth`.
    if isinstance(method, FixedGrid | MovingGrid):
        informative = jnp.isfinite(signs.surprise) & (abs(loglik) > 1e-3)
        alarm = jnp.where(informative, signs.surprise - 1 - (system.dim + len(system.columns)) / 2, 0)
    elif isinstance(method, Particles):
        variance, noise, doubt = signs.variance, signs.error, jnp.where(collapsed(signs, method), jnp.nan, doubt)
        some = note.x[:, :: max(method.count // 64, 1)].T
        wider = jnp.concatenate([mean + reach * (some - mean) for reach in (1, 4, 32)])
        best = jnp.nan_to_num(jax.vmap(likelihood)(method.sampler.region.clamp(wider)), nan=-jnp.inf, posinf=0).max()
        alarm = jnp.where(row.real, jnp.fmax(best + signs.misfit, 0) - 1 - (~jnp.isnan(row.y)).sum(), 0)
    elif isinstance(method, Projection):
        alarm = note.account.roughness - ROUGH

    # A cell or an input that no state allows is not finite at the mean either, though a filter may not notice.
    odd = ~jnp.isfinite(likelihood(mean)) if checks else False
    if checks and system.next is not None:
        for law in system.next(mean, row.t - row.gap, system.values(method.params or {}, row.held)):
            odd |= jnp.isnan(law.logpdf(jnp.zeros(law.shape))).any()
    loglik = jnp.where(jnp.isnan(mean + sd).any(), jnp.nan, jnp.where(row.real, loglik, 0))
    found = pack((loglik, doubt, alarm, odd, variance, noise, mean, sd), jnp)
    return jnp.where(jnp.isfinite(found), found, jnp.nan)
