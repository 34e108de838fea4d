"""One random step of dx = b dt + C dW, and how long that step may be.

The scheme is Platen's explicit one of weak order two (Kloeden and Platen, 15.1), which holds whether or not the noises
commute. Walls are dealt with after it:

- Where there is noise at the wall, the state is pushed back by as much as a Brownian bridge across the step overshoots
  it (Lépingle, 1995). That is exact for constant coefficients, and of order one otherwise.
- Where the noise dies at the wall, a state close to it moves as the square-root process that matches it there, by
  Andersen's (2008) two-moment draw. It cannot cross, and it stays if the drift vanishes too.

That costs the square of the states, and has no derivative at a wall. `flow` and `shake` cost only their number: they
are the parts of a step that is of order two in means and covariances alone, and of order four where there is no noise.

A step is written for one state and runs under `vmap`, where a sum along a short axis costs more than all the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc

from zakai.laws.state_space import StateSpace
from zakai.numerics import noise
from zakai.numerics.loops import batch_max
from zakai.numerics.precision import namespace
from zakai.numerics.runge_kutta import rk4
from zakai.transitions import affine

STRIDE = 0.05
"""Rate × step. The weak error is of the order of its square."""

LAYER = 4.0
"""Within so many sds of a step, a wall is close."""

FEW = 8
"""Sums of up to so many terms are written out."""


@dataclass(frozen=True)
class Dynamics:
    """The coefficients b(x, t) and C(x, t), only ever read within the region. C may be given as a diagonal."""

    drift: Callable[[Array, Array], Array]
    diffusion: Callable[[Array, Array], Array]
    space: StateSpace
    additive: bool  # C is free of x

    def b(self, x: Array, t: Array) -> Array:
        return self.drift(self.space.clamp(x), t)

    def loading(self, x: Array, t: Array) -> Array:
        """C or its diagonal."""
        return self.diffusion(self.space.clamp(x), t)

    def C(self, x: Array, t: Array) -> Array:
        return _columns(self.loading(x, t)).T

    def step(self, x: Array, times: Array, h: Array, z: Array, key: Array, euler: bool) -> Array:
        """The state a time h later, where z is dW / √h. `times` are the step's ends, taken from inside it."""
        b, C, dW = self.b(x, times[0]), self.loading(x, times[0]), jnp.sqrt(h) * z
        y = x + b * h + diffusion_increment(C, dW)
        if not euler:
            y = x + (b + self.b(y, times[1])) * h / 2 + self._noise(x + b * h, times[1], h, C, dW, noise.fold(key, 0))
        if not self.space.bounded.any():
            return y
        before, after = map(self._clearance, (x, y))
        near = (before <= abs(b) * h) | (jnp.minimum(before, after) <= 2 * LAYER * jnp.sqrt(_variances(C) * h))
        return _rarely(near, lambda: self._confine(x, y, times.mean(), h, C, dW, noise.fold(key, 1)), y)

    def flow(self, x: Array, times: Array, h: Array, euler: bool) -> tuple[Array, Array]:
        """The state a time h later by the drift alone, and h times the last velocity read. `times` are as in `rk4`."""
        if euler:
            change = h * self.b(x, times[0])
            return x + change, change
        return rk4(self.b, x, times, h, looped=True)

    def shake(self, x: Array, t: Array, h: Array, z: Array, key: Array, euler: bool) -> tuple[Array, Array]:
        """The change by the noise alone, with Platen's correction along one random direction.

        Also the variances of the difference and of the sum of C at the two ends of that direction, (2, states).
        """
        C, root = self.loading(x, t), jnp.sqrt(h)
        if euler or self.additive:
            return diffusion_increment(C, root * z), jnp.zeros((2, len(x)))
        signs = noise.signs(key, len(z))
        plus, minus = (self.loading(x + side * root * diffusion_increment(C, signs), t) for side in (1, -1))
        push = diffusion_increment(C / 2 + (plus + minus) / 4, z) + diffusion_increment(
            (plus - minus) / 4, signs * (z**2 - 1)
        )
        return root * push, jnp.stack([_variances(plus - minus), _variances(plus + minus)])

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
        spread = jnp.zeros(()) if self.additive else rate(lambda y: jnp.linalg.norm(self.C(y, t) - C, axis=1)) ** 2
        if not self.space.bounded.any():
            return STRIDE / (drift + spread)
        distance, var = self._clearance(x), (C**2).sum(1)
        clear = jnp.where(var > 0, (distance / LAYER) ** 2 / var, jnp.inf).min()
        narrow = (np.subtract(self.space.high, self.space.low) / (2 * LAYER)) ** 2 / var
        # Noise such as sqrt(x) changes infinitely fast at its wall, where `_confine` takes over.
        walled = jnp.maximum(jnp.minimum(clear, STRIDE / spread), jnp.minimum(at_wall, self._proportional(x, t, var)))
        return jnp.minimum(jnp.minimum(STRIDE / drift, walled), narrow.min())

    def _clearance(self, x: Array) -> Array:
        """Each state's distance from its nearer wall, negative beyond it."""
        low, high = np.array(self.space.low), np.array(self.space.high)
        return jnp.where(self.space.bounded, jnp.minimum(x - low, high - x), jnp.inf)

    def _proportional(self, x: Array, t: Array, var: Array) -> Array:
        """The step for noise in proportion to the distance from the wall, which never lets the state get close."""
        low, high = np.array(self.space.low), np.array(self.space.high)
        away = jnp.where(self.space.bounded, jnp.where(x - low <= high - x, x - low, x - high), 0)
        # With one state alone an eighth further out, such a variance grows by 27%, and that of sqrt(x) by 12%.
        further = jax.vmap(lambda x: _variances(self.loading(x, t)))(x + jnp.diag(away) / 8)
        steep = jnp.diag(further) > 1.2 * var
        return jnp.where(steep & (abs(away) > 1e-80), STRIDE * away**2 / var, jnp.inf).min()

    def _noise(self, ahead: Array, t: Array, h: Array, C: Array, dW: Array, key: Array) -> Array:
        """The noise's part of a step, from C at its start and around where the drift alone ends it."""
        middle, count, root = self.loading(ahead, t), len(dW), jnp.sqrt(h)
        level = (C + middle) / 2
        if self.additive:
            return diffusion_increment(level, dW)
        # Products of random signs stand for Lévy's areas, whose first two moments they have.
        signs, order = noise.signs(key, count), np.arange(count)

        def bend(r: Any, push: Array) -> Array:
            plus, minus = (self.loading(ahead + side * root * push, t) for side in (1, -1))
            pairs = dW[r] * dW + h * (namespace(r).sign(order - r) * signs[r] * signs - (order == r))
            return diffusion_increment(plus + minus - 2 * middle, dW) + diffusion_increment(plus - minus, pairs / root)

        return diffusion_increment(level, dW) + _summed(bend, order, _columns(C)) / 4

    def _confine(self, x: Array, y: Array, t: Array, h: Array, C: Array, dW: Array, key: Array) -> Array:
        """Correct a free step from x to y, state by state, for the nearer wall."""
        low, high, bounded = np.array(self.space.low), np.array(self.space.high), self.space.bounded
        lower = x - low <= high - x
        inward, wall = jnp.where(lower, 1, -1), jnp.where(bounded, jnp.where(lower, low, high), x)
        before, after, var = inward * (x - wall), inward * (y - wall), _variances(C)

        def at(distance: Array) -> list[Array]:
            """Each state's inward drift and variance, if it alone were so far from its wall."""
            own = np.eye(len(x), dtype=bool)[bounded]
            points = jnp.where(own, wall + inward * distance, x)
            found = jax.vmap(lambda x: (inward * self.b(x, t), _variances(self.loading(x, t))))(points)
            return [_total(jnp.where(own, part, 0)) for part in found]

        dip = jnp.sqrt((after - before) ** 2 + 2 * var * h * noise.exponential(key, x.shape))
        distance = after + jnp.maximum((dip - before - after) / 2, 0)
        if not self.additive:
            push, var_wall = at(0 * x)
            push = jnp.where(push * h > 1e-15 * abs(wall) + 1e-90, push, 0)  # `clamp` reads it a hair inside
            typical = before + push * h / 2
            (drift, var_typical), span = at(typical), jnp.where(typical > 0, typical, 1)
            z = inward * diffusion_increment(C, dW) / jnp.sqrt(jnp.where(var > 0, var, 1) * h)
            root = partial(_square_root, before, push, (drift - push) / span, var_typical / span, h, z)
            close = (typical == 0) & (var_wall * h < (1e-7 * abs(wall) + 1e-40) ** 2)
            close |= (var_wall < 1e-6 * var_typical) & (before**2 < LAYER**2 * var_typical * h)
            distance = _rarely(close, root, distance)
        y = jnp.where(bounded, wall + inward * distance, y)
        return jnp.clip(jnp.where(y > high, 2 * high - y, jnp.where(y < low, 2 * low - y, y)), low, high)


