"""The moment equations across one gap, by Runge–Kutta steps whose errors are measured in the law's own sds.

They are integrated as P = Φ P₀ Φᵀ + Q, with dΦ/dt = A Φ and dQ/dt = A Q + Q Aᵀ + a. The first term is positive whatever
the steps' error, the second is made so by `modified_cholesky`, and Φ and Q are what the smoother needs. So the unknown
y is m, Φ and Q, stacked as (1 + 2 states, states).

The steps are our own because of the wait for a first result. On Lorenz-63 and Duffing's oscillator, diffrax's `Dopri5`
and `PIDController` with this error norm ran no faster, but took a second more to compile and 0.6 s to import.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.autodiff import until
from zakai.numerics.cubature import TANGENT, Rule
from zakai.numerics.matrices import EPS, divide, modified_cholesky
from zakai.numerics.runge_kutta import (
    DORMAND_PRINCE,
    DORMAND_PRINCE_ERROR,
    RK4_TIMES,
    equal_steps,
    rk4,
    step_factor,
    tableau_step,
)
from zakai.numerics.trees import Numbers
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.linearise import Gaussian, LinearisedTransition, average
from zakai.solvers.gaussian.moment_ode import MomentODE

SHORTEST = 1e-13
"""Of a gap. From a known start no step has a small relative error, so there one as short as this is accepted."""

AT_START = 1e-9
"""The share of a gap in which that holds. Later, the need for so short a step means that the solution explodes."""

LEAST_FACTOR, MOST_FACTOR = 0.1, 5
"""Between the lengths of one step and the next. The error's fifth power law does not hold further."""

_GAUSS_NODES = 0.5 + np.array([-1, 1]) / 12**0.5


class Prediction(NamedTuple):
    """Where a transition takes a Gaussian law, and what it took to find that."""

    mean: Array  # NaN if the steps did not arrive
    transition: LinearisedTransition
    step_size: Numbers = np.inf  # to try next
    steps: Numbers = 0
    residual: Numbers = 0.0  # the integral of its norm


class _Progress(NamedTuple):
    y: Array
    elapsed: Array
    step_size: Array
    steps: Array  # rejected ones too
    residual: Array


