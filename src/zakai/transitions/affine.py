"""The exact transition of dx = (F x + u) dt + C dW, or of an affine Gaussian chain: x' = A x + shift + N(0, Q).

Let Φ(s) carry the state over the last s of a step of length h that ends at t, so Φ' = Φ F(t - s) and Φ(0) = I. Then

    A = Φ(h),    shift = ∫ Φ u ds,    Q = ∫ Φ C Cᵀ Φᵀ ds.

Constant coefficients: a Taylor series on h / 2ⁿ, then n doublings (scaling and squaring: Moler and Van Loan, 2003).
Varying ones: Radau collocation (Hairer and Wanner, 1996, IV.5) on pieces that double in length from s = 0, which
resolves each fast mode while it lives and is stable once it has died.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import factorial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from zakai.laws import Law, Stationary
from zakai.laws.moments import mean_and_cov
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.jaxprs import delays
from zakai.numerics.loops import repeat
from zakai.numerics.matrices import EPS

TERMS = 26
"""So many terms of the series reach rounding where rate × step is at most 1."""

STAGES = 12
"""Collocation nodes on each piece: order 23, and rounding level however stiff the system."""

FOREVER = 54
"""Doublings that stand for an infinite time. After more, rounding alone would damp an undamped oscillator."""


class LinearGaussian(NamedTuple):
    """x' = A x + shift + N(0, Q)."""

    A: Array  # (n, states)
    shift: Array  # (n,)
    Q: Array  # (n, n)


def transition(fk: FeynmanKac, step: Steps, stages: int = STAGES) -> LinearGaussian:
    """The move from `step.start` to `step.t`, for a model with an affine transition.

    Coefficients that depend on t must be smooth on the step (see `resolve_time`), and then the step should hold no
    more than a turn of any oscillation.
    """
    if fk.discrete_time:
        return jax.tree.map(partial(jnp.where, fk.moves(step)), _chain(fk, step), _identity(fk.dim))
    if not fk.structure.time_dependent:
        return flow(*_coefficients(fk, step, jnp.zeros(())), step.dt)
    moved = _collocate(fk, step, stages)
    if fk.structure.time_dependent_slope:
        return moved
    # Collocation has a decay to rounding of 1; the exponential has it to rounding of itself.
    return moved._replace(A=flow(*_coefficients(fk, step, step.t), step.dt).A)


def roundings(fk: FeynmanKac, step: Steps) -> Array:
    """About how many roundings separate `transition` from the truth.

    Each doubling doubles the error, except in a state's own decay: what counts is how fast states feed back.
    """
    if fk.discrete_time or fk.dim == 1:
        return jnp.ones(())
    F = _coefficients(fk, step, step.t if fk.structure.time_dependent else jnp.zeros(()))[0]
    return 1 + step.dt * rate(jnp.where(np.eye(fk.dim, dtype=bool), 0, F))


def observation_model(fk: FeynmanKac, step: Steps) -> LinearGaussian:
    """H, c and R of Gaussian observations y = H x + c + N(0, R)."""
    return _linear_law(partial(fk.observation_laws, step), fk.dim)


def stationary(fk: FeynmanKac, step: Steps) -> tuple[Array, Array]:
    """Mean and covariance of the stationary law, with the coefficients frozen where the prior holds.

    It covers the states whose prior is stationary and those that drive them (all states, if no prior is), and is
    zero for the others. It is NaN if these do not settle.
    """
    wanted = stationary_states(fk.initial(step))
    M, u, a = _chain(fk, step) if fk.discrete_time else _coefficients(fk, step, step.start)
    covered = jnp.asarray(wanted if wanted.any() else ~wanted)
    if wanted.any() and not wanted.all():
        covered = lax.fori_loop(0, fk.dim, lambda _, covered: covered | (covered[:, None] & (M != 0)).any(0), covered)
    both = covered[:, None] & covered
    M, u, a = jnp.where(both, M, 0), jnp.where(covered, u, 0), jnp.where(both, a, 0)
    if fk.dim == 1:
        f = M[0, 0]
        mean_decay, var_decay = (1 - f, (1 - f) * (1 + f)) if fk.discrete_time else (-f, -2 * f)
        settles = var_decay > 0
        mean, cov = u / mean_decay, a / var_decay
    else:
        start = (LinearGaussian(M, u, a), jnp.diag(M) - 1) if fk.discrete_time else _series(M, u, a, 1 / rate(M))
        (A, mean, cov), _ = lax.scan(lambda state, _: (_double(*state), None), start, length=FOREVER)[0]
        settles = jnp.where(both, abs(A * A.T), 0).sum() < EPS**2
    return jnp.where(settles, mean, jnp.nan), jnp.where(settles, cov, jnp.nan)


