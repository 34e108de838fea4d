"""One step of an ensemble through an SDE: its noise is added between two halves of the drift's flow (Strang, 1968).

An ensemble has thousands of states, chaotic flows and a likelihood to differentiate. So a step costs only the number of
states, is of order four where there is no noise, and reflects at a boundary. The members X are (members, states), since
the states may far outnumber them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.model.table import Steps
from zakai.numerics import noise
from zakai.numerics.runge_kutta import RK4_TIMES
from zakai.numerics.trees import Numbers
from zakai.transitions.particles import keys_and_normals
from zakai.transitions.sde import Dynamics
from zakai.transitions.simulate import PathSimulator


class Parts(NamedTuple):
    """Of a split step, from which its error can be read."""

    span: Array  # the time that it flowed
    t: Array  # and until when
    flowed: Array  # (members, states)
    last: Array  # (members, states) the span times the last velocity read
    increment: Array  # (members, states) by the noise
    noise_change: Array  # (states,) the square of the noise's relative change on the way


@dataclass(frozen=True)
class Splitting:
    """For the gap of one step."""

    simulator: PathSimulator
    step: Steps

    @property
    def dynamics(self) -> Dynamics:
        return self.simulator.dynamics(self.step)

    @property
    def noiseless(self) -> bool:
        return self.simulator.fk.structure.noiseless

    @property
    def extra(self) -> int:
        """1 if half a flow stands at each end of the gap, so that it takes one more call of `advance`. Else 0."""
        return 0 if self.noiseless or self.simulator.euler else 1

    def advance(self, X: Array, key: Array, k: Array, count: Numbers) -> tuple[Array, Parts]:
        """Step k of so many equal ones: a flow, and then the noise."""
        dynamics, euler, space = self.dynamics, self.simulator.euler, self.simulator.fk.space
        h = self.step.dt / count
        start, end = (h * jnp.clip(k + i - self.extra / 2, 0, count) for i in (0, 1))
        times = self.step.inside(self.step.dt - start - (end - start) * RK4_TIMES)
        flowed, last = jax.vmap(lambda x: dynamics.flow(x, times, end - start, euler))(X)

        def with_noise() -> tuple[Array, Array]:
            at, t = (X, times[0]) if euler else (flowed, times[-1])
            keys, z = keys_and_normals(noise.fold(key, k), len(X), (len(X), dynamics.noises))
            increment, sizes = jax.vmap(lambda x, key, z: dynamics.noise_step(x, t, h, z, key, euler))(at, keys, z)
            change, size = sizes.sum(0)
            return increment, change / jnp.where(size > 0, size, 1)

        none = jnp.zeros_like(X), jnp.zeros(X.shape[1])
        increment, noise_change = none if self.noiseless else lax.cond(k < count, with_noise, lambda: none)
        Y = flowed + increment
        if space.bounded.any():
            Y = space.clamp(2 * space.clamp(Y) - Y)
        return Y, Parts(end - start, times[-1], flowed, last, increment, noise_change)
