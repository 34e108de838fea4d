"""The moment equations of a Gaussian filter between rows (Särkkä and Solin, 2019, chapter 9):

    dm/dt = f,    dP/dt = A P + P Aᵀ + a,

where f + A (x - m) stands for the drift b(x), and a for the noise's covariance rate a(x) = C Cᵀ.

The residual R = (L*q - dq/dt) / q is what the Gaussian q leaves out of the Fokker–Planck equation. With s = P⁻¹ (x - m)
and u = b - f - A (x - m),

    R = u·s - div u + ½ div div a(x) - s·div a(x) + ½ (a(x) - a) : (s sᵀ - P⁻¹).

A gap adds at most ∫ ½ (E R²)^½ dt to the Hellinger distance from the true law (LeGland, Proposition 2.5).
"""

from dataclasses import dataclass
from functools import cache, reduce
from math import erfc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws.state_space import StateSpace
from zakai.model.feynman_kac import FeynmanKac, Transition
from zakai.numerics.cubature import TANGENT, Rule
from zakai.numerics.matrices import inverse, root
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.linearise import Gaussian, average, linearise, on_nodes

_UNBOUNDED = StateSpace((-np.inf,), (np.inf,), (np.inf,))


class LinearisedSDE(NamedTuple):
    """dx = (f + A (x - m)) dt + noise of covariance a dt."""

    f: Array  # (states,)
    A: Array  # (states, states)
    a: Array  # (states, states)


@dataclass(frozen=True)
class MomentODE:
    """The moment equations during one step, with their expectations taken by `rule`. Each t is a time in the step."""

    fk: FeynmanKac
    dynamics: Transition
    rule: Rule

    def local_moments(self, x: Array, t: Array) -> tuple[Array, Array]:
        """b(x) and a(x), read at the nearest state in the space.

        A linear drift holds beyond the boundaries too, so that a law's overhang does not bias its mean.
        """
        b, a = self.dynamics.local_moments(self.fk.space.clamp(x), t)
        if self.fk.structure.affine_drift and self.fk.space.bounded.any():
            b, _ = self.dynamics.local_moments(x, t)
        return b, a

    def linearised(self, law: Gaussian, t: Array) -> LinearisedSDE:
        """The linear SDE under which the law's moments change as these equations say."""
        constant_noise = self.fk.structure.constant_noise

        def moments(x: Array) -> tuple[Array, Array]:
            b, a = self.local_moments(x, t)
            return b, jnp.zeros(()) if constant_noise else a

        # A tangent must be taken inside the space. Other rules leave the boundaries to `local_moments`.
        space = self.fk.space if self.rule == TANGENT else _UNBOUNDED
        fit = linearise(moments, law, self.rule, space, tangents=True)
        sde = LinearisedSDE(fit.value, fit.A, self.local_moments(law.mean, t)[1] if constant_noise else fit.noise)
        return self._reflected(sde, law, t) if self.fk.space.bounded.any() else sde

    def residual(self, x: Array, law: Gaussian, sde: LinearisedSDE, t: Array) -> Array:
        """R at one state, where `sde` is the law's `linearised`."""
        precision = inverse(law.P)
        s = small_matmul(precision, x - law.mean)
        b, a = self.local_moments(x, t)
        u = b - sde.f - small_matmul(sde.A, x - law.mean)
        R = (u * s).sum() + jnp.trace(sde.A - jax.jacfwd(lambda x: self.local_moments(x, t)[0])(x))
        if self.fk.structure.constant_noise:
            return R

        def div_a(x: Array) -> Array:
            return jnp.trace(jax.jacfwd(lambda x: self.local_moments(x, t)[1])(x), axis1=1, axis2=2)

        excess_noise = ((a - sde.a) * (s[:, None] * s - precision)).sum()
        return R + (jnp.trace(jax.jacfwd(div_a)(x)) + excess_noise) / 2 - (s * div_a(x)).sum()

    def residual_norm(self, law: Gaussian, t: Array, rule: Rule) -> Array:
        """½ (E R²)^½, with this expectation by a rule of positive weights."""
        sde = self.linearised(law, t)
        z, w = rule.nodes(len(law.mean))
        R = on_nodes(lambda x: self.residual(x, law, sde, t), law.mean + small_matmul(jnp.asarray(z), law.sqrt), w)
        return root(average(w, R * R)) / 2

    def _reflected(self, sde: LinearisedSDE, law: Gaussian, t: Array) -> LinearisedSDE:
        """Add each boundary's push, ½ a p, where p is the density there of the truncated normal with these moments.

        A push leaves the second moment about the boundary as it is.
        """
        limits = np.array([self.fk.space.low, self.fk.space.high])
        side, state = np.nonzero(np.isfinite(limits))
        inward = 1 - 2 * side
        own = np.eye(len(law.mean), dtype=bool)[state]  # (boundaries, states)
        a = jax.vmap(lambda x: self.local_moments(x, t)[1])(jnp.where(own, limits[side], law.mean))
        noise = a[np.arange(len(state)), state, state]
        var = law.P.var[state]
        distance = jnp.maximum(inward * (law.mean[state] - limits[side, state]), 0)
        sd = jnp.sqrt(jnp.where(var > 0, var, 1))
        push = jnp.where(var > 0, noise * _boundary_density(distance / sd) / (2 * sd), 0)
        squeeze = ((push * distance / sd**2)[:, None] * own).sum(0)
        return LinearisedSDE(sde.f + ((inward * push)[:, None] * own).sum(0), sde.A - jnp.diag(squeeze), sde.a)


def _boundary_density(z: Array) -> Array:
    """A truncated normal's density at its boundary, times its sd, if its mean is z sds away. None has z below 1."""
    reciprocal = 1 / jnp.clip(z, 1, 8)
    excess = reduce(lambda total, term: total * reciprocal + term, _boundary_excess())
    return jnp.exp(excess - jnp.clip(z, 1, 40) ** 2 / 2) / jnp.clip(z, 0.05, 1) ** 2


@cache
def _boundary_excess() -> np.ndarray:
    """A polynomial in 1 / z: the log of `_boundary_density` over exp(-z² / 2)."""
    centre = np.linspace(-12, 8, 200)
    inverse_mills = np.exp(-(centre**2) / 2) / np.vectorize(erfc)(-centre / 2**0.5) * (2 / np.pi) ** 0.5
    sd = np.sqrt(1 - inverse_mills * (centre + inverse_mills))
    z = (centre + inverse_mills) / sd
    return np.polyfit(1 / z, np.log(inverse_mills * sd) + z**2 / 2, 10)