def prior(fk: FeynmanKac, step: Steps) -> tuple[Array, Array, Array]:
    """A Gaussian prior as (B, mean, cov): x = B z with z ~ N(mean, cov), whose blocks are independent.

    Multiplying this out would round away a narrow law that is conditional on a wide one.
    """
    G, mean, cov = _linear_law(partial(fk.initial, step), fk.dim)
    wanted = stationary_states(fk.initial(step))
    if wanted.any():
        stationary_mean, stationary_cov = stationary(fk, step)
        mean = jnp.where(wanted, stationary_mean, mean)
        cov = jnp.where(wanted[:, None] & wanted, stationary_cov, cov)
    # Each state reads only earlier ones, so (I - G)⁻¹ = (I + G)(I + G²)(I + G⁴)… is a finite product.
    B = jnp.eye(fk.dim)
    for _ in range((fk.dim - 1).bit_length()):
        B, G = B + G @ B, G @ G
    return B, mean, cov


def _linear_law(laws: Callable[[Array], Sequence[Law]], dim: int) -> LinearGaussian:
    """Independent Gaussian laws with means affine in x, as one. A stationary marker counts as a point at 0."""
    slope = jax.jacfwd(lambda x: mean_and_cov(laws(x))[0])(jnp.zeros(dim))
    return LinearGaussian(slope, *mean_and_cov(laws(jnp.zeros(dim)), full=True))


def linear_map(f: Callable[[Array], Array], dim: int) -> tuple[Array, Array]:
    """The slope (n, dim) and the intercept (n,) of an affine function."""
    return jax.jacfwd(f)(jnp.zeros(dim)), f(jnp.zeros(dim))


def rate(F: Array) -> Array:
    """A bound on the spectral radius of |F| that the states' units hardly move: the 8th root of the size of |F|⁸."""
    F = abs(lax.stop_gradient(F))
    size = F.max()
    power = F / jnp.where(size > 0, size, 1)
    for _ in range(3):
        power = power @ power
    return size * power.sum(1).max() ** 0.125


def stationary_states(priors: Sequence[Law]) -> np.ndarray:
    """Whether each state has a stationary prior, (states,)."""
    return np.repeat([isinstance(law, Stationary) for law in priors], [law.size for law in priors])


def _identity(dim: int) -> LinearGaussian:
    return LinearGaussian(jnp.eye(dim), jnp.zeros(dim), jnp.zeros((dim, dim)))


def _chain(fk: FeynmanKac, step: Steps) -> LinearGaussian:
    return _linear_law(fk.transition(step).laws, fk.dim)


def _coefficients(fk: FeynmanKac, step: Steps, t: Array) -> tuple[Array, Array, Array]:
    """F, u and C Cᵀ at a time within the step."""
    dynamics = fk.transition(step)
    C = dynamics.C(jnp.zeros(fk.dim), t)
    return *linear_map(lambda x: dynamics.b(x, t), fk.dim), C @ C.T


def _halvings(size: Array) -> Array:
    """How often to halve `size` for it to fall below 1."""
    return jnp.maximum(jnp.frexp(lax.stop_gradient(size))[1], 0)


