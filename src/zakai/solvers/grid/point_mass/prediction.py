"""The prediction of the point-mass filter: from weighted nodes to a fresh lattice, one step later.

A step carries the nodes along the drift, adds the noise while spreading their masses onto a fresh lattice, and carries
that along the drift for the rest of the step. A linear SDE needs one such step for any gap. The lattice's axes whiten
the law and make the noise diagonal, so the spreading is a product of matrices. Where the coming observation is sharp,
half of the noise is held back and added while the law is read off at nodes placed around the posterior.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law, Mixture, Point
from zakai.model.breakpoints import breakpoints_at
from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.numerics.boxes import Box, covariance, reach, whiten
from zakai.numerics.flow import Flowed
from zakai.numerics.lattice import (
    Range,
    SignedLog,
    SmoothingKernel,
    blocks,
    diffuse,
    gather,
    indices,
    outer_sum,
    spread,
)
from zakai.numerics.trees import Numbers, static
from zakai.solvers.grid.kernel import GridFilter
from zakai.solvers.grid.point_mass.masses import PointMasses
from zakai.solvers.grid.point_mass.placement import SHARP, Placement, blurred
from zakai.solvers.grid.point_mass.splitting import Exact, Splitting


class Spread(NamedTuple):
    """The law on a fresh lattice, whose box maps a node's indices to inner coordinates."""

    box: Box
    masses: SignedLog
    sharp: Array  # the coming observation needs nodes of its own
    owed: Array  # the noise still to be added if so: a variance for each axis, in cells
    gaussian: tuple[Array, Array]  # see `SmoothingKernel`
    left_out: Numbers = 0.0  # the mass of a far mode that the lattice had to leave out


