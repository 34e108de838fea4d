"""A Gaussian filter at several nodes in each gap, and the two functions that hold all of its error.

With q⁻ and q⁺ the laws before and after a row, g its likelihood and c the filter's own evidence,

    R(t, x) = (L*q - dq/dt) / q,    J(x) = log(g q⁻ / (c q⁺)).

Both vanish for an exact filter. Every gap begins with a node of its own, after any `after_row`, so that R has one value
at each node.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.laws import RunLaws
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.laws import Point, Stationary
from zakai.model.cache import compiled
from zakai.model.table import Steps
from zakai.numerics.chunking import chunk_for
from zakai.numerics.jaxprs import jumps
from zakai.numerics.trees import join, take
from zakai.solvers.gaussian.kernel import GaussianFilter, Link
from zakai.solvers.gaussian.linearise import Normal
from zakai.solvers.gaussian.moment_ode import Linear
from zakai.solvers.gaussian.solver import GaussianSolver, gaussian_filter
from zakai.transitions.time_grid import subdivide

FEWEST, MOST = 5, 256
"""Pieces of a gap in which the dynamics are not linear."""

CLEAR = 5.0
"""A wall, or the far side of a circle, matters unless it is so many sds away."""

BLOCK = 512


class Node(NamedTuple):
    row: Steps
    span: Any  # the trapezoid rule's weight in time
    before: Normal
    after: Normal
    loglik: Any
    link: Link


@dataclass(frozen=True)
class Trace:
    run: Run
    params: Any
    picked: np.ndarray  # the node of each row of the table
    hurried: bool  # some gap has fewer pieces than it needs

    @classmethod
    def of(cls, solver: GaussianSolver, problem: Problem, laws: RunLaws) -> "Trace":
        """The filter of `laws`, with step control even if that had none."""
        run, own = laws.run, laws.run.kernel
        kernel = own if isinstance(own, GaussianFilter) else gaussian_filter(solver, problem)
        kernel = replace(kernel, motion=replace(kernel.motion, substeps=None), accuracy=np.float64(kernel.accuracy))
        # Chunks of the run's own length, whose program is compiled already.
        size = chunk_for(len(run.rows.t), run.longest)
        pieces = np.ones(len(run.rows.t))
        if not kernel.fk.discrete_time and not kernel.exact:
            steps = [chunk.snapshots.steps for chunk in Run(kernel, run.rows, size).chunks(laws.params, snapshots=True)]
            pieces = np.maximum(2 * np.concatenate(steps), FEWEST)
        rows = _opened(subdivide(run.rows, np.minimum(pieces, MOST)))
        picked = np.flatnonzero(rows.is_row)[np.searchsorted(run.row_steps, laws.steps)]
        return cls(Run(kernel, rows, size), laws.params, picked, bool(pieces.max() > MOST))

    @property
    def kernel(self) -> GaussianFilter:
        assert isinstance(self.run.kernel, GaussianFilter)
        return self.run.kernel.prepare(self.params)

    @cached_property
    def nodes(self) -> Node:
        rows = self.run.rows
        snapshots, loglik = join(
            [(chunk.snapshots, chunk.info.loglik) for chunk in self.run.chunks(self.params, snapshots=True)]
        )
        span = (rows.dt + np.append(rows.dt[1:], 0)) / 2
        return Node(rows, span, snapshots.predicted, Normal(snapshots.mean, snapshots.P), loglik, snapshots.link)

    @cached_property
    def clear(self) -> np.ndarray:
        """The nodes whose laws keep away from every wall, and to a small part of every circle."""
        space, laws = self.kernel.motion.space, (self.nodes.before, self.nodes.after)
        low, high = np.array(space.low), np.array(space.high)
        room = [np.minimum(law.mean - low, high - law.mean).clip(max=space.period) for law in laws]
        return np.all([CLEAR * np.sqrt(law.P.var) <= a for law, a in zip(laws, room, strict=True)], (0, 2))

    @cached_property
    def smooth(self) -> np.ndarray:
        """The nodes at which R is the whole of the dynamics' error."""
        kernel, nodes = self.kernel, self.nodes
        if kernel.fk.discrete_time or kernel.motion.structure.affine_transition:
            return self.clear
        values = dict(kernel.system.values(self.params, nodes.row.inputs_during[0]))

        def moved(x: Array, shift: Array) -> Any:
            return kernel.motion.coefficients(x + shift, nodes.row.t[0], values)

        x = nodes.before.mean[0]
        return (
            self.clear
            & ((nodes.before.P.D > 0).all(1) | (nodes.row.dt == 0))
            & (jax.eval_shape(jumps(moved), x, x).size == 0)
        )

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Sums over the nodes that lead to each row."""
        return np.add.reduceat(values[: self.picked[-1] + 1], np.append(0, self.picked[:-1] + 1))

    def each(self, f: Callable[..., Any], *arguments: Any) -> Any:
        """f(method, *one of each argument), by one program whatever their number."""
        count, found = len(jax.tree.leaves(arguments)[0]), []
        for start in range(0, count, BLOCK):
            block = take(arguments, np.minimum(start + np.arange(BLOCK), count - 1))
            found.append(jax.device_get(_each(self.kernel, f, block, min(BLOCK, count - start))))
        return take(join(found), slice(count))


@compiled(static_argnums=1)
def _each(kernel: GaussianFilter, f: Callable[..., Any], arguments: Any, count: Array) -> Any:
    def one(k: Array, found: Any) -> Any:
        return jax.tree.map(lambda a, b: a.at[k].set(b), found, call(take(arguments, k)))

    call = jax.jit(lambda arguments: f(kernel, *arguments))
    blank = jax.tree.map(lambda a: jnp.zeros((BLOCK, *a.shape), a.dtype), call.eval_shape(take(arguments, 0)))
    return lax.fori_loop(0, count, one, blank)


def _opened(rows: Steps) -> Steps:
    """With a step of no length before each series, and after each row."""
    opens = rows.starts_series | np.append(True, rows.is_row[:-1])
    parent = np.repeat(np.arange(len(opens)), 1 + opens)
    new, rows = np.diff(parent, prepend=-1) * opens[parent] > 0, take(rows, parent)
    return rows._replace(
        t=rows.t - rows.dt * new,
        dt=rows.dt * ~new,
        starts_series=rows.starts_series & new,
        is_row=rows.is_row & ~new,
        y=np.where(new[:, None], np.nan, rows.y),
    )


def linear(kernel: GaussianFilter, node: Node) -> Linear:
    return kernel.motion.linear(node.before, node.row.t, kernel.system.values(kernel.params, node.row.inputs_during))


def residual(kernel: GaussianFilter, node: Node, standin: Linear, x: Array) -> Array:
    """R."""
    return kernel.motion.residual(
        x, node.before, standin, node.row.t, kernel.system.values(kernel.params, node.row.inputs_during)
    )


def defect(kernel: GaussianFilter, node: Node, x: Array) -> Array:
    """J, and at the start of a series the log of the prior over its Gaussian, as far as that is known."""
    system, structure, row, total = kernel.system, kernel.motion.structure, node.row, jnp.zeros(())
    if not structure.gaussian_observations:
        log_g = kernel.sensors.log_likelihood(x, row.t, system.values(kernel.params, row.inputs), row.y)
        total += jnp.where(row.is_row, log_g + node.before.logpdf(x) - node.after.logpdf(x) - node.loglik, 0)
    if not structure.gaussian_prior and has_prior_density(kernel):
        laws, start, log_prior = system.prior(x, row.t, system.values(kernel.params, row.inputs_during)), 0, 0.0
        for law in laws:
            own = x[start : (start := start + law.size)]
            log_prior += 0 if isinstance(law, Point) else law.log_likelihood(own)
        total += jnp.where(row.starts_series, log_prior - node.before.logpdf(x), 0)
    return total


def has_prior_density(kernel: GaussianFilter) -> bool:
    system, laws = kernel.system, list[Any]()
    args = np.zeros(system.dim), np.zeros(()), dict(system.values(kernel.params, np.zeros(len(system.inputs))))
    jax.eval_shape(lambda *args: laws.extend(system.prior(*args)), *args)
    return not any(isinstance(law, Stationary) or (law.discrete and not isinstance(law, Point)) for law in laws)
