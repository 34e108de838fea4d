"""The exact rate of a linear model, observed continuously or at regular times, whatever its prior and forcing.

It is that of the steady Kalman filter, from the algebraic Riccati equation (Anderson and Moore, 1979, chapter 4).
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from zakai.diagnostics.stability.schedule import Schedule
from zakai.laws.moments import mean_and_cov
from zakai.laws.paths import Signal
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.jaxprs import AFFINE, CONSTANT, degree
from zakai.numerics.proofs.algebra import Unprovable
from zakai.numerics.riccati import Steady, steady
from zakai.transitions import affine


class _Matrices(NamedTuple):
    F: Array  # (states, states) the Jacobian of the drift, or of a chain's mean
    Q: Array  # (states, states) the covariance of the noise, per unit of time or per step
    H: Array  # (columns, states) the Jacobian of the observations' mean
    R: Array  # (columns, columns) their covariance
    B: Array  # (states, states) the Jacobian of `after_row`


def steady_state(fk: FeynmanKac, schedule: Schedule, continuous_laws: list[bool]) -> Steady | None:
    """The steady filter. None if the model is not linear and Gaussian; `Unprovable` if it is, and yet has none.

    `continuous_laws` says of each observation law whether it is of a continuous record.
    """
    # The structure claims nothing of a model that has a term of an unknown kind.
    if not (fk.structure.affine_transition and fk.structure.affine_after_row):
        return None
    if (fk.space.bounded | fk.space.periodic).any():
        return None
    continuous = all(continuous_laws)
    if any(continuous_laws) and not continuous:
        raise Unprovable("it mixes continuous and discrete observation")
    when = np.zeros(()), np.ones(len(fk.inputs))
    if continuous:
        if degree(lambda x, when: _record(fk, Steps.at(*when), x)[0], np.zeros(fk.dim), when) > AFFINE:
            return None
    elif not fk.structure.gaussian_observations:
        return None
    if degree(lambda when: _matrices(fk, continuous, *when), when) > CONSTANT:
        raise Unprovable("its matrices depend on the time or on inputs")
    if not schedule.complete:
        raise Unprovable("some readings are missing")
    if continuous and (fk.has_after_row or fk.discrete_time):
        raise Unprovable("it mixes continuous observation with steps at the rows")

    F, Q, H, R, B = map(np.asarray, _matrices(fk, continuous, *when))
    spacing = 1.0 if continuous else schedule.spacing
    if spacing is None:
        raise Unprovable("the rows are not evenly spaced" if schedule.given else "the rows' spacing is not given")
    if not continuous and not fk.discrete_time:
        # Only the forcing can depend on the time, and it is not used.
        homogeneous = replace(fk, structure=replace(fk.structure, time_dependent=False))
        F, _, Q = map(np.asarray, _discretised(homogeneous, spacing))
    solution = steady(F @ B, Q, H, R, discrete=not continuous)
    if solution is None:
        raise Unprovable("a mode that does not decay is unseen by the readings, or is neutral and has no noise")
    return solution._replace(rate=solution.rate / spacing)


def _record(fk: FeynmanKac, step: Steps, x: Array) -> tuple[Array, Array]:
    """h (columns,) and R in dy = h dt + R^½ dV. A model with no observations gets one that sees nothing."""
    rates, covs = [], []
    for law in fk.observation_laws(step, x):
        assert isinstance(law, Signal)
        rates.append(law.rate)
        covs.append(law.cov)
    return jnp.concatenate(rates or [jnp.zeros(1)]), block_diag(*covs or [jnp.eye(1)])


@compiled(static_argnums=1)
def _matrices(fk: FeynmanKac, continuous: bool, t: Array, inputs: Array) -> _Matrices:
    step = Steps.at(t, inputs)
    transition = fk.transition(step)

    def dynamics(x: Array) -> tuple[Array, Array]:
        return mean_and_cov(transition.laws(x), full=True) if fk.discrete_time else transition.local_moments(x, t)

    def observations(x: Array) -> tuple[Array, Array]:
        return _record(fk, step, x) if continuous else mean_and_cov(fk.observation_laws(step, x), full=True)

    zero = jnp.zeros(fk.dim)
    F, Q = jax.jacfwd(dynamics, has_aux=True)(zero)
    H, R = jax.jacfwd(observations, has_aux=True)(zero)
    return _Matrices(F, Q, H, R, jax.jacfwd(lambda x: fk.after_row(step, x))(zero))


@compiled()
def _discretised(fk: FeynmanKac, dt: Array) -> affine.LinearGaussian:
    return affine.transition(fk, Steps.at(dt, jnp.ones(len(fk.inputs)), dt=dt))
