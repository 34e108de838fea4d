"""Gauss rules on panels, and the places where an integrand needs a panel's edge."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre


@cache
def gauss(points: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss–Legendre nodes and weights on [0, 1]."""
    # SciPy is slow to import, and NumPy's rule takes cubic time.
    nodes, weights = (legendre.leggauss if points <= 512 else import_module("scipy.special").roots_legendre)(points)
    return (nodes + 1) / 2, weights / 2


def panels(left: Any, right: Any, points: int) -> tuple[Any, Any]:
    """Gauss nodes and weights from each `left` to its `right`, along a new last axis."""
    nodes, weights = gauss(points)
    width = (right - left)[..., None]
    return left[..., None] + width * nodes, width * weights


def crossings(f: Callable[[Array], Array], probes: Array, count: int) -> Array:
    """Along each line of sorted probes, `count` points where a component of f changes sign, or else the first probe.

    f maps (lines, n) to (lines, n, components). The points are differentiable in whatever f closes over, so an
    integral that is split at them has the right derivative.
    """
    signs = f(probes) > 0
    changes = (signs[:, 1:] != signs[:, :-1]).reshape(len(probes), -1)
    found = jax.vmap(lambda line: jnp.nonzero(line, size=count, fill_value=0)[0])(changes)
    cell, component = jnp.divmod(found, signs.shape[2])
    line = jnp.arange(len(probes))[:, None]

    def value(x: Array) -> Array:
        return f(x)[line, jnp.arange(count), component]

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        before = (value(middle) > 0) == signs[line, cell, component]
        return jnp.where(before, middle, low), jnp.where(before, high, middle)

    root, _ = lax.stop_gradient(lax.fori_loop(0, 48, halve, (probes[line, cell], probes[line, cell + 1])))
    residual, slope = jax.jvp(value, (root,), (jnp.ones_like(root),))
    slope = lax.stop_gradient(slope)
    smooth = jnp.isfinite(residual) & (abs(slope) > 0)
    shift = jnp.where(smooth, residual - lax.stop_gradient(residual), 0) / jnp.where(smooth, slope, 1)
    return jnp.where(jnp.arange(count) < changes.sum(1, keepdims=True), root - shift, probes[:, :1])
