"""What all grids share: smoothing, and small changes, for any law that is masses on nodes.

A step is linear in the masses. So if each node's mass is multiplied by a tilt, the likelihood of all the rows is linear
in that tilt, and the derivative of its log is the node's probability given all the rows. Reverse mode finds these by
transposing each step. Only the masses are differentiated: where the nodes lie is a constant.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.kernel import Perturbable, Resumable, Scan, Smoother, Snapshot, State, StepInfo
from zakai.core.lost_modes import cusum_increments
from zakai.laws.on_grid.points import fine_points
from zakai.model.table import Steps
from zakai.numerics.trees import PyTree


@dataclass(frozen=True, kw_only=True)
class GridFilter(Smoother[State, Snapshot], Resumable[State, Snapshot], Perturbable[State, Snapshot]):
    """The message from later rows is the derivative of their log-likelihood in the masses."""

    slow_steps = True
    nudge: ClassVar[float | None] = 1e-3

    def masses(self, state: PyTree) -> Array:
        """Numbers (n,) to which the nodes' masses are proportional, each by a factor of its own."""
        return state.masses

    def with_masses(self, state: PyTree, masses: Array) -> State:
        """The state that has these `masses`."""
        return state._replace(masses=masses)

    def reweighted(self, snapshot: PyTree, weights: Array) -> Snapshot:
        """The snapshot of another law on the same nodes."""
        return snapshot._replace(posterior=weights)

    def nodes(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        """The nodes (n, states) and their weights, on the host."""
        raise NotImplementedError

    def forward_store(self, scan: Scan, state: State, steps: Steps) -> tuple[State, StepInfo, Snapshot, PyTree]:
        def tilt(state: State, factors: Array) -> State:
            return self.with_masses(state, self.masses(state) * factors)

        def forward(masses: Array, tilts: Array) -> PyTree:
            after, info, snapshots = scan(self.with_masses(state, masses), tilt, tilts)
            return (self.masses(after), info.loglik), (after, info, snapshots)

        # The transposed steps use the very nodes of this pass. A program that placed them anew could round otherwise.
        masses = self.masses(state)
        _, transposed, (after, info, snapshots) = jax.vjp(
            forward, masses, jnp.ones((len(steps.t), len(masses))), has_aux=True
        )
        return after, info, snapshots, transposed

    def backward_init(self, state: State) -> Array:
        return jnp.zeros_like(self.masses(state))

    def backward(self, later: Array, snapshots: Snapshot, transposed: PyTree, steps: Steps) -> tuple[Array, Snapshot]:
        earlier, weights = transposed((later, jnp.ones(len(steps.t))))
        return earlier, jax.vmap(self.reweighted)(snapshots, weights / weights.sum(1, keepdims=True))

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        return fine_points(self.law(snapshot), self.fk.dim)

    def weighted_nodes(self, state: State) -> tuple[Array, Array]:
        """The nodes (n, states) of a state, and their weights."""
        raise NotImplementedError

    def coordinates(self, state: State) -> Array:
        return self.masses(state)

    def with_coordinates(self, state: State, coordinates: Array) -> State:
        return self.with_masses(state, coordinates)

    def change_size(self, state: State, change: Array, scale: Array) -> Array:
        """In total variation."""
        return abs(change).sum()

    def shift(self, state: State, direction: np.ndarray, scale: Array) -> Array:
        x, weights = self.weighted_nodes(state)
        x = x - weights @ x
        sd = jnp.sqrt(abs(weights @ x**2))
        tilt = jnp.tanh(jnp.where(sd > 1e-6 * scale, x / sd, 0) @ direction / 4)
        return self.masses(state) * (tilt - weights @ tilt)

    def cusum_increment(self, info: StepInfo) -> Array:
        """Its sum over a stretch of rows is the `lost_modes.needed_tail_cutoff` that they ask for."""
        increment, informative = cusum_increments(info, self.fk)
        return jnp.where(informative, increment, 0)
