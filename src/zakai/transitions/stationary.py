"""The stationary law of one state on a line: p ∝ exp(∫ 2b/a) / a, for drift b and squared diffusion a."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.numerics.quadrature import panels

_REACH = np.geomspace(1e-14, 1e14, 240)
"""Distances of the panels' edges from the mode and from each boundary, wide enough for any units."""

_POINTS = 24
"""In each panel."""


class Equilibrium(Law):
    """As much of a law as a prior needs. The integral is tabulated on panels that grow away from the mode and ends."""

    def __init__(self, coefficients: Callable[[Array], tuple[Array, Array]], low: float, high: float) -> None:
        """`coefficients` gives b and a at one number. If there is no such law, the `landmarks` are NaN."""
        self._coefficients = coefficients
        self._low, self._high = low, high

        def recentre(centre: Array, _: None) -> tuple[Array, None]:
            edges, potential = self._tabulate(centre)
            return edges[jnp.argmax(self._log_masses(edges, potential))], None

        # Far from the mode the integral is too large to resolve the mode: each pass starts closer.
        centre = lax.stop_gradient(lax.scan(recentre, jnp.clip(0.0, low, high), length=5)[0])
        self._edges, self._potential = self._tabulate(centre)
        x, dx = panels(self._edges[:-1], self._edges[1:], _POINTS)
        x = x.ravel()
        log_masses = self._log_density(x) + jnp.log(lax.stop_gradient(dx).ravel())
        self._log_total = jax.nn.logsumexp(log_masses)
        below = jnp.cumsum(jnp.exp(log_masses - self._log_total))
        quantiles = x[jnp.searchsorted(below, jnp.array([0.16, 0.5, 0.84]))]
        exists = ~self._mass_escapes() & jnp.isfinite(self._log_total)
        self._quantiles = lax.stop_gradient(jnp.where(exists, quantiles, jnp.nan))

    def _mass_escapes(self) -> Array:
        """Whether the mass in each decade fails to fall towards either end."""
        ends = self._edges[np.array([0, -1])]
        boundaries = jnp.array([self._low, self._high])
        finite = jnp.isfinite(boundaries)
        inner = jnp.where(finite, boundaries + 10 * (ends - boundaries), ends / 10)
        growth = self._log_density(ends) - self._log_density(inner) + jnp.where(finite, -1, 1) * np.log(10)
        return (growth > -1e-3).any()

    def _integral(self, left: Array, right: Array) -> Array:
        x, dx = panels(left, right, _POINTS)
        drift, variance = jnp.vectorize(self._coefficients)(x)
        usable = (variance > 1e-150) & (abs(drift) < 1e100)
        # Where the formulas overflow, the density is taken to fall steeply away from the centre.
        slope = jnp.where(usable, 2 * drift / jnp.where(usable, variance, 1), -1e100 * jnp.sign(dx))
        return (slope * dx).sum(-1)

    def _tabulate(self, centre: Array) -> tuple[Array, Array]:
        """The panels' edges, and ∫ 2b/a from the centre to each."""
        low, high = lax.stop_gradient((self._low, self._high))
        nearest, furthest = _REACH[0], _REACH[-1]
        edges = jnp.concatenate([centre - _REACH, centre + _REACH, low + _REACH, high - _REACH])
        # These are NaN at an end that is infinite.
        first = jnp.maximum(low + nearest * (1 + abs(low)), -furthest)
        last = jnp.minimum(high - nearest * (1 + abs(high)), furthest)
        first, last = jnp.where(jnp.isnan(first), -furthest, first), jnp.where(jnp.isnan(last), furthest, last)
        edges = jnp.sort(jnp.clip(edges, first, last))
        above = edges[:-1] >= centre
        steps = self._integral(jnp.where(above, edges[:-1], edges[1:]), jnp.where(above, edges[1:], edges[:-1]))
        rising = jnp.cumsum(jnp.where(above, steps, 0))
        falling = lax.cumsum(jnp.where(above, 0, steps), reverse=True)
        return edges, jnp.pad(rising, (1, 0)) + jnp.pad(falling, (0, 1))

    def _log_masses(self, edges: Array, potential: Array) -> Array:
        log_masses = (
            potential - jnp.log(jax.vmap(self._coefficients)(edges)[1]) + jnp.log(jnp.diff(edges, append=edges[-1]))
        )
        return jnp.where(log_masses < jnp.inf, log_masses, -jnp.inf)

    def _log_density(self, x: Array) -> Array:
        panel = jnp.clip(jnp.searchsorted(self._edges, x) - 1, 0, len(self._edges) - 2)
        variance = jnp.vectorize(self._coefficients)(x)[1]
        usable = (variance > 0) & (variance < jnp.inf)
        value = self._potential[panel] + self._integral(self._edges[panel], x) - jnp.log(jnp.where(usable, variance, 1))
        return jnp.where(usable, value, -jnp.inf)

    def logpdf(self, x: Array) -> Array:
        return self._log_density(x) - self._log_total

    @property
    def support(self) -> tuple[float, float]:
        return self._low, self._high

    def landmarks(self) -> tuple[Array, Array]:
        low, median, high = self._quantiles
        return median[None], (high - low)[None] / 2
