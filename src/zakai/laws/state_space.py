"""Where the states live, and the moments of weighted points there."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class StateSpace(NamedTuple):
    """Where the states live, as plain numbers, so that compiled code has no part for a bound that is not there."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    period: tuple[float, ...]

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.low) | np.isfinite(self.high)

    @property
    def boundaries(self) -> np.ndarray:
        """The finite limits, the lower ones first."""
        limits = np.append(self.low, self.high)
        return limits[np.isfinite(limits)]

    @property
    def periodic(self) -> np.ndarray:
        return np.isfinite(self.period)

    def clamp(self, x: Any) -> Array:
        """The nearest state in the region, a hair inside it, where formulas such as sqrt(x) have a derivative."""
        if not self.bounded.any():
            return x
        low, high = np.array(self.low), np.array(self.high)
        return jnp.clip(x, np.nextafter(low + 1e-100, np.inf), np.nextafter(high - 1e-100, -np.inf))

    def wrap(self, x: Any, centre: Any = 0.0) -> Array:
        """Bring angles within half a period of `centre`."""
        if not self.periodic.any():
            return x
        period = np.where(self.periodic, self.period, 1.0)
        return x - self.periodic * period * ((x - centre) / period).round()


def moments(x: Array, weights: Array, space: StateSpace) -> tuple[Array, Array]:
    """Mean and sd of each state, from nodes (n, states) and weights that sum to one."""
    origin = lax.stop_gradient(x[jnp.argmax(weights)])
    shift = weights @ (x - origin)
    mean, variance = origin + shift, weights @ (x - origin - shift) ** 2
    if space.periodic.any():
        radius = np.where(space.periodic, space.period, 1.0) / (2 * np.pi)
        angle = jnp.arctan2(weights @ jnp.sin(x / radius), weights @ jnp.cos(x / radius))
        # 1 - R as a sum of squares, which keeps its accuracy for a narrow law.
        spread = jnp.minimum(2 * weights @ jnp.sin((x / radius - angle) / 2) ** 2, 1)
        flat = spread > 1 - 1e-9
        mean = jnp.where(space.periodic, jnp.where(flat, jnp.inf, radius * angle), mean)
        variance = jnp.where(space.periodic, jnp.where(flat, jnp.inf, -2 * radius**2 * jnp.log1p(-spread)), variance)
    return mean, jnp.sqrt(abs(variance))
