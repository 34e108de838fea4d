"""Kernels for n weighted particles."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def normalise(log_weights: Array) -> tuple[Array, Array]:
    """Weights that sum to one, and the log of their total. If all are zero, equal weights and -inf."""
    top = log_weights.max()
    weights = jnp.where(top > -jnp.inf, jnp.exp(log_weights - top), 1)
    total = weights.sum()
    return weights * (1 / total), top + jnp.log(total)


def systematic(weights: Array, u: Array) -> tuple[Array, Array]:
    """Resample with one uniform u. Returns each child's parent, and where each parent's children end.

    Children keep their parents' order. Counting them takes linear time, where a search would not.
    """
    below, count = _running(weights.astype(float)), len(weights)
    ends = jnp.minimum(below * (count / below[-1]) + u, count).astype(jnp.int32)
    parents = _running(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop", wrap_negative_indices=False))
    return jnp.minimum(parents, count - 1), ends


def _running(values: Array) -> Array:
    """A cumulative sum. On a CPU a plain loop takes a third of the time of `jnp.cumsum`."""

    def loop(values: Array) -> Array:
        return lax.scan(lambda total, value: (total + value,) * 2, jnp.zeros((), values.dtype), values)[1]

    return lax.platform_dependent(values, cpu=loop, default=partial(jnp.cumsum, dtype=values.dtype))


def block_sums(weights: Array, values: Array | None, count: int) -> Array:
    """Σ weights × values over each of `count` runs of the last axis. A value with no weight may be anything."""
    terms = weights if values is None else jnp.where(weights > 0, weights * values, 0)
    cut = len(weights) // count * count
    sums = terms[..., :cut].reshape(*terms.shape[:-1], count, -1).sum(-1)
    return sums.at[..., -1].add(terms[..., cut:].sum(-1))


def between(weights: Array, edges: Array) -> Array:
    """The weight between each two consecutive indices of `edges`, without a running sum over all the weights."""
    length = min(64, len(weights))
    whole = weights[: len(weights) // length * length].reshape(-1, length).sum(1)
    block = edges // length
    index = (block * length)[:, None] + np.arange(length, dtype=np.int32)
    rest = jnp.where(index < edges[:, None], weights.at[index].get(mode="clip"), 0).sum(1)
    return jnp.diff(jnp.cumsum(jnp.pad(whole, (1, 0)))[block] + rest)
