"""The exact rate of a linear model, observed continuously or at regular times, whatever its prior and forcing."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from zakai.diagnostics.stability.schedule import Schedule
from zakai.laws.moments import mean_and_cov
from zakai.laws.paths import Signal
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac, bind
from zakai.model.structure import structure
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.jaxprs import AFFINE, CONSTANT, degree
from zakai.numerics.proofs.algebra import Unprovable
from zakai.numerics.riccati import Steady, steady
from zakai.transitions import affine


def steady_state(system: System, params: Values, schedule: Schedule, paths: list[bool]) -> Steady | None:
    """None if the model is not linear with Gaussian noise."""
    found, space, continuous = structure(system, params), system.space(params), any(paths) or not paths
    x, when = np.zeros(system.dim), (np.zeros(()), np.ones(len(system.inputs)))
    if not (found.affine_transition and found.affine_after_row) or (space.bounded | space.periodic).any():
        return None
    if any(paths) and not all(paths):
        raise Unprovable("it mixes continuous and discrete observation")
    if continuous:
        sensor = partial(_path_sensor, system, params)
        if degree(lambda *args: sensor(*args)[0], x, *when) > AFFINE:
            return None
    elif not found.gaussian_observations:
        return None
    if degree(lambda when: _matrices(system, continuous, params, *when), when) > CONSTANT:
        raise Unprovable("its matrices depend on the time or on inputs")
    if not schedule.complete:
        raise Unprovable("some readings are missing")
    if continuous and (system.after_row or system.discrete_time):
        raise Unprovable("it mixes continuous observation with steps at the rows")
    F, Q, H, R, B = map(np.asarray, _matrices(system, continuous, params, *when))
    spacing = 1.0 if continuous else schedule.spacing
    if spacing is None:
        raise Unprovable("the rows are not evenly spaced" if schedule.given else "the rows' spacing is not given")
    if not continuous and not system.discrete_time:
        F, _, Q = map(
            np.asarray, _step(replace(bind(system, params), structure=replace(found, time_dependent=False)), spacing)
        )
    solution = steady(F @ B, Q, H, R, discrete=not continuous)
    if solution is None:
        raise Unprovable("a mode that does not decay is unseen by the readings, or is neutral and has no noise")
    return solution._replace(rate=solution.rate / spacing)


def _path_sensor(system: System, params: Values, x: Array, t: Array, inputs: Array) -> tuple[Array, Array]:
    """h and R."""
    laws: list[Any] = [law(x, t, system.values(params, inputs)) for _, law in system.observations]
    assert all(isinstance(law, Signal) for law in laws)
    # A channel that reads nothing, in case there is no other.
    rates, covs = ([law.rate for law in laws] or [jnp.zeros(1)]), ([law.cov for law in laws] or [jnp.eye(1)])
    return jnp.concatenate(rates), block_diag(*covs)


@compiled(static_argnums=(0, 1))
def _matrices(system: System, continuous: bool, params: Values, t: Array, inputs: Array) -> tuple[Array, ...]:
    """The slope and the noise of the dynamics and of the readings, and the slope of `after_row`."""
    zero, values = jnp.zeros(system.dim), system.values(params, inputs)

    def dynamics(x: Array) -> tuple[Array, Array]:
        if system.next is not None:
            return mean_and_cov(system.next(x, t, values), full=True)
        C = system.diffusion(x, t, values)
        return system.drift(x, t, values), C @ C.T

    def sensor(x: Array) -> tuple[Array, Array]:
        if continuous:
            return _path_sensor(system, params, x, t, inputs)
        return mean_and_cov([law(x, t, values) for _, law in system.observations], full=True)

    jump = jax.jacfwd(system.after_row)(zero, t, values) if system.after_row else jnp.eye(system.dim)
    return *jax.jacfwd(dynamics, has_aux=True)(zero), *jax.jacfwd(sensor, has_aux=True)(zero), jump


@compiled()
def _step(fk: FeynmanKac, gap: Array) -> affine.LinearGaussian:
    return affine.transition(fk, Steps.at(gap, jnp.ones(len(fk.inputs)), dt=gap))
