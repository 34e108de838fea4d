"""Keep rare values of a discrete state alive among particles.

A switch with a chance of 1e-7 is never drawn, so particles are drawn from laws in which nothing that can happen is
rare, and weighted back (defensive sampling: Hesterberg, 1995). Their weights are then so small that resampling would
drop them at once. So it shares a part of the offspring equally among the values of the discrete states.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws import Bernoulli, Binomial, Law, Mixture, NegativeBinomial, Point, Poisson, Stationary
from zakai.laws.state_space import StateSpace
from zakai.model.feynman_kac import FeynmanKac
from zakai.numerics.trees import Numbers

RARE = 0.02
"""The least chance that a step has of leaving its likeliest values, where it can."""

SHARED = 0.25
"""The share of the offspring that all values get alike."""

STRATA = 61
"""Values are told apart modulo this prime."""

_DEFENDED = Bernoulli, Binomial, Poisson, NegativeBinomial, Mixture


def has_rare_values(laws: Sequence[Law]) -> bool:
    """Whether any of these laws is of a kind that can have rare values."""
    return any(isinstance(law, _DEFENDED) for law in laws)


def defensive(fk: FeynmanKac) -> FeynmanKac:
    """The model that particles are drawn from."""

    def defend(laws: tuple[Law, ...]) -> tuple[Law, ...]:
        least = RARE / max(sum(law.size for law in laws if isinstance(law, _DEFENDED)), 1)
        return tuple(_defended(law, least) for law in laws)

    return fk.with_laws(defend)


def _defended(law: Law, least: float) -> Law:
    """A like law in which what can happen has at least about this chance."""

    def raised(chance: Numbers) -> Array:
        return jnp.where(chance > 0, jnp.maximum(chance, least), chance)

    def inside(p: Numbers, floor: Numbers) -> Array:
        return jnp.where((p > 0) & (p < 1), jnp.clip(p, floor, 1 - floor), p)

    match law:
        case Bernoulli():
            return Bernoulli(inside(law.p, least))
        case Binomial():
            return Binomial(law.n, inside(law.p, least / jnp.maximum(law.n, 1)))
        case Poisson():
            return Poisson(raised(law.rate))
        case NegativeBinomial():
            return NegativeBinomial(raised(law.rate), law.concentration)
        case Mixture():
            pairs = zip(law.weights, law.parts, strict=True)
            return Mixture(*(a for w, part in pairs for a in (raised(w / sum(law.weights)), _defended(part, least))))
    return law


def log_ratio(laws: Sequence[Law], drawn_from: Sequence[Law], x: Array, space: StateSpace) -> Array:
    """The log of the weight of a draw x: its density under the model's laws over that under the defensive ones."""
    total, start = jnp.zeros(()), 0
    for law, other in zip(laws, drawn_from, strict=True):
        block = slice(start, start + law.size)
        start = block.stop
        if isinstance(law, _DEFENDED):
            low, high = np.array(space.low[block]), np.array(space.high[block])
            total += _log_density(law, x[block], low, high) - _log_density(other, x[block], low, high)
    return jnp.where(jnp.isnan(total), 0, total)


def _log_density(law: Law, x: Array, low: np.ndarray, high: np.ndarray) -> Array:
    """Of the law cut to the states' range."""
    total = law.logpdf(x.reshape(law.shape)).sum()
    if (low <= (0 if law.discrete else -np.inf)).all() and np.isinf(high).all():
        return total
    return total - jnp.log(law.cdf(high) - law.cdf(np.ceil(low) - 1 if law.discrete else low)).sum()


def discrete_states(priors: Sequence[Law], steps: Sequence[Law]) -> tuple[int, ...]:
    """The states that have a discrete law at the start or at each step."""
    marks = [
        [law.discrete and not isinstance(law, Point | Stationary) for law in laws for _ in range(law.size)]
        for laws in (priors, steps or priors)
    ]
    return tuple(np.flatnonzero(np.any(marks, 0)).tolist())


def log_boosts(log_weights: Numbers, values: Numbers) -> Array:
    """The log of each particle's chance of being an ancestor over its weight. `values` is (discrete states, n)."""
    strata = (23.0 ** np.arange(len(values)) % STRATA) @ (jnp.nan_to_num(values) % STRATA) % STRATA
    strata = strata.astype(jnp.int32)
    top = jax.ops.segment_max(log_weights, strata, STRATA)
    alive = top > -jnp.inf
    top = jnp.maximum(top, -1e300)
    totals = top + jnp.log(jax.ops.segment_sum(jnp.exp(log_weights - top[strata]), strata, STRATA))
    boosts = jnp.logaddexp(np.log1p(-SHARED), jnp.log(SHARED / alive.sum()) - totals)
    return jnp.where(alive, boosts, 0)[strata]
