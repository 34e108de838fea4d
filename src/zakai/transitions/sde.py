"""One random step of dx = b dt + C dW, and how long that step may be.

`step` is Platen's explicit scheme of weak order two (Kloeden and Platen, 1992, section 15.1), which holds whether or
not the noises commute. `boundaries` then keeps it within the bounds.

That costs the square of the states, and has no derivative at a boundary. `flow` and `noise_step` cost only their
number: they are the parts of a split step that is of order two in means and covariances alone, and of order four where
there is no noise.

A step is written for one state x (states,), and runs under `vmap`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws.state_space import StateSpace
from zakai.numerics import noise
from zakai.numerics.loops import small_sum, where_rarely
from zakai.numerics.precision import namespace
from zakai.numerics.runge_kutta import rk4
from zakai.numerics.trees import Numbers
from zakai.numerics.xla import WRITTEN_OUT
from zakai.transitions import affine
from zakai.transitions.boundaries import LAYER, FreeStep, clearance, confine

STRIDE = 0.05
"""Rate × step. The weak error is of the order of its square."""

PROPORTIONAL_GROWTH = 1.2
"""Parts noise x, whose variance grows by 27% an eighth further from the boundary, from sqrt(x), whose grows by 12%."""

_BRIDGE = 2**31 - 1
"""Folded into a step's key for `confine`. Its signs use the generator's first counters, and so need no fold."""


@dataclass(frozen=True)
class Dynamics:
    """The coefficients b(x, t) and C(x, t), only ever read within the bounds. C may be given as a diagonal."""

    drift: Callable[[Array, Array], Array]
    diffusion: Callable[[Array, Array], Array]
    space: StateSpace
    additive: bool  # C is free of x

    def b(self, x: Array, t: Array) -> Array:
        """(states,)."""
        return self.drift(self.space.clamp(x), t)

    def loading(self, x: Array, t: Array) -> Array:
        """C, or its diagonal (states,)."""
        return self.diffusion(self.space.clamp(x), t)

    def C(self, x: Array, t: Array) -> Array:
        """(states, noises)."""
        return _columns(self.loading(x, t)).T

    @property
    def noises(self) -> int:
        """The length of dW."""
        return jax.eval_shape(self.loading, jnp.zeros(len(self.space.low)), jnp.zeros(())).shape[-1]

    def step(self, x: Array, times: Array, h: Array, z: Array, key: Array, euler: bool) -> Array:
        """The state a time h later, where z (noises,) is dW / √h. `times` are the step's ends, taken from inside it."""
        b = self.b(x, times[0])
        C = self.loading(x, times[0])
        dW = jnp.sqrt(h) * z
        y = x + b * h + diffusion_increment(C, dW)
        if not euler:
            by_drift = (b + self.b(y, times[1])) * h / 2
            y = x + by_drift + self._weak2_noise(x + b * h, times[1], h, C, dW, key)
        if not self.space.bounded.any():
            return y

        def coefficients(x: Array) -> tuple[Array, Array]:
            return self.b(x, times.mean()), _variances(self.loading(x, times.mean()))

        def confined() -> Array:
            free = FreeStep(x, y, h, _variances(C), diffusion_increment(C, dW))
            return confine(self.space, free, noise.fold(key, _BRIDGE), None if self.additive else coefficients)

        before, after = clearance(self.space, x), clearance(self.space, y)
        near = (before <= abs(b) * h) | (jnp.minimum(before, after) <= 2 * LAYER * jnp.sqrt(_variances(C) * h))
        return where_rarely(near, confined, y)

    def flow(self, x: Array, times: Array, h: Array, euler: bool) -> tuple[Array, Array]:
        """The state a time h later by the drift alone, and h times the last velocity read. `times` are as in `rk4`."""
        if euler:
            change = h * self.b(x, times[0])
            return x + change, change
        return rk4(self.b, x, times, h, looped=True)

    def noise_step(self, x: Array, t: Array, h: Array, z: Array, key: Array, euler: bool) -> tuple[Array, Array]:
        """The change in a time h by the noise alone, with Platen's correction along one random direction.

        Also the variances of the difference and of the sum of C at the two ends of that direction, (2, states).
        """
        C = self.loading(x, t)
        dW = jnp.sqrt(h) * z
        if euler or self.additive:
            return diffusion_increment(C, dW), jnp.zeros((2, len(x)))
        signs = noise.signs(key, len(z))
        plus, minus = self._supports(x, t, h, diffusion_increment(C, signs))
        correction = platen_correction(plus, C, minus, dW, jnp.sqrt(h) * signs * (z**2 - 1))
        return diffusion_increment(C, dW) + correction, jnp.stack([_variances(plus - minus), _variances(plus + minus)])

    def longest_step(self, x: Array, t: Array, h: Array, at_boundary: Array) -> Array:
        """The step that suits how fast the coefficients change, and about `at_boundary` close to a boundary.

        Changes are read as secants across the reach of a step h, so that jumps show too.
        """
        b, C = self.b(x, t), self.C(x, t)
        reach = 2 * jnp.sqrt((C**2).sum(1) * h) + abs(b) * h + 1e-9 * abs(x)
        probes = x + np.array([1, -1])[:, None, None] * jnp.diag(reach)

        def rate(change: Callable[[Array], Array]) -> Array:
            changes = jax.vmap(jax.vmap(change))(probes)
            return affine.rate(jnp.where(changes < jnp.inf, changes, 0).max(0).T / jnp.where(reach > 0, reach, 1))

        drift_rate = rate(lambda y: abs(self.b(y, t) - b))
        noise_rate = jnp.zeros(()) if self.additive else rate(lambda y: jnp.linalg.norm(self.C(y, t) - C, axis=1)) ** 2
        if not self.space.bounded.any():
            return STRIDE / (drift_rate + noise_rate)

        var = (C**2).sum(1)
        stays_clear = jnp.where(var > 0, (clearance(self.space, x) / LAYER) ** 2 / var, jnp.inf).min()
        meets_one_side = ((np.subtract(self.space.high, self.space.low) / (2 * LAYER)) ** 2 / var).min()
        # Noise such as sqrt(x) changes infinitely fast at its boundary, where `confine` takes over.
        close = jnp.minimum(at_boundary, self._step_for_proportional_noise(x, t, var))
        for_noise = jnp.maximum(jnp.minimum(stays_clear, STRIDE / noise_rate), close)
        return jnp.minimum(jnp.minimum(STRIDE / drift_rate, for_noise), meets_one_side)

    def _step_for_proportional_noise(self, x: Array, t: Array, var: Array) -> Array:
        """Noise in proportion to the distance from a boundary never lets the state get close to it."""
        low, high = np.array(self.space.low), np.array(self.space.high)
        away = jnp.where(self.space.bounded, jnp.where(x - low <= high - x, x - low, x - high), 0)
        further = jax.vmap(lambda x: _variances(self.loading(x, t)))(x + jnp.diag(away) / 8)
        proportional = (jnp.diag(further) > PROPORTIONAL_GROWTH * var) & (abs(away) > 1e-80)
        return jnp.where(proportional, STRIDE * away**2 / var, jnp.inf).min()

    def _weak2_noise(self, ahead: Array, t: Array, h: Array, C: Array, dW: Array, key: Array) -> Array:
        """The noise's part of a step, from C at its start and around `ahead`, where the drift alone ends it."""
        middle = self.loading(ahead, t)
        increment = diffusion_increment((C + middle) / 2, dW)
        if self.additive:
            return increment
        signs = noise.signs(key, len(dW))
        order = np.arange(len(dW))

        def correction(r: Numbers, column: Array) -> Array:
            plus, minus = self._supports(ahead, t, h, column)
            # Products of random signs stand for Lévy's areas, whose first two moments they have.
            areas = namespace(r).sign(order - r) * signs[r] * signs
            integrals = dW[r] * dW + h * (areas - (order == r))
            return platen_correction(plus, middle, minus, dW, integrals / jnp.sqrt(h))

        if len(dW) <= WRITTEN_OUT:
            return increment + reduce(jnp.add, map(correction, order, _columns(C)))
        return increment + jax.vmap(correction)(order, _columns(C)).sum(0)

    def _supports(self, x: Array, t: Array, h: Array, direction: Array) -> tuple[Array, Array]:
        """C at Platen's supporting values, x ± √h direction."""
        offset = jnp.sqrt(h) * direction
        return self.loading(x + offset, t), self.loading(x - offset, t)


def diffusion_increment(C: Array, dW: Array) -> Array:
    """C dW, for a matrix or a diagonal."""
    if C.ndim == 1:
        return C * dW
    return small_sum(C.T * dW[:, None]) if len(dW) <= WRITTEN_OUT else C @ dW


def platen_correction(plus: Array, middle: Array, minus: Array, dW: Array, integrals: Array) -> Array:
    """What C's curvature and slope along one direction add to a step. `integrals` are 2 ∫∫ dW dW / √h along it."""
    return (diffusion_increment(plus + minus - 2 * middle, dW) + diffusion_increment(plus - minus, integrals)) / 4


def _columns(C: Array) -> Array:
    """The direction in which each noise pushes, (noises, states)."""
    return C.T if C.ndim == 2 else jnp.where(np.eye(len(C), dtype=bool), C, 0)


def _variances(C: Array) -> Array:
    return C**2 if C.ndim == 1 else small_sum(C.T**2)
