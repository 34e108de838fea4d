"""The half of a Kalman filter's step that does not read the observed values: P ← A P Aᵀ + Q, then P ← P - K S Kᵀ.

Covariances stay factored (see `numerics.matrices`), and observations are absorbed one at a time. On a stretch of like
steps the covariance converges to a steady state, and from then on this half is skipped.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.matrices import UDFactor, add, condition
from zakai.numerics.trees import PyTree
from zakai.numerics.xla import small_matmul

FORGOTTEN = 1e-10
"""When the filter keeps only this fraction of a change in its mean, it keeps the square of a change in covariance."""

NEARLY_STEADY = 1e-6
"""Forgetting counts only over steps that change every variance by less than this fraction."""


class FactoredTransition(NamedTuple):
    """x' = A x + shift + N(0, Q)."""

    A: Array
    shift: Array
    Q: UDFactor
    roundings: Array  # about how many there are in each entry


class Observations(NamedTuple):
    """Independent observations y = H x + N(0, diag r). One that is missing has y = 0, H = 0 and r = 1."""

    seen: Array  # (columns,)
    y: Array  # (columns,)
    H: Array  # (columns, states)
    r: Array  # (columns,)
    r_roundoff: Array  # like every roundoff, in units of EPS
    y_roundoff: Array


class Precomputed(NamedTuple):
    """All of a step that does not depend on the law."""

    transition: FactoredTransition
    observations: Observations
    kind: Array  # equal on steps that do the same to the covariance, where that is known; -1 if a cell is missing
    after_row: tuple[Array, Array] | None  # its slope and intercept


class CovarianceUpdate(NamedTuple):
    """The covariance after a step, and for each observation its gain and its predictive variance."""

    P: UDFactor
    gains: Array  # (columns, states)
    S: Array  # (columns,)
    S_roundoff: Array


class Convergence(NamedTuple):
    """How near a stretch of like steps has brought the covariance to its steady state."""

    kind: Array  # of those steps
    sensitivity: Array  # (states, states) the derivative of the mean in the mean at the start of the stretch
    steady: Array


def covariance_step(P: UDFactor, step: Precomputed) -> CovarianceUpdate:
    """Predict and update the covariance."""

    def absorb(P: UDFactor, observation: tuple[Array, Array, Array]) -> tuple[UDFactor, tuple[Array, Array, Array]]:
        P, gain, S, S_roundoff = condition(P, *observation)
        return P, (gain, S, S_roundoff)

    predicted = add(P.map(step.transition.A), step.transition.Q)
    P, each = lax.scan(absorb, predicted, (step.observations.H, step.observations.r, step.observations.r_roundoff))
    return CovarianceUpdate(P, *each)


# Recomputing a step is cheaper than storing its many small intermediates for the gradient.
@partial(jax.checkpoint, prevent_cse=False)
def step_unless_steady(
    last: CovarianceUpdate, convergence: Convergence | None, step: Precomputed
) -> tuple[CovarianceUpdate, Convergence | None]:
    """`covariance_step`, unless it would change nothing. With no `convergence`, it is always taken.

    It is not enough that the covariance has stopped moving, which it may do by coincidence while its derivatives
    still move. The filter must also have forgotten the start of the stretch.
    """
    if convergence is None:
        return covariance_step(last.P, step), None
    alike = (step.kind == convergence.kind) & (step.kind >= 0)

    def absorb(sensitivity: Array, observation: tuple[Array, Array]) -> tuple[Array, None]:
        h, gain = observation
        return sensitivity - gain[:, None] * small_matmul(sensitivity.T, h), None

    def take_step() -> tuple[CovarianceUpdate, Convergence]:
        new = covariance_step(last.P, step)
        A, H, gains, last_var, var = lax.stop_gradient(
            (step.transition.A, step.observations.H, new.gains, last.P.var, new.P.var)
        )
        sensitivity, _ = lax.scan(absorb, small_matmul(A, convergence.sensitivity), (H, gains))
        stretch_goes_on = alike & (abs(var - last_var) <= NEARLY_STEADY * var).all()
        sensitivity = jnp.where(stretch_goes_on, sensitivity, jnp.eye(len(sensitivity)))
        steady = (sensitivity**2 * var < FORGOTTEN**2 * var[:, None]).all()
        return new, Convergence(step.kind, sensitivity, steady)

    return lax.cond(alike & convergence.steady, lambda: (last, convergence), take_step)


@jax.custom_jvp
def step_unless_known(
    is_known: Array, known: CovarianceUpdate, last: CovarianceUpdate, convergence: Convergence | None, step: Precomputed
) -> tuple[CovarianceUpdate, Convergence | None]:
    """`step_unless_steady`, whose result may be `known` from other series."""
    return lax.cond(
        is_known, lambda _, convergence, __: (known, convergence), step_unless_steady, last, convergence, step
    )


@step_unless_known.defjvp
def _(primals: PyTree, tangents: PyTree) -> PyTree:
    # Taking the step costs less than adding to the derivative of all the known ones.
    return jax.jvp(step_unless_steady, primals[2:], tangents[2:])
