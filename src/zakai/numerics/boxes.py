"""Where to put a lattice: axes that suit a law and its noise, how far the law reaches, and where a product peaks."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.autodiff import choice
from zakai.numerics.lattice import SignedLog
from zakai.numerics.matrices import factorise
from zakai.numerics.trees import Numbers
from zakai.numerics.xla import small_matmul

_TILTS = np.array([0.55, 1.1, 3.0, 9.0])
"""The exponents that Chernoff's bound tries, as multiples of the best one for a standard normal law."""


class Box(NamedTuple):
    """The map u ↦ centre + axes @ u."""

    centre: Array
    axes: Array

    def __call__(self, u: Array) -> Array:
        return self.centre + sum(u[:, a, None] * axis for a, axis in enumerate(self.axes.T))

    def around(self, inner: "Box") -> "Box":
        """This map after the inner one."""
        return Box(self.centre + small_matmul(self.axes, inner.centre), small_matmul(self.axes, inner.axes))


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
    apart = small_matmul(turn.T * known, turn)
    variances, second = (
        a[..., ::-1] for a in jnp.linalg.eigh(small_matmul(small_matmul(inverse, still), inverse.T) - apart)
    )
    inverse, axes = small_matmul(second.T, inverse), scale[:, None] * small_matmul(turn * root, second)

    inverse, axes, variances = choice((inverse, axes, variances))
    change = small_matmul(small_matmul(inverse, noise - still), inverse.T)
    variances = jnp.where(variances > 1e-14 * variances.max(), variances, 0)
    tilt, variances = factorise(jnp.diag(variances) + change)[:2]
    off = tilt.T - jnp.eye(len(tilt))
    return (
        Box(centre, small_matmul(axes, tilt.T)),
        small_matmul(jnp.eye(len(off)) - off + small_matmul(off, off), inverse),
        variances,
    )


def reach(z: Array, masses: SignedLog, variances: Array, log_tail_cutoff: float, count: int) -> tuple[Array, Array]:
    """Bounds on each whitened coordinate, beyond which the points plus their noise have a mass below the cutoff.

    They are Chernoff's, P(z > c) ≤ E exp(λ(z - c)). Exponentials are smooth, so the ripples of signed masses cancel
    in them. The bounds leave room for a cell's blur on a lattice of `count` nodes.
    """
    z, masses, variances = lax.stop_gradient((z, masses, jnp.broadcast_to(variances, z.shape)))
    rate = jnp.sqrt(2 * log_tail_cutoff) * _TILTS
    tilt = jnp.stack([-rate, rate])[..., None, None]
    values, top = SignedLog(masses.factor, masses.log + tilt * z.T + tilt**2 * variances.T / 2).plain()
    log_moment = top + jnp.log(jnp.maximum(abs(values.sum(-1)), 1e-4))
    # Where ripples drown even the gentlest exponential, following them would widen the lattice and make them worse.
    drowned = jnp.minimum(values[:, 0], 0).sum(-1) < -0.1 * jnp.maximum(values[:, 0], 0).sum(-1)
    most = jnp.where(drowned, 1.2 * jnp.sqrt(2 * log_tail_cutoff), jnp.inf)
    cell = jnp.zeros(z.shape[1])
    for _ in range(3):
        bounds = jnp.clip(
            ((log_moment + log_tail_cutoff) / rate[:, None] + rate[:, None] * cell**2 / 2).min(1), 1, most
        )
        cell = jnp.minimum(bounds.sum(0) / count, 0.7)
    return choice((-bounds[0], bounds[1]))


def zoom(
    probe: Callable[[Box], tuple[Array, Array]], start: Box, log_tail_cutoff: float, count: int, across: Numbers
) -> Box:
    """Shrink and turn a box on [-1, 1]^dim around where a log density is within the cutoff of its peak.

    `probe` gives points of a box in its own coordinates, and the log density there in the shape of a lattice. The last
    axis of the result is the one along which the quadratic form `across`, in the start's coordinates, is largest.
    """
    dim, cell = len(start.centre), 2 / (count - 1)

    def shrink(state: tuple[Box, Array, Array]) -> tuple[Box, Array, Array]:
        inner, _, rounds = state
        u, values = probe(start.around(inner))
        values = jnp.maximum(jnp.where(jnp.isnan(values), -jnp.inf, values), -1e300)
        # A peak between two nodes exceeds the nearer by at most an eighth of their second difference.
        padded, hoped = jnp.pad(values, 1, constant_values=-1e300), values
        for axis in range(dim):
            sides = [
                tuple(slice(k, k + n) if a == axis else slice(1, -1) for a, n in enumerate(values.shape))
                for k in (0, 2)
            ]
            left, right = (jnp.where(padded[side] > -1e300, values - padded[side], 0) for side in sides)
            hoped += jnp.where((left >= 0) & (right >= 0), (left + right) / 4, 0)
        keep = (hoped >= values.max() - log_tail_cutoff).ravel()

        spreads, turn = jnp.linalg.eigh(covariance(u, keep / keep.sum())[1])
        root = jnp.sqrt(spreads + cell**2 / 2)
        shape = small_matmul(inner.axes, turn * root)
        second = jnp.linalg.eigh(small_matmul(shape.T, small_matmul(across, shape)))[1]
        axes, inverse = small_matmul(turn * root, second), small_matmul(second.T, turn.T / root[:, None])
        v = inverse @ u.T
        bounds = jnp.where(keep, jnp.stack([-v, v]), -jnp.inf).max(-1) + 1.2 * cell * jnp.sqrt((inverse**2).sum(1))
        half = bounds.mean(0)
        ratio = (half * root).prod()
        better = inner.around(Box(small_matmul(axes, bounds[1] - half), axes * half))
        return Box(*(jnp.where(ratio < 1, a, b) for a, b in zip(better, inner, strict=True))), ratio, rounds + 1

    turn = jnp.linalg.eigh(across)[1]
    state = Box(jnp.zeros(dim), turn * abs(turn).sum(0)), jnp.zeros(()), jnp.array(0)
    return choice(start.around(lax.while_loop(lambda state: (state[1] < 0.6) & (state[2] < 40), shrink, state)[0]))
