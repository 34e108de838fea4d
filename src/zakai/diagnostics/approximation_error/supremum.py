"""An upper bound on a row's likelihood over all states, from the form of its laws."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai import laws
from zakai.laws.continuous import Symmetric
from zakai.laws.multivariate import Elliptical
from zakai.laws.wrapped import Wrapped
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps, pad
from zakai.model.terms import Values
from zakai.numerics.chunking import CHUNKS
from zakai.numerics.jaxprs import CONSTANT, degrees
from zakai.numerics.trees import take


def log_suprema(fk: FeynmanKac, steps: Steps) -> np.ndarray:
    """A bound on sup_x log p(y | x) at each step, (steps,). It is infinite where none is known."""
    size, count = CHUNKS[2], len(steps.t)
    pieces = (pad(take(steps, slice(start, start + size)), size) for start in range(0, count, size))
    return np.concatenate([_log_suprema(fk, piece) for piece in pieces])[:count]


@compiled()
def _log_suprema(fk: FeynmanKac, steps: Steps) -> Array:
    def observation_laws(x: Array, step: Steps, params: Values) -> list[laws.Law]:
        return fk.with_params(params).observation_laws(step, x)

    def at(step: Steps) -> Array:
        args = jnp.zeros(fk.dim), step, fk.params
        total, start = jnp.zeros(()), 0
        for law, in_state in zip(observation_laws(*args), degrees(observation_laws, *args), strict=True):
            y = step.y[start : start + law.size]
            total += jnp.where(jnp.isnan(y).all(), 0, _log_supremum(law, in_state, y))
            start += law.size
        return jnp.where(jnp.isnan(total), np.inf, total)

    return jax.vmap(at)(steps)


def _reads(degrees: Any) -> bool:
    return any(np.max(degree) > CONSTANT for degree in jax.tree.leaves(degrees))


def _log_supremum(law: Any, degrees: Any, y: Array) -> Any:
    """Arguments that read the state are given the values that suit y best."""
    if isinstance(law, laws.Mixture):
        each = [_log_supremum(*pair, y) for pair in zip(law.parts, degrees.parts, strict=True)]
        if _reads(degrees.weights):
            return reduce(jnp.maximum, each)
        return jax.nn.logsumexp(jnp.stack(each), b=jnp.stack(law.weights) / sum(law.weights))
    if isinstance(law, laws.Censored) and not _reads((degrees.low, degrees.high)):
        within = jnp.where((y > law.low) & (y < law.high), y, jnp.nan)
        return jnp.where(jnp.isnan(within).all(), 0, _log_supremum(law.law, degrees.law, within))
    if isinstance(law, Wrapped) and _reads(degrees):
        if _reads(vars(degrees.law) | {"loc": CONSTANT}):
            return jnp.array(np.inf)
        return Wrapped(law.law.replaced(loc=jnp.nan_to_num(y).reshape(law.shape)), law.period).log_likelihood(y)
    free = {name for name, degree in vars(degrees).items() if _reads(degree)}
    best = _best(law, free, jnp.where(jnp.isnan(y), 0.5, y).reshape(law.shape))
    if isinstance(law, laws.Custom | laws.Censored) or not free <= best.keys():
        return jnp.array(0.0 if law.discrete else np.inf)
    return law.replaced(**{name: best[name] for name in free}).log_likelihood(y)


def _best(law: Any, free: set[str], y: Array) -> dict[str, Any]:
    match law:
        case Symmetric() if "loc" not in free:
            return {"scale": abs(y - law.loc)}
        case Symmetric() | Elliptical() | laws.VonMises():
            return {"loc": y}
        case laws.LogNormal():
            return {"log_mean": jnp.log(y)}
        case laws.Gamma():
            return {"rate": law.concentration / y}
        case laws.Exponential():
            return {"rate": 1 / y}
        case laws.Poisson() | laws.NegativeBinomial():
            return {"rate": y}
        case laws.Binomial():
            return {"p": y / jnp.maximum(law.n, 1)}
    return {}
