"""A step of the model, split into a map of the nodes, Gaussian noise, and another map (Strang, 1968).

An SDE's noise is added at the fraction `step.solver_data` of the step. Each x or z is many points, (n, states).
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.laws.moments import mean_and_cov
from zakai.laws.state_space import moments
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.numerics.flow import Flowed, flow, rate_of
from zakai.numerics.trees import Numbers
from zakai.transitions import affine

Exact = affine.LinearGaussian | None
"""The transition of a step, if the model has one that is exact."""


@dataclass(frozen=True)
class Splitting:
    """The noise is added in inner coordinates: the states themselves, or for `logs` the log of x - min."""

    fk: FeynmanKac
    logs: tuple[bool, ...]
    stride: Numbers  # see `flow`

    @property
    def exact(self) -> bool:
        """Whether one step of any length is exact."""
        return self.fk.structure.affine_transition and not self.fk.space.bounded.any()

    @property
    def noiseless(self) -> bool:
        return self.fk.structure.noiseless and not self.fk.discrete_time

    @property
    def pointwise(self) -> bool:
        """Whether the model is a chain whose step is not just a map and constant Gaussian noise."""
        return self.fk.discrete_time and (not self.fk.structure.gaussian_steps or any(self.fk.space.bounded))

    def inner(self, x: Array, weights: Array) -> Array:
        """The inner coordinates of weighted states. Angles are cut opposite their mean."""
        if self.fk.space.periodic.any():
            centre = lax.stop_gradient(moments(x, weights, self.fk.space)[0])
            x = self.fk.space.wrap(x, jnp.nan_to_num(centre, posinf=0))
        return self._logged(x)

    def outer(self, z: Array) -> Array:
        """The states at these inner coordinates."""
        if not any(self.logs):
            return z
        return jnp.where(np.array(self.logs), self._floor + jnp.exp(jnp.where(np.array(self.logs), z, 0)), z)

    def before(self, x: Array, step: Steps, transition: Exact) -> Flowed:
        """Up to where the noise is added."""
        if transition is not None:
            return Flowed.to(x @ transition.A.T + transition.shift)
        if self.fk.discrete_time:
            mean = where_defined(lambda x: self._chain(x, step)[0], x)
            undefined = self.fk.moves(step) & jnp.isnan(mean).any(1)
            return Flowed.to(jnp.where(self.fk.moves(step) & ~undefined[:, None], mean, x), undefined)
        return self._drift(x, step, 0.0, step.solver_data)

    def noise(self, z: Array, step: Steps, transition: Exact) -> Array:
        """Its covariance, or one for each node if it depends on the state."""
        if transition is not None:
            return transition.Q
        if self.fk.discrete_time:
            return self._chain(z[0], step)[1] * self.fk.moves(step)

        def covariance(z: Array) -> Array:
            root = self._diffusion(self.outer(z), step.t - (1 - step.solver_data) * step.dt, step)
            return step.dt * root @ root.T

        if self.fk.structure.constant_noise or any(self.logs):
            return covariance(jnp.zeros(self.fk.dim))
        return jnp.nan_to_num(where_defined(covariance, z))

    def after(self, z: Array, step: Steps) -> Flowed:
        """From the noise to the end of the step."""
        x = self.outer(z)
        if self.exact or self.fk.discrete_time:
            return Flowed.to(self.fk.space.clamp(x))
        t = step.t - (1 - step.solver_data) * step.dt
        if (self.fk.space.bounded & ~np.array(self.logs)).any():
            # Noise that reaches a boundary is reflected; what only the smoothing took past one is put back on it.
            inside = self.fk.space.clamp(x)
            spreads = jax.vmap(lambda x: (self._diffusion(x, t, step) ** 2).sum(1))(inside) * step.dt
            x = self.fk.space.clamp(jnp.where(spreads > 1e-12 * (x - inside) ** 2, 2 * inside - x, inside))
        moved = self._drift(x, step, step.solver_data, 1.0)
        if self.fk.structure.constant_noise:
            return moved
        noise_undefined = jax.vmap(lambda x: jnp.isnan(self._diffusion(x, t, step)).any())(x)
        return moved._replace(undefined=moved.undefined | noise_undefined)

    def rate(self, x: Array, weights: Array, step: Steps) -> Array:
        """The geometric mean, under the law, of how fast the drift stretches or turns it."""
        if self.exact or self.noiseless or self.fk.discrete_time:
            return jnp.zeros(())
        slopes = jax.vmap(jax.jacfwd(self.fk.transition(step).b), (0, None))(x, step.t)
        logs = jnp.nan_to_num(jnp.log(jax.vmap(rate_of)(slopes)), posinf=0, neginf=-50)
        return lax.stop_gradient(jnp.exp(abs(weights) @ logs / abs(weights).sum()))

    def whole(self, x: Array, step: Steps, transition: Exact) -> Flowed:
        """The entire step, for a model with no noise."""
        return self.before(x, step, transition) if self.exact else self._drift(x, step, 0.0, 1.0)

    @property
    def _floor(self) -> np.ndarray:
        return np.where(self.logs, self.fk.space.low, 0)

    def _logged(self, x: Array) -> Array:
        if not any(self.logs):
            return x
        return jnp.where(np.array(self.logs), jnp.log(self._stretch(x)), x)

    def _diffusion(self, x: Array, t: Array, step: Steps) -> Array:
        root = self.fk.transition(step).C(self.fk.space.clamp(x), t)
        return root / self._stretch(x)[:, None]

    def _stretch(self, x: Array) -> Array:
        """dx/dz."""
        return jnp.where(np.array(self.logs), self.fk.space.clamp(x) - self._floor, 1)

    def next_laws(self, x: Array, step: Steps) -> list[Law]:
        """The law of each of a chain's states, after one state x."""
        return [law.marginal(i) for law in self.fk.transition(step).laws(x) for i in range(law.size)]

    def _chain(self, x: Array, step: Steps) -> tuple[Array, Array]:
        return mean_and_cov(self.fk.transition(step).laws(x), full=True)

    def _drift(self, x: Array, step: Steps, start: Numbers, end: Numbers) -> Flowed:
        """Follow the drift between two fractions of the gap."""

        def velocity(z: Array, t: Array) -> Array:
            x = self.outer(z)
            drift = self.fk.transition(step).b(self.fk.space.clamp(x), t)
            if not any(self.logs):
                return drift
            return drift / self._stretch(x) - np.array(self.logs) * (self._diffusion(x, t, step) ** 2).sum(1) / 2

        moved = flow(velocity, self._logged(x), step.t - (1 - start) * step.dt, (end - start) * step.dt, self.stride)
        return moved._replace(x=self.fk.space.clamp(self.outer(moved.x)))
