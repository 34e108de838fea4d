"""A Gaussian filter at several nodes in each gap, and the two functions that hold all of its error.

With q⁻ and q⁺ the laws before and after a row, g its likelihood and c the filter's own evidence,

    R(t, x) = (L*q - dq/dt) / q,    J(x) = log(g q⁻ / (c q⁺)).

Both vanish for an exact filter. Every gap begins with a node of its own, after any `after_row`, so that R has one value
at each node.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.laws import RunLaws
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.laws import Law, Point, Stationary
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.chunking import chunk_for
from zakai.numerics.jaxprs import jumps
from zakai.numerics.trees import Numbers, PyTree, join, take
from zakai.solvers.gaussian.kernel import GaussianFilter
from zakai.solvers.gaussian.linearise import Gaussian, LinearisedTransition
from zakai.solvers.gaussian.moment_ode import LinearisedSDE
from zakai.solvers.gaussian.solver import GaussianSolver, gaussian_filter
from zakai.transitions.time_grid import subdivide

FEWEST_PIECES, MOST_PIECES = 5, 256
"""Of a gap in which the dynamics are not linear. Between them, it has two for each of the filter's own steps."""

CLEAR = 5.0
"""A boundary, or the far side of a period, matters unless it is so many sds away."""

BLOCK = 512
"""Nodes in a call."""


class Node(NamedTuple):
    """The filter at one time, or at several along a first axis."""

    step: Steps
    span: Numbers  # the trapezoid rule's weight in time
    before: Gaussian  # q⁻
    after: Gaussian  # q⁺
    loglik: Numbers  # log c
    transition: LinearisedTransition  # from the node before


