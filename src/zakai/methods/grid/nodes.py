"""Smoothing for any law that is masses on nodes.

A step is linear in the masses. So if each node's mass is multiplied by a tilt, the likelihood of all the rows is linear
in that tilt, and the derivative of its log is the node's probability given all the rows. Reverse mode finds these by
transposing each step. Only the masses are differentiated: where the nodes lie is a constant.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.methods.grid.points import fine_points
from zakai.methods.method import Method, Report, Sweep
from zakai.model.table import Rows


@dataclass(frozen=True, kw_only=True)
class OnNodes(Method):
    """The message from later rows is the derivative of their log-likelihood in the masses."""

    def masses(self, state: Any) -> Array:
        """Numbers to which the nodes' masses are proportional, each by a factor of its own."""
        return state.masses

    def with_masses(self, state: Any, masses: Array) -> Any:
        return state._replace(masses=masses)

    def reweighted(self, note: Any, weights: Array) -> Any:
        """The note of another law on the same nodes."""
        return note._replace(posterior=weights)

    def nodes(self, note: Any) -> tuple[Any, Any]:
        """The nodes (n, states) and their weights, on the host."""
        raise NotImplementedError

    def remember(self, sweep: Sweep, state: Any, rows: Rows) -> tuple[Any, Report, Any, Any]:
        def tilt(state: Any, factors: Array) -> Any:
            return self.with_masses(state, self.masses(state) * factors)

        def forward(masses: Array, tilts: Array) -> Any:
            after, report, notes = sweep(self.with_masses(state, masses), tilt, tilts)
            return (self.masses(after), report.loglik), (after, report, notes)

        # The transposed steps use the very nodes of this pass. A program that placed them anew could round otherwise.
        masses = self.masses(state)
        _, transposed, (after, report, notes) = jax.vjp(
            forward, masses, jnp.ones((len(rows.t), len(masses))), has_aux=True
        )
        return after, report, notes, transposed

    def silence(self, state: Any) -> Array:
        return jnp.zeros_like(self.masses(state))

    def recall(self, later: Array, notes: Any, memo: Any, rows: Rows) -> tuple[Array, Any]:
        earlier, weights = memo((later, jnp.ones(len(rows.t))))
        return earlier, jax.vmap(self.reweighted)(notes, weights / weights.sum(1, keepdims=True))

    def points(self, note: Any) -> tuple[np.ndarray, np.ndarray]:
        return fine_points(self.law(note), self.system.dim)