def flow(F: Array, u: Array, a: Array, h: Array) -> LinearGaussian:
    """The transition over a time h, for constant F (states, states), u (states,) and a = C Cᵀ."""
    if len(u) == 1:
        z = F[0, 0] * h
        A = jnp.exp(z)
        short = abs(z) < 0.5
        series = jnp.polyval(np.array([1 / factorial(k) for k in range(16, 0, -1)]), jnp.where(short, z, 0))
        span = h * jnp.where(short, series, (A - 1) / jnp.where(short, 1, z))
        return LinearGaussian(A[None, None], u * span, a * (span * (A + 1) / 2))
    n = _halvings(rate(F) * h)
    return repeat(lambda _, state: _double(*state), n, _series(F, u, a, h * jnp.ldexp(1.0, -n)))[0]


def _series(F: Array, u: Array, a: Array, h: Array) -> tuple[LinearGaussian, Array]:
    """The transition over a short time, and diag(A) - 1. The coefficients are free of h, so a batch shares them."""
    unit = 1 / jnp.maximum(rate(F), 1e-6)  # any unit of time gives the same sum; this one keeps powers in range

    def advance(term: LinearGaussian, k: Array) -> tuple[LinearGaussian, LinearGaussian]:
        A, shift, Q = ((F * (unit / k)) @ part for part in term)
        return LinearGaussian(A, shift, Q + Q.T), term

    _, terms = lax.scan(advance, LinearGaussian(F, u, a), jnp.arange(2.0, TERMS + 2))
    powers = jnp.ones(1)
    while len(powers) < TERMS:
        powers = jnp.append(powers, powers[: TERMS - len(powers)] * (h / unit) ** len(powers))
    change, shift, Q = (jnp.tensordot(h * powers, part, 1) for part in terms)
    return LinearGaussian(jnp.eye(len(u)) + change, shift, Q), jnp.diag(change)


def _double(moved: LinearGaussian, less_one: Array) -> tuple[LinearGaussian, Array]:
    """Two such steps. diag(A) - 1 is carried apart: in 1 + ε a slow rate would be lost beside a fast one."""
    A, shift, Q = moved
    diagonal = np.eye(len(shift), dtype=bool)
    square = A @ A
    less_one = less_one * (2 + less_one) + jnp.where(diagonal, 0, A * A.T).sum(1)
    near = abs(less_one) < 0.5
    less_one = jnp.where(near, less_one, jnp.where(diagonal, square, 0).sum(1) - 1)
    square = jnp.where(diagonal & near, 1 + less_one, square)
    return LinearGaussian(square, shift + A @ shift, Q + A @ Q @ A.T), less_one


@cache
def _radau(stages: int) -> tuple[np.ndarray, np.ndarray]:
    """Radau IIA on [0, 1]: nodes, and the matrix that integrates from 0 to each. The last node is 1."""
    difference = np.append(np.zeros(stages - 1), [-1, 1])
    x = legendre.legroots(difference).real
    x -= legendre.legval(x, difference) / legendre.legval(x, legendre.legder(difference))
    integrals = legendre.legval(x, legendre.legint(np.eye(stages), lbnd=-1))
    return (x + 1) / 2, np.linalg.solve(legendre.legvander(x, stages - 1).T, integrals).T / 2