@dataclass(frozen=True, kw_only=True)
class MovingLattice(GridFilter):
    """A lattice's resolution, and the steps that it takes. `PointMassFilter` adds the rest of a kernel."""

    logs: tuple[bool, ...] = static()  # states whose noise is constant in the log of their distance from `min`
    order: int = static()  # of the kernels
    breakpoints: int = static()  # of the likelihood, at which each line of nodes is cut
    narrow_components: bool = static()  # the flanks of a mixture's narrow component count as breakpoints
    size: int = static(default=0)  # nodes along each axis
    span: Range = static(default=Range.DOUBLE)
    count: int = 0  # the nodes in use along each axis, so that nearby resolutions can share compiled code
    log_tail_cutoff: float = 0.0  # the lattice covers masses down to exp(-this)
    stride: float = 0.0  # rate × step, along the drift
    tilted: float = 0.0  # 1 if the far tails matter: see `SmoothingKernel`
    rule: tuple[Numbers, Numbers] | None = None  # see `Placement`

    @property
    def splitting(self) -> Splitting:
        return Splitting(self.fk, self.logs, self.stride)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the lattice. The last axis has a line of nodes for each stretch between breakpoints."""
        return (self.size,) * (self.fk.dim - 1) + (self.size * (self.breakpoints + 1),)

    def placement(self, step: Steps) -> Placement:
        """How to place nodes for this step's likelihood."""
        likelihood = partial(self.fk.log_potential, step)
        breakpoints = breakpoints_at(self.fk, step, self.narrow_components)
        return Placement(self.shape, self.count, self.log_tail_cutoff, self.rule, likelihood, breakpoints)

    def nodes_serve(self, state: PointMasses, step: Steps) -> Array:
        """Whether a further observation at the same time can do without nodes of its own.

        It can if it leaves many of them weight, and they run between its breakpoints, which spreading would blur.
        """
        if not self.breakpoints:
            return jnp.array(False)
        placement = self.placement(step)
        x, weights = lax.stop_gradient((state.x, abs(state.weights)))
        sides = jax.vmap(placement.breakpoints)(x).reshape(-1, self.size, len(placement.breakpoints(x[0]))) > 0
        held = (weights > 0).reshape(-1, self.size, 1)
        divides = ((sides & held).any(1) & (~sides & held).any(1)).any()
        shares = jax.nn.softmax(jax.vmap(placement.likelihood)(x) + jnp.log(weights))
        return ~divides & (shares @ shares < 3 * weights @ weights)

    def moved(self, state: PointMasses, step: Steps, transition: Exact) -> PointMasses:
        """The law at the end of the step, on nodes that suit its observation."""
        dim = self.fk.dim
        nodes = indices(self.size, dim)
        if self.splitting.pointwise:
            state, fresh = self._scatter(state, step)
        else:
            state = state.pruned(self.log_tail_cutoff)
            state = state.carried(self.splitting.before(state.x, step, transition))
            fresh = self._spread(state, step, transition)
        box, masses, sharp, owed, gaussian, left_out = fresh
        masses = masses.where((nodes < self.count).all(1)).tidy()

        def onwards(u: Array) -> Flowed:
            return self.splitting.after(box(u), step)

        def around_posterior() -> tuple[Array, SignedLog, Array]:
            half = (self.count - 1) / 2 * jnp.ones(dim)
            rough = blurred(masses.log.reshape((self.size,) * dim), owed)
            u, log_volume = self.placement(step).nodes(Box(half, jnp.diag(half)), rough, lambda u: onwards(u).x)
            density = gather(masses, u, self._smoothers(owed, jnp.ones(dim), *gaussian), self.size, self.span)
            return u, SignedLog(density.factor, density.log + log_volume).tidy(), masses.log.max() + log_volume.max()

        if self.breakpoints:
            u, placed, peak = around_posterior()
        else:
            u, placed, peak = lax.cond(sharp, around_posterior, lambda: (nodes, masses, masses.log.max()))
        state = PointMasses(u, placed, peak, state.losses._replace(lost=state.losses.lost + left_out)).pruned(
            self.log_tail_cutoff
        )
        return state.carried(onwards(state.x))

    def _spread(self, state: PointMasses, step: Steps, transition: Exact) -> Spread:
        """Add Gaussian noise: exactly if it is constant, and otherwise by solving its diffusion on the lattice."""
        weights = state.weights
        x = self.splitting.inner(state.x, weights)
        noise = self.splitting.noise(x, step, transition)
        constant = noise.ndim == 2
        typical = noise if constant else lax.stop_gradient(jnp.tensordot(abs(weights), noise, 1))
        frame, inverse, variances = whiten(x, weights, typical)
        z = (x - frame.centre) @ inverse.T
        local = variances if constant else jnp.einsum("ai,pij,aj->pa", inverse, noise, inverse)
        low, high = reach(z, state.masses, local, self.log_tail_cutoff, self.count)
        left_out = _left_out(z, weights, low, high) if self.fk.dim == 1 else 0.0
        box, low, cell, sharp = self._lattice(frame, low, high, step)

        points = (z - low) / cell
        variances = variances / cell**2 * constant  # any other noise is left to `diffuse`
        gaussian = -low / cell, self.tilted * cell**2
        smoothers = self._smoothers(variances * jnp.where(sharp, 0.5, 1), self._coarseness(points, weights), *gaussian)
        masses = spread(points, state.masses, smoothers, self.size, self.span)
        if not constant:
            nodes = indices(self.size, len(cell))
            to_cells = inverse / cell[:, None]
            values, top = masses.plain()
            local = jnp.einsum("ai,pij,bj->pab", to_cells, self.splitting.noise(box(nodes), step, transition), to_cells)
            values = diffuse(values, local * (nodes < self.count).all(1)[:, None, None], self.size, self.order)
            masses = SignedLog(values, jnp.full(len(values), top))
        return Spread(box, masses, sharp, variances / 2, gaussian, left_out)

    def _scatter(self, state: PointMasses, step: Steps) -> tuple[PointMasses, Spread]:
        """Take a chain's step by reading each state's own density along its own axis."""
        dim = self.fk.dim
        laws = partial(self.splitting.next_laws, step=step)
        centres, scales = where_defined(lambda x: jnp.stack([_bump(law) for law in laws(x)], 1), state.x).swapaxes(0, 1)
        undefined = jnp.isnan(centres + scales).any(1)
        state = state.carried(Flowed.to(state.x, undefined))
        centres, scales = (jnp.where(undefined[:, None], 0, part) for part in lax.stop_gradient((centres, scales)))
        weights = lax.stop_gradient(state.weights)
        mean, cov = covariance(centres, weights)
        sd = jnp.maximum(jnp.sqrt(abs(jnp.diag(cov) + weights @ scales**2)), 1e-9 * abs(mean) + 1e-100)
        # Twice the variance, since these laws' tails may be longer than a Gaussian's.
        low, high = reach((centres - mean) / sd, state.masses, 2 * (scales / sd) ** 2, self.log_tail_cutoff, self.count)
        low = jnp.maximum(low, (np.array(self.fk.space.low) - mean) / sd)
        high = jnp.minimum(high, (np.array(self.fk.space.high) - mean) / sd)
        inset = (high - low) / (2 * self.count)
        box, _, _, sharp = self._lattice(Box(mean, jnp.diag(sd)), low + inset, high - inset, step)
        nodes = jnp.arange(self.size)

        def shares(x: Array) -> Array:
            axes = zip(laws(x), box.centre, jnp.diag(box.axes), strict=True)
            return jnp.stack([self._shares(law, start, cell, nodes) for law, start, cell in axes])

        factors = jnp.nan_to_num(where_defined(shares, state.x))
        values, top = state.masses.plain()
        values = outer_sum(values, [blocks(factors[:, a], self.size, dim).mT for a in range(dim)])
        masses = SignedLog(values, jnp.full(len(values), top))
        return state, Spread(box, masses, sharp, owed=jnp.zeros(dim), gaussian=(jnp.zeros(dim),) * 2)

    def _shares(self, law: Law, start: Array, cell: Array, nodes: Array) -> Array:
        """What the law of one state gives to each of the places start + cell · nodes."""

        def of_component(part: Law) -> Array:
            """One that could fall between the nodes keeps its mean and width."""
            centre, width = (marks[0] for marks in part.landmarks())
            narrow = SmoothingKernel.of(jnp.minimum(width / cell, 1) ** 2, self.order)((centre - start) / cell - nodes)
            return jnp.where(width < cell, narrow, part.pdf(start + cell * nodes) * cell)

        if isinstance(law, Point):
            return SmoothingKernel.of(jnp.zeros(()), self.order)((law.value - start) / cell - nodes)
        if isinstance(law, Mixture):
            components = zip(law.weights, law.parts, strict=True)
            masses = sum(weight * of_component(part) for weight, part in components) * (nodes < self.count)
            return masses / masses.sum()
        return jax.nn.softmax(law.logpdf(start + cell * nodes), where=nodes < self.count)

    def _lattice(self, frame: Box, low: Array, high: Array, step: Steps) -> tuple[Box, Array, Array, Array]:
        """The lattice between bounds in a whitened frame, its corner and cell there, and whether the row is sharp."""
        cell, nodes = (high - low) / (self.count - 1), indices(self.size, len(low))
        box = frame.around(Box(low, jnp.diag(cell)))
        if self.breakpoints:
            return box, low, cell, jnp.array(True)

        def sharp() -> Array:
            x = self.fk.space.clamp(self.splitting.outer(box(nodes)))
            return self.placement(step).is_sharp(x, low + nodes * cell, cell, (nodes < self.count).all(1))

        return box, low, cell, lax.cond(step.observed, sharp, lambda: False)

    def _smoothers(self, variances: Array, *others: Array) -> list[SmoothingKernel]:
        return [
            SmoothingKernel.of(variance, self.order, *rest) for variance, *rest in zip(variances, *others, strict=True)
        ]

    def _coarseness(self, points: Array, weights: Array) -> Array:
        """The old nodes' squared spacing along each new axis, in new cells. A finer kernel would keep their comb."""
        points, weights = lax.stop_gradient((points.T.reshape(-1, *self.shape), abs(weights)))
        axes = range(1, points.ndim)
        squares = sum(jnp.diff(points, axis=a, append=lax.index_in_dim(points, -1, a)) ** 2 for a in axes)
        return jnp.clip(jnp.minimum(squares, 16).reshape(len(points), -1) @ weights, 1, 1 / SHARP)


def _left_out(z: Array, weights: Array, low: Array, high: Array) -> Array:
    """The mass far outside the bounds, unless it is mere ripples, whose signs alternate."""
    far = lax.stop_gradient(jnp.where(((z < 2 * low) | (z > 2 * high)).any(1), weights, 0))
    return jnp.where(far.sum() > abs(far).sum() / 2, far.sum(), 0)


def _bump(law: Law) -> Array:
    """The centre and width of all of a law's bumps together."""
    if isinstance(law, Point):
        return jnp.stack([law.value, 0 * law.value])
    centres, scales = law.landmarks()
    width = scales.max() + jnp.ptp(centres) / 4 + 0 * law.logpdf(centres[0]).clip(-1, 1)
    return jnp.stack([(centres.min() + centres.max()) / 2, width])
