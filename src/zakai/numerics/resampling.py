"""Weights and resampling for n particles (Chopin and Papaspiliopoulos, 2020, chapter 9)."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def normalise(log_weights: Array) -> tuple[Array, Array]:
    """Weights (n,) that sum to one, and the log of their total. If all are zero, equal weights and -inf."""
    top = log_weights.max()
    weights = jnp.where(top > -jnp.inf, jnp.exp(log_weights - top), 1)
    total = weights.sum()
    return weights * (1 / total), top + jnp.log(total)


def systematic(weights: Array, u: ArrayLike) -> tuple[Array, Array]:
    """Systematic resampling with one uniform u, from weights (n,) that need not sum to one.

    Returns each new particle's ancestor (n,), and the index at which each old particle's offspring end (n,). Offspring
    keep their ancestors' order. Counting them takes linear time, where a search would not.
    """
    count = len(weights)
    below = _cumsum(weights.astype(float))
    ends = jnp.minimum(below * (count / below[-1]) + u, count).astype(jnp.int32)
    ending_here = jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop", wrap_negative_indices=False)
    return jnp.minimum(_cumsum(ending_here), count - 1), ends


def block_sums(weights: Array, values: Array | None, count: int) -> Array:
    """Σ weights × values over each of `count` blocks of neighbours: from (n,) and (..., n) to (..., count).

    No values stand for ones. A value with no weight may be anything.
    """
    terms = weights if values is None else jnp.where(weights > 0, weights * values, 0)
    cut = len(weights) // count * count
    sums = terms[..., :cut].reshape(*terms.shape[:-1], count, -1).sum(-1)
    return sums.at[..., -1].add(terms[..., cut:].sum(-1))


def between(weights: Array, edges: Array) -> Array:
    """The weight between each two consecutive indices of `edges`, without a running sum over all the weights."""
    length = min(64, len(weights))
    whole_blocks = weights[: len(weights) // length * length].reshape(-1, length).sum(1)
    block = edges // length
    index = (block * length)[:, None] + np.arange(length, dtype=np.int32)
    part_blocks = jnp.where(index < edges[:, None], weights.at[index].get(mode="clip"), 0).sum(1)
    return jnp.diff(jnp.cumsum(jnp.pad(whole_blocks, (1, 0)))[block] + part_blocks)


def _cumsum(values: Array) -> Array:
    """On a CPU a plain loop takes a third of the time of `jnp.cumsum`."""

    def add(total: Array, value: Array) -> tuple[Array, Array]:
        total = total + value
        return total, total

    def loop(values: Array) -> Array:
        return lax.scan(add, jnp.zeros((), values.dtype), values)[1]

    return lax.platform_dependent(values, cpu=loop, default=partial(jnp.cumsum, dtype=values.dtype))
