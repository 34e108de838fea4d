"""How KL(p‖q) changes while p follows the true drift and noise (b, a), and q the wrong ones (b̃, ã).

    d/dt KL(p‖q) = E_p δ·s - ½ E_p sᵀa s ≤ ½ E_p δᵀa⁻¹δ,    s = ∇ log(p/q),
    δ = b - b̃ - ½ div(a - ã) - ½ (a - ã) ∇ log q.

The first term is supplied by the wrong model, and the second dissipated by the noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.diagnostics.stability.terms import require_covered
from zakai.laws import Law, Point
from zakai.laws.divergences.views import Rule, View, view
from zakai.laws.on_grid.law import Marginal
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.quadrature import panels
from zakai.numerics.trees import Numbers

_NODES_IN_SDS = np.linspace(-8, 8, 128)

FEWEST_NODES = 512
"""Nodes are padded to a power of two from this up, so that few sizes are compiled."""


class Rates(NamedTuple):
    """Per unit of time. NaN where the gradient of a law's log density is not known."""

    supplied: Numbers
    dissipated: Numbers
    bound: Numbers  # on the growth of KL(p‖q)
    reverse_bound: Numbers  # of KL(q‖p): ½ E_q δᵀa⁻¹δ
    hellinger_bound: Numbers  # of H²: ¼ (E_q (δᵀa⁻¹δ)²)^½


def rates(p: Law, q: Law, true: FeynmanKac, wrong: FeynmanKac, t: float, inputs: np.ndarray) -> tuple[Rates, bool]:
    """The rates at a time when the true model's law is p and the wrong one's q; and whether their noises differ.

    Raises `Unprovable` for dynamics that the identity does not cover.
    """
    require_covered(true)
    require_covered(wrong)
    view_p, view_q = view(p), view(q)
    nodes_p, weights_p = _rule(view_p)
    nodes_q, weights_q = _rule(view_q)
    x = np.concatenate([nodes_p, nodes_q])
    of_p, of_q = slice(0, len(nodes_p)), slice(len(nodes_p), None)
    size = max(FEWEST_NODES, 2 ** (len(x) - 1).bit_length())
    padded = x[np.minimum(np.arange(size), len(x) - 1)]
    shift, a, excess = (np.asarray(part)[: len(x)] for part in _differences(wrong, true, padded, t, inputs))

    score_q = _score(view_q, x)
    delta = shift - np.where(excess == 0, 0, excess * score_q[:, None]).sum(2) / 2
    s = _score(view_p, nodes_p) - score_q[of_p]
    squared = _mahalanobis_squared(delta, a)
    found = Rates(
        supplied=_mean((delta[of_p] * s).sum(1), weights_p),
        dissipated=_mean(np.einsum("ni,nij,nj->n", s, a[of_p], s), weights_p) / 2,
        bound=_mean(squared[of_p], weights_p) / 2,
        reverse_bound=_mean(squared[of_q], weights_q) / 2,
        hellinger_bound=_mean(squared[of_q] ** 2, weights_q) ** 0.5 / 4,
    )
    return found, bool(excess.any())


def thin(law: Law) -> bool:
    """Whether the law has no density."""
    seen = view(law)
    return isinstance(seen.law, Point) or seen.flat


@compiled()
def _differences(wrong: FeynmanKac, true: FeynmanKac, x: Array, t: Array, inputs: Array) -> tuple[Array, ...]:
    """At states x (n, states): b - b̃ - ½ div(a - ã), which is (n, states), and a and a - ã, (n, states, states)."""
    step = Steps.at(t, inputs)
    true_move, wrong_move = true.transition(step), wrong.transition(step)

    def noises(x: Array) -> tuple[Array, tuple[Array, Array]]:
        a, other = (C @ C.T for C in (true_move.C(x, t), wrong_move.C(x, t)))
        return a - other, (a, a - other)

    def at(x: Array) -> tuple[Array, ...]:
        jacobian, (a, excess) = jax.jacfwd(noises, has_aux=True)(x)
        # Equal noises may differ by rounding, where the compiler fuses one product and not the other.
        alike = abs(excess) <= 1e-14 * abs(a)
        jacobian = jnp.where(alike.all(), 0, jacobian)
        excess = jnp.where(alike, 0, excess)
        return true_move.b(x, t) - wrong_move.b(x, t) - jnp.trace(jacobian, axis1=1, axis2=2) / 2, a, excess

    return jax.vmap(at)(x)


def _rule(seen: View) -> Rule:
    """Quadrature nodes (n, states) and weights (n,) for a law."""
    law = seen.law
    if isinstance(law, Point):
        return np.reshape(law.value, (1, -1)), np.ones(1)
    if isinstance(law, Marginal):
        nodes, widths = (a.ravel() for a in panels(law.x[:-1], law.x[1:], 2))  # never on a boundary: a may vanish
        x = nodes[:, None]
        weights = widths * np.exp(seen.log(nodes)[0])
    elif law.size == 1:  # a Gaussian
        x = np.reshape(law.mean + law.sd * _NODES_IN_SDS, (-1, 1))
        weights = np.exp(-(_NODES_IN_SDS**2) / 2)
    else:
        x, weights = (law.nodes, law.weights) if hasattr(law, "lattice") else seen.rule(0)
    held = weights > 1e-11 * weights.max()
    return x[held], weights[held] / weights[held].sum()


def _score(seen: View, x: np.ndarray) -> np.ndarray:
    """∇ log of the density. On a grid it is taken a hair towards the mean, so as to stay in the state space."""
    if thin(seen.law):
        return np.full(x.shape, np.nan)
    step = 1e-5 * np.ravel(seen.law.sd) + 1e3 * np.spacing(abs(np.ravel(seen.law.mean)))
    x = x if seen.exact else x + 2 * step * np.sign(seen.law.mean - x)
    around = (x + np.multiply.outer((1, -1), np.diag(step))[:, :, None]).reshape(-1, len(step))
    logs, slack = seen.log(around if len(step) > 1 else around[:, 0])
    ahead, behind = np.where(slack > 0, np.nan, logs).reshape(2, len(step), -1)
    return (ahead - behind).T / (2 * step)


def _mahalanobis_squared(delta: np.ndarray, a: np.ndarray) -> np.ndarray:
    """δᵀa⁻¹δ, which is infinite if δ has a part that no noise can give."""
    a = a[:1] if (a == a[0]).all() else np.nan_to_num(a)
    sd = np.sqrt(np.diagonal(a, axis1=1, axis2=2))
    sd = np.where(sd > 0, sd, 1e-100)
    variances, axes = np.linalg.eigh(a / sd[:, None] / sd[..., None])
    parts = ((delta / sd)[..., None] * axes).sum(1) ** 2
    noiseless = np.where(parts > 1e-20 * parts.sum(1, keepdims=True), np.inf, 0 * parts)
    return np.where(variances > 1e-13, parts / variances, noiseless).sum(1)


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    """It leaves out values that are unknown, as long as they have next to no weight."""
    unknown = np.isnan(values)
    return float(np.where(unknown, 0, values) @ weights) if weights @ unknown < 1e-4 else np.nan
