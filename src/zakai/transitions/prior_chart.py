"""The prior in coordinates where a uniform lattice suits it: unbounded, of unit width, and with short tails.

Each of the prior's laws is centred and scaled. A heavy tail is drawn in by sinh, and a finite end is approached doubly
exponentially (Takahasi and Mori, 1974), so that the trapezoid rule converges quickly in u.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law, LogNormal, MultiNormal, MultiStudentT, Normal, Point, Stationary
from zakai.laws.on_grid.measure import extent
from zakai.laws.state_space import StateSpace
from zakai.model.feynman_kac import FeynmanKac, Transition
from zakai.model.table import Steps
from zakai.numerics.matrices import psd_sqrt
from zakai.numerics.precision import namespace, traced
from zakai.numerics.trees import Numbers
from zakai.transitions.affine import stationary
from zakai.transitions.stationary import Equilibrium


def prior_chart(fk: FeynmanKac, step: Steps) -> Callable[[Numbers], tuple[Array, Array]]:
    """The function from a point u (states,) of the chart to its state, and to the prior's log density in u."""
    space, priors = fk.space, fk.initial(step)
    if any(isinstance(law, Stationary) for law in priors):
        if not fk.structure.affine_transition or (space.bounded | space.periodic).any():
            equilibrium = prior_law(fk, step)
            return lambda u: _scalar(equilibrium, u, space, slice(1))
        mean, cov = stationary(fk, step)
        chol = psd_sqrt(cov)

    def chart(u: Array) -> tuple[Array, Array]:
        x, total = jnp.zeros(fk.dim), jnp.zeros(())
        start = 0
        for index in range(len(priors)):
            law = fk.initial(step, x)[index]  # given the states so far
            states = slice(start, start + law.size)
            start += law.size
            if isinstance(law, Point | Stationary):
                part = law.value if isinstance(law, Point) else (mean + chol @ u)[states]
                log_density = Normal(0.0, 1.0).logpdf(u[states]).sum()
            else:
                part, log_density = law_chart(law, u[states], space, states)
            x = x.at[states].set(part)
            total += log_density
        return x, total

    return chart


def law_chart(law: Law, u: Array, space: StateSpace, states: slice) -> tuple[Array, Array]:
    """For one law of these states: the value that a point u of its chart stands for, and its log density in u."""
    return _joint(law, u) if isinstance(law, MultiNormal | MultiStudentT) else _scalar(law, u, space, states)


def _joint(law: MultiNormal | MultiStudentT, u: Array) -> tuple[Array, Array]:
    chol = jnp.linalg.cholesky(law.cov)
    v, slope = (jnp.sinh(u), jnp.cosh(u)) if law.heavy else (u, 1 + 0 * u)
    x = law.loc + chol @ v
    return x, law.logpdf(x) + jnp.log(jnp.diag(chol) * slope).sum()


def _scalar(law: Law, u: Array, space: StateSpace, states: slice) -> tuple[Array, Array]:
    """Independent components, each cut to its state's range."""
    floor, ceiling = np.array(space.low[states]), np.array(space.high[states])
    if isinstance(law, LogNormal) and (floor <= 0).all() and np.isinf(ceiling).all():
        return jnp.exp(law.log_mean + law.log_sd * u), Normal(0.0, 1.0).logpdf(u).sum()
    ends = extent(law)
    low = namespace(ends[0]).maximum(ends[0], floor)
    high = namespace(ends[1]).minimum(ends[1], ceiling)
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


def _log_mass(law: Law, floor: np.ndarray, ceiling: np.ndarray) -> Numbers:
    """The log of the law's mass within the bounds, each of which counts only where it cuts the support."""
    if not (np.isfinite(floor) | np.isfinite(ceiling)).any() or isinstance(law, Equilibrium):
        return 0.0
    middle = lax.stop_gradient(jnp.reshape(law.landmarks()[0], (-1, len(floor)))[0])
    cuts_low, cuts_high = floor > law.support[0], ceiling < law.support[1]
    low, high = jnp.where(cuts_low, floor, middle), jnp.where(cuts_high, ceiling, middle)
    # Subtract in the tail where the masses are small.
    upper = cuts_low & (low > middle)
    larger = jnp.where(upper, law.logsf(low), jnp.where(cuts_high, law.logcdf(high), 0))
    smaller = jnp.where(upper, law.logsf(high), law.logcdf(low))
    subtracts = jnp.where(upper, cuts_high, cuts_low)
    return (larger + jnp.log1p(-jnp.where(subtracts, jnp.exp(smaller - larger), 0))).sum()


def _confine(centre: Array, scale: Array, v: Array, low: Numbers, high: Numbers) -> Array:
    """centre + scale · v, bent so as to approach a finite end doubly exponentially."""
    x = centre + scale * v
    if not traced(low, high) and np.isinf([low, high]).all():
        return x
    ends = jnp.stack([low, high])
    signs = np.array([[1], [-1]])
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


def prior_law(fk: FeynmanKac, step: Steps) -> Law:
    """The prior of a model with one state. It stays a `Stationary` marker only where it has no closed form."""
    space = fk.space
    (law,) = fk.initial(step)
    if not isinstance(law, Stationary) or space.periodic[0]:
        return law
    if fk.structure.affine_transition and not space.bounded[0]:
        mean, cov = stationary(fk, step)
        return Normal(mean[0], jnp.sqrt(cov[0, 0]))
    if fk.discrete_time:
        return law
    return Equilibrium(lambda x: scalar_moments(fk.transition(step), x, step.start), space.low[0], space.high[0])


def scalar_moments(transition: Transition, x: Array, t: Array) -> tuple[Array, Array]:
    """The drift b and the squared diffusion a of one state, as scalars."""
    return transition.b(x[None], t)[0], (transition.C(x[None], t) ** 2).sum()