def diffusion_increment(C: Array, dW: Array) -> Array:
    """C dW, for a matrix or a diagonal."""
    return C * dW if C.ndim == 1 else _total(C.T * dW[:, None]) if len(dW) <= FEW else C @ dW


def _columns(C: Array) -> Array:
    """Each noise's push, (noises, states)."""
    return C.T if C.ndim == 2 else jnp.where(np.eye(len(C), dtype=bool), C, 0)


def _variances(C: Array) -> Array:
    return C**2 if C.ndim == 1 else _total(C.T**2)


def _total(terms: Array) -> Array:
    return reduce(jnp.add, terms) if len(terms) <= FEW else terms.sum(0)


def _summed(f: Callable[..., Array], *args: Any) -> Array:
    """The sum of f along the first axis of its arguments."""
    return reduce(jnp.add, map(f, *args)) if len(args[0]) <= FEW else jax.vmap(f)(*args).sum(0)


def _rarely(mask: Array, special: Callable[[], Array], usual: Array) -> Array:
    """`jnp.where`, but the special values are computed only if some state of some path needs them."""
    needed = batch_max(_total(mask.astype(jnp.int32))) > 0
    return lax.cond(needed, lambda: jnp.where(mask, special(), usual), lambda: usual)


def _square_root(x: Array, push: Array, slope: Array, spread: Array, h: Array, z: Array) -> Array:
    """A draw with the mean and variance of dx = (push + slope x) dt + sqrt(spread x) dW after h, from a normal z.

    Factors that have no units are found in float32, whose special functions are several times faster.
    """
    growth = (slope * h).astype(jnp.float32)
    span = h * jnp.where(abs(growth) < 1e-7, 1, jnp.expm1(growth) / growth)
    grown = x * jnp.maximum(1 + slope * span, 0)
    mean = grown + push * span
    psi = (spread * span * (grown + push * span / 2) / mean**2).astype(jnp.float32)
    z = jnp.minimum(z, 12).astype(jnp.float32)
    rest = jnp.sqrt(jnp.maximum(1 - psi / 2, 0))
    quadratic = (jnp.sqrt(rest) + z * jnp.sqrt(psi / 2 / (1 + rest))) ** 2
    exponential = (psi + 1) / 2 * jnp.maximum(-jnp.log((psi + 1) / 4 * erfc(z / 2**0.5)), 0)
    return jnp.where(psi < jnp.inf, mean * jnp.where(psi > 1.5, exponential, jnp.where(psi > 0, quadratic, 1)), 0)
