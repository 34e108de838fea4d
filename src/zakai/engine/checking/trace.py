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

from zakai.engine import gaussians
from zakai.engine.knots import subdivide
from zakai.engine.laws import RunLaws
from zakai.engine.plan import Problem
from zakai.engine.sweep import CHUNKS, Run, join, take
from zakai.laws import Point, Stationary
from zakai.methods.gaussian.filter import Gaussian, Link
from zakai.methods.gaussian.motion import Linear
from zakai.methods.gaussian.regression import Normal
from zakai.model.cache import compiled
from zakai.model.table import Rows
from zakai.numerics.jaxprs import jumps

FEWEST, MOST = 5, 256
"""Pieces of a gap in which the dynamics are not linear."""

CLEAR = 5.0
"""A wall, or the far side of a circle, matters unless it is so many sds away."""

BLOCK = 512


class Node(NamedTuple):
    row: Rows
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
    def of(cls, problem: Problem, laws: RunLaws) -> "Trace":
        """The filter of `laws`, with step control even if that had none."""
        run, own = laws.run, laws.run.method
        method = own if isinstance(own, Gaussian) else gaussians.gaussian(problem)
        method = replace(method, motion=replace(method.motion, substeps=None), accuracy=np.float64(method.accuracy))
        # Chunks of the run's own length, whose program is compiled already.
        size = min(max(n for n in CHUNKS if n <= max(64, 2 * len(run.rows.t))), run.longest)
        pieces = np.ones(len(run.rows.t))
        if method.system.next is None and not method.exact:
            steps = [chunk.notes.steps for chunk in Run(method, run.rows, size).chunks(laws.params, notes=True)]
            pieces = np.maximum(2 * np.concatenate(steps), FEWEST)
        rows = _opened(subdivide(run.rows, np.minimum(pieces, MOST)))
        picked = np.flatnonzero(rows.real)[np.searchsorted(run.real, laws.steps)]
        return cls(Run(method, rows, size), laws.params, picked, bool(pieces.max() > MOST))

    @property
    def method(self) -> Gaussian:
        assert isinstance(self.run.method, Gaussian)
        return replace(self.run.method, params=self.params)

    @cached_property
    def nodes(self) -> Node:
        rows = self.run.rows
        notes, loglik = join([(chunk.notes, chunk.report.loglik) for chunk in self.run.chunks(self.params, notes=True)])
        span = (rows.gap + np.append(rows.gap[1:], 0)) / 2
        return Node(rows, span, notes.predicted, Normal(notes.mean, notes.P), loglik, notes.link)

    @cached_property
    def clear(self) -> np.ndarray:
        """The nodes whose laws keep away from every wall, and to a small part of every circle."""
        region, laws = self.method.motion.region, (self.nodes.before, self.nodes.after)
        low, high = np.array(region.low), np.array(region.high)
        room = [np.minimum(law.mean - low, high - law.mean).clip(max=region.period) for law in laws]
        return np.all([CLEAR * np.sqrt(law.P.var) <= a for law, a in zip(laws, room, strict=True)], (0, 2))

    @cached_property
    def smooth(self) -> np.ndarray:
        """The nodes at which R is the whole of the dynamics' error."""
        method, nodes = self.method, self.nodes
        if method.system.next is not None or method.motion.structure.affine_transition:
            return self.clear
        values = dict(method.system.values(self.params, nodes.row.held[0]))

        def moved(x: Array, shift: Array) -> Any:
            return method.motion.coefficients(x + shift, nodes.row.t[0], values)

        x = nodes.before.mean[0]
        return (
            self.clear
            & ((nodes.before.P.D > 0).all(1) | (nodes.row.gap == 0))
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
            found.append(jax.device_get(_each(self.method, f, block, min(BLOCK, count - start))))
        return take(join(found), slice(count))


@compiled(static_argnums=1)
def _each(method: Gaussian, f: Callable[..., Any], arguments: Any, count: Array) -> Any:
    def one(k: Array, found: Any) -> Any:
        return jax.tree.map(lambda a, b: a.at[k].set(b), found, call(take(arguments, k)))

    call = jax.jit(lambda arguments: f(method, *arguments))
    blank = jax.tree.map(lambda a: jnp.zeros((BLOCK, *a.shape), a.dtype), call.eval_shape(take(arguments, 0)))
    return lax.fori_loop(0, count, one, blank)


def _opened(rows: Rows) -> Rows:
    """With a step of no length before each series, and after each row."""
    opens = rows.first | np.append(True, rows.real[:-1])
    parent = np.repeat(np.arange(len(opens)), 1 + opens)
    new, rows = np.diff(parent, prepend=-1) * opens[parent] > 0, take(rows, parent)
    return rows._replace(
        t=rows.t - rows.gap * new,
        gap=rows.gap * ~new,
        first=rows.first & new,
        real=rows.real & ~new,
        y=np.where(new[:, None], np.nan, rows.y),
    )


def linear(method: Gaussian, node: Node) -> Linear:
    return method.motion.linear(node.before, node.row.t, method.system.values(method.params, node.row.held))


def residual(method: Gaussian, node: Node, standin: Linear, x: Array) -> Array:
    """R."""
    return method.motion.residual(
        x, node.before, standin, node.row.t, method.system.values(method.params, node.row.held)
    )


def defect(method: Gaussian, node: Node, x: Array) -> Array:
    """J, and at the start of a series the log of the prior over its Gaussian, as far as that is known."""
    system, structure, row, total = method.system, method.motion.structure, node.row, jnp.zeros(())
    if not structure.gaussian_observations:
        log_g = method.sensors.log_likelihood(x, row.t, system.values(method.params, row.inputs), row.y)
        total += jnp.where(row.real, log_g + node.before.logpdf(x) - node.after.logpdf(x) - node.loglik, 0)
    if not structure.gaussian_prior and has_prior_density(method):
        laws, start, log_prior = system.prior(x, row.t, system.values(method.params, row.held)), 0, 0.0
        for law in laws:
            own = x[start : (start := start + law.size)]
            log_prior += 0 if isinstance(law, Point) else law.log_likelihood(own)
        total += jnp.where(row.first, log_prior - node.before.logpdf(x), 0)
    return total


def has_prior_density(method: Gaussian) -> bool:
    system, laws = method.system, list[Any]()
    args = np.zeros(system.dim), np.zeros(()), dict(system.values(method.params, np.zeros(len(system.inputs))))
    jax.eval_shape(lambda *args: laws.extend(system.prior(*args)), *args)
    return not any(isinstance(law, Stationary) or (law.discrete and not isinstance(law, Point)) for law in laws)
