"""Kernels for n weighted particles."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def normalise(log_weights: Array) -> tuple[Array, Array]:
    """Weights that sum to one, and the log of their total. If all are zero, equal weights and -inf."""
    top = log_weights.max()
    weights = jnp.where(top > -jnp.inf, jnp.exp(log_weights - top), 1)
    total = weights.sum()
    return weights * (1 / total), top + jnp.log(total)


def systematic(weights: Array, u: Array) -> tuple[Array, Array]:
    """Resample with one uniform u. Returns each child's parent, and where each parent's children start, (n + 1,).

    Children keep their parents' order. Counting them takes linear time, where a search would not.
    """
    below, count = jnp.cumsum(weights), len(weights)
    ends = jnp.minimum(below * (count / below[-1]) + u, count).astype(jnp.int32)
    parents = jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop"), dtype=jnp.int32)
    return jnp.minimum(parents, count - 1), jnp.pad(ends, (1, 0))


def blocks(values: Array, count: int) -> Array:
    """The last axis as so many equal blocks, (..., count, length), filled up with zeros."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % count)]
    return jnp.pad(values, padding).reshape(*values.shape[:-1], count, -1)


def between(weights: Array, edges: Array) -> Array:
    """The weight between each two consecutive indices of `edges`, without a running sum over all the weights."""
    parts = blocks(weights, int(np.sqrt(len(weights))))
    block = jnp.minimum(edges // parts.shape[1], len(parts) - 1)
    rest = jnp.where(jnp.arange(parts.shape[1]) >= (edges - block * parts.shape[1])[:, None], parts[block], 0)
    return jnp.diff(jnp.cumsum(parts.sum(1))[block] - rest.sum(1))
