"""The affine function that stands for f under a Gaussian law: its tangent, or its regression on a rule's nodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws.state_space import StateSpace
from zakai.numerics.autodiff import where_defined
from zakai.numerics.cubature import TANGENT, Rule
from zakai.numerics.matrices import UDFactor, dense, divide, root, substitute
from zakai.numerics.xla import small_matmul

GRAIN = 1e-9
"""An sd below this fraction of its mean is too small for differences."""

NEGLIGIBLE = 1e-3
"""A Gaussian's tails always overhang. A formula may be undefined on so much of its mass."""

Noisy = Callable[[Array], tuple[Array, Array]]
"""From a state to the mean and the covariance of something."""


class Normal(NamedTuple):
    """N(mean, P), where P.T is unit upper triangular."""

    mean: Array
    P: UDFactor

    @property
    def spread(self) -> Array:
        """S, for which the law is that of mean + z S with z standard normal."""
        return root(self.P.D)[:, None] * self.P.T

    def whiten(self, x: Array) -> Array:
        """That z, with 0 for a part of no variance."""
        sd = root(self.P.D)
        return small_matmul(substitute(self.P.T, jnp.eye(len(sd))).T, x - self.mean) * divide(1.0 * (sd > 0), sd)

    def logpdf(self, x: Array) -> Array:
        """On the subspace that holds the law."""
        return -(self.whiten(x) ** 2 + jnp.log(jnp.where(self.P.D > 0, 2 * np.pi * self.P.D, 1))).sum() / 2


class StatisticalLinearisation(NamedTuple):
    """f(x) ≈ value + A (x - mean)."""

    value: Array
    A: Array
    slopes: Array  # T Aᵀ, the slope along each part of the covariance
    noise: Array  # the average of f's own covariance
    misfit: Array | None = None  # the covariance of what the fit leaves

    @property
    def cov(self) -> Array:
        """All that the slope does not account for."""
        return self.noise if self.misfit is None else dense(self.noise) + self.misfit


def regress(
    f: Noisy, law: Normal, rule: Rule, space: StateSpace, wrap: Callable | None = None, tangents: bool = False
) -> StatisticalLinearisation:
    """f is read at the nearest state in the region. `wrap` takes a difference of its values round any circle.

    Along a part of no variance the slope is zero, or with `tangents` the derivative.
    """
    mean, (T, D, _) = law
    if rule == TANGENT or tangents:
        A, (value, noise) = jax.jacfwd(lambda x: ((found := f(x))[0], found), has_aux=True)(space.clamp(mean))
        if rule == TANGENT:
            return StatisticalLinearisation(value, A, small_matmul(T, A.T), noise)
    z, w = rule.nodes(len(mean))
    y, noise = on_nodes(f, space.clamp(mean + small_matmul(jnp.asarray(z), law.spread)), w)
    change = y - y[0] if wrap is None else wrap(y - y[0])
    shift, along = average(w, change), small_matmul(jnp.asarray(w * z.T), change)
    resolved = (root(D) > GRAIN * abs(mean))[:, None]
    slopes = jnp.where(
        resolved, along / jnp.where(resolved, root(D)[:, None], 1), small_matmul(T, A.T) if tangents else 0
    )
    rest = change - shift - small_matmul(jnp.asarray(z), along)
    return StatisticalLinearisation(
        y[0] + shift, substitute(T, slopes).T, slopes, average(w, noise), small_matmul(w * rest.T, rest)
    )


def on_nodes(f: Callable[[Array], Any], x: Array, w: np.ndarray) -> Any:
    """f at each node. Where a rule reaches far out and f is undefined there, its value at the origin stands in."""
    if abs(w[1:]).min() > NEGLIGIBLE:
        return jax.vmap(f)(x)
    shapes, kinds = jax.tree.flatten(jax.eval_shape(f, x[0]))
    flat = where_defined(lambda x: jnp.concatenate([a.ravel() for a in jax.tree.leaves(f(x))]), x)
    undefined = jnp.isnan(flat).any(1)
    flat = jnp.where((undefined & ((abs(w) * undefined).sum() < NEGLIGIBLE))[:, None], flat[0], flat)
    pieces = jnp.split(flat, np.cumsum([shape.size for shape in shapes])[:-1], 1)
    return jax.tree.unflatten(kinds, [a.reshape(len(x), *s.shape) for a, s in zip(pieces, shapes, strict=True)])


def average(w: np.ndarray, values: Array) -> Array:
    return (w.reshape(-1, *[1] * (values.ndim - 1)) * values).sum(0)
