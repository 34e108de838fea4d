"""A step of the model, split into a map of the nodes, Gaussian noise, and another map."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.methods import affine
from zakai.methods.grid.common import Region, moments
from zakai.model.structure import Structure
from zakai.model.system import System, Values
from zakai.model.table import Rows
from zakai.numerics.flow import Flowed, flow, rate_of
from zakai.numerics.guarded import where_defined


@dataclass(frozen=True)
class Motion:
    """The noise is added in inner coordinates: the states themselves, or for `logs` the log of x - min."""

    system: System
    structure: Structure
    region: Region
    logs: tuple[bool, ...]
    params: Values
    stride: Any

    @property
    def exact(self) -> bool:
        """Whether one step of any length is exact."""
        return self.structure.affine_transition and not self.region.bounded.any()

    @property
    def noiseless(self) -> bool:
        return self.structure.noiseless and self.system.next is None

    @property
    def pointwise(self) -> bool:
        """Whether the model is a chain whose step is not just a map and constant Gaussian noise."""
        return self.system.next is not None and (not self.structure.gaussian_steps or any(self.region.bounded))

    def inner(self, x: Array, weights: Array) -> Array:
        """Angles are cut opposite their mean."""
        if self.region.circles.any():
            centre = lax.stop_gradient(moments(x, weights, self.region)[0])
            x = self.region.wrap(x, jnp.nan_to_num(centre, posinf=0))
        return self._logged(x)

    def outer(self, z: Array) -> Array:
        if not any(self.logs):
            return z
        return jnp.where(np.array(self.logs), self._floor + jnp.exp(jnp.where(np.array(self.logs), z, 0)), z)

    def before(self, x: Array, row: Rows, transition: Any) -> Flowed:
        """Up to where the noise is added."""
        if self.exact:
            return Flowed.to(x @ transition.A.T + transition.shift)
        if self.system.next is not None:
            mean = where_defined(lambda x: self._chain(x, row)[0], x)
            undefined = affine.chain_moves(row) & jnp.isnan(mean).any(1)
            return Flowed.to(jnp.where(affine.chain_moves(row) & ~undefined[:, None], mean, x), undefined)
        return self._drift(x, row, 0.0, row.pivot)

    def noise(self, z: Array, row: Rows, transition: Any) -> Array:
        """Its covariance, or one for each node if it depends on the state."""
        if self.exact:
            return transition.Q
        if self.system.next is not None:
            return self._chain(z[0], row)[1] * affine.chain_moves(row)

        def covariance(z: Array) -> Array:
            root = self._diffusion(self.outer(z), row.t - (1 - row.pivot) * row.gap, row)
            return row.gap * root @ root.T

        if self.structure.constant_noise or any(self.logs):
            return covariance(jnp.zeros(self.system.dim))
        return jnp.nan_to_num(where_defined(covariance, z))

    def after(self, z: Array, row: Rows) -> Flowed:
        """From the noise to the end of the step."""
        x = self.outer(z)
        if self.exact or self.system.next is not None:
            return Flowed.to(self.region.clamp(x))
        t = row.t - (1 - row.pivot) * row.gap
        if (self.region.bounded & ~np.array(self.logs)).any():
            # Noise that reaches a wall is reflected; what only the lattice's blur took past one is put back on it.
            inside = self.region.clamp(x)
            spreads = jax.vmap(lambda x: (self._diffusion(x, t, row) ** 2).sum(1))(inside) * row.gap
            x = self.region.clamp(jnp.where(spreads > 1e-12 * (x - inside) ** 2, 2 * inside - x, inside))
        moved = self._drift(x, row, row.pivot, 1.0)
        if self.structure.constant_noise:
            return moved
        return moved._replace(
            undefined=moved.undefined | jax.vmap(lambda x: jnp.isnan(self._diffusion(x, t, row)).any())(x)
        )

    def rate(self, x: Array, weights: Array, row: Rows) -> Array:
        """The geometric mean, under the law, of how fast the drift stretches or turns it."""
        if self.exact or self.noiseless or self.system.next is not None:
            return jnp.zeros(())
        slopes = jax.vmap(jax.jacfwd(self.system.drift), (0, None, None))(
            x, row.t, self.system.values(self.params, row.held)
        )
        logs = jnp.nan_to_num(jnp.log(jax.vmap(rate_of)(slopes)), posinf=0, neginf=-50)
        return lax.stop_gradient(jnp.exp(abs(weights) @ logs / abs(weights).sum()))

    def whole(self, x: Array, row: Rows, transition: Any) -> Flowed:
        """The entire step, for a model with no noise."""
        return self.before(x, row, transition) if self.exact else self._drift(x, row, 0.0, 1.0)

    @property
    def _floor(self) -> np.ndarray:
        return np.where(self.logs, self.region.low, 0)

    def _logged(self, x: Array) -> Array:
        if not any(self.logs):
            return x
        return jnp.where(
            np.array(self.logs), jnp.log(jnp.where(np.array(self.logs), self.region.clamp(x) - self._floor, 1)), x
        )

    def _diffusion(self, x: Array, t: Array, row: Rows) -> Array:
        root = self.system.diffusion(self.region.clamp(x), t, self.system.values(self.params, row.held))
        return root / self._stretch(x)[:, None]

    def _stretch(self, x: Array) -> Array:
        """dx/dz."""
        return jnp.where(np.array(self.logs), self.region.clamp(x) - self._floor, 1)

    def next_laws(self, x: Array, row: Rows) -> list[Law]:
        """The law of each of a chain's states."""
        return [law.marginal(i) for law in self._blocks(x, row) for i in range(law.size)]

    def _blocks(self, x: Array, row: Rows) -> tuple[Law, ...]:
        assert self.system.next is not None
        return self.system.next(x, row.t - row.gap, self.system.values(self.params, row.held))

    def _chain(self, x: Array, row: Rows) -> tuple[Array, Array]:
        return affine.joint_moments(self._blocks(x, row))

    def _drift(self, x: Array, row: Rows, start: Any, end: Any) -> Flowed:
        """Follow the drift between two fractions of the gap."""
        values = self.system.values(self.params, row.held)

        def velocity(z: Array, t: Array) -> Array:
            x = self.outer(z)
            drift = self.system.drift(self.region.clamp(x), t, values)
            if not any(self.logs):
                return drift
            return drift / self._stretch(x) - np.array(self.logs) * (self._diffusion(x, t, row) ** 2).sum(1) / 2

        moved = flow(velocity, self._logged(x), row.t - (1 - start) * row.gap, (end - start) * row.gap, self.stride)
        return moved._replace(x=self.region.clamp(self.outer(moved.x)))
