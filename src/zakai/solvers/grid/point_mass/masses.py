"""The moving lattice's law: weighted nodes, with an account of the mass that was dropped."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.flow import Flowed
from zakai.numerics.lattice import SignedLog


class Losses(NamedTuple):
    """Mass dropped since the last update. See `Diagnostics`."""

    lost: Array
    escaped: Array
    undefined: Array
    undefined_at: Array


class PointMasses(NamedTuple):
    """Before its update, the nodes may cover only the part of the law that the observation will leave."""

    x: Array  # (nodes, states), in the order of a lattice
    masses: SignedLog
    peak: Array  # the log mass that a node would have at the law's mode
    losses: Losses

    @classmethod
    def of(cls, x: Array, masses: SignedLog, peak: Array) -> "PointMasses":
        none = jnp.zeros(())
        return cls(_finite(x, masses), masses, peak, Losses(none, none, none, jnp.zeros(x.shape[1])))

    @property
    def weights(self) -> Array:
        values = self.masses.plain()[0]
        return values / values.sum()

    def pruned(self, log_tail_cutoff: float) -> "PointMasses":
        """Without the nodes that are far too faint to matter, whose drift may be stiff. They join the heaviest."""
        keep = self.masses.log > self.masses.log.max() - log_tail_cutoff - 12
        x = jnp.where(keep[:, None], self.x, lax.stop_gradient(self.x[jnp.argmax(self.masses.log)]))
        return self._replace(x=x, masses=self.masses.where(keep))

    def carried(self, moved: Flowed) -> "PointMasses":
        """The same masses at new places, less those that did not arrive."""
        weights = self.masses.factor * jnp.exp(self.masses.log)
        lost, escaped, undefined, at = self.losses
        dropped = jnp.where(moved.undefined, weights, 0)
        at = jnp.where(dropped.sum() > undefined, moved.x[jnp.argmax(weights * moved.undefined)], at)
        losses = Losses(
            lost + weights @ moved.stalled, escaped + weights @ moved.escaped, undefined + dropped.sum(), at
        )
        masses = self.masses.where(~(moved.undefined | moved.stalled))
        return PointMasses(_finite(moved.x, masses), masses, self.peak, lax.stop_gradient(losses))


def _finite(x: Array, masses: SignedLog) -> Array:
    """Nodes with no mass may have overflowed."""
    return jnp.where(abs(x) < 1e150, x, lax.stop_gradient(x[jnp.argmax(masses.log)]))
