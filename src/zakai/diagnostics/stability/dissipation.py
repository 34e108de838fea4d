"""How KL(p‖q) changes while p follows the true drift and noise (b, a), and q the wrong ones (b̃, ã).

    d/dt KL(p‖q) = E_p δ·s - ½ E_p sᵀa s ≤ ½ E_p δᵀa⁻¹δ,    s = ∇ log(p/q),
    δ = b - b̃ - ½ div(a - ã) - ½ (a - ã) ∇ log q.

The first term is supplied by the wrong model, and the second dissipated by the noise.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws import Law, Point
from zakai.laws.divergences.views import Rule, View, view
from zakai.laws.on_grid.law import Marginal
from zakai.model.cache import compiled
from zakai.model.system import System
from zakai.model.terms import Values
from zakai.numerics.quadrature import panels

Dynamics = tuple[System, Values]

_SCORES = np.linspace(-8, 8, 128)


class Rates(NamedTuple):
    """Per unit of time. NaN where a law's slope is not known."""

    supplied: Any
    dissipated: Any
    bound: Any  # on the growth of KL(p‖q)
    reverse_bound: Any  # of KL(q‖p): ½ E_q δᵀa⁻¹δ
    hellinger_bound: Any  # of H²: ¼ (E_q (δᵀa⁻¹δ)²)^½


def rates(p: Law, q: Law, true: Dynamics, wrong: Dynamics, t: float, inputs: np.ndarray) -> tuple[Rates, bool]:
    """At one time, and whether the noises differ."""
    views = view(p), view(q)
    (x, weights), (other, shares) = map(_rule, views)
    x, own = np.concatenate([x, other]), len(x)
    padded = x[np.minimum(np.arange(2 ** max(9, (len(x) - 1).bit_length())), len(x) - 1)]
    shift, a, excess = (
        np.asarray(part)[: len(x)] for part in _gaps(wrong[0], true[0], true[1], wrong[1], padded, t, inputs)
    )
    wrong_score = _score(views[1], x)
    delta = shift - np.where(excess == 0, 0, excess * wrong_score[:, None]).sum(2) / 2
    s, size = _score(views[0], x[:own]) - wrong_score[:own], _squared(delta, a)
    found = Rates(
        _mean((delta[:own] * s).sum(1), weights),
        _mean(np.einsum("ni,nij,nj->n", s, a[:own], s), weights) / 2,
        _mean(size[:own], weights) / 2,
        _mean(size[own:], shares) / 2,
        _mean(size[own:] ** 2, shares) ** 0.5 / 4,
    )
    return found, bool(excess.any())


def thin(law: Law) -> bool:
    """Whether the law has no density."""
    seen = view(law)
    return isinstance(seen.law, Point) or seen.flat


@compiled(static_argnums=(0, 1))
def _gaps(wrong: System, true: System, params: Values, others: Values, x: Array, t: Array, inputs: Array) -> Any:
    """b - b̃ - ½ div(a - ã), a, and a - ã."""
    values, changed = true.values(params, inputs), wrong.values(others, inputs)

    def noises(x: Array) -> tuple[Array, tuple[Array, Array]]:
        a, other = (C @ C.T for C in (true.diffusion(x, t, values), wrong.diffusion(x, t, changed)))
        return a - other, (a, a - other)

    def at(x: Array) -> tuple[Array, ...]:
        slopes, (a, excess) = jax.jacfwd(noises, has_aux=True)(x)
        # Equal noises may differ by rounding, where the compiler fuses one product and not the other.
        alike = abs(excess) <= 1e-14 * abs(a)
        slopes, excess = jnp.where(alike.all(), 0, slopes), jnp.where(alike, 0, excess)
        return (
            true.drift(x, t, values) - wrong.drift(x, t, changed) - jnp.trace(slopes, axis1=1, axis2=2) / 2,
            a,
            excess,
        )

    return jax.vmap(at)(x)


def _rule(seen: View) -> Rule:
    law = seen.law
    if isinstance(law, Point):
        return np.reshape(law.value, (1, -1)), np.ones(1)
    if isinstance(law, Marginal):
        nodes, widths = (a.ravel() for a in panels(law.x[:-1], law.x[1:], 2))  # never on a wall, where a may vanish
        x, weights = nodes[:, None], widths * np.exp(seen.log(nodes)[0])
    elif law.size == 1:  # a Gaussian
        x, weights = np.reshape(law.mean + law.sd * _SCORES, (-1, 1)), np.exp(-(_SCORES**2) / 2)
    else:
        x, weights = (law.nodes, law.weights) if hasattr(law, "lattice") else seen.rule(0)
    held = weights > 1e-11 * weights.max()
    return x[held], weights[held] / weights[held].sum()


def _score(seen: View, x: np.ndarray) -> np.ndarray:
    """∇ log of the density. On a grid it is taken a hair towards the mean, so as to stay within any wall."""
    if thin(seen.law):
        return np.full(x.shape, np.nan)
    step = 1e-5 * np.ravel(seen.law.sd) + 1e3 * np.spacing(abs(np.ravel(seen.law.mean)))
    x = x if seen.exact else x + 2 * step * np.sign(seen.law.mean - x)
    around = (x + np.multiply.outer((1, -1), np.diag(step))[:, :, None]).reshape(-1, len(step))
    logs, slack = seen.log(around if len(step) > 1 else around[:, 0])
    ahead, behind = np.where(slack > 0, np.nan, logs).reshape(2, len(step), -1)
    return (ahead - behind).T / (2 * step)


def _squared(delta: np.ndarray, a: np.ndarray) -> np.ndarray:
    """δᵀa⁻¹δ, which is infinite if δ has a part that no noise can give."""
    a = a[:1] if (a == a[0]).all() else np.nan_to_num(a)
    sd = np.sqrt(np.diagonal(a, axis1=1, axis2=2))
    sd = np.where(sd > 0, sd, 1e-100)
    variances, axes = np.linalg.eigh(a / sd[:, None] / sd[..., None])
    parts = ((delta / sd)[..., None] * axes).sum(1) ** 2
    idle = np.where(parts > 1e-20 * parts.sum(1, keepdims=True), np.inf, 0 * parts)
    return np.where(variances > 1e-13, parts / variances, idle).sum(1)


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    unknown = np.isnan(values)
    return float(np.where(unknown, 0, values) @ weights) if weights @ unknown < 1e-4 else np.nan
