"""A matrix that is no greater than the Hessian of minus the log-likelihood, for each kind of law."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai import laws
from zakai.diagnostics.stability.symbolic import SymbolicModel
from zakai.model.table import Steps
from zakai.numerics.proofs.algebra import Expr, Unprovable, Variable
from zakai.numerics.proofs.exact import factorise, inverse, ranged


class _Parts(NamedTuple):
    """What the bound needs of a law: its `energy`, or else its `location` and a `curvature` or `cov` for that."""

    fixed: list[Any]  # the arguments that must be free of the state
    energy: Any = None
    location: Any = None  # (columns,)
    curvature: Any = None  # (columns,) the least second derivative of the energy in the location
    cov: Any = None  # (columns, columns)


def hessian(model: SymbolicModel, index: int, within: np.ndarray | None, partly_missing: bool) -> np.ndarray:
    """The bound (states, states) for one of the model's observation laws, as expressions.

    It holds for any observations, or for any in the range of those `within` (rows, columns). If some rows have the
    law's columns `partly_missing`, it is given only where each column is shown to add a semidefinite part.
    """
    fk = model.fk
    columns = fk.column_groups[index]
    names = ", ".join(columns)
    some_step = Steps.at(1.0, np.ones(len(fk.inputs)))
    kind = jax.eval_shape(lambda x: fk.observation_law(index, some_step, x), np.ones(fk.dim))
    positive = isinstance(kind, laws.LogNormal | laws.Gamma | laws.Exponential) or kind.discrete
    y = [
        ranged(Variable(f"the reading {name}", 0 if positive else -np.inf), None if within is None else within[:, i])
        for i, name in enumerate(columns)
    ]

    parts = model.read(lambda step, x, y: _parts(fk.observation_law(index, step, x), y), y)
    if any(u.depends(model.z) for argument in parts.fixed for u in argument.flat):
        raise Unprovable(f"the shape of the law of {names} depends on the state")
    if parts.energy is not None:
        found = model.hessian(parts.energy.item())
        variables = [*model.z, *(v for u in y for v in u.variables)]
        if partly_missing and (not isinstance(kind, laws.Normal) or any(u.depends(variables) for u in found.flat)):
            raise Unprovable(f"some rows have only a part of {names}")
        return found
    G = model.jacobian(parts.location)
    if any(u.depends(model.z) for u in G.flat):
        raise Unprovable(f"the centre of the law of {names} is not linear in the state")
    if partly_missing and isinstance(kind, laws.StudentT | laws.Cauchy):
        raise Unprovable(f"some rows have only a part of {names}")
    weights = np.diag(parts.curvature) if parts.cov is None else inverse(*factorise(parts.cov))
    return G.T @ weights @ G + Expr()  # an expression, even where it is zero


def _parts(law: laws.Law, y: Array) -> _Parts:
    def location_family(location: Any, curvature: Any, *fixed: Any) -> _Parts:
        return _Parts(list(fixed), location=location * jnp.ones(len(y)), curvature=curvature * jnp.ones(len(y)))

    match law:
        case laws.MultiNormal():
            return _Parts([law.cov], location=law.loc, cov=law.cov)
        case laws.Laplace():
            return location_family(law.loc, 0.0, law.scale)
        case laws.Uniform():
            return location_family(law.low, 0.0, law.high - law.low)
        case laws.StudentT() | laws.Cauchy():
            df = getattr(law, "df", 1.0)
            return location_family(law.loc, -(df + 1) / (8 * df * law.scale**2), df, law.scale)
        case laws.Censored(law=laws.Normal() | laws.Laplace() as inner):
            return location_family(inner.loc, 0.0, inner.scale, law.low, law.high)
    names = "n", "concentration", "low", "high"  # of the arguments that `_energy` takes to be free of the state
    return _Parts([getattr(law, name) for name in names if hasattr(law, name)], energy=jnp.sum(_energy(law, y)))


def _energy(law: Any, y: Array) -> Array:
    """Minus the log-likelihood, up to terms that are free of the state, in a form whose terms cancel well."""
    match law:
        case laws.Normal():
            return ((y - law.loc) / law.scale) ** 2 / 2 + jnp.log(law.scale)
        case laws.LogNormal():
            return _energy(laws.Normal(law.log_mean, law.log_sd), jnp.log(y))
        case laws.Poisson():
            return law.rate - y * jnp.log(law.rate)
        case laws.Bernoulli() | laws.Binomial():
            return -y * jnp.log(law.p) - (getattr(law, "n", 1) - y) * jnp.log(1 - law.p)
        case laws.NegativeBinomial():
            log_odds = jnp.log(law.rate / law.concentration)
            return (y + law.concentration) * jnp.logaddexp(log_odds, 0) - y * jnp.log(law.rate)
        case laws.Gamma() | laws.Exponential():
            return law.rate * y - getattr(law, "concentration", 1) * jnp.log(law.rate)
        case laws.VonMises():
            return -law.concentration * jnp.cos(y - law.loc)
        case laws.Custom():
            return -law.function(y.reshape(law.shape))
    raise Unprovable(f"no bound is known on the curvature of this {type(law).__name__} law")
