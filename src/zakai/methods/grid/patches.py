"""Several lattices, one for each part of a law whose modes are too far apart, or too unlike in width, for one.

Filtering is linear in the prior. So the prior is split by a partition of unity, each part is filtered on a lattice of
its own, and the parts are added up with their likelihoods as weights. The sum is exact whatever the partition. A good
one is a Gaussian mixture's responsibilities, with a component at each mode: see `Window`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.methods.grid.cloud import Cloud
from zakai.methods.grid.common import moments
from zakai.methods.grid.law import mixed
from zakai.methods.grid.moving import MovingGrid, Note
from zakai.methods.method import Report
from zakai.model.table import Rows
from zakai.numerics.lattice import Scaled


class Window(NamedTuple):
    """The function exp(height - ½ |rootᵀ (x - centre)|²). A patch takes its window's share of the sum of them all."""

    height: Any
    centre: Any  # (states,)
    root: Any  # (states, states)

    @classmethod
    def stacked(cls, windows: Sequence["Window"]) -> "Window":
        return cls(*map(np.array, zip(*windows, strict=True)))

    def log_shares(self, x: Any, xp: Any = jnp) -> Any:
        """Of stacked windows, at points (n, states): an array (windows, n)."""
        logs = self.height[:, None] - (((x - self.centre[:, None]) @ self.root) ** 2).sum(-1) / 2
        logs = logs - logs.max(0)
        return logs - xp.log(xp.exp(logs).sum(0))


class Parts(NamedTuple):
    clouds: Cloud  # with the patches along the first axis of every field
    log_shares: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Patches(MovingGrid):
    """A note has the nodes of all the patches, end to end."""

    windows: Window  # stacked

    @property
    def patches(self) -> int:
        return len(self.windows.height)

    def init(self, row: Rows) -> Any:
        # A mode so many nats down lies about the root of twice that from the prior's centre.
        further = jnp.sqrt(2 * jnp.ptp(self.windows.height))

        def part(index: Array) -> tuple[Cloud, Array]:
            cloud = self.prior_part(row, lambda x: self.windows.log_shares(x)[index], further)
            total, top = cloud.masses.sum()
            log_share = jnp.log(jnp.where(total > 0, total, 1)) + jnp.where(total > 0, top, 0)
            masses = Scaled(cloud.masses.factor, cloud.masses.log - log_share)
            return cloud._replace(masses=masses, peak=cloud.peak - log_share), log_share

        return Parts(*lax.map(part, np.arange(self.patches)))

    def lanes(self, cpu: bool) -> int:
        return 1

    def predict(self, state: Any, terms: Any) -> Any:
        return state._replace(clouds=lax.map(partial(super().predict, terms=terms), state.clouds))

    def update(self, state: Any, terms: Any) -> tuple[Any, Note]:
        clouds, notes = lax.map(partial(super().update, terms=terms), state.clouds)
        joint = state.log_shares + notes.report.loglik
        loglik = jax.nn.logsumexp(joint)
        # After an impossible row the prediction stands, so that only that row shows the trouble.
        log_shares = jnp.where(loglik > -jnp.inf, joint - loglik, state.log_shares)
        before, after = jnp.exp(state.log_shares), jnp.exp(log_shares)
        shares = jnp.maximum(before, after)

        def total(values: Array) -> Array:
            return jnp.where(shares > 0, shares * values, 0).sum()

        signs, heaviest = notes.report.extra, jnp.argmax(after)
        signs = signs._replace(
            lost=total(signs.lost),
            escaped=total(signs.escaped),
            undefined=total(signs.undefined),
            undefined_at=signs.undefined_at[jnp.argmax(before * signs.undefined)],
            surprise=signs.surprise[heaviest],
            rate=signs.rate[heaviest],
        )
        x = lax.collapse(notes.x, 0, 2)
        weights = jnp.where(after[:, None] > 0, after[:, None] * notes.weights, 0).ravel()
        doubt = total(jnp.minimum(notes.report.doubt, 10))
        return Parts(clouds, log_shares), Note(
            Report(loglik, *moments(x, weights, self.region), doubt, signs), x, weights
        )

    def after_row(self, state: Any, terms: Any) -> Any:
        return state._replace(clouds=lax.map(partial(super().after_row, terms=terms), state.clouds))

    def masses(self, state: Any) -> Array:
        """Their derivatives hold those of the shares, which `with_masses` then drops."""
        change = jnp.nan_to_num(state.log_shares - lax.stop_gradient(state.log_shares))
        return (state.clouds.masses.factor * jnp.exp(change)[:, None]).ravel()

    def with_masses(self, state: Any, masses: Array) -> Any:
        clouds = super().with_masses(state.clouds, masses.reshape(self.patches, -1))
        return Parts(clouds, lax.stop_gradient(state.log_shares))

    def cloud(self, state: Any) -> Cloud:
        x, masses = state.clouds.x, state.clouds.masses
        whole = Scaled(masses.factor.ravel(), (masses.log + state.log_shares[:, None]).ravel())
        return Cloud.of(x.reshape(-1, x.shape[-1]), whole, whole.log.max())

    def law(self, note: Note) -> Law:
        shares, notes = self._apart(note)
        return mixed(shares, list(map(self.single.law, notes)))

    def points(self, note: Note) -> tuple[np.ndarray, np.ndarray]:
        shares, notes = self._apart(note)
        x, weights = zip(*(self.single.points(each) for each in notes), strict=True)
        return np.concatenate(x), np.concatenate([s * w / w.sum() for s, w in zip(shares, weights, strict=True)])

    @property
    def single(self) -> MovingGrid:
        """The method of one patch."""
        return MovingGrid(**{name: value for name, value in vars(self).items() if name != "windows"})

    def _apart(self, note: Note) -> tuple[np.ndarray, list[Note]]:
        """Each patch's share and its own note. One that has no share stands in for the heaviest."""
        x, weights = note.x.reshape(self.patches, -1, self.system.dim), note.weights.reshape(self.patches, -1)
        shares = np.where(weights.sum(1) > 1e-12, weights.sum(1), 0)
        own = itemgetter(np.where(shares > 0, np.arange(self.patches), shares.argmax()))
        notes = [Note(note.report, *part) for part in zip(own(x), own(weights) / own(shares)[:, None], strict=True)]
        return shares / shares.sum(), notes
