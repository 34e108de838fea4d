"""Nodes placed around the posterior, once the observation is known."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.autodiff import choice
from zakai.numerics.boxes import Box, covariance, zoom
from zakai.numerics.lattice import indices
from zakai.numerics.quadrature import crossings
from zakai.numerics.trees import Numbers

SHARP = 1 / 6
"""An observation is sharp if it cuts the variance in some direction to this fraction."""

Batch = Callable[[Array], Array]
"""A function of many points (n, dim)."""


class Placement(NamedTuple):
    """A lattice in a box or, if the likelihood has breakpoints, lines of Gauss rules that run between them."""

    shape: tuple[int, ...]
    count: Numbers  # nodes in use along each axis, or between two breakpoints
    log_tail_cutoff: Numbers
    rule: tuple[Numbers, Numbers] | None  # Gauss nodes and weights on [0, 1], padded; None without breakpoints
    likelihood: Callable[[Array], Array]  # its log, at one state
    breakpoints: Callable[[Array], Array]  # see `breakpoints_at`

    def is_sharp(self, x: Array, z: Array, cell: Array, active: Array) -> Array:
        """Whether the likelihood at states x is narrow beside their cells, or a standard normal law in z."""
        log_weights = lax.stop_gradient(jax.vmap(self.likelihood)(x) - (z**2).sum(1) / 2)
        weights = jax.nn.softmax(jnp.where(active & ~jnp.isnan(log_weights), log_weights, -jnp.inf))
        if len(cell) > 1:
            least = jnp.maximum(SHARP, jnp.minimum(self.log_tail_cutoff / np.pi**2, 7) * cell**2)
        else:  # one state can afford enough nodes to resolve its noise, which halving that noise would spoil
            least = 0.3 + 0 * cell
        return ~(choice(jnp.linalg.eigvalsh(covariance(z, weights)[1] - jnp.diag(least))[0]) > 0)

    def nodes(self, box: Box, log_density: Batch, state: Batch) -> tuple[Array, Array]:
        """Nodes within the box that cover the density times the likelihood, and the log of their volumes."""

        def probe(box: Box) -> tuple[Array, Array]:
            u, volume = self._quadrature(box, state)
            x = state(box(u))
            values = jax.vmap(self.likelihood)(x)
            if self.rule is not None:
                # A window between breakpoints may be too narrow to hold a node. Their values point the way to it.
                distance = jnp.nansum(abs(jax.vmap(self.breakpoints)(x)), 1)
                values = jnp.where(values == -jnp.inf, -1e9 * (1 + distance), values)
            density = jnp.where(volume > 0, log_density(box(u)), -jnp.inf)
            # Real mass where the likelihood is undefined must stay in view, so that it is reported.
            hidden = jnp.nanmax(density + values) - 4 + density - jnp.nanmax(density)
            values = jnp.where(jnp.isnan(values), hidden, density + values)
            return lax.stop_gradient((u, values.reshape(self.shape)))

        dim = len(self.shape)
        across = -jnp.eye(dim)
        if self.rule is not None and dim > 1:
            # Turn the lines so that they cross the breakpoints.
            values = jax.vmap(self.breakpoints)(state(box(0.05 * jnp.eye(dim + 1, dim))))
            slopes = jnp.nan_to_num(lax.stop_gradient(values[:-1] - values[-1]))
            across = slopes @ slopes.T
        box = zoom(probe, box, self.log_tail_cutoff, self.count, across)
        u, volume = self._quadrature(box, state)
        log_volume = jnp.where(volume > 0, jnp.log(jnp.where(volume > 0, volume, 1)), -jnp.inf)
        return box(u), log_volume + jnp.linalg.slogdet(box.axes)[1]

    def _quadrature(self, box: Box, state: Batch) -> tuple[Array, Array]:
        """Nodes and weights on [-1, 1]^dim."""
        dim = len(self.shape)
        cell = 2 / (self.count - 1)
        size = self.shape[0] if self.rule is None else len(self.rule[0])
        nodes = indices(size, dim)
        u = jnp.minimum(nodes * cell - 1, 1)
        active = (nodes < self.count).all(1)
        if self.rule is None:
            return u, active * cell**dim
        lines = u[::size, :-1]

        def on_lines(along: Array) -> Array:
            across = jnp.broadcast_to(lines[:, None], (*along.shape, dim - 1))
            return jnp.concatenate([across, along[..., None]], -1).reshape(along.size, dim)

        def signs(along: Array) -> Array:
            return jax.vmap(self.breakpoints)(state(box(on_lines(along)))).reshape(*along.shape, -1)

        roots = crossings(signs, u[:, -1].reshape(-1, size), self.shape[-1] // size - 1)
        cuts = jnp.pad(jnp.sort(roots, 1), ((0, 0), (1, 1)), constant_values=(-1.0, 1.0))[..., None]
        lengths = jnp.diff(cuts, axis=1)
        volume = lengths * self.rule[1] * active[::size, None, None] * cell ** (dim - 1)
        return on_lines((cuts[:, :-1] + lengths * self.rule[0]).reshape(len(lines), -1)), volume.ravel()


def blurred(log_masses: Array, variances: Array) -> Batch:
    """Roughly, the log density of a lattice's masses after more noise: Laplace's method, then linear interpolation."""
    values, variances = lax.stop_gradient((jnp.maximum(log_masses, log_masses.max() - 1e12), variances))
    nodes = np.arange(len(values))
    for variance in variances[::-1]:  # each pass takes the last axis, and puts it first
        values = lax.map(
            lambda i, line=values, spread=2 * variance + 0.1: (line - (nodes - i) ** 2 / spread).max(-1),
            nodes,
            batch_size=4,
        )

    def log_density(u: Array) -> Array:
        inside = ((u > -1) & (u < len(nodes))).all(1)
        return jnp.where(inside, jax.scipy.ndimage.map_coordinates(values, list(u.T), 1, "nearest"), -jnp.inf)

    return log_density
