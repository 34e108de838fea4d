"""The moment equations dm/dt = f, dP/dt = A P + P Aᵀ + a, where f + A (x - m) stands for the drift and a for C Cᵀ.

They are integrated as P = Φ P₀ Φᵀ + Q, with dΦ/dt = A Φ and dQ/dt = A Q + Q Aᵀ + a. The first term is positive whatever
the steps' error, the second is made so by `modified_cholesky`, and Φ and Q are what the smoother needs.

The residual R = (L*q - dq/dt) / q is what the Gaussian q leaves out of the Fokker–Planck equation. With s = P⁻¹ (x - m)
and u = b - f - A (x - m),

    R = u·s - div u + ½ div div a(x) - s·div a(x) + ½ (a(x) - a) : (s sᵀ - P⁻¹).

A gap adds at most ∫ ½ (E R²)^½ dt to the Hellinger distance from the true law (LeGland, Proposition 2.5).
"""

from dataclasses import dataclass
from functools import cache, reduce
from math import erfc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws.state_space import StateSpace
from zakai.model.structure import Structure
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.autodiff import until
from zakai.numerics.cubature import TANGENT, Rule
from zakai.numerics.matrices import EPS, UDFactor, divide, inverse, modified_cholesky, root
from zakai.numerics.runge_kutta import equal_steps, step_factor
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.linearise import Normal, average, on_nodes, regress

CLASSICAL = np.array([[1 / 2, 0, 0, 0], [0, 1 / 2, 0, 0], [0, 0, 1, 0], [1 / 6, 1 / 3, 1 / 3, 1 / 6]])
"""Runge–Kutta tableaux. Line k leads from the first k + 1 slopes to the next stage, and the last line to the end."""

DORMAND_PRINCE = np.array(
    [
        [1 / 5, 0, 0, 0, 0, 0, 0],
        [3 / 40, 9 / 40, 0, 0, 0, 0, 0],
        [44 / 45, -56 / 15, 32 / 9, 0, 0, 0, 0],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729, 0, 0, 0],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656, 0, 0],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0],
    ]
)
ERROR = np.array([71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40])

SHORTEST = 1e-13
"""Of a gap. From a known start no step has a small relative error, so there one as short as this is accepted."""


class Linear(NamedTuple):
    """dx = (f + A (x - m)) dt + noise of covariance a dt."""

    f: Array
    A: Array
    a: Array


class Crossing(NamedTuple):
    """x' = mean + A (x - m) + N(0, Q), and how it was found. The mean is NaN if the steps did not arrive."""

    mean: Array
    A: Array
    Q: Array
    stride: Any = np.inf  # the step to try next
    steps: Any = 0
    bound: Any = 0.0  # the integral of the residual's norm


