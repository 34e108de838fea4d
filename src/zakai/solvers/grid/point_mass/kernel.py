"""The point-mass filter (Bucy and Senne, 1971): one to three states on a lattice that follows the law.

The law is masses on nodes. A prediction puts them on a fresh lattice, and an update weights them by the likelihood.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint
from zakai.core.kernel import Monitor, StepInfo
from zakai.laws import Law
from zakai.laws.on_grid.law import Joint, line_marginal
from zakai.laws.state_space import moments
from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.numerics.boxes import Box
from zakai.numerics.flow import Flowed
from zakai.numerics.lattice import (
    Range,
    SignedLog,
)
from zakai.numerics.trees import Numbers
from zakai.solvers.grid.diagnostics import Diagnostics, expected_drop
from zakai.solvers.grid.point_mass import checkpoint as stored
from zakai.solvers.grid.point_mass.masses import PointMasses
from zakai.solvers.grid.point_mass.prediction import MovingLattice
from zakai.solvers.grid.point_mass.splitting import Exact
from zakai.transitions import affine
from zakai.transitions.prior_chart import prior_chart

Precomputed = tuple[Steps, Exact]


class Snapshot(NamedTuple):
    info: StepInfo
    x: Numbers  # (nodes, states)
    weights: Numbers  # (nodes,)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PointMassFilter(MovingLattice):
    """Its state is `PointMasses`."""

    nudge = None  # a second lattice would have other nodes

    @property
    def patches(self) -> int:
        """The number of lattices."""
        return 1

    def precompute(self, step: Steps) -> Precomputed:
        return step, affine.transition(self.fk, step) if self.splitting.exact else None

    def init(self, step: Steps) -> PointMasses:
        return self.prior_part(step, lambda x: 0.0, 0.0)

    def prior_part(self, step: Steps, log_share: Callable[[Array], Numbers], further: Numbers) -> PointMasses:
        """The prior times a share, which may lie `further` of the prior's widths out than the prior's own mass."""
        dim, prior = self.fk.dim, jax.vmap(prior_chart(self.fk, step))

        def chart(u: Array) -> tuple[Array, Array]:
            x, log_density = prior(u)
            return x, log_density + log_share(x)

        # Exponential tails fall by `log_tail_cutoff` within so many widths.
        whole = Box(jnp.zeros(dim), (self.log_tail_cutoff + 10 + further) * jnp.eye(dim))
        placement = self.placement(step._replace(y=jnp.where(step.dt == 0, step.y, jnp.nan)))
        u, log_volume = placement.nodes(whole, lambda u: chart(u)[1], lambda u: chart(u)[0])
        x, log_density = chart(jnp.concatenate([u, jnp.zeros((1, dim))]))
        log_masses = log_density[:-1] + log_volume
        masses = SignedLog(jnp.ones(len(u)), log_masses).where(log_masses > -jnp.inf)
        return PointMasses.of(x[:-1], masses, log_density[-1] + log_volume.max())

    def batch_size(self, cpu: bool) -> int:
        return 1 if cpu else 2**25 // ((self.breakpoints + 1) * self.size ** (self.fk.dim + 1))

    def predict(self, state: PointMasses, precomputed: Precomputed) -> PointMasses:
        step, transition = precomputed
        moves = self.fk.moves(step)
        if self.splitting.noiseless:
            return lax.cond(
                moves, lambda: state.carried(self.splitting.whole(state.x, step, transition)), lambda: state
            )
        if not self.splitting.pointwise:
            moves |= step.observed & ~step.starts_series & ~self.nodes_serve(state, step)
        return lax.cond(moves, lambda: self.moved(state, step, transition), lambda: state)

    def update(self, state: PointMasses, precomputed: Precomputed) -> tuple[PointMasses, Snapshot]:
        step, x = precomputed[0], state.x
        log_likelihood = where_defined(partial(self.fk.log_potential, step), x)
        undefined = jnp.isnan(log_likelihood)
        predicted = state.carried(Flowed.to(x, undefined))
        masses, losses = predicted.masses, predicted.losses
        joint = SignedLog(masses.factor, masses.log + jnp.where(undefined, -jnp.inf, log_likelihood))
        total, top = joint.sum()
        # After an impossible row the prediction stands, so that only that row shows the trouble.
        joint = jax.tree.map(lambda a, b: jnp.where(total != 0, a, b), joint, masses)
        values, level = joint.plain()
        weights = values / values.sum()
        posterior = SignedLog(joint.factor / values.sum(), joint.log - level).tidy()

        excess_nll = self._excess_nll(step, x, predicted, log_likelihood, weights)
        rate = self.splitting.rate(x, weights, step)
        diagnostics = Diagnostics(
            abs(losses.lost), abs(losses.escaped), abs(losses.undefined), losses.undefined_at, excess_nll, rate
        )
        rounding = 1e-7 if self.span is Range.SINGLE else 1e-13
        error_floor = rounding + diagnostics.lost + diagnostics.undefined + jnp.where(total < 0, jnp.inf, 0)
        info = StepInfo(jnp.log(abs(total)) + top, *moments(x, weights, self.fk.space), error_floor, diagnostics)
        return PointMasses.of(x, posterior, posterior.log.max()), Snapshot(info, x, weights)

    def _excess_nll(
        self, step: Steps, x: Array, predicted: PointMasses, log_likelihood: Array, weights: Array
    ) -> Array:
        """See `Diagnostics`. The likelihood's peak is also sought on a lattice four times as wide."""
        centre = x[jnp.argmax(weights)]
        around = jax.vmap(partial(self.fk.log_potential, step))(self.fk.space.clamp(centre + 4 * (x - centre)))
        best = jnp.nanmax(jnp.where(around < jnp.inf, jnp.maximum(around, log_likelihood), log_likelihood))
        of_row = expected_drop(log_likelihood, weights, best)
        log_masses = predicted.masses.log
        return of_row + expected_drop(log_masses, weights, jnp.maximum(predicted.peak, log_masses.max()))

    def after_row(self, state: PointMasses, precomputed: Precomputed) -> PointMasses:
        step = precomputed[0]
        x = where_defined(partial(self.fk.after_row, step), state.x)
        undefined = step.applies_after_row & jnp.isnan(x).any(1)
        x = jnp.where(step.applies_after_row & ~undefined[:, None], self.fk.space.clamp(x), state.x)
        return state.carried(Flowed.to(x, undefined))

    def info(self, snapshot: Snapshot, precomputed: Precomputed) -> StepInfo:
        return snapshot.info

    def masses(self, state: PointMasses) -> Array:
        return state.masses.factor

    def with_masses(self, state: PointMasses, masses: Array) -> PointMasses:
        return state._replace(masses=SignedLog(masses, state.masses.log))

    def point_masses(self, state: PointMasses) -> PointMasses:
        """All of the law's nodes and masses."""
        return state

    def reweighted(self, snapshot: Snapshot, weights: Array) -> Snapshot:
        mean, sd = moments(snapshot.x, weights, self.fk.space)
        return Snapshot(snapshot.info._replace(mean=mean, sd=sd), snapshot.x, weights)

    def nodes(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        return snapshot.x, snapshot.weights

    def law(self, snapshot: Snapshot) -> Law:
        mode = snapshot.x[np.argmax(snapshot.weights)]
        x = snapshot.x + (self.fk.space.wrap(mode, np.nan_to_num(snapshot.info.mean, posinf=0)) - mode)
        if self.fk.dim > 1:
            return Joint(x, snapshot.weights, self.shape, self.fk.space)
        return line_marginal(x[:, 0], snapshot.weights)

    def weighted_nodes(self, state: PointMasses) -> tuple[Array, Array]:
        whole = self.point_masses(state)
        return whole.x, whole.weights

    def change_size(self, state: PointMasses, change: Array, scale: Array) -> Array:
        return abs(change * jnp.exp(self.point_masses(state).masses.log)).sum()

    def export(self, state: PointMasses) -> Checkpoint:
        return stored.export(self, state)

    def restore(self, state: PointMasses, checkpoint: Checkpoint) -> PointMasses:
        return stored.restore(self, checkpoint)

    def monitor(self, step: Steps, info: StepInfo, snapshot: Snapshot) -> Monitor:
        return Monitor(info.error_floor, self.cusum_increment(info))

    def alarm_margin(self, tol: float) -> float:
        """The nats of tail that it keeps beyond the tolerance."""
        return float(self.log_tail_cutoff) + np.log(tol)
