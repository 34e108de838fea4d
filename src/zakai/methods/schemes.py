"""One random step of dx = b dt + C dW, and how long that step may be.

The scheme is Platen's explicit one of weak order two (Kloeden and Platen, 15.1), which holds whether or not the noises
commute. Walls are dealt with after it:

- Where there is noise at the wall, the state is pushed back by as much as a Brownian bridge across the step overshoots
  it (Lépingle, 1995). That is exact for constant coefficients, and of order one otherwise.
- Where the noise dies at the wall, a state close to it moves as the square-root process that matches it there, by
  Andersen's (2008) two-moment draw. It cannot cross, and it stays if the drift vanishes too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from zakai.methods import affine
from zakai.methods.grid.common import Region
from zakai.numerics.matrices import product

STRIDE = 0.05
"""Rate × step. The weak error is of the order of its square."""

LAYER = 4.0
"""Within so many sds of a step, a wall is close."""


@dataclass(frozen=True)
class Dynamics:
    """The coefficients b(x, t) and C(x, t), which are only ever read within the region."""

    drift: Callable[[Array, Array], Array]
    diffusion: Callable[[Array, Array], Array]
    region: Region
    additive: bool  # C is free of x

    def b(self, x: Array, t: Array) -> Array:
        return self.drift(self.region.clamp(x), t)

    def C(self, x: Array, t: Array) -> Array:
        return self.diffusion(self.region.clamp(x), t)

    def step(self, x: Array, times: Array, h: Array, key: Array, euler: bool, z: Array | None = None) -> Array:
        """The state a time h later. `times` are the step's ends, taken from inside it. `z` is dW / √h, if given."""
        keys, b, C = jax.random.split(key, 3), self.b(x, times[0]), self.C(x, times[0])
        dW = jnp.sqrt(h) * (jax.random.normal(keys[0], C.shape[1:]) if z is None else z)
        y = x + b * h + product(C, dW)
        if not euler:
            y = x + (b + self.b(y, times[1])) * h / 2 + self._noise(x, times, h, b, C, dW, keys[1])
        return self._confine(x, y, times.mean(), h, C, dW, keys[2]) if self.region.bounded.any() else y

    def longest_step(self, x: Array, t: Array, h: Array, at_wall: Array) -> Array:
        """The step that suits how fast the coefficients change, and about `at_wall` close to a wall.

        Changes are read as secants across the reach of a step h, so that jumps show too.
        """
        b, C = self.b(x, t), self.C(x, t)
        reach = 2 * jnp.sqrt((C**2).sum(1) * h) + abs(b) * h + 1e-9 * abs(x)
        probes = x + np.array([1, -1])[:, None, None] * jnp.diag(reach)

        def rate(size: Callable[[Array], Array]) -> Array:
            changes = jax.vmap(jax.vmap(size))(probes)
            return affine.rate(jnp.where(changes < jnp.inf, changes, 0).max(0).T / jnp.where(reach > 0, reach, 1))

        drift = rate(lambda y: abs(self.b(y, t) - b))
        noise = jnp.zeros(()) if self.additive else rate(lambda y: jnp.linalg.norm(self.C(y, t) - C, axis=1)) ** 2
        if not self.region.bounded.any():
            return STRIDE / (drift + noise)
        distance, var = jnp.minimum(x - np.array(self.region.low), np.array(self.region.high) - x), (C**2).sum(1)
        clear = jnp.where(var > 0, (distance / LAYER) ** 2 / var, jnp.inf).min()
        narrow = (np.subtract(self.region.high, self.region.low) / (2 * LAYER)) ** 2 / var
        # Noise such as sqrt(x) changes infinitely fast at its wall, where `_confine` takes over.
        walled = jnp.maximum(jnp.minimum(clear, STRIDE / noise), jnp.minimum(at_wall, self._proportional(x, t, var)))
        return jnp.minimum(jnp.minimum(STRIDE / drift, walled), narrow.min())

    def _proportional(self, x: Array, t: Array, var: Array) -> Array:
        """The step for noise in proportion to the distance from the wall, which never lets the state get close."""
        low, high = np.array(self.region.low), np.array(self.region.high)
        away = jnp.where(self.region.bounded, jnp.where(x - low <= high - x, x - low, x - high), 0)
        # An eighth further out, such a variance grows by 27%, and that of sqrt(x) by 12%.
        steep = (self.C(x + away / 8, t) ** 2).sum(1) > 1.2 * var
        return jnp.where(steep & (abs(away) > 1e-80), STRIDE * away**2 / var, jnp.inf).min()

    def _noise(self, x: Array, times: Array, h: Array, b: Array, C: Array, dW: Array, key: Array) -> Array:
        if self.additive:
            return product(C + self.C(x, times[1]), dW) / 2
        count, root = len(dW), jnp.sqrt(h)
        own = np.eye(count, dtype=bool)[:, None]

        def displaced(sign: int) -> Array:
            """[r, :, j] is noise j's column at the support that noise r displaces."""
            around = jax.vmap(self.C, (0, None))
            ahead = around(x + b * h + sign * root * C.T, times[1])
            return ahead if count == 1 else jnp.where(own, ahead, around(x + sign * root * C.T, times[0]))

        plus, minus = displaced(1), displaced(-1)
        areas = jnp.triu(jax.random.rademacher(key, (count, count), float), 1) if count > 1 else np.zeros((1, 1))
        pairs = jnp.outer(dW, dW) + h * (areas - areas.T - np.eye(count))
        linear = product(C + (plus + minus - 2 * C).sum(0) / 4, dW)
        return linear + ((plus - minus) * pairs[:, None]).sum((0, 2)) / (4 * root)

    def _confine(self, x: Array, y: Array, t: Array, h: Array, C: Array, dW: Array, key: Array) -> Array:
        """Correct a free step from x to y, state by state, for the nearer wall."""
        low, high, bounded = np.array(self.region.low), np.array(self.region.high), self.region.bounded
        lower = x - low <= high - x
        inward, wall = jnp.where(lower, 1, -1), jnp.where(bounded, jnp.where(lower, low, high), x)
        before, after, var = inward * (x - wall), inward * (y - wall), (C**2).sum(1)

        def at(distance: Array) -> tuple[Array, Array]:
            """Each state's inward drift and variance, if it alone were so far from its wall."""
            points = jnp.where(np.eye(len(x), dtype=bool), wall + inward * distance, x)
            b, C = jax.vmap(lambda x: (self.b(x, t), self.C(x, t)))(points)
            return inward * jnp.diag(b), jnp.diag((C**2).sum(2))

        dip = jnp.sqrt((after - before) ** 2 + 2 * var * h * jax.random.exponential(key, x.shape))
        distance = after + jnp.maximum((dip - before - after) / 2, 0)
        if not self.additive:
            push, var_wall = at(0 * x)
            push = jnp.where(push * h > 1e-15 * abs(wall) + 1e-90, push, 0)  # `clamp` reads it a hair inside
            typical = before + push * h / 2
            (drift, var_typical), span = at(typical), jnp.where(typical > 0, typical, 1)
            z = inward * (product(C, dW)) / jnp.sqrt(jnp.where(var > 0, var, 1) * h)
            root = _square_root(before, push, (drift - push) / span, var_typical / span, h, z)
            close = (typical == 0) & (var_wall * h < (1e-7 * abs(wall) + 1e-40) ** 2)
            close |= (var_wall < 1e-6 * var_typical) & (before**2 < LAYER**2 * var_typical * h)
            distance = jnp.where(close, root, distance)
        y = jnp.where(bounded, wall + inward * distance, y)
        return jnp.clip(jnp.where(y > high, 2 * high - y, jnp.where(y < low, 2 * low - y, y)), low, high)


def _square_root(x: Array, push: Array, slope: Array, spread: Array, h: Array, z: Array) -> Array:
    """A draw with the mean and variance of dx = (push + slope x) dt + sqrt(spread x) dW after h, from a normal z."""
    grown = x * jnp.exp(slope * h)
    span = jnp.where(slope == 0, h, jnp.expm1(slope * h) / slope)
    mean = grown + push * span
    psi = spread * span * (grown + push * span / 2) / mean**2
    shift = 2 / psi - 1 + jnp.sqrt(2 / psi * (2 / psi - 1))
    quadratic = (jnp.sqrt(shift) + z) ** 2 / (1 + shift)
    exponential = (psi + 1) / 2 * jnp.maximum(jnp.log(2 / (psi + 1) / ndtr(-z)), 0)
    return jnp.where(psi < jnp.inf, mean * jnp.where(psi > 1.5, exponential, jnp.where(psi > 0, quadratic, 1)), 0)
