"""The stationary law of one state on a line: p ∝ exp(∫ 2b/a) / a, for drift b and squared diffusion a."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.numerics.quadrature import panels

_REACH = np.geomspace(1e-14, 1e14, 240)
_POINTS = 24


class Equilibrium(Law):
    """As much of a law as a prior needs. The integral is tabulated on panels that grow away from the mode and ends."""

    def __init__(self, coefficients: Callable[[Array], tuple[Array, Array]], low: float, high: float) -> None:
        self._coefficients, self._low, self._high = coefficients, low, high

        def recentre(centre: Array, _: None) -> tuple[Array, None]:
            edges, potential = self._tabulate(centre)
            return edges[jnp.argmax(self._log_masses(edges, potential))], None

        # Far from the mode the integral is too large to resolve the mode: each pass starts closer.
        centre = lax.stop_gradient(lax.scan(recentre, jnp.clip(0.0, low, high), length=5)[0])
        self._edges, self._potential = self._tabulate(centre)
        x, dx = panels(self._edges[:-1], self._edges[1:], _POINTS)
        x, log_masses = x.ravel(), self._log_density(x.ravel()) + jnp.log(lax.stop_gradient(dx).ravel())
        self._log_total = jax.nn.logsumexp(log_masses)
        below = jnp.cumsum(jnp.exp(log_masses - self._log_total))
        quartiles = x[jnp.searchsorted(below, jnp.array([0.16, 0.5, 0.84]))]
        # There is no such law unless the mass in each decade falls towards both ends.
        ends, walls = self._edges[np.array([0, -1])], jnp.array([low, high])
        inner = jnp.where(jnp.isfinite(walls), walls + 10 * (ends - walls), ends / 10)
        falls = self._log_density(ends) - self._log_density(inner) + jnp.where(jnp.isfinite(walls), -1, 1) * np.log(10)
        self._quartiles = lax.stop_gradient(
            jnp.where((falls > -1e-3).any() | ~jnp.isfinite(self._log_total), jnp.nan, quartiles)
        )

    def _integral(self, left: Array, right: Array) -> Array:
        x, dx = panels(left, right, _POINTS)
        drift, variance = jnp.vectorize(self._coefficients)(x)
        usable = (variance > 1e-150) & (abs(drift) < 1e100)
        # Where the formulas overflow, the density is taken to fall steeply away from the centre.
        slope = jnp.where(usable, 2 * drift / jnp.where(usable, variance, 1), -1e100 * jnp.sign(dx))
        return (slope * dx).sum(-1)

    def _tabulate(self, centre: Array) -> tuple[Array, Array]:
        low, high = lax.stop_gradient((self._low, self._high))
        edges = jnp.concatenate([centre - _REACH, centre + _REACH, low + _REACH, high - _REACH])
        inner = (
            jnp.maximum(low + _REACH[0] * (1 + abs(low)), -_REACH[-1]),
            jnp.minimum(high - _REACH[0] * (1 + abs(high)), _REACH[-1]),
        )
        edges = jnp.sort(
            jnp.clip(edges, *(jnp.where(jnp.isnan(e), s * _REACH[-1], e) for e, s in zip(inner, (-1, 1), strict=True)))
        )
        above = edges[:-1] >= centre
        steps = self._integral(jnp.where(above, edges[:-1], edges[1:]), jnp.where(above, edges[1:], edges[:-1]))
        rising, falling = jnp.cumsum(jnp.where(above, steps, 0)), lax.cumsum(jnp.where(above, 0, steps), reverse=True)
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
        low, median, high = self._quartiles
        return median[None], (high - low)[None] / 2
