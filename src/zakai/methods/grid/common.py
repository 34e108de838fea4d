"""What both grids share: the states' region, the likelihood on nodes, and a law's moments and tails."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law, VonMises
from zakai.laws.wrapped import periods, shortest
from zakai.model.system import System, Values
from zakai.model.table import Rows
from zakai.numerics.jaxprs import switches


class Region(NamedTuple):
    """Where the states live, as plain numbers, so that compiled code has no part for a bound that is not there."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    period: tuple[float, ...]

    @classmethod
    def of(cls, system: System, params: Values) -> "Region":
        return cls(*(tuple(np.asarray(limit, float).tolist()) for limit in system.limits(params)))

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.low) | np.isfinite(self.high)

    @property
    def walls(self) -> np.ndarray:
        """The finite limits, the lower ones first."""
        limits = np.append(self.low, self.high)
        return limits[np.isfinite(limits)]

    @property
    def circles(self) -> np.ndarray:
        return np.isfinite(self.period)

    def clamp(self, x: Any) -> Array:
        """The nearest state in the region, a hair inside it, where formulas such as sqrt(x) have a derivative."""
        if not self.bounded.any():
            return x
        low, high = np.array(self.low), np.array(self.high)
        return jnp.clip(x, np.nextafter(low + 1e-100, np.inf), np.nextafter(high - 1e-100, -np.inf))

    def wrap(self, x: Any, centre: Any = 0.0) -> Array:
        """Bring angles within half a period of `centre`."""
        if not self.circles.any():
            return x
        period = np.where(self.circles, self.period, 1.0)
        return x - self.circles * period * ((x - centre) / period).round()


class Signs(NamedTuple):
    """What a step tells the planner, beside its answer."""

    lost: Any  # mass that left the grid
    escaped: Any  # the part of it that reached infinity
    undefined: Any  # mass where a formula is undefined
    undefined_at: Any  # (states,) the heaviest such place
    surprise: Any  # nats by which the row favours other states over those that the law favoured, and the reverse
    rate: Any = 0.0  # of the drift where the law is, if it limits the steps


def observed(row: Rows) -> Array:
    return ~jnp.isnan(row.y).all()


def extent(law: Law) -> tuple[Array, Array]:
    """Where a law's mass lies: its support, or one turn if its density repeats, as that of an angle does."""
    low, high = law.support
    if not any(isinstance(part, VonMises) for part in jax.tree.leaves(law, lambda part: isinstance(part, VonMises))):
        return low, high
    centre = lax.stop_gradient(jnp.reshape(law.landmarks()[0], (-1, *law.shape))[0])
    return centre - np.pi, centre + np.pi


def likelihood_at(system: System, params: Values, row: Rows) -> Callable[[Array], Array]:
    """The row's log-likelihood as a function of one state."""
    return lambda x: system.log_likelihood(x, row.t, system.values(params, row.inputs), row.y)


def corners_at(system: System, params: Values, row: Rows, spikes: bool) -> Callable[[Array], Array]:
    """A vector function of one state that changes sign wherever the row's likelihood may jump or kink.

    With `spikes`, also on either side of each mixture's narrowest part.
    """
    values = system.values(params, row.inputs)

    def laws(x: Array) -> list[Law]:
        return [law(x, row.t, values) for _, law in system.observations]

    def corners(x: Array) -> Array:
        found, start = [switches(laws)(x)], 0
        for law in laws(x):
            y = row.y[start : (start := start + law.size)]
            found.append(jnp.ravel(law.corners(y)))
            if spikes and np.size(law.landmarks()[1]) > law.size:
                centres, scales = (jnp.reshape(part, (-1, law.size)) for part in law.landmarks())
                residual = jnp.take_along_axis(
                    shortest(y - centres, periods(law).reshape(-1)) / scales, scales.argmin(0)[None], 0
                )[0]
                found += [residual - 8, residual + 8]
        return jnp.concatenate(found)

    return corners


def moments(x: Array, weights: Array, region: Region) -> tuple[Array, Array]:
    """Mean and sd of each state, from nodes (n, states) and weights that sum to one."""
    origin = lax.stop_gradient(x[jnp.argmax(weights)])
    shift = weights @ (x - origin)
    mean, variance = origin + shift, weights @ (x - origin - shift) ** 2
    if region.circles.any():
        radius = np.where(region.circles, region.period, 1.0) / (2 * np.pi)
        angle = jnp.arctan2(weights @ jnp.sin(x / radius), weights @ jnp.cos(x / radius))
        # 1 - R as a sum of squares, which keeps its accuracy for a narrow law.
        spread = jnp.minimum(2 * weights @ jnp.sin((x / radius - angle) / 2) ** 2, 1)
        flat = spread > 1 - 1e-9
        mean = jnp.where(region.circles, jnp.where(flat, jnp.inf, radius * angle), mean)
        variance = jnp.where(region.circles, jnp.where(flat, jnp.inf, -2 * radius**2 * jnp.log1p(-spread)), variance)
    return mean, jnp.sqrt(abs(variance))


def expected_drop(log_values: Array, weights: Array, top: Array) -> Array:
    """How far `log_values` lie below `top`, on average under the positive part of the weights."""
    counted = jnp.where((weights > 0) & jnp.isfinite(log_values), weights, 0)
    return jnp.where(counted > 0, counted * (top - log_values), 0).sum() / counted.sum()
