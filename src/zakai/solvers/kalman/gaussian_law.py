"""What every kernel whose law is one Gaussian has in common."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.kernel import Kernel, Perturbable, Resumable, Smoother, State
from zakai.laws import Law, MultiNormal, Normal, Point
from zakai.numerics.cubature import cloud
from zakai.numerics.matrices import UDFactor


class Moments(Protocol):
    """A snapshot with the mean (states,) and the covariance of a Gaussian law."""

    @property
    def mean(self) -> Array: ...

    @property
    def P(self) -> UDFactor: ...


Snapshot = TypeVar("Snapshot", bound=Moments)


@dataclass(frozen=True, kw_only=True)
class GaussianLaws(Kernel[State, Snapshot]):
    """How the laws are read from the snapshots."""

    def law(self, snapshot: Snapshot) -> Law:
        if not snapshot.P.D.any():
            return Point(snapshot.mean.squeeze())
        if self.fk.dim == 1:
            return Normal(snapshot.mean[0], np.sqrt(snapshot.P.var[0]))
        return MultiNormal(snapshot.mean, snapshot.P.cov)

    def quantiles(self, snapshots: Snapshot, levels: np.ndarray) -> np.ndarray:
        scores = np.vectorize(NormalDist().inv_cdf)(levels)
        found = snapshots.mean[..., None] + np.sqrt(snapshots.P.var)[..., None] * scores
        return np.clip(found, np.array(self.fk.space.low)[:, None], np.array(self.fk.space.high)[:, None])

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        z, weights = cloud(self.fk.dim)
        x = snapshot.mean + z @ (np.sqrt(snapshot.P.D)[:, None] * snapshot.P.T)
        return np.asarray(self.fk.space.clamp(x)), weights

    def gaussian(self, snapshots: Snapshot) -> tuple[Array, UDFactor]:
        return snapshots.mean, snapshots.P


@dataclass(frozen=True, kw_only=True)
class GaussianKernel(
    GaussianLaws[State, Snapshot], Smoother[State, Snapshot], Resumable[State, Snapshot], Perturbable[State, Snapshot]
):
    """Its `coordinates` are the mean, as a first line, above the covariance if that can change too."""

    def batch_size(self, cpu: bool) -> int:
        return 1 if cpu else 4096

    def difference(self, first: Array, second: Array) -> Array:
        change = first - second
        return change.at[0].set(self.fk.space.wrap(change[0]))

    def change_size(self, state: State, change: Array, scale: Array) -> Array:
        per_sd = jnp.where(scale > 0, 1 / scale, 0)
        # A relative change in a variance is twice that in the sd.
        per_line = jnp.append(1, per_sd / 2)[: len(change), None]
        return jnp.linalg.norm(change * per_sd * per_line)

    def shift(self, state: State, direction: np.ndarray, scale: Array) -> Array:
        return jnp.zeros_like(self.coordinates(state)).at[0].set(direction * scale)
