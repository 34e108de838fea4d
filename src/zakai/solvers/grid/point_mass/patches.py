"""Several lattices, one for each part of a law whose modes are too far apart, or too unlike in width, for one.

Filtering is linear in the prior. So the prior is split by a partition of unity, each part is filtered on a lattice of
its own, and the parts are added up with their likelihoods as weights. The sum is exact whatever the partition. A good
one is a Gaussian mixture's responsibilities, with a component at each mode: see `Window`.
"""

from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint, on_nodes
from zakai.core.kernel import StepInfo
from zakai.laws import Law
from zakai.laws.on_grid.law import mixed
from zakai.laws.state_space import moments
from zakai.model.table import Steps
from zakai.numerics.lattice import SignedLog
from zakai.numerics.trees import take
from zakai.numerics.windows import Window
from zakai.solvers.grid.point_mass.kernel import PointMassFilter, Precomputed, Snapshot
from zakai.solvers.grid.point_mass.masses import PointMasses


class Parts(NamedTuple):
    lattices: PointMasses  # with the patches along the first axis of every field
    log_shares: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PatchedFilter(PointMassFilter):
    """Its state is `Parts`, in place of one lattice's. A snapshot has the nodes of all the patches, end to end."""

    windows: Window  # stacked

    @property
    def patches(self) -> int:
        return len(self.windows.height)

    def init(self, step: Steps) -> Any:
        # A mode so many nats down lies about the root of twice that from the prior's centre.
        further = jnp.sqrt(2 * jnp.ptp(self.windows.height))

        def part(index: Array) -> tuple[PointMasses, Array]:
            lattice = self.prior_part(step, lambda x: self.windows.log_shares(x)[index], further)
            total, top = lattice.masses.sum()
            log_share = jnp.log(jnp.where(total > 0, total, 1)) + jnp.where(total > 0, top, 0)
            masses = SignedLog(lattice.masses.factor, lattice.masses.log - log_share)
            return lattice._replace(masses=masses, peak=lattice.peak - log_share), log_share

        return Parts(*lax.map(part, np.arange(self.patches)))

    def batch_size(self, cpu: bool) -> int:
        return 1

    def predict(self, state: Any, precomputed: Precomputed) -> Any:
        return state._replace(lattices=lax.map(partial(super().predict, precomputed=precomputed), state.lattices))

    def update(self, state: Any, precomputed: Precomputed) -> tuple[Any, Snapshot]:
        lattices, snapshots = lax.map(partial(super().update, precomputed=precomputed), state.lattices)
        joint = state.log_shares + snapshots.info.loglik
        loglik = jax.nn.logsumexp(joint)
        # After an impossible row the prediction stands, so that only that row shows the trouble.
        log_shares = jnp.where(loglik > -jnp.inf, joint - loglik, state.log_shares)
        before, after = jnp.exp(state.log_shares), jnp.exp(log_shares)
        shares = jnp.maximum(before, after)

        def total(values: Array) -> Array:
            return jnp.where(shares > 0, shares * values, 0).sum()

        diagnostics = snapshots.info.diagnostics
        heaviest = jnp.argmax(after)
        diagnostics = diagnostics._replace(
            lost=total(diagnostics.lost),
            escaped=total(diagnostics.escaped),
            undefined=total(diagnostics.undefined),
            undefined_at=diagnostics.undefined_at[jnp.argmax(before * diagnostics.undefined)],
            excess_nll=diagnostics.excess_nll[heaviest],
            rate=diagnostics.rate[heaviest],
        )
        x = lax.collapse(snapshots.x, 0, 2)
        weights = jnp.where(after[:, None] > 0, after[:, None] * snapshots.weights, 0).ravel()
        error_floor = total(jnp.minimum(snapshots.info.error_floor, 10))
        info = StepInfo(loglik, *moments(x, weights, self.fk.space), error_floor, diagnostics)
        return Parts(lattices, log_shares), Snapshot(info, x, weights)

    def after_row(self, state: Any, precomputed: Precomputed) -> Any:
        return state._replace(lattices=lax.map(partial(super().after_row, precomputed=precomputed), state.lattices))

    def masses(self, state: Any) -> Array:
        """Their derivatives hold those of the shares, which `with_masses` then drops."""
        change = jnp.nan_to_num(state.log_shares - lax.stop_gradient(state.log_shares))
        return (state.lattices.masses.factor * jnp.exp(change)[:, None]).ravel()

    def with_masses(self, state: Any, masses: Array) -> Any:
        lattices = super().with_masses(state.lattices, masses.reshape(self.patches, -1))
        return Parts(lattices, lax.stop_gradient(state.log_shares))

    def point_masses(self, state: Any) -> PointMasses:
        x, masses = state.lattices.x, state.lattices.masses
        whole = SignedLog(masses.factor.ravel(), (masses.log + state.log_shares[:, None]).ravel())
        return PointMasses.of(x.reshape(-1, x.shape[-1]), whole, whole.log.max())

    def law(self, snapshot: Snapshot) -> Law:
        shares, snapshots = self._apart(snapshot)
        return mixed(shares, list(map(self.single.law, snapshots)))

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        shares, snapshots = self._apart(snapshot)
        x, weights = zip(*(self.single.points(each) for each in snapshots), strict=True)
        return np.concatenate(x), np.concatenate([s * w / w.sum() for s, w in zip(shares, weights, strict=True)])

    def export(self, state: Any) -> Checkpoint:
        lattices = [self.single.export(take(state.lattices, k)) for k in range(self.patches)]
        x, factors, logs = (np.stack([lattice[key] for lattice in lattices]) for key in ("x", "factors", "logs"))
        return on_nodes(x, factors, (logs.T + state.log_shares).T) | {"patches": self.patches}

    def restore(self, state: Any, checkpoint: Checkpoint) -> Any:
        lattices, log_shares = [], []
        for x, factors, logs in zip(checkpoint["x"], checkpoint["factors"], checkpoint["logs"], strict=True):
            top = logs.max()
            lattices.append(self.single.restore(state, on_nodes(x, factors, logs - top)))
            log_shares.append(top + np.log(abs((factors * np.exp(logs - top)).sum())))
        return Parts(jax.tree.map(lambda *parts: jnp.stack(parts), *lattices), jnp.array(log_shares))

    @property
    def single(self) -> PointMassFilter:
        """The kernel of one patch."""
        return PointMassFilter(**{name: value for name, value in vars(self).items() if name != "windows"})

    def _apart(self, snapshot: Snapshot) -> tuple[np.ndarray, list[Snapshot]]:
        """Each patch's share and its own snapshot. One that has no share stands in for the heaviest."""
        x, weights = snapshot.x.reshape(self.patches, -1, self.fk.dim), snapshot.weights.reshape(self.patches, -1)
        shares = np.where(weights.sum(1) > 1e-12, weights.sum(1), 0)
        own = itemgetter(np.where(shares > 0, np.arange(self.patches), shares.argmax()))
        snapshots = [
            Snapshot(snapshot.info, *part) for part in zip(own(x), own(weights) / own(shares)[:, None], strict=True)
        ]
        return shares / shares.sum(), snapshots
