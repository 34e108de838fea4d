"""A named law of one state as weighted points, fine enough for any function that is smooth between given edges."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law, Normal, Point, VonMises
from zakai.laws.state_space import StateSpace
from zakai.numerics.autodiff import where_defined
from zakai.numerics.precision import traced
from zakai.numerics.quadrature import panels

_OUTWARDS = np.concatenate([[0, 1, 2, 3, 4.5, 6, 8, 11, 16, 24], 40 * 4.0 ** np.arange(20)])
_INWARDS = 0.25 ** np.arange(1, 18)
_SMOOTH = np.append(_OUTWARDS[:11], _OUTWARDS[-1]), np.append(0.25 ** np.arange(-1, 4), _INWARDS[-1])
"""A Gaussian has no long tail and no power at an end. A chain that varies integrates one for each node of each row."""
_POINTS = 16


def law_nodes(law: Law, space: StateSpace, edges: Array, spacing: float) -> tuple[Array, Array]:
    """Points and masses of the law, cut to the state's bounds and renormalised."""
    if isinstance(law, Point):
        return jnp.reshape(law.value, 1) + 0.0, jnp.ones(1)
    x, masses, _ = _within(law, space, edges, spacing)
    return x, masses / masses.sum()


def log_share(law: Law, space: StateSpace) -> Array | float:
    """The log of the law's mass within the state's bounds."""
    low, high = law.support
    if not space.bounded[0] or not traced(low, high) and np.all((low >= space.low[0]) & (high <= space.high[0])):
        return 0.0
    _, masses, top = _within(law, space, jnp.zeros(0), 1.0)
    return jnp.log(masses.sum()) + top


def _within(law: Law, space: StateSpace, edges: Array, spacing: float) -> tuple[Array, Array, Array]:
    """Points within the state's bounds, the law's masses there divided by exp(top), and top.

    Panels grow away from each of the law's bumps, and shrink towards the ends of its support, where the density may
    be a power of the distance. The mass between such an end and the last panel follows from that power.
    """

    def logpdf(x: Array) -> Array:
        return jnp.reshape(law.logpdf(x), ())

    centres, scales = (jnp.ravel(part) for part in law.landmarks())
    outwards, inwards = _SMOOTH if isinstance(law, Normal) else (_OUTWARDS, _INWARDS)
    offsets = lax.stop_gradient(scales[:, None] * spacing) * np.concatenate([-outwards[1:], outwards])
    marks = (centres[:, None] + offsets).ravel()
    low, high = (jnp.reshape(end, ()) for end in extent(law))
    ends = jnp.stack([jnp.maximum(low, space.low[0]), jnp.minimum(high, space.high[0])])
    closed = jnp.isfinite(ends)
    ends = jnp.where(closed, ends, lax.stop_gradient(jnp.stack([marks.min(), marks.max()])))
    span = lax.stop_gradient(jnp.minimum(scales.min() * spacing, ends[1] - ends[0]))
    gaps = lax.stop_gradient(jnp.maximum(span * inwards, 1e-11 * jnp.minimum(abs(ends)[:, None], 1e8 * span)))
    graded = ends[:, None] + np.array([[1], [-1]]) * gaps
    cuts = jnp.sort(jnp.clip(jnp.concatenate([marks, graded.ravel(), edges]), *graded[:, -1]))
    x, dx = (part.ravel() for part in panels(cuts[:-1], cuts[1:], _POINTS))

    last = graded[:, -1]
    near = lax.stop_gradient(abs(last - ends))
    log_density = where_defined(logpdf, jnp.concatenate([x, last, 2 * last - ends]))
    top = lax.stop_gradient(log_density.max())
    density = jnp.exp(log_density[:-2] - top)
    power = jnp.where(jnp.isfinite(log_density[-4:-2] + log_density[-2:]), log_density[-2:] - log_density[-4:-2], 0)
    masses = density * jnp.concatenate([dx, jnp.where(closed, near / jnp.maximum(1 + power / np.log(2), 1e-6), 0)])
    return jnp.concatenate([x, last]), masses, top


def extent(law: Law) -> tuple[Array, Array]:
    """Where a law's mass lies: its support, or one turn if its density repeats, as that of an angle does."""
    low, high = law.support
    if not any(isinstance(part, VonMises) for part in jax.tree.leaves(law, lambda part: isinstance(part, VonMises))):
        return low, high
    centre = lax.stop_gradient(jnp.reshape(law.landmarks()[0], (-1, *law.shape))[0])
    return centre - np.pi, centre + np.pi
