"""One to three states on a lattice that follows the law.

The law is a cloud of weighted nodes. A step carries the nodes along the drift, adds the noise while spreading their
masses onto a fresh lattice, and carries that along the drift for the rest of the step. A linear SDE needs one such
step for any gap. The lattice's axes whiten the law and make the noise diagonal, so the spreading is a product of
matrices. Where the coming observation is sharp, half of the noise is held back and added while the law is read off at
nodes placed around the posterior.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates

from zakai.laws import Law
from zakai.methods import affine
from zakai.methods.grid.chart import prior_chart
from zakai.methods.grid.common import (
    Region,
    Signs,
    corners_at,
    expected_drop,
    likelihood_at,
    moments,
    observed,
)
from zakai.methods.grid.law import Joint, line_marginal
from zakai.methods.grid.motion import Motion
from zakai.methods.method import Method, Report, static
from zakai.model.structure import Structure
from zakai.model.table import Rows
from zakai.numerics.boxes import Box, covariance, reach, whiten, zoom
from zakai.numerics.flow import Flowed
from zakai.numerics.guarded import where_defined
from zakai.numerics.lattice import Kernel, Range, Scaled, diffuse, gather, indices, spread
from zakai.numerics.quadrature import crossings, panels

SHARP = 0.3
"""An observation is sharp if it cuts the variance in some direction to this fraction."""


class Losses(NamedTuple):
    """Mass dropped since the last report."""

    lost: Array
    escaped: Array
    undefined: Array
    undefined_at: Array

    def add(self, moved: Flowed, weights: Array) -> "Losses":
        undefined = jnp.where(moved.undefined, weights, 0)
        at = jnp.where(undefined.sum() > self.undefined, moved.x[jnp.argmax(undefined)], self.undefined_at)
        found = self.lost + weights @ moved.stalled, self.escaped + weights @ moved.escaped
        return lax.stop_gradient(Losses(*found, self.undefined + undefined.sum(), at))


class Cloud(NamedTuple):
    """The law. Before its update the nodes may cover only the part of it that the observation will leave."""

    x: Array  # (nodes, states)
    masses: Scaled
    peak: Array  # the log mass that a node would have at the law's mode
    losses: Losses


class Note(NamedTuple):
    report: Report
    x: Array
    weights: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class MovingGrid(Method):
    structure: Structure = static()
    region: Region = static()
    logs: tuple[bool, ...] = static()  # states whose noise is constant in the log of their distance from `min`
    order: int = static()  # of the kernels
    corners: int = static()  # how many of the likelihood's corners each line of nodes is cut at
    spikes: bool = static()  # the flanks of a mixture's narrow part count as corners
    size: int = static(default=0)  # nodes along each axis
    span: Range = static(default=Range.DOUBLE)
    count: int = 0  # the nodes in use along each axis, so that nearby resolutions can share compiled code
    depth: float = 0.0  # the lattice covers masses down to exp(-depth)
    stride: float = 0.0  # rate × step, along the drift

    @property
    def motion(self) -> Motion:
        return Motion(self.system, self.structure, self.region, self.logs, self.params, self.stride)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,) * (self.system.dim - 1) + (self.size * (self.corners + 1),)

    def terms(self, row: Rows) -> tuple[Rows, affine.Transition | None]:
        return row, affine.transition(self.system, self.structure, self.params, row) if self.motion.exact else None

    def init(self, row: Rows) -> Cloud:
        dim = self.system.dim
        chart = jax.vmap(prior_chart(self.system, self.structure, self.region, self.params, row))
        seen = row._replace(y=jnp.where(row.gap == 0, row.y, jnp.nan))
        # Exponential tails fall by `depth` within so many widths.
        whole = Box(jnp.zeros(dim), (self.depth + 10) * jnp.eye(dim))
        u, log_volume = self._place(whole, seen, lambda u: chart(u)[1], lambda u: chart(u)[0])
        x, log_density = chart(u)
        masses = Scaled(jnp.ones(len(x)), log_density + log_volume).where(log_density + log_volume > -jnp.inf)
        peak = chart(jnp.zeros((1, dim)))[1][0] + log_volume.max()
        return Cloud(self._finite(x, masses.log), masses, peak, self._no_losses())

    def predict(self, state: Cloud, terms: tuple[Rows, Any]) -> Cloud:
        row, transition = terms
        moves = affine.chain_moves(row) if self.system.next else row.gap > 0
        if self.motion.noiseless:
            return lax.cond(moves, lambda: self._carried(state, self.motion.whole(state.x, row, transition)), lambda: state)
        # A further reading at the same time may need nodes of its own.
        return lax.cond(moves | (observed(row) & ~row.first), lambda: self._step(state, row, transition), lambda: state)

    def update(self, state: Cloud, terms: tuple[Rows, Any]) -> tuple[Cloud, Note]:
        row, (x, masses, peak, losses) = terms[0], state
        likelihood = likelihood_at(self.system, self.params, row)
        log_likelihood = where_defined(likelihood, x)
        undefined = jnp.isnan(log_likelihood)
        losses = losses.add(Flowed(x, undefined, undefined & False, undefined & False), masses.factor * jnp.exp(masses.log))
        joint = Scaled(masses.factor, masses.log + jnp.where(undefined, -jnp.inf, log_likelihood))
        total, top = joint.sum()
        # After an impossible row the prediction stands, so that only that row shows the trouble.
        possible = total != 0
        joint = jax.tree.map(lambda a, b: jnp.where(possible, a, b), joint, masses)
        values, level = joint.plain()
        weights, posterior = values / values.sum(), Scaled(joint.factor / values.sum(), joint.log - level).tidy()

        mean, sd = moments(x, weights, self.region)
        centre = x[jnp.argmax(weights)]
        around = jax.vmap(likelihood)(self.region.clamp(centre + 4 * (x - centre)))
        best = jnp.nanmax(jnp.maximum(jnp.nan_to_num(around, nan=-jnp.inf, posinf=-jnp.inf), log_likelihood))
        surprise = expected_drop(log_likelihood, weights, best)
        surprise += expected_drop(masses.log, weights, jnp.maximum(peak, masses.log.max()))
        signs = Signs(abs(losses.lost), abs(losses.escaped), abs(losses.undefined), losses.undefined_at, surprise)
        doubt = 1e-13 + signs.lost + signs.undefined + jnp.where(total < 0, jnp.inf, 0)
        report = Report(jnp.log(abs(total)) + top, mean, sd, doubt, signs)
        return Cloud(x, posterior, posterior.log.max(), self._no_losses()), Note(report, x, weights)

    def after_row(self, state: Cloud, terms: tuple[Rows, Any]) -> Cloud:
        row = terms[0]
        values = self.system.values(self.params, row.inputs)
        x = where_defined(lambda x: self.system.after_row(x, row.t, values), state.x)
        undefined = row.real & jnp.isnan(x).any(1)
        x = jnp.where(row.real & ~undefined[:, None], self.region.clamp(x), state.x)
        return self._carried(state, Flowed(x, undefined, undefined & False, undefined & False))

    def report(self, note: Note, terms: Any) -> Report:
        return note.report

    def law(self, note: Note) -> Law:
        x = note.x
        if self.region.circles.any():
            x = self.region.wrap(x[np.argmax(note.weights)], note.report.mean) + x - x[np.argmax(note.weights)]
        if self.system.dim > 1:
            return Joint(x, note.weights, self.shape, self.region)
        return line_marginal(x[:, 0], note.weights)

    def _step(self, state: Cloud, row: Rows, transition: Any) -> Cloud:
        motion, dim, size = self.motion, self.system.dim, self.size
        state = self._carried(state, motion.before(state.x, row, transition))
        weights = state.masses.plain()[0]
        weights, x = weights / weights.sum(), motion.inner(state.x, weights)

        noise = motion.noise(x, row, transition)
        frame, inverse, variances = whiten(x, weights, noise if noise.ndim == 2 else lax.stop_gradient(jnp.tensordot(abs(weights), noise, 1)))
        z = (x - frame.centre) @ inverse.T
        local = variances if noise.ndim == 2 else jnp.einsum("ai,pij,aj->pa", inverse, noise, inverse)
        low, high = reach(z, state.masses, local, self.depth, self.count)
        cell = (high - low) / (self.count - 1)
        lattice, nodes = Box(frame(low[None])[0], frame.axes * cell), indices(size, dim)
        active = (nodes < self.count).all(1)
        variances = variances / cell**2 * (noise.ndim == 2)

        def onwards(u: Array) -> Flowed:
            return motion.after(lattice(u), row)

        sharp = observed(row) & self._sharp(motion.outer(lattice(nodes)), low + nodes * cell, active, row)
        points, share = (z - low) / cell, jnp.where(sharp, 0.5, 1)
        kernels = list(map(Kernel.of, share * variances, [self.order] * dim, self._coarseness(points, weights)))
        masses = spread(points, state.masses, kernels, size, self.span).where(active)
        if noise.ndim == 3:
            to_cells = inverse / cell[:, None]
            local = jnp.einsum("ai,pij,bj->pab", to_cells, motion.noise(lattice(nodes), row, transition), to_cells)
            values, top = masses.plain()
            values = diffuse(values, jnp.where(active[:, None, None], local, 0), size, self.order)
            masses = Scaled(values, jnp.full(len(values), top)).where(active)
        masses = masses.tidy()

        def around_posterior() -> tuple[Array, Scaled, Array]:
            rough = self._blurred(lax.stop_gradient(masses.log), lax.stop_gradient(variances) / 2)
            half = (self.count - 1) / 2 * jnp.ones(dim)
            u, log_volume = self._place(
                Box(half, jnp.diag(half)),
                row,
                lambda u: jnp.where((abs(u - half) <= half + 1).all(1), map_coordinates(rough, list(u.T), 1, "nearest"), -jnp.inf),
                lambda u: onwards(u).x,
            )
            density = gather(masses, u, [Kernel.of(variance / 2, self.order) for variance in variances], size, self.span)
            return u, Scaled(density.factor, density.log + log_volume).tidy(), masses.log.max() + log_volume.max()

        if self.corners:
            u, masses, peak = around_posterior()
        else:
            u, masses, peak = lax.cond(sharp, around_posterior, lambda: (nodes, masses, masses.log.max()))
        return self._carried(Cloud(state.x, masses, peak, state.losses), onwards(u))

    def _carried(self, state: Cloud, moved: Flowed) -> Cloud:
        """The same masses at new places, less those that did not arrive."""
        losses = state.losses.add(moved, state.masses.factor * jnp.exp(state.masses.log))
        masses = state.masses.where(~(moved.undefined | moved.stalled))
        return Cloud(self._finite(moved.x, masses.log), masses, state.peak, losses)

    def _coarseness(self, points: Array, weights: Array) -> Array:
        """The squared spacing of the old nodes along each new axis, in new cells, if they are the coarser.

        A kernel that resolved them would keep their comb.
        """
        points, weights = lax.stop_gradient((points.T.reshape(-1, *self.shape), abs(weights).reshape(self.shape)))
        squares = sum(jnp.diff(points, axis=a + 1, append=lax.index_in_dim(points, -1, a + 1)) ** 2 for a in range(len(points)))
        return jnp.clip(jnp.minimum(squares, 16).reshape(len(points), -1) @ weights.ravel(), 1, 4)

    def _sharp(self, x: Array, z: Array, active: Array, row: Rows) -> Array:
        """Whether the likelihood is narrow beside a standard normal law in z."""
        if self.corners:
            return jnp.array(True)
        log_weights = jax.vmap(likelihood_at(self.system, self.params, row))(self.region.clamp(x)) - (z**2).sum(1) / 2
        weights = jax.nn.softmax(jnp.where(active & ~jnp.isnan(log_weights), lax.stop_gradient(log_weights), -jnp.inf))
        return ~(jnp.linalg.eigvalsh(covariance(z, weights)[1])[0] > SHARP)

    def _blurred(self, log_masses: Array, variances: Array) -> Array:
        """Laplace's approximation to the lattice's log density after more noise."""
        values = jnp.maximum(log_masses, log_masses.max() - 1e12).reshape((self.size,) * self.system.dim)
        distance = jnp.arange(self.size)

        def blur(line: Array, variance: Array) -> Array:
            return lax.map(lambda i: (line - (distance - i) ** 2 / (2 * variance + 0.1)).max(-1), distance, batch_size=8)

        for variance in variances[::-1]:  # each pass takes the last axis, and puts it first
            values = blur(values, variance)
        return values

    def _place(self, box: Box, row: Rows, log_density: Callable[..., Array], state: Callable[..., Array]) -> tuple[Array, Array]:
        """Nodes around the posterior, in the coordinates of `log_density`, and the log of their volumes."""
        likelihood = jax.vmap(likelihood_at(self.system, self.params, row))

        def probe(box: Box) -> tuple[Array, Array]:
            u, volume = self._rule(box, row, state)
            values = jnp.where(volume > 0, log_density(box(u)) + likelihood(state(box(u))), -jnp.inf)
            return lax.stop_gradient((u.reshape(*self.shape, -1), values.reshape(self.shape)))

        box = lax.stop_gradient(zoom(probe, box, self.depth, self.count))
        u, volume = self._rule(box, row, state)
        log_volume = jnp.where(volume > 0, jnp.log(jnp.where(volume > 0, volume, 1)), -jnp.inf)
        return box(u), log_volume + jnp.linalg.slogdet(box.axes)[1]

    def _rule(self, box: Box, row: Rows, state: Callable[..., Array]) -> tuple[Array, Array]:
        """Quadrature on [-1, 1]^dim: a lattice, or lines along the last axis with Gauss rules between corners."""
        dim, cell = self.system.dim, 2 / (self.count - 1)
        nodes = indices(self.size, dim)
        u, volume = nodes * cell - 1, jnp.where((nodes < self.count).all(1), cell**dim, 0)
        if not self.corners:
            return u, volume
        lines, corners = u[:: self.size, :-1], jax.vmap(corners_at(self.system, self.params, row, self.spikes))

        def on_lines(along: Array) -> Array:
            across = jnp.broadcast_to(lines[:, None], (*along.shape, dim - 1))
            return jnp.concatenate([across, along[..., None]], -1).reshape(along.size, dim)

        def signs(along: Array) -> Array:
            return corners(state(box(on_lines(along)))).reshape(*along.shape, -1)

        roots = crossings(signs, u[:, -1].reshape(-1, self.size), self.corners)
        cuts = jnp.pad(jnp.sort(roots, 1), ((0, 0), (1, 1)), constant_values=(-1.0, 1.0))
        along, lengths = panels(cuts[:, :-1], cuts[:, 1:], self.size)
        return on_lines(along.reshape(len(lines), -1)), lengths.ravel() * cell ** (dim - 1)

    def _no_losses(self) -> Losses:
        return Losses(*jnp.zeros(3), jnp.zeros(self.system.dim))

    @staticmethod
    def _finite(x: Array, log_masses: Array) -> Array:
        """Nodes with no mass may have overflowed."""
        return jnp.where(abs(x) < 1e150, x, lax.stop_gradient(x[jnp.argmax(log_masses)]))
