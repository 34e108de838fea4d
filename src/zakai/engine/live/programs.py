"""One step of the sweep as a program with one array in and one out, which is what makes a call cheap."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import prod
from operator import add
from struct import Struct
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.engine.projecting import ROUGH
from zakai.engine.sweep import scan, take
from zakai.engine.trials import collapsed
from zakai.methods.grid.common import likelihood_at
from zakai.methods.grid.fixed import FixedGrid
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.method import Method, Report
from zakai.methods.particles import Particles
from zakai.methods.projection.filter import Projection
from zakai.model.cache import cached
from zakai.model.system import System
from zakai.model.table import Rows
from zakai.numerics.precision import on_cpu

LOGLIK, DOUBT, ALARM, ODD, VARIANCE, NOISE, MOMENTS = range(7)
"""What a step finds. The first four add up over steps. Means and then sds start at MOMENTS."""

Found = list[list[float]]
"""Those fields for each run. Of a program's runs, only the first has those from DOUBT to NOISE."""

STRAY = 500
"""Mass at the end of a mesh has been seen to go with errors in the moments of 50 to 350 times as much."""

SMALL = 4096
"""Each argument of a call takes time, so a method's arrays of fewer entries are passed as one."""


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
    return xp.concatenate([xp.zeros(0), *(xp.ravel(xp.asarray(leaf)) for leaf in jax.tree.leaves(tree))], dtype=float)


def pack_steps(rows: Rows) -> np.ndarray:
    """A line for each step."""
    whole = rows._replace(inserted=np.zeros(len(rows.t), bool)) if rows.inserted is None else rows
    return np.column_stack(jax.tree.leaves(whole)).astype(float)


def bare(state: Any) -> Any:
    """Without the mesh's copy of its matrices, which serves only gradients."""
    return state._replace(ledger=None) if "ledger" in state._fields else state


class Shapes(NamedTuple):
    """All that a program has built in."""

    methods: Any  # the tree of their arrays
    small: Packing  # those arrays that are passed as one, and None for the others
    states: Packing
    row: Packing
    restarts: bool


class Program:
    """The step of some runs that take the same steps. Their states are packed into bytes, which are quick to join."""

    def __init__(self, methods: Sequence[Method], states: Sequence[Any], rows: Rows, restarts: bool) -> None:
        arrays, tree = jax.tree.flatten(tuple(methods))
        small = [a if a.size < SMALL and a.dtype in (float, bool) else None for a in map(jnp.asarray, arrays)]
        row = take(rows._replace(inserted=rows.real), 0)
        self.shapes = Shapes(tree, Packing.of(small), Packing.of(tuple(states)), Packing.of(row), restarts)
        self.arguments = [jnp.asarray(pack(small)), *(a for a, b in zip(arrays, small, strict=True) if b is None)]
        self.first = pack(states).tobytes()
        self.line, self.found = Struct(f"{self.shapes.row.size}d"), Struct(f"{MOMENTS + 2 * methods[0].system.dim}d")
        self.step = _compiled(methods[0].system, self.shapes, isinstance(methods[0], FixedGrid) and _handed_over())

    def through(self, states: bytes, lines: Iterable[Any]) -> tuple[bytes, Found]:
        """Take a step for each line. Whatever is not finite is found as NaN."""
        size, total = len(states), None
        for line in lines:
            vector = np.asarray(self.step(np.frombuffer(states + self.line.pack(*line)), *self.arguments)).tobytes()
            states, found = vector[:size], list(map(list, self.found.iter_unpack(vector[size:])))
            if total:
                for now, before in zip(found, total, strict=True):
                    now[:VARIANCE] = map(add, now, before[:VARIANCE])
            total = found
        return states, found


@cached
def _compiled(system: System, shapes: Shapes, inline: bool) -> Callable[..., Array]:
    def step(vector: Array, small: Array, *large: Array) -> Array:
        rest = iter(large)
        arrays = [next(rest) if a is None else a for a in shapes.small.unpack(small)]
        row, states, found = shapes.row.unpack(vector[shapes.states.size :]), [], list[Any]()
        for method, state in zip(jax.tree.unflatten(shapes.methods, arrays), shapes.states.unpack(vector), strict=True):
            state, report, note = advance(method, state, row, shapes.restarts)
            signs = (0.0,) * (MOMENTS - 1) if found else _signs(method, row, report, note)
            loglik = jnp.where(jnp.isnan(report.mean + report.sd).any(), jnp.nan, jnp.where(row.real, report.loglik, 0))
            states.append(bare(state))
            found.append((loglik, *signs, report.mean, report.sd))
        packed = pack(found, jnp)
        if inline:
            packed += lax.cond(row.gap < 0, lambda: jax.pure_callback(abs, row.gap, row.gap), lambda: 0.0)
        return pack((states, jnp.where(jnp.isfinite(packed), packed, jnp.nan)), jnp)

    return jax.jit(step)


def _handed_over() -> bool:
    """Whether JAX would run a mesh's step on another thread, and take longer over that than over the step.

    It does not if the program could call back into Python, so one gets a callback that is never reached. The price is
    that it cannot be kept in the compilation cache.
    """
    return on_cpu() and jax.config.values.get("jax_cpu_enable_async_dispatch", True)


def advance(method: Method, state: Any, row: Rows, restarts: bool = False) -> tuple[Any, Report, Any]:
    """The sweep over one step, from a `bare` state."""
    if isinstance(method, FixedGrid):
        state, method = state._replace(ledger=method.matrices), replace(method, watchful=True)
    state, *found = scan(method, state, take(row, None), restarts)
    report, note = take(found, 0)
    return state, report, note


def _signs(method: Method, row: Rows, report: Report, note: Any) -> tuple[Any, ...]:
    """The fields from DOUBT to NOISE."""
    loglik, mean, _, doubt, signs = report
    system, variance, noise = method.system, 0.0, 0.0
    likelihood = likelihood_at(system, method.params or {}, row)
    alarm: Any = 0.0
    # An alarm's sum over a stretch of rows is the depth that it asks for: see `signs.needed_depth`.
    if isinstance(method, MovingGrid) or isinstance(method, FixedGrid) and not method.structure.gaussian_observations:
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
    if isinstance(method, FixedGrid) and not method.watchful:
        # Its check stands for lost mass. But an outlier magnifies the ripples of both runs, which may then agree.
        doubt, noise = method.rounding, STRAY * abs(note.posterior) @ method.mesh.open

    # A cell or an input that no state allows is not finite at the mean either, though a filter may not notice.
    odd = ~jnp.isfinite(likelihood(mean))
    if system.next is not None:
        for law in system.next(mean, row.t - row.gap, system.values(method.params or {}, row.held)):
            odd |= jnp.isnan(law.logpdf(jnp.zeros(law.shape))).any()
    return doubt, alarm, odd, variance, noise
