"""Where to put a lattice: axes that suit a law and its noise, how far the law reaches, and where a product peaks."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.lattice import Scaled
from zakai.numerics.matrices import factorise, product

_TILTS = np.array([0.55, 1.1, 3.0, 9.0])


class Box(NamedTuple):
    """The map u ↦ centre + axes @ u."""

    centre: Array
    axes: Array

    def __call__(self, u: Array) -> Array:
        return self.centre + product(u, self.axes.T)


def covariance(x: Array, weights: Array) -> tuple[Array, Array]:
    """Mean and covariance of weighted points (n, dim). A coordinate that all share has a variance of exactly zero."""
    origin = x[jnp.argmax(weights)]
    shift = weights @ (x - origin)
    centred = x - origin - shift
    return origin + shift, (weights * centred.T) @ centred


def whiten(x: Array, weights: Array, noise: Array) -> tuple[Box, Array, Array]:
    """Axes in which the points plus this noise have unit covariance, and the noise has independent components.

    Returns them with their inverse and the noise's variances. A state with no spread at all has no part in any axis.
    The axes follow the noise in the derivative too, for it must stay diagonal; nothing else about them matters.
    """
    centre, cov = covariance(x, lax.stop_gradient(weights))
    cov, still = lax.stop_gradient((cov + noise, noise))
    scale = jnp.sqrt(abs(jnp.diag(cov)))
    known = scale <= lax.stop_gradient(2e-16 * abs(centre)) + 1e-140
    scale, per_scale = jnp.where(known, 0, scale), jnp.where(known, 0, 1 / scale)
    spreads, turn = jnp.linalg.eigh(per_scale[:, None] * cov * per_scale + jnp.diag(known * 1.0))
    root = jnp.sqrt(jnp.maximum(abs(spreads), 1e-14))
    inverse = turn.T * per_scale / root[:, None]
    apart = product(turn.T * known, turn)
    variances, second = (a[..., ::-1] for a in jnp.linalg.eigh(product(product(inverse, still), inverse.T) - apart))
    inverse, axes = product(second.T, inverse), scale[:, None] * product(turn * root, second)

    change = product(product(inverse, noise - still), inverse.T)
    variances = jnp.where(variances > 1e-14 * variances.max(), variances, 0)
    tilt, variances = factorise(jnp.diag(variances) + change)[:2]
    off = tilt.T - jnp.eye(len(tilt))
    return Box(centre, product(axes, tilt.T)), product(jnp.eye(len(off)) - off + product(off, off), inverse), variances


def reach(z: Array, masses: Scaled, variances: Array, depth: Array, count: Array) -> tuple[Array, Array]:
    """Bounds on each whitened coordinate, beyond which the points plus their noise have a mass below exp(-depth).

    They are Chernoff's, P(z > c) ≤ E exp(λ(z - c)). Exponentials are smooth, so the ripples of signed masses cancel
    in them. The bounds leave room for a cell's blur on a lattice of `count` nodes.
    """
    z, masses, variances = lax.stop_gradient((z, masses, jnp.broadcast_to(variances, z.shape)))
    rate = jnp.sqrt(2 * depth) * _TILTS
    tilt = jnp.stack([-rate, rate])[..., None, None]
    values, top = Scaled(masses.factor, masses.log + tilt * z.T + tilt**2 * variances.T / 2).plain()
    log_moment = top + jnp.log(jnp.maximum(abs(values.sum(-1)), 1e-4))
    cell = jnp.zeros(z.shape[1])
    for _ in range(3):
        bounds = jnp.maximum(((log_moment + depth) / rate[:, None] + rate[:, None] * cell**2 / 2).min(1), 1)
        cell = jnp.minimum(bounds.sum(0) / count, 0.7)
    return -bounds[0], bounds[1]


def zoom(probe: Callable[[Box], tuple[Array, Array]], box: Box, depth: Array, count: Array) -> Box:
    """Shrink and turn a box on [-1, 1]^dim around where a log density is within `depth` of its peak.

    `probe` gives points of a box, as (..., dim) in its own coordinates, and the log density there. The last axis of
    the result is the direction that shrank most.
    """
    dim, start = len(box.centre), box

    def shrink(state: tuple[Box, Array, Array]) -> tuple[Box, Array, Array]:
        inner, _, rounds = state
        u, values = probe(Box(start(inner.centre[None])[0], product(start.axes, inner.axes)))
        values = jnp.where(jnp.isnan(values), -jnp.inf, values)
        hoped = values
        for axis in range(dim):
            # A peak between two nodes exceeds the nearer by at most an eighth of their second difference.
            falls = [values - jnp.roll(values, shift, axis) for shift in (1, -1)]
            falls = [jnp.where(jnp.isfinite(fall), fall, 0) for fall in falls]
            hoped += jnp.where((falls[0] >= 0) & (falls[1] >= 0), (falls[0] + falls[1]) / 4, 0)
        keep, u, cell = (hoped >= values.max() - depth).ravel(), u.reshape(-1, dim), 2 / (count - 1)
        _, cov = covariance(u, keep / keep.sum())
        root = jnp.linalg.cholesky(cov + cell**2 / 2 * jnp.eye(dim))
        axes = product(root, jnp.linalg.svd(product(inner.axes, root))[2].T)
        inverse = jnp.linalg.inv(axes)
        v, margin = product(u, inverse.T), 1.2 * cell * jnp.linalg.norm(inverse, axis=1)
        low = v.min(0, where=keep[:, None], initial=jnp.inf) - margin
        high = v.max(0, where=keep[:, None], initial=-jnp.inf) + margin
        found = Box(product(axes, (low + high) / 2), axes * (high - low) / 2)
        ratio = abs(jnp.linalg.det(found.axes))
        better = Box(inner(found.centre[None])[0], product(inner.axes, found.axes))
        return Box(*(jnp.where(ratio < 1, a, b) for a, b in zip(better, inner, strict=True))), ratio, rounds + 1

    state = Box(jnp.zeros(dim), jnp.eye(dim)), jnp.zeros(()), jnp.array(0)
    inner, _, _ = lax.while_loop(lambda state: (state[1] < 0.6) & (state[2] < 40), shrink, state)
    return Box(start(inner.centre[None])[0], product(start.axes, inner.axes))