@dataclass(frozen=True)
class Integrator:
    """From one law, across the gap of the ODE's step."""

    ode: MomentODE
    law: Gaussian  # at the start
    residual_rule: Rule | None  # for the residual's norm, if that is wanted

    def fixed(self, substeps: int) -> Prediction:
        """In so many equal steps of the classical method."""
        start, gap = self._start(), self.ode.dynamics.step.dt
        h = gap / substeps

        def step(y: Array, k: Array) -> tuple[Array, Array]:
            end, last_change = rk4(self._slope, y, k * h + RK4_TIMES * h, h, looped=True)
            if self.residual_rule is None:
                return end, jnp.zeros(())
            return end, self._residual(y, end, h * self._slope(y, k * h), last_change, k * h, h)

        y, residuals = lax.scan(step, start, jnp.arange(substeps))
        mean, Phi, Q = _unstack(jnp.where(gap > 0, y, start))
        steps, residual = jnp.where(gap > 0, substeps, 0), jnp.where(gap > 0, residuals.sum(), 0)
        return Prediction(mean, LinearisedTransition(Phi, Q), steps=steps, residual=residual)

    def adaptive(self, accuracy: Array, step_size: Array, most_steps: int) -> Prediction:
        """In steps of Dormand and Prince's method that each err by `accuracy` sds, trying one of `step_size` first."""
        gap = self.ode.dynamics.step.dt

        def over(now: _Progress) -> Array:
            return (now.elapsed >= gap) | ~jnp.isfinite(now.y).all()

        start = _Progress(self._start(), jnp.zeros(()), step_size, jnp.zeros((), int), jnp.zeros(()))
        end = until(over, lambda now: self._try_step(now, accuracy), start, most_steps)
        mean, Phi, Q = _unstack(end.y)
        mean = jnp.where(end.elapsed >= gap, mean, jnp.nan)
        return Prediction(mean, LinearisedTransition(Phi, Q), end.step_size, end.steps, end.residual)

    def _try_step(self, now: _Progress, accuracy: Array) -> _Progress:
        gap = self.ode.dynamics.step.dt
        steps_left = equal_steps(lax.stop_gradient(gap - now.elapsed), now.step_size)
        h = (gap - now.elapsed) / steps_left
        end, slopes = tableau_step(DORMAND_PRINCE, self._slope, now.y, now.elapsed, h)
        residual = self._residual(now.y, end, h * slopes[0], h * slopes[-1], now.elapsed, h)

        error = h * average(DORMAND_PRINCE_ERROR, slopes)
        error_ratio, length = lax.stop_gradient((self._error_ratio(end, error, accuracy), h))
        shortest = length <= SHORTEST * gap
        accepted = (error_ratio <= 1) | (shortest & (now.elapsed < AT_START * gap) & jnp.isfinite(end).all())
        factor = step_factor(error_ratio, 5, LEAST_FACTOR, MOST_FACTOR)
        # A gap too short to test the step size says nothing against it.
        step_size = jnp.where(factor == MOST_FACTOR, jnp.maximum(now.step_size, MOST_FACTOR * length), factor * length)
        return _Progress(
            y=jnp.where(accepted, end, jnp.where(shortest, jnp.nan, now.y)),
            elapsed=jnp.where(accepted, jnp.where(steps_left == 1, gap, now.elapsed + h), now.elapsed),
            step_size=jnp.maximum(step_size, lax.stop_gradient(SHORTEST * gap / 2)),
            steps=now.steps + 1,
            residual=now.residual + jnp.where(accepted, residual, 0),
        )

    def _start(self) -> Array:
        d = len(self.law.mean)
        return jnp.concatenate([self.law.mean[None], jnp.eye(d), jnp.zeros((d, d))])

    def _time(self, elapsed: Array) -> Array:
        step = self.ode.dynamics.step
        return step.inside(step.dt - elapsed)

    def _slope(self, y: Array, elapsed: Array) -> Array:
        mean, Phi, Q = _unstack(y)
        reads_covariance = self.ode.rule != TANGENT or self.ode.fk.space.bounded.any()
        law = self._law_at(y) if reads_covariance else self.law._replace(mean=mean)
        f, A, a = self.ode.linearised(law, self._time(elapsed))
        AQ = small_matmul(A, Q)
        return jnp.concatenate([f[None], small_matmul(A, Phi), AQ + AQ.T + a])

    def _law_at(self, y: Array) -> Gaussian:
        mean, Phi, Q = _unstack(y)
        return Gaussian(mean, modified_cholesky(self._carried(Phi, Phi) + Q))

    def _carried(self, left: Array, right: Array) -> Array:
        """left P₀ rightᵀ."""
        T, D, _ = self.law.P
        return small_matmul(small_matmul(left, T.T) * D, small_matmul(right, T.T).T)

    def _residual(self, y: Array, end: Array, first: Array, last: Array, elapsed: Array, h: Array) -> Array:
        """The integral of the residual's norm, on Hermite's cubic through a step with these end slopes times h."""
        rule = self.residual_rule
        if rule is None:
            return jnp.zeros(())

        def norm(s: Array) -> Array:
            bend = (1 - s) * (first - (end - y)) - s * (last - (end - y))
            law = self._law_at(y + s * (end - y) + s * (1 - s) * bend)
            return self.ode.residual_norm(law, self._time(elapsed + s * h), rule)

        return lax.stop_gradient(h * lax.map(norm, _GAUSS_NODES).mean())

    def _error_ratio(self, y: Array, error: Array, accuracy: Array) -> Array:
        """A step's error as a multiple of what is allowed: in sds, or for a known mean in hundredths of it."""
        mean, Phi, Q = _unstack(y)
        mean_error, Phi_error, Q_error = _unstack(error)
        size = abs(mean)
        sd = jnp.sqrt(abs(jnp.diag(self._carried(Phi, Phi) + Q)))
        rounding = 16 * EPS * size
        mean_ratio = divide(abs(mean_error), accuracy * jnp.where(sd > 0, sd, size / 100) + rounding)
        allowed = sd * jnp.sqrt(accuracy + jnp.minimum(divide(rounding, sd), 1e-5))
        carried = self._carried(Phi_error, Phi)
        cov_ratio = divide(abs(carried + carried.T + Q_error), 2 * allowed[:, None] * allowed)
        return jnp.where(jnp.isfinite(y).all(), jnp.maximum(mean_ratio.max(), cov_ratio.max()), np.inf)


def _unstack(y: Array) -> tuple[Array, Array, Array]:
    """m, Φ and Q."""
    d = y.shape[1]
    return y[0], y[1 : d + 1], y[d + 1 :]
