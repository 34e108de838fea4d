"""Smoothing for any law that is masses on nodes.

A step is linear in the masses. So if each node's mass is multiplied by a tilt, the likelihood of all the rows is linear
in that tilt, and the derivative of its log is the node's probability given all the rows. Reverse mode finds these by
transposing each step. Only the masses are differentiated: where the nodes lie is a constant.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.kernel import Perturbable, Resumable, Scan, Smoother, Snapshot, State, StepInfo
from zakai.laws.on_grid.points import fine_points
from zakai.model.table import Steps


@dataclass(frozen=True, kw_only=True)
class GridFilter(Smoother[State, Snapshot], Resumable[State, Snapshot], Perturbable[State, Snapshot]):
    """The message from later rows is the derivative of their log-likelihood in the masses."""

    slow_steps = True
    nudge: ClassVar[float | None] = 1e-3

    def masses(self, state: Any) -> Array:
        """Numbers to which the nodes' masses are proportional, each by a factor of its own."""
        return state.masses

    def with_masses(self, state: Any, masses: Array) -> Any:
        return state._replace(masses=masses)

    def reweighted(self, snapshot: Any, weights: Array) -> Any:
        """The note of another law on the same nodes."""
        return snapshot._replace(posterior=weights)

    def nodes(self, snapshot: Any) -> tuple[Any, Any]:
        """The nodes (n, states) and their weights, on the host."""
        raise NotImplementedError

    def forward_store(self, sweep: Scan, state: Any, rows: Steps) -> tuple[Any, StepInfo, Any, Any]:
        def tilt(state: Any, factors: Array) -> Any:
            return self.with_masses(state, self.masses(state) * factors)

        def forward(masses: Array, tilts: Array) -> Any:
            after, info, snapshots = sweep(self.with_masses(state, masses), tilt, tilts)
            return (self.masses(after), info.loglik), (after, info, snapshots)

        # The transposed steps use the very nodes of this pass. A program that placed them anew could round otherwise.
        masses = self.masses(state)
        _, transposed, (after, info, snapshots) = jax.vjp(
            forward, masses, jnp.ones((len(rows.t), len(masses))), has_aux=True
        )
        return after, info, snapshots, transposed

    def backward_init(self, state: Any) -> Array:
        return jnp.zeros_like(self.masses(state))

    def backward(self, later: Array, snapshots: Any, memo: Any, rows: Steps) -> tuple[Array, Any]:
        earlier, weights = memo((later, jnp.ones(len(rows.t))))
        return earlier, jax.vmap(self.reweighted)(snapshots, weights / weights.sum(1, keepdims=True))

    def points(self, snapshot: Any) -> tuple[np.ndarray, np.ndarray]:
        return fine_points(self.law(snapshot), self.fk.dim)

    def weighted_nodes(self, state: Any) -> tuple[Array, Array]:
        """The nodes (n, states) of a state, and their weights."""
        raise NotImplementedError

    def coordinates(self, state: Any) -> Array:
        return self.masses(state)

    def with_coordinates(self, state: Any, coordinates: Array) -> Any:
        return self.with_masses(state, coordinates)

    def change_size(self, state: Any, change: Array, scale: Array) -> Array:
        """In total variation."""
        return abs(change).sum()

    def shift(self, state: Any, direction: np.ndarray, scale: Array) -> Array:
        x, weights = self.weighted_nodes(state)
        x = x - weights @ x
        sd = jnp.sqrt(abs(weights @ x**2))
        tilt = jnp.tanh(jnp.where(sd > 1e-6 * scale, x / sd, 0) @ direction / 4)
        return self.masses(state) * (tilt - weights @ tilt)

    def surprise_alarm(self, info: StepInfo) -> Array:
        """Its sum over a stretch of rows is the depth that they ask for: see `lost_modes.needed_depth`."""
        surprise = info.diagnostics.surprise
        informative = jnp.isfinite(surprise) & (abs(info.loglik) > 1e-3)
        return jnp.where(informative, surprise - 1 - (self.fk.dim + len(self.fk.columns)) / 2, 0)
