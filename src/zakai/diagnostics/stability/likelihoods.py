"""A matrix that is no greater than the Hessian of minus the log-likelihood, for each kind of law."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from zakai import laws
from zakai.numerics.proofs.algebra import Expr, Unprovable, Variable
from zakai.numerics.proofs.exact import factorise, inverse, ranged

if TYPE_CHECKING:
    from zakai.diagnostics.stability.curvature import Exact


def _energy(law: Any, y: Any) -> Any:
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
            return (y + law.concentration) * jnp.logaddexp(jnp.log(law.rate / law.concentration), 0) - y * jnp.log(
                law.rate
            )
        case laws.Gamma() | laws.Exponential():
            return law.rate * y - getattr(law, "concentration", 1) * jnp.log(law.rate)
        case laws.VonMises():
            return -law.concentration * jnp.cos(y - law.loc)
        case laws.Custom():
            return -law.function(y.reshape(law.shape))
    raise Unprovable(f"no bound is known on the curvature of this {type(law).__name__} law")


def _located(law: Any) -> tuple[Any, Any, list[Any]] | None:
    """For a law that only moves: its places, the least curvature in them, and the arguments that must not move."""
    match law:
        case laws.Laplace():
            return law.loc, 0.0, [law.scale]
        case laws.Uniform():
            return law.low, 0.0, [law.high - law.low]
        case laws.StudentT() | laws.Cauchy():
            df = getattr(law, "df", 1.0)
            return law.loc, -(df + 1) / (8 * df * law.scale**2), [df, law.scale]
        case laws.Censored(law=laws.Normal() | laws.Laplace()):
            return law.law.loc, 0.0, [law.law.scale, law.low, law.high]
    return None


def hessian(
    model: "Exact", law: Callable[..., Any], columns: tuple[str, ...], values: np.ndarray | None, partial: np.ndarray
) -> np.ndarray:
    """For any readings, or any within the range of `values`. It must be semidefinite if some rows are `partial`."""
    known = model.system.values(model.params, np.ones(len(model.inputs)))
    kind = jax.eval_shape(lambda x: law(x, 1.0, known), np.ones(len(model.z)))
    positive = isinstance(kind, laws.LogNormal | laws.Gamma | laws.Exponential) or kind.discrete
    y = [
        ranged(Variable(f"the reading {name}", 0 if positive else -np.inf), None if values is None else values[:, i])
        for i, name in enumerate(columns)
    ]

    free = [v for u in y for v in u.variables]

    def parts(x: Any, t: Any, given: Any, y: Any) -> Any:
        found = law(x, t, given)
        if isinstance(found, laws.MultiNormal):
            return None, found.loc, found.cov, [found.cov]
        if located := _located(found):
            return None, located[0] * jnp.ones(len(y)), located[1] * jnp.ones(len(y)), located[2]
        names = "n", "concentration", "low", "high"  # of the arguments that `_energy` takes to be free of the state
        return jnp.sum(_energy(found, y)), None, None, [getattr(found, name) for name in names if hasattr(found, name)]

    energy, places, weights, fixed = model.read(parts, y)
    if any(u.depends(model.z) for part in fixed for u in part.flat):
        raise Unprovable(f"the shape of the law of {', '.join(columns)} depends on the state")
    if energy is not None:
        found = model.hessian(energy.item())
        if partial.any() and not (
            isinstance(kind, laws.Normal) and not any(u.depends([*model.z, *free]) for u in found.flat)
        ):
            raise Unprovable(f"some rows have only a part of {', '.join(columns)}")
        return found
    G = model.jacobian(places)
    if any(u.depends(model.z) for u in G.flat):
        raise Unprovable(f"the centre of the law of {', '.join(columns)} is not linear in the state")
    if partial.any() and isinstance(kind, laws.StudentT | laws.Cauchy):
        raise Unprovable(f"some rows have only a part of {', '.join(columns)}")
    return G.T @ (inverse(*factorise(weights)) if weights.ndim == 2 else np.diag(weights)) @ G + Expr()
