"""The bounded window on which a family's density lives, in coordinates z that whiten the law, and its quadrature.

Points are arrays (states, n). An axis along which the law has no spread has z = 0 and no volume.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws.state_space import StateSpace, moments
from zakai.numerics.matrices import divide, root
from zakai.numerics.precision import namespace
from zakai.numerics.quadrature import gauss
from zakai.numerics.trees import Numbers

DEPTH = 25.0
"""A window holds the points whose weight is within so many nats of the largest."""

WIDEST = {1: 20.0, 2: 10.0}
"""In sds from the mean, for each number of states."""


def stack(parts: list[Numbers]) -> Numbers:
    """Of one or two arrays. A choice between them vectorises with the work before it, as a concatenation does not."""
    first = np.arange(len(parts)).reshape(-1, *[1] * np.ndim(parts[0])) == 0
    return namespace(parts).where(first, parts[0], parts[-1])


class Window(NamedTuple):
    """x = centre + root z, for z from low to high."""

    centre: Numbers  # (states,), like `low` and `high`
    root: Numbers  # (states, states), lower triangular
    low: Numbers
    high: Numbers

    @property
    def has_spread(self) -> Numbers:
        return self.root.diagonal() > 0

    def whiten(self, x: Numbers) -> Numbers:
        """From x to z. Unlike `substitute`, it also runs on the host."""
        xp = namespace(self, x)
        z: list[Numbers] = []
        for i, has_spread in enumerate(self.has_spread):
            rest = x[i] - self.centre[i] - sum(self.root[i, j] * z[j] for j in range(i))
            z.append(rest * (has_spread / xp.where(has_spread, self.root[i, i], 1)))
        return stack(z)

    def clip(self, z: Numbers) -> Numbers:
        return namespace(self, z).clip(z, self.low[:, None], self.high[:, None])


class Nodes(NamedTuple):
    x: Numbers  # (states, n)
    z: Numbers
    log_volume: Numbers  # (n,)
    on_edge: Numbers  # on an edge of the window that is not a boundary of the states


@dataclass(frozen=True)
class Quadrature:
    """Trapezoids along a free axis. Gauss–Legendre along one that may end at a boundary, or half a period away."""

    space: StateSpace
    counts: tuple[int, ...]  # nodes along each axis

    def nodes(self, window: Window) -> Nodes:
        """The product rule on the window. Each axis is cut to the state space, given the axes before it."""
        xp, space = namespace(window), self.space
        x: list[Numbers] = []
        z: list[Numbers] = []
        volume: Numbers = 1.0
        on_edge: Numbers = False
        for i, count in enumerate(self.counts):
            has_spread = window.has_spread[i]
            middle = window.centre[i] + sum(window.root[i, j] * z[j] for j in range(i))
            scale = xp.where(has_spread, window.root[i, i], 1)
            low, high = self._limits(window, i, middle, scale)
            span = xp.maximum(high - low, 1e-100)
            shape = (-1, *[1] * (len(self.counts) - 1 - i))
            u, du = gauss(count) if space.bounded[i] or space.periodic[i] else _trapezoids(count)
            z.append(has_spread * (low + span * u.reshape(shape)))
            x.append(xp.clip(middle + scale * z[i], space.low[i], space.high[i]))
            volume = volume * xp.where(has_spread, span * scale, 1) * du.reshape(shape)
            index = np.arange(count).reshape(shape)
            outermost = (index == 0) & (low == window.low[i]) | (index == count - 1) & (high == window.high[i])
            on_edge = on_edge | has_spread & outermost

        def flat(*parts: Numbers) -> Numbers:
            return stack([xp.broadcast_to(part, self.counts).ravel() for part in parts])

        return Nodes(flat(*x), flat(*z), flat(xp.log(volume))[0], flat(on_edge)[0])

    def _limits(self, window: Window, i: int, middle: Numbers, scale: Numbers) -> tuple[Numbers, Numbers]:
        """Of z along axis i, where the state is middle + scale z."""
        xp, space = namespace(window), self.space
        floor, ceiling = space.low[i], space.high[i]
        if space.periodic[i]:
            floor, ceiling = window.centre[i] - space.period[i] / 2, window.centre[i] + space.period[i] / 2
        low, high = window.low[i], window.high[i]
        if space.periodic[i] or np.isfinite(space.low[i]):
            low = xp.maximum(low, (floor - middle) / scale)
        if space.periodic[i] or np.isfinite(space.high[i]):
            high = xp.minimum(high, (ceiling - middle) / scale)
        return low, high

    def roughness(self, weights: Array) -> Array:
        """About 3/4 over the fourth power of the narrowest bump's sd, in cells. At 1, sums are still right to 1e-7."""
        w = lax.stop_gradient(weights).reshape(self.counts)
        return jnp.stack([(jnp.diff(w, 2, axis) ** 2).sum() for axis in range(w.ndim)]).max() / (w**2).sum()

    def cell(self, window: Window) -> Array:
        """The covariance of a law about one cell wide."""
        edges = window.root * (window.high - window.low) / np.array(self.counts)
        return edges @ edges.T / 2

    def wrap(self, x: Numbers, centre: Numbers) -> Numbers:
        return self.space.wrap(x.T, centre).T

    def around(self, x: Array, weights: Array, widening: Numbers = None) -> tuple[Window, Array]:
        """The window of these weighted points, widened by the covariance `widening`, and the points in its period.

        It is continuous in both, so that the filter's likelihood is too.
        """
        dim = len(x)
        widened = widening is not None
        widening = widening if widened else np.zeros((2, 2))
        if self.space.periodic.any():
            x = self.wrap(x, jnp.nan_to_num(moments(x.T, weights, self.space)[0], posinf=0))
        # In two passes, so that points which coincide have no spread.
        origin = lax.stop_gradient(x @ weights)
        shift = (x - origin[:, None]) @ weights
        centre = origin + shift
        d = x - origin[:, None] - shift[:, None]

        def spread(var: Array, least: Array) -> Array:
            return root(jnp.where(var <= least, 0, var))

        # Gram–Schmidt on the points: `factorise` of their covariance would lose an sd below 1e-8 of the other.
        first = spread(d[0] ** 2 @ weights + widening[0, 0], (1e-15 * centre[0]) ** 2)
        factor = first.reshape(1, 1)
        if dim == 2:
            slope = jnp.where(first > 0, divide((d[0] * d[1]) @ weights + widening[0, 1], first**2), 0)
            var = (
                (d[1] - slope * d[0]) ** 2 @ weights
                + widening[1, 1]
                - slope * (2 * widening[0, 1] - slope * widening[0, 0])
            )
            second = spread(var, (1e-15 * centre[1]) ** 2 + (1e-9 * slope * first) ** 2)
            factor = jnp.array([[first, 0], [slope * first, second]])
        z = Window(centre, factor, None, None).whiten(x)
        # A fainter point counts as nearer, by a quarter of an sd for each nat at first.
        faint = lax.rsqrt(jnp.sqrt(jnp.clip(weights * (np.exp(DEPTH) / weights.max()), 1e-100, 1))) - 1
        # A few points, such as one step makes of a known start, have a Gaussian's moments but not its tails.
        least = 6 if widened else jnp.clip(4 * ((z * z) ** 2 @ weights - 1), 2, 6.5)
        low, high = jnp.clip((np.array([-1, 1])[:, None, None] * z - faint).max(2), least, WIDEST[dim])
        return Window(centre, factor, -low, high), x


def _trapezoids(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]."""
    return np.linspace(0, 1, count), np.convolve(np.ones(count - 1), [0.5, 0.5]) / (count - 1)
