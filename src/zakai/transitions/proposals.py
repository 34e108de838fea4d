"""A Laplace proposal: draw a particle's noise towards the next observation.

A step is a function of standard normal noise z. What is left of the gap after it is taken as Gaussian, with noise ζ.
Gauss and Newton's method finds the mode of N(ζ) N(z) g(end(ζ, z)), and z is drawn from the Gaussian there. The weights
correct for any proposal, so a poor one costs only efficiency.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.matrices import cholesky_and_inverse
from zakai.numerics.trees import Numbers
from zakai.numerics.xla import small_matmul

ITERATIONS = 50

End = Callable[[Array], Array]
"""From all the noise u = (ζ, z) to the state at the observation."""


class Mode(NamedTuple):
    """The Gaussian N(u, H⁻¹), with H = Lᵀ L and L upper triangular, so that its last block is the marginal's of z."""

    u: Array
    L: Array
    inverse: Array  # of L
    slope: Array  # of the end in u


def mode(end: End, log_g: Callable[[Array], Array], size: int, start: Numbers = 0.0, most: int = ITERATIONS) -> Mode:
    """The Gaussian at the mode of N(u) g(end(u)) for u (size,), in at most so many iterations.

    It goes from `start`, and halves a step where the density does not rise. If nothing is finite, it is N(0, I).
    """
    eye = jnp.eye(size)

    def improve(search: tuple[Any, ...]) -> tuple[Any, ...]:
        count, best, height, step = search
        u = best.u + step
        slope, x = jax.jacfwd(lambda u: (end(u),) * 2, has_aux=True)(u)
        curvature, (gradient, value) = jax.jacfwd(lambda x: _with_value(log_g, x), has_aux=True)(x)
        L, inverse = cholesky_and_inverse(eye - small_matmul(slope.T, small_matmul(curvature, slope)))
        ascent, concave = small_matmul(slope.T, gradient) - u, jnp.isfinite(inverse).all()
        found = Mode(u, jnp.where(concave, L, eye), jnp.where(concave, inverse, eye), slope)
        onward = jnp.where(concave, _solve(found, ascent), ascent / jnp.maximum(jnp.linalg.norm(ascent), 1))
        higher = (value - (u * u).sum() / 2 > height) & jnp.isfinite(onward).all()
        new, old = (found, value - (u * u).sum() / 2, onward), (best, height, step / 2)
        return count + 1, *jax.tree.map(lambda a, b: jnp.where(higher, a, b), new, old)

    def unsettled(search: tuple[Any, ...]) -> Array:
        count, best, _, step = search
        return (count == 0) | (count < most) & ((small_matmul(best.L, step) ** 2).sum() > 0.01)

    zero = jnp.zeros(size)
    first = 0, Mode(zero, eye, eye, jnp.zeros((jax.eval_shape(end, zero).size, size))), -jnp.inf, zero + start
    return lax.while_loop(unsettled, improve, first)[1]


def mode_near(other: Mode, end: End, log_g: Callable[[Array], Array]) -> Mode:
    """With another particle's matrices, which is exact where all is linear, and far cheaper."""

    def improve(_: int, u: Array) -> Array:
        return u + _solve(other, small_matmul(other.slope.T, jax.grad(log_g)(end(u))) - u)

    u = lax.fori_loop(0, 3, improve, other.u)
    return other._replace(u=jnp.where(jnp.isfinite(u).all(), u, 0))


def propose(found: Mode, noise: Array, follows: Array) -> tuple[Array, Array]:
    """The z that standard normal noise stands for, and the log of the proposal's density there over the model's."""
    size = len(noise)
    centre, L = found.u[-size:], found.L[-size:, -size:]
    z = jnp.where(follows, centre + small_matmul(found.inverse[-size:, -size:], noise), noise)
    return z, (z * z - small_matmul(L, z - centre) ** 2).sum() / 2 + jnp.log(jnp.diag(L)).sum()


def _with_value(f: Callable[[Array], Array], x: Array) -> tuple[Array, tuple[Array, Array]]:
    value, gradient = jax.value_and_grad(f)(x)
    return gradient, (gradient, value)


def _solve(found: Mode, v: Array) -> Array:
    return small_matmul(found.inverse, small_matmul(found.inverse.T, v))
