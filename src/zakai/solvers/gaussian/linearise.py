"""The affine function that stands for f under a Gaussian law: its tangent, or its regression on a rule's nodes.

The regression is statistical linearisation (Särkkä, 2013, chapter 5), with the expectations taken by the rule:

    f(x) ≈ E f + A (x - m) + N(0, misfit),    A = Cov(f, x) P⁻¹,    misfit = Cov(f) - A P Aᵀ.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws.state_space import StateSpace
from zakai.numerics.autodiff import where_defined
from zakai.numerics.cubature import TANGENT, Rule
from zakai.numerics.matrices import UDFactor, add, dense, divide, modified_cholesky, parts, root, substitute
from zakai.numerics.trees import PyTree
from zakai.numerics.xla import small_matmul

LEAST_RELATIVE_SD = 1e-9
"""An sd below this fraction of its mean is too small for differences."""

NEGLIGIBLE = 1e-3
"""A Gaussian's tails always overhang. A formula may be undefined on so much of its mass."""

ConditionalMoments = Callable[[Array], tuple[Array, Array]]
"""From a state (states,) to the mean (n,) of something, and its covariance (n, n) or variances (n,)."""


class Gaussian(NamedTuple):
    """N(mean, P), where P.T is unit upper triangular."""

    mean: Array
    P: UDFactor

    @property
    def sqrt(self) -> Array:
        """S, for which the law is that of mean + z S with z standard normal."""
        return root(self.P.D)[:, None] * self.P.T

    def whiten(self, x: Array) -> Array:
        """That z, with 0 for a part of no variance."""
        sd = root(self.P.D)
        return small_matmul(substitute(self.P.T, jnp.eye(len(sd))).T, x - self.mean) * divide(1.0 * (sd > 0), sd)

    def logpdf(self, x: Array) -> Array:
        """On the subspace that holds the law."""
        return -(self.whiten(x) ** 2 + jnp.log(jnp.where(self.P.D > 0, 2 * np.pi * self.P.D, 1))).sum() / 2


class LinearisedTransition(NamedTuple):
    """x' - m' = A (x - m) + N(0, Q), between laws whose means are m and m'."""

    A: Array
    Q: Array

    def then(self, later: "LinearisedTransition") -> "LinearisedTransition":
        """This transition followed by another."""
        A, Q = later
        return LinearisedTransition(small_matmul(A, self.A), small_matmul(A, small_matmul(self.Q, A.T)) + Q)

    def reversed(self, P: UDFactor) -> tuple[Array, UDFactor]:
        """For an x of covariance P, the smoother's gain and the noise's covariance in x - m = gain (x' - m') + noise.

        They come from factorising the joint law of x' and x, which inverts nothing that may be singular.
        """
        d = len(P.D)
        noise = modified_cholesky(self.Q)
        T, D, _ = add(
            parts(jnp.concatenate([small_matmul(P.T, self.A.T), P.T], 1), P.D),
            parts(jnp.concatenate([noise.T, 0 * P.T], 1), noise.D),
        )
        return substitute(T[:d, :d], T[:d, d:]).T, parts(T[d:, d:], D[d:])


class StatisticalLinearisation(NamedTuple):
    """f(x) ≈ value + A (x - mean)."""

    value: Array  # (n,)
    A: Array  # (n, states)
    slopes: Array  # T Aᵀ, the slope along each part of the covariance
    noise: Array  # the average of f's own covariance
    misfit: Array | None = None  # the covariance of what the fit leaves

    @property
    def cov(self) -> Array:
        """All that the slope does not account for."""
        return self.noise if self.misfit is None else dense(self.noise) + self.misfit


def linearise(
    f: ConditionalMoments,
    law: Gaussian,
    rule: Rule,
    space: StateSpace,
    wrap: Callable[[Array], Array] | None = None,
    tangents: bool = False,
) -> StatisticalLinearisation:
    """Fit f under the law, reading it at the nearest state in the space.

    `wrap` shortens a difference of f's values by any period that they have. Along a part of no variance the slope is
    zero, or with `tangents` the derivative.
    """
    mean, (T, D, _) = law
    if rule == TANGENT or tangents:
        tangent = _tangent(f, space.clamp(mean), T)
        if rule == TANGENT:
            return tangent
    z, w = rule.nodes(len(mean))
    y, noise = on_nodes(f, space.clamp(mean + small_matmul(jnp.asarray(z), law.sqrt)), w)
    # From the value at the mean, so that a large common part adds no rounding.
    change = y - y[0] if wrap is None else wrap(y - y[0])
    shift = average(w, change)
    per_sd = small_matmul(jnp.asarray(w * z.T), change)
    resolved = (root(D) > LEAST_RELATIVE_SD * abs(mean))[:, None]
    slopes = jnp.where(resolved, per_sd / jnp.where(resolved, root(D)[:, None], 1), tangent.slopes if tangents else 0)
    residuals = change - shift - small_matmul(jnp.asarray(z), per_sd)
    return StatisticalLinearisation(
        y[0] + shift, substitute(T, slopes).T, slopes, average(w, noise), small_matmul(w * residuals.T, residuals)
    )


def _tangent(f: ConditionalMoments, x: Array, T: Array) -> StatisticalLinearisation:
    def mean_and_both(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, noise = f(x)
        return value, (value, noise)

    A, (value, noise) = jax.jacfwd(mean_and_both, has_aux=True)(x)
    return StatisticalLinearisation(value, A, small_matmul(T, A.T), noise)


def on_nodes(f: Callable[[Array], PyTree], x: Array, w: np.ndarray) -> PyTree:
    """f at each node of x (n, states). Where it is undefined on `NEGLIGIBLE` weight, its value at x[0] stands in."""
    if abs(w[1:]).min() > NEGLIGIBLE:
        return jax.vmap(f)(x)
    shapes, tree = jax.tree.flatten(jax.eval_shape(f, x[0]))
    flat = where_defined(lambda x: jnp.concatenate([a.ravel() for a in jax.tree.leaves(f(x))]), x)
    undefined = jnp.isnan(flat).any(1)
    flat = jnp.where((undefined & ((abs(w) * undefined).sum() < NEGLIGIBLE))[:, None], flat[0], flat)
    pieces = jnp.split(flat, np.cumsum([shape.size for shape in shapes])[:-1], 1)
    return jax.tree.unflatten(tree, [a.reshape(len(x), *s.shape) for a, s in zip(pieces, shapes, strict=True)])


def average(w: np.ndarray, values: Array) -> Array:
    """Σ wᵢ valuesᵢ, along the first axis."""
    return (w.reshape(-1, *[1] * (values.ndim - 1)) * values).sum(0)