@dataclass(frozen=True)
class Trace:
    """A run of a Gaussian filter whose steps are the nodes."""

    run: Run
    params: Values
    picked: np.ndarray  # the node of each row of the table
    hurried: bool  # some gap has fewer pieces than it needs

    @classmethod
    def of(cls, solver: GaussianSolver, problem: Problem, laws: RunLaws) -> "Trace":
        """The filter of `laws`, with step control even if that had none."""
        run = laws.run
        kernel = run.kernel if isinstance(run.kernel, GaussianFilter) else gaussian_filter(solver, problem)
        kernel = replace(kernel, substeps=None, accuracy=np.float64(kernel.accuracy))
        # Chunks of the run's own length, whose program is compiled already.
        size = chunk_for(len(run.rows.t), run.longest)
        pieces = np.ones(len(run.rows.t))
        if not kernel.fk.discrete_time and not kernel.exact:
            steps = [chunk.snapshots.steps for chunk in Run(kernel, run.rows, size).chunks(laws.params, snapshots=True)]
            pieces = np.maximum(2 * np.concatenate(steps), FEWEST_PIECES)
        rows = _opened(subdivide(run.rows, np.minimum(pieces, MOST_PIECES)))
        picked = np.flatnonzero(rows.is_row)[np.searchsorted(run.row_steps, laws.steps)]
        return cls(Run(kernel, rows, size), laws.params, picked, bool(pieces.max() > MOST_PIECES))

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
        return Node(
            rows, span, snapshots.predicted, Gaussian(snapshots.mean, snapshots.P), loglik, snapshots.transition
        )

    @cached_property
    def clear(self) -> np.ndarray:
        """The nodes whose laws keep away from every boundary, and to a small part of every period."""
        space = self.kernel.fk.space
        laws = self.nodes.before, self.nodes.after
        low, high = np.array(space.low), np.array(space.high)
        room = [np.minimum(law.mean - low, high - law.mean).clip(max=space.period) for law in laws]
        return np.all([CLEAR * np.sqrt(law.P.var) <= a for law, a in zip(laws, room, strict=True)], (0, 2))

    @cached_property
    def smooth(self) -> np.ndarray:
        """The nodes at which R is the whole of the dynamics' error."""
        kernel, nodes = self.kernel, self.nodes
        if kernel.fk.discrete_time or kernel.fk.structure.affine_transition:
            return self.clear
        first = take(nodes.step, 0)

        def shifted(x: Array, shift: Array) -> tuple[Array, Array]:
            return kernel.ode(first).local_moments(x + shift, first.t)

        x = nodes.before.mean[0]
        continuous = jax.eval_shape(jumps(shifted), x, x).size == 0
        has_density = (nodes.before.P.D > 0).all(1) | (nodes.step.dt == 0)
        return self.clear & has_density & continuous

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Sums over the nodes that lead to each row."""
        return np.add.reduceat(values[: self.picked[-1] + 1], np.append(0, self.picked[:-1] + 1))

    def each(self, f: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """f(kernel, *one of each argument), by one program whatever their number."""
        count = len(jax.tree.leaves(arguments)[0])
        found = []
        for start in range(0, count, BLOCK):
            block = take(arguments, np.minimum(start + np.arange(BLOCK), count - 1))
            found.append(jax.device_get(_each(self.kernel, f, block, min(BLOCK, count - start))))
        return take(join(found), slice(count))


@compiled(static_argnums=1)
def _each(kernel: GaussianFilter, f: Callable[..., PyTree], arguments: PyTree, count: Array) -> PyTree:
    def one(k: Array, found: PyTree) -> PyTree:
        return jax.tree.map(lambda a, b: a.at[k].set(b), found, call(take(arguments, k)))

    call = jax.jit(lambda arguments: f(kernel, *arguments))
    blank = jax.tree.map(lambda a: jnp.zeros((BLOCK, *a.shape), a.dtype), call.eval_shape(take(arguments, 0)))
    return lax.fori_loop(0, count, one, blank)


def _opened(rows: Steps) -> Steps:
    """With a step of no length before each series, and after each row."""
    opens = rows.starts_series | np.append(True, rows.is_row[:-1])
    parent = np.repeat(np.arange(len(opens)), 1 + opens)
    new = (np.diff(parent, prepend=-1) > 0) & opens[parent]
    rows = take(rows, parent)
    return rows._replace(
        t=np.where(new, rows.start, rows.t),
        dt=np.where(new, 0, rows.dt),
        starts_series=rows.starts_series & new,
        is_row=rows.is_row & ~new,
        y=np.where(new[:, None], np.nan, rows.y),
    )


def linearised(kernel: GaussianFilter, node: Node) -> LinearisedSDE:
    """The linear SDE that the filter follows at a node."""
    return kernel.ode(node.step).linearised(node.before, node.step.t)


def residual(kernel: GaussianFilter, node: Node, sde: LinearisedSDE, x: Array) -> Array:
    """R at one state, where `sde` is the node's `linearised`."""
    return kernel.ode(node.step).residual(x, node.before, sde, node.step.t)


def defect(kernel: GaussianFilter, node: Node, x: Array) -> Array:
    """J, and at the start of a series the log of the prior over its Gaussian, as far as that is known."""
    fk, step = kernel.fk, node.step
    total = jnp.zeros(())
    if not fk.structure.gaussian_observations:
        log_g = fk.log_potential(step, fk.space.clamp(x))
        total += jnp.where(step.is_row, log_g + node.before.logpdf(x) - node.after.logpdf(x) - node.loglik, 0)
    if not fk.structure.gaussian_prior and has_prior_density(fk):
        cells = by_law(fk.initial(step, x), x)
        log_prior = sum(law.log_likelihood(own) for law, own in cells if not isinstance(law, Point))
        total += jnp.where(step.starts_series, log_prior - node.before.logpdf(x), 0)
    return total


def by_law(laws: Sequence[Law], x: Array) -> Iterator[tuple[Law, Array]]:
    """Each of the laws that cover a state, with its own part of it."""
    start = 0
    for law in laws:
        yield law, x[start : start + law.size]
        start += law.size


def has_prior_density(fk: FeynmanKac) -> bool:
    """Whether the prior has a known density, apart from any states that it fixes."""
    priors = fk.law_shapes.priors
    return not any(isinstance(law, Stationary) or (law.discrete and not isinstance(law, Point)) for law in priors)