def _collocate(fk: FeynmanKac, step: Steps, stages: int) -> LinearGaussian:
    """The transition under coefficients that vary smoothly, but for jumps and kinks at times that parameters set."""
    d, h = fk.dim, step.dt
    nodes, weights = _radau(stages)
    margin = 2 * EPS * jnp.maximum(abs(step.t), h) + np.finfo(float).tiny ** 0.25

    def coefficients_at(s: Array, inside: Array) -> tuple[Array, Array, Array]:
        # Sample a little inside the piece, to see a jump at its end from the right side. A step along the slope
        # makes up for that and for the rounding of t, which is coarse beside a narrow pulse.
        t = lax.stop_gradient(step.t - inside)
        found, change = jax.jvp(partial(_coefficients, fk, step), (t,), ((step.t - t) - s,))
        return jax.tree.map(jnp.add, found, change)

    def across(start: Array, end: Array, up_to_jump: Array, moved: LinearGaussian) -> LinearGaussian:
        """The transition `moved` over the last `start` of the step, extended to the last `end`."""
        length = end - start
        low, high = start + margin, end - margin
        s = start + length * nodes
        inside = jnp.where(up_to_jump, jnp.minimum(jnp.maximum(s, low), high), jnp.maximum(jnp.minimum(s, high), low))
        F, u, a = jax.vmap(coefficients_at)(s, inside)
        matrix = jnp.eye(stages * d) - length * jnp.einsum("ij,jba->iajb", weights, F).reshape(stages * d, -1)
        Phi = jnp.linalg.solve(matrix, jnp.tile(moved.A.T, (stages, 1))).reshape(stages, d, d).mT
        w = length * weights[-1]
        shift = w @ (Phi * u[:, None]).sum(2)
        Q = jnp.tensordot(w, Phi @ a @ Phi.mT, 1)
        return LinearGaussian(Phi[-1], moved.shift + shift, moved.Q + Q)

    slopes = jax.vmap(lambda t: _coefficients(fk, step, t)[0])(step.t - h * nodes[:-1])
    n = _halvings(jax.vmap(rate)(slopes).max() * h)
    breakpoints = _breakpoints(fk, step, margin)

    def piece(k: Array, state: tuple[LinearGaussian, Array, Array]) -> tuple[LinearGaussian, Array, Array]:
        """A piece ends at the next doubling or breakpoint. `passed` counts the breakpoints so far."""
        moved, start, passed = state
        edge = h * jnp.ldexp(1.0, jnp.minimum(k - passed.astype(int) - n, 0))
        cut = breakpoints[passed.astype(int)]
        end = jnp.where(cut <= edge, cut, edge)
        return across(start, end, (cut <= edge) | (start >= h), moved), end, passed + (cut <= edge)

    count = jnp.where(h > 0, n + 1 + jnp.isfinite(breakpoints).sum(), 0)
    return repeat(piece, count, (_identity(d), jnp.zeros(()), jnp.zeros(())))[0]


def _breakpoints(fk: FeynmanKac, step: Steps, margin: Array) -> Array:
    """The s within the step at which terms such as t - T vanish, in order, and then infinities.

    Steps are planned for one value of T. Cutting here keeps the transition right, and differentiable, as T moves.
    A breakpoint between two steps belongs to the earlier one.
    """

    def coefficients(t: Array, x: Array, params: Values, inputs: Array) -> list[Array]:
        return fk.with_params(params).transition(Steps.at(t, inputs)).coefficients(x, t)

    def marks(t: Array) -> Array:
        return delays(coefficients)(t, jnp.zeros(fk.dim), fk.params, step.inputs_during)

    def newton(s: Array) -> tuple[Array, Array]:
        t = lax.stop_gradient(step.t - jnp.maximum(jnp.minimum(s, step.dt - margin), jnp.minimum(margin, step.dt)))
        value, slope = (jnp.diag(a) for a in jax.vmap(lambda t: jax.jvp(marks, (t,), (jnp.ones(()),)))(t))
        return (step.t - t) + value / jnp.where(slope != 0, slope, 1), slope

    count = len(jax.eval_shape(marks, margin))
    if not count:
        return jnp.full(1, jnp.inf)
    # Only the last of Newton's steps is differentiated, which gives the root's own derivative.
    s = lax.fori_loop(0, 6, lambda _, s: lax.stop_gradient(newton(s)[0]), jnp.full(count, step.dt / 2))
    s, slope = newton(s)
    within = (slope != 0) & (s >= -margin) & (s < step.dt - margin)
    return jnp.append(jnp.sort(jnp.where(within, s, jnp.inf)), jnp.inf)
