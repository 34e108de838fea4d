"""The variance of the log-likelihood, from the run itself (Chan and Lai, 2013).

Resampling keeps offspring in their ancestors' order. So the descendants of a block of neighbours stay a block, which
acts as an independent filter, and the variance is the sum of the squared changes in the blocks' shares of the weight.

That fails once a few blocks hold all the weight, so new ones are drawn before then. The old ones are followed for one
more term, since what a block gains on one row it tends to gain on the next.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.numerics.resampling import between

MOST_BLOCKS = 32
"""Enough to know a variance to a quarter, and few enough for each block to be a fair filter."""

RENEWAL = 0.1
"""New blocks are drawn once the young ones have gathered this much variance, while none has died out yet."""


def block_count(particles: int) -> int:
    """Each block has eight particles at least, where that leaves two blocks."""
    return int(np.clip(particles // 8, 2, MOST_BLOCKS))


class AncestorBlocks(NamedTuple):
    """An old and a young division of the particles into blocks."""

    edges: Array  # (2, blocks + 1) the index at which each old and each young block starts
    variances: Array  # (3,) gathered before the old blocks, since them, and since the young ones

    @classmethod
    def even(cls, count: int, variance: Array) -> "AncestorBlocks":
        """New blocks of so many particles, which have this variance behind them."""
        return cls(_even_edges(count), jnp.stack([variance, 0, 0]))

    @property
    def variance(self) -> Array:
        """Of the log-likelihood so far."""
        return jnp.maximum(self.variances[0] + self.variances[1], self.variances[2])

    def reweighted(self, weights: Array) -> "AncestorBlocks":
        """Now that the particles have these weights (n,)."""
        count, blocks = len(weights), block_count(len(weights))
        changes = jax.vmap(between, (None, 0))(weights, self.edges) - jnp.diff(_even_edges(count)) / count
        # The chance that two particles are of different blocks falls as e^(-variance).
        fall = jnp.minimum((changes**2).sum(1) * blocks / (blocks - 1), 0.99)
        return self._replace(variances=self.variances.at[1:].set(-jnp.log1p(-fall)))

    def resampled(self, ends: Array) -> "AncestorBlocks":
        """Now that each particle's offspring end at these indices (n,)."""
        before, old, young = self.variances
        edges = jnp.where(self.edges > 0, ends[self.edges - 1], 0)
        renewed_edges = jnp.stack([edges[1], _even_edges(len(ends))[1]])
        renewed_variances = jnp.stack([before + old - young, young, 0])
        due = young > RENEWAL
        return AncestorBlocks(jnp.where(due, renewed_edges, edges), jnp.where(due, renewed_variances, self.variances))


def _even_edges(count: int) -> Array:
    return jnp.asarray(np.linspace([0, 0], count, block_count(count) + 1).T, jnp.int32)