@dataclass(frozen=True)
class MomentODE:
    """An SDE as a rule sees it. Hashable, so that it can be part of a compiled program."""

    system: System
    structure: Structure
    space: StateSpace
    rule: Rule
    substeps: int | None = None
    most: int = 2**20  # steps in a gap
    squares: Rule | None = None  # the rule for the residual's norm, if that is wanted

    def coefficients(self, x: Array, t: Array, values: Values) -> tuple[Array, Array]:
        """b and a. A linear drift holds beyond the walls too, so that a law's overhang does not bias its mean."""
        inside = self.space.clamp(x)
        C = self.system.diffusion(inside, t, values)
        return self.system.drift(x if self.structure.affine_drift else inside, t, values), small_matmul(C, C.T)

    def linear(self, law: Normal, t: Array, values: Values) -> Linear:
        space = self.space if self.rule == TANGENT else StateSpace((-np.inf,), (np.inf,), (np.inf,))
        constant = self.structure.constant_noise

        def f(x: Array) -> tuple[Array, Array]:
            b, a = self.coefficients(x, t, values)
            return b, jnp.zeros(()) if constant else a

        fit = regress(f, law, self.rule, space, tangents=True)
        found = Linear(fit.value, fit.A, self.coefficients(law.mean, t, values)[1] if constant else fit.noise)
        return self._reflected(found, law, t, values) if self.space.bounded.any() else found

    def residual(self, x: Array, law: Normal, linear: Linear, t: Array, values: Values) -> Array:
        """R at one state."""
        precision = inverse(law.P)
        s, (b, a) = small_matmul(precision, x - law.mean), self.coefficients(x, t, values)
        u = b - linear.f - small_matmul(linear.A, x - law.mean)
        R = (u * s).sum() + jnp.trace(linear.A - jax.jacfwd(lambda x: self.coefficients(x, t, values)[0])(x))
        if self.structure.constant_noise:
            return R

        def div_a(x: Array) -> Array:
            return jnp.trace(jax.jacfwd(lambda x: self.coefficients(x, t, values)[1])(x), axis1=1, axis2=2)

        spread = ((a - linear.a) * (s[:, None] * s - precision)).sum()
        return R + (jnp.trace(jax.jacfwd(div_a)(x)) + spread) / 2 - (s * div_a(x)).sum()

    def norm(self, law: Normal, t: Array, values: Values) -> Array:
        """½ (E R²)^½."""
        assert self.squares is not None
        linear, (z, w) = self.linear(law, t, values), self.squares.nodes(len(law.mean))
        R = on_nodes(
            lambda x: self.residual(x, law, linear, t, values), law.mean + small_matmul(jnp.asarray(z), law.spread), w
        )
        return root(average(w, R * R)) / 2

    def cross(self, law: Normal, row: Steps, values: Values, accuracy: Array, stride: Array) -> Crossing:
        """Cross a gap in `substeps`, or in steps that each err by `accuracy` sds, starting with one of `stride`."""
        d, gap = len(law.mean), row.dt
        start = jnp.concatenate([law.mean[None], jnp.eye(d), jnp.zeros((d, d))])

        def at(y: Array) -> Normal:
            return Normal(y[0], modified_cholesky(_inherited(y, y, law.P) + y[d + 1 :]))

        def slope(y: Array, done: Array) -> Array:
            needs_spread = self.rule != TANGENT or self.space.bounded.any()
            f, A, a = self.linear(at(y) if needs_spread else law._replace(mean=y[0]), row.inside(gap - done), values)
            AQ = small_matmul(A, y[d + 1 :])
            return jnp.concatenate([f[None], small_matmul(A, y[1 : d + 1]), AQ + AQ.T + a])

        def step(tableau: np.ndarray, y: Array, done: Array, h: Array) -> tuple[Array, Array, Array]:
            def stage(so_far: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
                (here, K), (k, line, fraction) = so_far, inputs
                K = K.at[k].set(slope(here, done + fraction * h))
                return (y + h * (line[:, None, None] * K).sum(0), K), None

            stages = np.arange(len(tableau)), tableau, np.append(0, tableau.sum(1)[:-1])
            end, K = lax.scan(stage, (y, jnp.zeros((len(tableau), *y.shape))), jax.tree.map(jnp.asarray, stages))[0]
            if self.squares is None:
                return end, K, jnp.zeros(())

            def norm(s: Array) -> Array:
                """On Hermite's cubic through the step."""
                bend = (1 - s) * (h * K[0] - (end - y)) - s * (h * K[-1] - (end - y))
                return self.norm(at(y + s * (end - y) + s * (1 - s) * bend), row.inside(gap - done - s * h), values)

            return end, K, lax.stop_gradient(h * lax.map(norm, 0.5 + np.array([-1, 1]) / 12**0.5).mean())

        if self.substeps:
            h = gap / self.substeps
            y, bounds = lax.scan(lambda y, k: step(CLASSICAL, y, k * h, h)[::2], start, jnp.arange(self.substeps))
            y, bound = jnp.where(gap > 0, y, start), jnp.where(gap > 0, bounds.sum(), 0)
            return Crossing(y[0], y[1 : d + 1], y[d + 1 :], stride, jnp.where(gap > 0, self.substeps, 0), bound)

        def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
            y, done, stride, steps, bound = state
            pieces = equal_steps(lax.stop_gradient(gap - done), stride)
            h = (gap - done) / pieces
            end, K, more = step(DORMAND_PRINCE, y, done, h)
            miss, length = lax.stop_gradient((_miss(end, h * average(ERROR, K), law.P, accuracy), h))
            shortest = length <= SHORTEST * gap
            good = (miss <= 1) | (shortest & (done < 1e-9 * gap) & jnp.isfinite(end).all())
            factor = step_factor(miss, 5, 0.1, 5)
            # A gap too short to test the stride says nothing against it.
            stride = jnp.where(factor == 5, jnp.maximum(stride, 5 * length), factor * length)
            y = jnp.where(good, end, jnp.where(shortest, jnp.nan, y))
            done = jnp.where(good, jnp.where(pieces == 1, gap, done + h), done)
            stride = jnp.maximum(stride, lax.stop_gradient(SHORTEST * gap / 2))
            return y, done, stride, steps + 1, bound + jnp.where(good, more, 0)

        def over(state: tuple[Array, ...]) -> Array:
            return (state[1] >= gap) | ~jnp.isfinite(state[0]).all()

        state = start, jnp.zeros(()), stride, jnp.zeros((), int), jnp.zeros(())
        y, done, stride, steps, bound = until(over, attempt, state, self.most)
        return Crossing(jnp.where(done >= gap, y[0], jnp.nan), y[1 : d + 1], y[d + 1 :], stride, steps, bound)

    def _reflected(self, linear: Linear, law: Normal, t: Array, values: Values) -> Linear:
        """Add each wall's push, ½ a p, where p is the density there of the cut normal law with these moments.

        A push leaves the second moment about the wall as it is.
        """
        walls = np.array([self.space.low, self.space.high])
        side, state = np.nonzero(np.isfinite(walls))
        inward, own = 1 - 2 * side, np.eye(len(law.mean), dtype=bool)[state]
        a = jax.vmap(lambda x: self.coefficients(x, t, values)[1])(jnp.where(own, walls[side], law.mean))
        noise, var = a[np.arange(len(state)), state, state], law.P.var[state]
        distance = jnp.maximum(inward * (law.mean[state] - walls[side, state]), 0)
        sd = jnp.sqrt(jnp.where(var > 0, var, 1))
        push = jnp.where(var > 0, noise * _at_wall(distance / sd) / (2 * sd), 0)
        squeeze = ((push * distance / sd**2)[:, None] * own).sum(0)
        return Linear(linear.f + ((inward * push)[:, None] * own).sum(0), linear.A - jnp.diag(squeeze), linear.a)


@cache
def _overhang() -> np.ndarray:
    """A polynomial in 1 / z: the log of how far a cut normal law's density at its wall exceeds the uncut one's."""
    centre = np.linspace(-12, 8, 200)
    ratio = np.exp(-(centre**2) / 2) / np.vectorize(erfc)(-centre / 2**0.5) * (2 / np.pi) ** 0.5
    sd = np.sqrt(1 - ratio * (centre + ratio))
    z = (centre + ratio) / sd
    return np.polyfit(1 / z, np.log(ratio * sd) + z**2 / 2, 10)


def _at_wall(z: Array) -> Array:
    """The density at the wall, times the sd, if the mean is z sds from it. No cut normal law has z below 1."""
    inverse = 1 / jnp.clip(z, 1, 8)
    excess = reduce(lambda total, term: total * inverse + term, _overhang())
    return jnp.exp(excess - jnp.clip(z, 1, 40) ** 2 / 2) / jnp.clip(z, 0.05, 1) ** 2


def _inherited(first: Array, second: Array, P: UDFactor) -> Array:
    """Φ₁ P Φ₂ᵀ."""
    left, right = (small_matmul(y[1 : len(P.D) + 1], P.T.T) for y in (first, second))
    return small_matmul(left * P.D, right.T)


def _miss(y: Array, error: Array, P: UDFactor, accuracy: Array) -> Array:
    """A step's error as a multiple of what is allowed: in sds, or for a known mean in hundredths of it."""
    d, size = len(P.D), abs(y[0])
    sd = jnp.sqrt(abs(jnp.diag(_inherited(y, y, P) + y[d + 1 :])))
    mean = divide(abs(error[0]), accuracy * jnp.where(sd > 0, sd, size / 100) + 16 * EPS * size)
    allowed = sd * jnp.sqrt(accuracy + jnp.minimum(divide(16 * EPS * size, sd), 1e-5))
    moved = _inherited(error, y, P)
    cov = divide(abs(moved + moved.T + error[d + 1 :]), 2 * allowed[:, None] * allowed)
    return jnp.where(jnp.isfinite(y).all(), jnp.maximum(mean.max(), cov.max()), np.inf)
