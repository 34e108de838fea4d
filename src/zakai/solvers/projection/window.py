"""The bounded window on which a family's density lives, in coordinates z that whiten the law, and its quadrature.

Points are arrays (states, n). An axis along which the law has no spread is dead: it has z = 0 and no volume.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws.state_space import StateSpace, moments
from zakai.numerics.matrices import divide, root
from zakai.numerics.precision import namespace
from zakai.numerics.quadrature import gauss

DEPTH = 25.0
"""A window holds the points whose weight is within so many nats of the largest."""

WIDEST = {1: 20.0, 2: 10.0}
"""In sds from the mean, for each number of states."""


def stack(parts: list[Any]) -> Any:
    """Of one or two arrays. A choice between them vectorises with the work before it, as a concatenation does not."""
    first = np.arange(len(parts)).reshape(-1, *[1] * np.ndim(parts[0])) == 0
    return namespace(parts).where(first, parts[0], parts[-1])


class Window(NamedTuple):
    """x = centre + root z, for z from low to high."""

    centre: Any
    root: Any  # lower triangular
    low: Any
    high: Any

    @property
    def alive(self) -> Any:
        return self.root.diagonal() > 0

    def whiten(self, x: Any) -> Any:
        xp, z = namespace(self, x), list[Any]()
        for i, alive in enumerate(self.alive):
            rest = x[i] - self.centre[i] - sum(self.root[i, j] * z[j] for j in range(i))
            z.append(rest * (alive / xp.where(alive, self.root[i, i], 1)))
        return stack(z)

    def clip(self, z: Any) -> Any:
        return namespace(self, z).clip(z, self.low[:, None], self.high[:, None])


class Nodes(NamedTuple):
    x: Any
    z: Any
    log_volume: Any
    rim: Any  # on an edge of the window that is not a wall


@dataclass(frozen=True)
class Rule:
    """Trapezoids along a free axis. Gauss–Legendre along one that may end at a wall, or half a turn from the centre."""

    space: StateSpace
    counts: tuple[int, ...]

    def nodes(self, window: Window) -> Nodes:
        xp, space, z, volume, rim = namespace(window), self.space, list[Any](), 1.0, False
        x = []
        for i, count in enumerate(self.counts):
            alive, shape = window.alive[i], (-1, *[1] * (len(self.counts) - 1 - i))
            middle = window.centre[i] + sum(window.root[i, j] * z[j] for j in range(i))
            low, high, scale = window.low[i], window.high[i], xp.where(alive, window.root[i, i], 1)
            u, du = np.linspace(0, 1, count), np.convolve(np.ones(count - 1), [0.5, 0.5]) / (count - 1)
            if space.bounded[i] or space.periodic[i]:
                u, du = gauss(count)
            turn, circle = space.period[i] / 2, space.periodic[i]
            if circle or np.isfinite(space.low[i]):
                low = xp.maximum(low, ((window.centre[i] - turn if circle else space.low[i]) - middle) / scale)
            if circle or np.isfinite(space.high[i]):
                high = xp.minimum(high, ((window.centre[i] + turn if circle else space.high[i]) - middle) / scale)
            span, index = xp.maximum(high - low, 1e-100), np.arange(count).reshape(shape)
            z.append(alive * (low + span * u.reshape(shape)))
            x.append(xp.clip(middle + scale * z[i], space.low[i], space.high[i]))
            volume = volume * xp.where(alive, span * scale, 1) * du.reshape(shape)
            rim = rim | alive & (
                (index == 0) & (low == window.low[i]) | (index == count - 1) & (high == window.high[i])
            )

        def flat(*parts: Any) -> Any:
            return stack([xp.broadcast_to(part, self.counts).ravel() for part in parts])

        return Nodes(flat(*x), flat(*z), flat(xp.log(volume))[0], flat(rim)[0])

    def roughness(self, weights: Array) -> Array:
        """About 3/4 over the fourth power of the narrowest bump's sd, in cells. At 1, sums are still right to 1e-7."""
        w = lax.stop_gradient(weights).reshape(self.counts)
        return jnp.stack([(jnp.diff(w, 2, axis) ** 2).sum() for axis in range(w.ndim)]).max() / (w**2).sum()

    def cell(self, window: Window) -> Array:
        """The covariance of a law about one cell wide."""
        edges = window.root * (window.high - window.low) / np.array(self.counts)
        return edges @ edges.T / 2

    def wrap(self, x: Any, centre: Any) -> Any:
        return self.space.wrap(x.T, centre).T

    def around(self, x: Array, weights: Array, blur: Any = None) -> tuple[Window, Array]:
        """The window of these weighted points, widened by the covariance `blur`, and the points in its turn.

        It is continuous in both, so that the filter's likelihood is too.
        """
        dim, sharp, blur = len(x), blur is None, np.zeros((2, 2)) if blur is None else blur
        if self.space.periodic.any():
            x = self.wrap(x, jnp.nan_to_num(moments(x.T, weights, self.space)[0], posinf=0))
        # In two passes, so that points which coincide have no spread.
        origin = lax.stop_gradient(x @ weights)
        shift = (x - origin[:, None]) @ weights
        centre, d = origin + shift, x - origin[:, None] - shift[:, None]

        def spread(var: Array, least: Array) -> Array:
            return root(jnp.where(var <= least, 0, var))

        first = spread(d[0] ** 2 @ weights + blur[0, 0], (1e-15 * centre[0]) ** 2)
        factor = first.reshape(1, 1)
        if dim == 2:
            slope = jnp.where(first > 0, divide((d[0] * d[1]) @ weights + blur[0, 1], first**2), 0)
            var = (d[1] - slope * d[0]) ** 2 @ weights + blur[1, 1] - slope * (2 * blur[0, 1] - slope * blur[0, 0])
            second = spread(var, (1e-15 * centre[1]) ** 2 + (1e-9 * slope * first) ** 2)
            factor = jnp.array([[first, 0], [slope * first, second]])
        z = Window(centre, factor, None, None).whiten(x)
        # A fainter point counts as nearer, by a quarter of an sd for each nat at first.
        faint = lax.rsqrt(jnp.sqrt(jnp.clip(weights * (np.exp(DEPTH) / weights.max()), 1e-100, 1))) - 1
        # A few points, such as one step makes of a known start, have a Gaussian's moments but not its tails.
        least = jnp.clip(4 * ((z * z) ** 2 @ weights - 1), 2, 6.5) if sharp else 6
        low, high = jnp.clip((np.array([-1, 1])[:, None, None] * z - faint).max(2), least, WIDEST[dim])
        return Window(centre, factor, -low, high), x
