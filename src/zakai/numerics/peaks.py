"""Quadrature for g(u) N(u; 0, I), where g may be sharp, far out, heavy-tailed, discontinuous or of two modes.

Along a line, a scan finds the peaks, each is zoomed in on without derivatives, and Gauss panels widen geometrically
away from them. In two or three dimensions such lines cross the sharpest ridge of g, which may bend between them.
Nodes are arbitrary, so they have no derivative, except those at a jump of g.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.hermite_e import hermegauss

from zakai.numerics.matrices import modified_cholesky, substitute
from zakai.numerics.newton import newton_mode
from zakai.numerics.quadrature import crossings, panels
from zakai.numerics.xla import small_matmul

Function = Callable[[Array], Array]

_FAR = 6 * 1.6 ** np.arange(1, 5), 40 * 6.0 ** np.arange(1, 9)
SCAN = np.concatenate([-np.concatenate(_FAR)[::-1], np.linspace(-6, 6, 25) + 0.013, *_FAR])
"""Off centre, so that the two modes of a symmetric g do not tie."""

BULK = np.linspace(-9, 9, 7)
"""Ends of panels that cover the normal law, wherever the peaks of g are."""

MOST_BREAKPOINTS = 4
"""On a line."""

SIDE_PANELS = 9
"""On each side of a peak, from its own width out to that of the normal law."""

MOST_ZOOMS = 40
"""Each narrows a peak's bracket about fourfold, so these reach rounding from the far end of the scan."""

RESOLVED = 0.7
"""Nats. A peak is resolved once the ends of its bracket are so near its top."""


class _Bracket(NamedTuple):
    """Round each of three peaks: all fields but `zooms` are (3, 1)."""

    zooms: Array
    done: Array
    low: Array
    centre: Array
    high: Array


def line_rule(log_g: Function, breakpoints: Function, points: int, flat: bool = False) -> tuple[Array, Array, Array]:
    """Nodes (n,) and weights for ds, that suit g(s) N(s; 0, 1), or g alone if `flat`; and the highest peak.

    `breakpoints(s)` is a vector that changes sign wherever g is not smooth. Each panel has so many `points`.
    """
    scan = jnp.asarray(SCAN)
    edges = [jnp.asarray(SCAN if flat else BULK)]
    if jax.eval_shape(breakpoints, scan[0]).size:
        found = crossings(jax.vmap(jax.vmap(breakpoints)), scan[None], MOST_BREAKPOINTS)[0]
        edges.append(jnp.where(found == SCAN[0], BULK[0], found))
        # g may be positive only between two breakpoints, so the scan looks there too.
        found = _sorted(lax.stop_gradient(edges[-1]))
        scan = _sorted(jnp.concatenate([scan, (found[1:] + found[:-1]) / 2]))
    _, _, low, centre, high = _find_peaks(log_g, scan, flat)
    width = jnp.clip(high - low, 1e-15 * abs(centre) + 1e-100, 2)
    offsets = width * jnp.exp(jnp.log(9 / width) * np.linspace(0, 1, SIDE_PANELS) ** 1.3)
    ends = _sorted(jnp.concatenate([*edges, centre[:, 0], (centre - offsets).ravel(), (centre + offsets).ravel()]))
    nodes, weights = panels(ends[:-1], ends[1:], points)
    return nodes.ravel(), weights.ravel(), centre[0, 0]


def _find_peaks(log_g: Function, scan: Array, flat: bool) -> _Bracket:
    """Two peaks of the product, and one of g, whose spike between two nodes may leave no peak in the product."""

    def heights(s: Array) -> Array:
        logs = lax.stop_gradient(jax.vmap(log_g)(s.ravel())).reshape(s.shape)
        return jnp.where(jnp.isnan(logs), -jnp.inf, logs)

    half_precision = np.zeros((3, 1)) if flat else np.array([[0.5], [0.5], [0]])
    logs = heights(scan)
    product = logs - half_precision[0] * scan**2
    first = product.argmax()
    others = jnp.where(_local_maxima(product) & (jnp.arange(len(scan)) != first), product, -jnp.inf)
    spikes = jnp.where(_local_maxima(logs), product, -jnp.inf)
    picks = jnp.stack([first, *(jnp.where(a.max() > -jnp.inf, a.argmax(), first) for a in (others, spikes))])
    fractions = np.linspace(0, 1, 9)

    def zoom(bracket: _Bracket) -> _Bracket:
        """To the best of nine points, the fifth of which is the centre, and its neighbours."""
        zooms, done, low, centre, high = bracket
        s = jnp.concatenate([low + (centre - low) * fractions[:-1:2], centre + (high - centre) * fractions[::2]], 1)
        logs = heights(s) - half_precision * s**2
        best = jnp.where(logs[:, 4] >= logs.max(1), 4, logs.argmax(1))
        near = jnp.clip(best[:, None] + np.arange(-1, 2), 0, 8)
        logs, s = jnp.take_along_axis(logs, near, 1), jnp.take_along_axis(s, near, 1)
        resolved = ~((logs[:, 1:2] - logs > RESOLVED) & (logs > -jnp.inf)).any(1, keepdims=True)
        narrowed = (jnp.where(done, old, s[:, [k]]) for k, old in enumerate((low, centre, high)))
        return _Bracket(zooms + 1, done | resolved, *narrowed)

    around = (scan[jnp.clip(picks + k, 0, len(scan) - 1)][:, None] for k in (-1, 0, 1))
    start = _Bracket(jnp.zeros((), int), jnp.zeros((3, 1), bool), *around)
    return lax.while_loop(lambda bracket: (bracket.zooms < MOST_ZOOMS) & ~bracket.done.all(), zoom, start)


