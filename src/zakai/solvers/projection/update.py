"""Bayes' rule for a density of the family: the product with the likelihood, on nodes that resolve it.

A sharp or distant observation leaves the posterior between the law's own nodes, or beyond them. The window then closes
in on it, or widens, until the product is smooth on its nodes and small at their edge.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.autodiff import where_defined
from zakai.numerics.precision import namespace
from zakai.numerics.trees import Numbers
from zakai.solvers.projection.families import Family
from zakai.solvers.projection.window import Nodes, Quadrature, Window

ZOOM_ROUGHNESS = 0.3
"""A posterior that is rougher than this on its nodes gets nodes of its own."""

LEAST_ZOOM = 1.5
"""But only if their window is so many times narrower: a jump stays rough however close the nodes come."""

EDGE_MASS, WIDENING = 1e-4, 3
"""A posterior with more of its mass on the window's edge lies beyond it, and the window widens by this factor."""

MOST_ZOOMS = 40
"""Enough to go from any width to any other that float64 can tell from it."""


class Density(NamedTuple):
    """One member of a family."""

    window: Window
    theta: Array
    log_mass: Array  # of the family's unnormalised `logs` on the window


def log_density(family: Family, quadrature: Quadrature, density: Density, x: Numbers) -> Numbers:
    """At points (states, n). Beyond its window, a density falls as the Gaussian of its mean and covariance does."""
    window, space = density.window, quadrature.space
    z = window.whiten(quadrature.wrap(x, window.centre))
    near = window.clip(z)
    at = window.centre[:, None] + (window.root[:, :, None] * near).sum(1)
    at = namespace(at).clip(at, np.array(space.low)[:, None], np.array(space.high)[:, None])
    return family.logs(density.theta, at, near) - (z**2 - near**2).sum(0) / 2 - density.log_mass


class _Zoom(NamedTuple):
    count: Numbers
    again: Array
    window: Window
    edge_mass: Array  # that is allowed


@dataclass(frozen=True)
class Update:
    """By one row."""

    family: Family
    quadrature: Quadrature
    log_likelihood: Callable[[Array], Array]  # of one state

    def on(self, density: Density, window: Window) -> tuple[Nodes, Array, Array]:
        """A window's nodes, the product's log masses (n,), and the prior's where the likelihood is undefined."""
        nodes = self.quadrature.nodes(window)
        found = where_defined(lambda x: self.log_likelihood(self.quadrature.space.clamp(x)), nodes.x.T)
        prior = log_density(self.family, self.quadrature, density, nodes.x) + nodes.log_volume
        logs = jnp.where(found < jnp.inf, prior + found, -jnp.inf)
        return nodes, logs, jnp.where(jnp.isnan(found), prior, -jnp.inf)

    def window(self, density: Density, weights: Array) -> Window:
        """One that resolves the posterior of a prior with these weights. Only the prior's own has a derivative."""
        own = density.window
        # The first window's edge may hold some of the family's own mass.
        edge_mass = 1e-6 + 100 * weights @ self.quadrature.nodes(own).on_edge
        start = lax.stop_gradient(_Zoom(0, jnp.array(True), own, jnp.minimum(edge_mass, 1e-2)))
        zoom = partial(self._zoom, lax.stop_gradient(density))
        end = lax.while_loop(lambda now: now.again & (now.count < MOST_ZOOMS), zoom, start)
        return jax.tree.map(partial(jnp.where, end.count > 1), lax.stop_gradient(end.window), own)

    def _zoom(self, density: Density, now: _Zoom) -> _Zoom:
        window = now.window
        nodes, logs, _ = self.on(density, window)
        weights = jax.nn.softmax(jnp.where(logs.max() > -jnp.inf, logs, 0))
        closer, _ = self.quadrature.around(nodes.x, weights, self.quadrature.cell(window))
        wider = window._replace(centre=closer.centre, root=WIDENING * window.root)
        beyond = weights @ nodes.on_edge > now.edge_mass
        new_span, span = (each.root.diagonal() * (each.high - each.low) for each in (closer, window))
        unresolved = (self.quadrature.roughness(weights) > ZOOM_ROUGHNESS) & (LEAST_ZOOM * new_span < span).any()
        again = beyond | unresolved
        onward = jax.tree.map(partial(jnp.where, beyond), wider, closer)
        window = jax.tree.map(partial(jnp.where, again), onward, window)
        return _Zoom(now.count + 1, again, window, jnp.maximum(now.edge_mass, EDGE_MASS))
