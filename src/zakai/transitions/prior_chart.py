"""The prior in coordinates where a uniform lattice suits it: unbounded, of unit width, and with short tails."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law, LogNormal, MultiNormal, MultiStudentT, Normal, Point, Stationary
from zakai.laws.on_grid.measure import extent
from zakai.laws.state_space import StateSpace
from zakai.model.feynman_kac import FeynmanKac, Transition
from zakai.model.table import Steps
from zakai.numerics.matrices import factorise
from zakai.numerics.precision import namespace, traced
from zakai.numerics.trees import Numbers
from zakai.transitions.affine import stationary
from zakai.transitions.stationary import Equilibrium


def prior_chart(fk: FeynmanKac, row: Steps) -> Callable[[Numbers], tuple[Array, Array]]:
    """The function from a point u of the chart to its state, and to the prior's log density with respect to u."""
    dim, space, blocks = fk.dim, fk.space, fk.initial(row)
    settled: Any = None
    if any(isinstance(law, Stationary) for law in blocks):
        if fk.structure.affine_transition and not (space.bounded | space.periodic).any():
            mean, cov = stationary(fk, row)
            unit, variances = factorise(cov)[:2]
            settled = mean, unit.T * jnp.sqrt(jnp.where(variances == 0, 1, variances)) * (variances != 0)
        else:
            law = prior_law(fk, row)
            return lambda u: _scalar(law, u, space, slice(1))

    def chart(u: Array) -> tuple[Array, Array]:
        x, total, start = jnp.zeros(dim), jnp.zeros(()), 0
        for index, block in enumerate(blocks):
            law, states = fk.initial(row, x)[index], slice(start, start := start + block.size)
            if isinstance(law, Point | Stationary):
                part = law.value if isinstance(law, Point) else (settled[0] + settled[1] @ u)[states]
                log_density = Normal(0.0, 1.0).logpdf(u[states]).sum()
            elif isinstance(law, MultiNormal | MultiStudentT):
                part, log_density = _joint(law, u[states])
            else:
                part, log_density = _scalar(law, u[states], space, states)
            x, total = x.at[states].set(part), total + log_density
        return x, total

    return chart


def _joint(law: Any, u: Array) -> tuple[Array, Array]:
    root = jnp.linalg.cholesky(law.cov)
    v, slope = (jnp.sinh(u), jnp.cosh(u)) if law.heavy else (u, 1 + 0 * u)
    x = law.loc + root @ v
    return x, law.logpdf(x) + jnp.log(jnp.diag(root) * slope).sum()


def _scalar(law: Law, u: Array, space: StateSpace, states: slice) -> tuple[Array, Array]:
    """Independent components, each cut to its state's range."""
    floor, ceiling = np.array(space.low[states]), np.array(space.high[states])
    if isinstance(law, LogNormal) and (floor <= 0).all() and np.isinf(ceiling).all():
        return jnp.exp(law.log_mean + law.log_sd * u), Normal(0.0, 1.0).logpdf(u).sum()
    ends = extent(law)
    low, high = namespace(ends[0]).maximum(ends[0], floor), namespace(ends[1]).minimum(ends[1], ceiling)
    centres, scales = (jnp.reshape(part, (-1, len(u))) for part in law.landmarks())
    scale = jnp.minimum(scales.max(0) + jnp.ptp(centres, axis=0) / 2, (high - low) / 4)
    centre = jnp.clip((centres.min(0) + centres.max(0)) / 2, low, high)

    def place(u: Array) -> Array:
        return _confine(centre, scale, jnp.sinh(u) if law.heavy else u, low, high)

    x, slope = jax.jvp(place, (u,), (jnp.ones_like(u),))
    inside = (x > low) & (x < high) & (slope > 0)
    x = jnp.where(inside, x, lax.stop_gradient(place(0 * u)))
    log_density = jnp.where(inside, law.logpdf(x) + jnp.log(jnp.where(inside, slope, 1)), -jnp.inf)
    return x, log_density.sum() - _log_mass(law, floor, ceiling)


def _log_mass(law: Law, floor: np.ndarray, ceiling: np.ndarray) -> Any:
    """The log of the law's mass within the bounds, each of which counts only where it cuts the support."""
    if not (np.isfinite(floor) | np.isfinite(ceiling)).any() or isinstance(law, Equilibrium):
        return 0.0
    middle = lax.stop_gradient(jnp.reshape(law.landmarks()[0], (-1, len(floor)))[0])
    cuts = floor > law.support[0], ceiling < law.support[1]
    low, high = jnp.where(cuts[0], floor, middle), jnp.where(cuts[1], ceiling, middle)
    # Subtract in the tail where the masses are small.
    upper = cuts[0] & (low > middle)
    larger = jnp.where(upper, law.logsf(low), jnp.where(cuts[1], law.logcdf(high), 0))
    smaller = jnp.where(upper, law.logsf(high), law.logcdf(low))
    return (larger + jnp.log1p(-jnp.where(jnp.where(upper, cuts[1], cuts[0]), jnp.exp(smaller - larger), 0))).sum()


def _confine(centre: Array, scale: Array, v: Array, low: Any, high: Any) -> Array:
    """centre + scale · v, bent so as to approach a finite end doubly exponentially."""
    x = centre + scale * v
    if not traced(low, high) and np.isinf([low, high]).all():
        return x
    ends, signs = jnp.stack([low, high]), np.array([[1], [-1]])
    closed = jnp.isfinite(ends)
    ends = jnp.where(closed, ends, centre)
    push = closed * jnp.exp(jnp.minimum(signs * (ends - x) / scale, 6.5))
    inside = signs * (x - ends) / scale - push + push[::-1]
    # softplus(d) = max(d, 0) + excess. Measuring from the nearer end keeps the distance to it accurate.
    excess = closed * jnp.log1p(jnp.exp(-abs(inside)))
    distance = jnp.where(closed, jnp.maximum(inside, 0), inside) + excess
    distance -= (closed * jnp.maximum(-inside, 0) + excess)[::-1]
    from_low, from_high = ends + signs * scale * distance
    return jnp.where(v < 0, from_low, from_high)


def prior_law(fk: FeynmanKac, row: Steps) -> Law:
    """The prior of a model with one state. It stays a `Stationary` marker only where it has no closed form."""
    (law,), space = fk.initial(row), fk.space
    if not isinstance(law, Stationary) or space.periodic[0]:
        return law
    if fk.structure.affine_transition and not space.bounded[0]:
        mean, cov = stationary(fk, row)
        return Normal(mean[0], jnp.sqrt(cov[0, 0]))
    if fk.discrete_time:
        return law
    return Equilibrium(lambda x: scalar_moments(fk.transition(row), x, row.start), space.low[0], space.high[0])


def scalar_moments(transition: Transition, x: Array, t: Array) -> tuple[Array, Array]:
    """The drift b and the squared diffusion a of one state, as scalars."""
    return transition.b(x[None], t)[0], (transition.C(x[None], t) ** 2).sum()