def posterior_rule(log_g: Function, breakpoints: Function, dim: int, points: int) -> tuple[Array, Array, Array]:
    """Nodes (n, dim) and weights (n,) for du that suit g(u) N(u; 0, I), and the peak (n, dim) of each node's line.

    `breakpoints` and `points` are as in `line_rule`.
    """
    if dim == 1:
        s, weights, peak = line_rule(lambda s: log_g(s[None]), lambda s: breakpoints(s[None]), points)
        return s[:, None], weights, jnp.full((len(s), 1), peak)

    def log_f(u: Array) -> Array:
        value = log_g(u) - (u * u).sum() / 2
        return jnp.where(jnp.isnan(value), -jnp.inf, value)

    mode, precision = newton_mode(log_f, dim)
    axes = _frame(precision - np.eye(dim), mode)
    T, D, _ = modified_cholesky(small_matmul(axes, small_matmul(precision, axes.T)))
    # With the first axis integrated out, Laplace's law of the others has these independent parts.
    spreads = small_matmul(substitute(T, jnp.eye(dim)).T * lax.rsqrt(jnp.maximum(D, 1))[:, None], axes)[1:]
    order = 2 * points if dim == 2 else points + 1
    offsets, outer_weights = jax.vmap(lambda spread: _stretched_hermite(log_f, mode, spread, order))(spreads)
    index = np.indices((order,) * (dim - 1)).reshape(dim - 1, -1).T
    which = np.arange(dim - 1)
    # Each line runs along the first axis, from an origin in the plane across it.
    origins = mode + small_matmul(offsets[which, index], spreads)
    origins -= small_matmul(origins, axes[0])[:, None] * axes[0]

    def along_line(origin: Array) -> tuple[Array, Array, Array]:
        s, weights, peak = line_rule(
            lambda s: log_g(origin + s * axes[0]), lambda s: breakpoints(origin + s * axes[0]), points
        )
        return origin + s[:, None] * axes[0], weights, origin + jnp.full((len(s), 1), peak) * axes[0]

    nodes, weights, peaks = jax.vmap(along_line)(origins)
    outer_weights = outer_weights[which, index].prod(1) * lax.rsqrt(jnp.maximum(D[1:], 1)).prod()
    return nodes.reshape(-1, dim), (outer_weights[:, None] * weights).ravel(), peaks.reshape(-1, dim)


def _stretched_hermite(log_f: Function, mode: Array, spread: Array, order: int) -> tuple[Array, Array]:
    """Hermite's rule for ds along mode + s spread.

    Its last nodes are moved out to where f has fallen as far as the normal law has at them.
    """
    z, w = hermegauss(order)
    reaches = z[-1] * 1.3 ** np.arange(16)
    logs = jax.vmap(log_f)(mode + np.append(reaches, -reaches)[:, None] * spread).reshape(2, -1).max(0)
    reach = jnp.where(lax.stop_gradient(log_f(mode) - logs) < min(z[-1] ** 2 / 2, 16), reaches, z[-1]).max()
    bend = jnp.log(reach / z[-1]) * (z / z[-1]) ** 2
    return jnp.exp(bend) * z, w * np.exp(z**2 / 2) * jnp.exp(bend) * (1 + 2 * bend)


def orthonormal(vectors: Array, count: int) -> Array:
    """Gram–Schmidt on the rows, longest first: `count` of them, which are zero once their span is used up."""

    def pick(rest: Array, _: None) -> tuple[Array, Array]:
        squares = (rest * rest).sum(1)
        remains = squares > 1e-26 * (vectors * vectors).sum(1)
        best = jnp.where(remains, squares, -1).argmax()
        axis = jnp.where(remains[best], rest[best] * lax.rsqrt(jnp.where(remains[best], squares[best], 1)), 0)
        for _again in range(2):
            rest = rest - small_matmul(rest, axis)[:, None] * axis
        return rest, axis

    return lax.scan(pick, vectors, length=count)[1]


def _local_maxima(logs: Array) -> Array:
    padded = jnp.pad(logs, 1, constant_values=jnp.inf)
    return (logs > padded[:-2]) & (logs >= padded[2:])


def _sorted(a: Array) -> Array:
    """By counting, which for a short vector compiles into the loop round it."""
    index = np.arange(len(a))
    ranks = ((a < a[:, None]) | ((a == a[:, None]) & (index < index[:, None]))).sum(1)
    return jnp.where(ranks == index[:, None], a, 0).sum(1)


def _frame(curvature: Array, mode: Array) -> Array:
    """Orthonormal axes, the first along that in which g changes most. Its slope at the mode is the mode itself."""
    change = small_matmul(curvature, curvature) + mode[:, None] * mode
    for _ in range(3):
        change = small_matmul(change, change) / (jnp.trace(change) ** 2 + 1e-200)
    # An oblique line is the safest across a g that is flat but for its jumps.
    first = orthonormal(jnp.concatenate([change, 1e-3 * np.sqrt(np.arange(1, len(mode) + 1))[None]]), 1)
    return orthonormal(jnp.concatenate([2 * first, np.eye(len(mode))]), len(mode))
