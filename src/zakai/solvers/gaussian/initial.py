"""The Gaussian with the prior's mean and covariance."""

from collections.abc import Container
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Custom, Law, Point, Stationary, Uniform
from zakai.laws.moments import mean_and_cov
from zakai.laws.state_space import StateSpace
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.cubature import ladder
from zakai.numerics.jaxprs import CONSTANT, degree
from zakai.numerics.matrices import add, factorise, modified_cholesky, parts, root
from zakai.numerics.peaks import line_rule
from zakai.numerics.precision import traced
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.linearise import Gaussian, linearise
from zakai.solvers.gaussian.moment_ode import MomentODE
from zakai.transitions import affine

SETTLING_STEPS = 400
"""Of the damped iteration for stationary moments. Near its end, each step leaves about three quarters of the error."""

SETTLED = 1e-6
"""The most that its last step may have left to do, in sds."""

SD_PER_WIDTH = 1.48
"""A law with no variance stands as the Gaussian that has its median absolute deviation."""

UNIFORM_SD = 0.2886
"""Just under 1 / √12: a uniform law with this sd, in periods, fills its period."""


def initial_law(fk: FeynmanKac, step: Steps) -> Gaussian:
    """The moments of the prior at `step.start`, truncated to the state space. The mean is NaN if there are none."""
    d, priors = fk.dim, fk.initial(step)
    stationary = affine.stationary_states(priors)
    if stationary.any() and (fk.space.bounded.any() or not fk.structure.affine_transition):
        return _stationary_moments(fk, step)

    def priors_given(x: Array, step: Steps, params: Values) -> tuple[Law, ...]:
        return fk.with_params(params).initial(step, x)

    # A Custom law could read the earlier states through its closure, which no trace of its arguments shows.
    conditional = degree(priors_given, np.zeros(d), step, fk.params) > CONSTANT
    conditional |= any(isinstance(law, Custom) for law in priors[1:])
    if fk.structure.gaussian_prior and not fk.space.bounded.any():
        if not (conditional or stationary.any()):
            mean, cov = mean_and_cov(priors)
            return Gaussian(mean, modified_cholesky(cov))
        B, mean, cov = affine.prior(fk, step)
        # Adding nothing makes the factor triangular.
        return Gaussian(small_matmul(B, mean), add(factorise(cov).map(B), parts(jnp.eye(d), jnp.zeros(d))))

    mean, cov = jnp.zeros(d), jnp.zeros((d, d))
    if stationary.any():
        mean, cov = affine.stationary(fk, step)
        cov = jnp.where(stationary[:, None] & stationary, cov, 0)
    if not conditional:
        mean, others = _conditional_moments(fk, step, range(len(priors)), mean)
        return Gaussian(mean, modified_cholesky(cov + others))
    law = Gaussian(mean, modified_cholesky(cov))
    for index in range(len(priors)):
        fit = linearise(partial(_conditional_moments, fk, step, [index]), law, ladder(d)[1], fk.space)
        law = Gaussian(fit.value, add(law.P._replace(T=fit.slopes), modified_cholesky(fit.cov)))
    return law


def _conditional_moments(fk: FeynmanKac, step: Steps, which: Container[int], x: Array) -> tuple[Array, Array]:
    """x with the states of these of the prior's laws replaced by their means given x, and those laws' covariance."""
    cov = jnp.zeros((fk.dim, fk.dim))
    start = 0
    for index, law in enumerate(fk.initial(step, x)):
        states = slice(start, start + law.size)
        start += law.size
        if index in which and not isinstance(law, Stationary):
            mean, own = _truncated_moments(law, StateSpace(*(limit[states] for limit in fk.space)))
            x = x.at[states].set(mean)
            cov = cov.at[states, states].set(own)
    return x, cov


def _truncated_moments(law: Law, space: StateSpace) -> tuple[Array, Array]:
    """The moments of a law that is truncated to the space. One that has none lends its centre and its width."""
    low, high = np.array(space.low), np.array(space.high)
    inside = not space.bounded.any() or (
        not traced(law.support) and ((law.support[0] >= low) & (law.support[1] <= high)).all()
    )
    centres, widths = (jnp.reshape(a, (-1, law.size))[0] for a in law.landmarks())
    if isinstance(law, Custom):
        mean, cov = _integrated(law, low[0], high[0])
    else:
        mean, cov = mean_and_cov([law], full=True)
    if not (inside or law.discrete or isinstance(law, Custom | Point)):
        # Each state of a joint law is truncated by itself, and the correlations are kept.
        each = [_integrated(law.marginal(i), low[i], high[i]) for i in range(law.size)]
        cut = jnp.concatenate([var[0] for _, var in each])
        shrink = jnp.sqrt(cut / jnp.diag(cov)) if law.size > 1 else 0
        mean = jnp.concatenate([mean for mean, _ in each])
        cov = jnp.where(np.eye(law.size, dtype=bool), cut, shrink * cov * jnp.atleast_1d(shrink)[:, None])
    if law.heavy and not np.isfinite(high - low).all():
        exists = jnp.isfinite(cov).all() & (isinstance(law, Custom) or jnp.isfinite(law.sd).all())
        mean, cov = jnp.where(exists, mean, centres), jnp.where(exists, cov, jnp.diag((SD_PER_WIDTH * widths) ** 2))
    if space.periodic.any():
        # A wrapped normal law whose sd is a period is flat to 1e-8.
        sd = root(jnp.diag(cov))
        period = np.where(space.periodic, space.period, 1)
        flat = space.periodic & ~(sd < period * (UNIFORM_SD if isinstance(law, Uniform) else 1))
        cov = jnp.where(flat[:, None] | flat, np.diag(period**2), cov)
    return jnp.clip(mean, low, high), cov


def _integrated(law: Law, low: float, high: float) -> tuple[Array, Array]:
    """The mean and variance of a density of one number between two limits, by quadrature."""
    centres, widths = lax.stop_gradient(law.landmarks())
    centre = jnp.clip(centres.mean(), low, high)
    width = jnp.minimum(widths.max() + jnp.ptp(centres) / 8, high - low)
    limits = jnp.array([jnp.maximum(low, law.support[0]), jnp.minimum(high, law.support[1])]).ravel()

    def log_density(s: Array) -> Array:
        x = centre + width * s
        return jnp.where((x > low) & (x < high), law.logpdf(x).sum(), -jnp.inf)

    def beyond_limits(s: Array) -> Array:
        return centre + width * s - jnp.clip(limits, -1e300, 1e300)

    s, w, _ = line_rule(log_density, beyond_limits, points=12, flat=True)
    logs = jnp.where(w > 0, jax.vmap(log_density)(s), -jnp.inf)
    w = w * jnp.exp(logs - lax.stop_gradient(logs.max()))
    shift = w @ s / w.sum()
    return (centre + width * shift)[None], (width**2 * (w @ (s - shift) ** 2) / w.sum())[None, None]


def _stationary_moments(fk: FeynmanKac, step: Steps) -> Gaussian:
    """Where the projected moments of one state stand still, by a damped iteration; NaN if they do not."""
    (low,), (high,), (period,) = fk.space
    if np.isfinite(period):
        return Gaussian(jnp.zeros(1), parts(jnp.eye(1), jnp.full(1, period**2)))
    dynamics, rule = fk.transition(step), ladder(1)[2]

    def rates(law: Gaussian) -> tuple[Array, Array, Array, Array]:
        """The mean's change, the noise, and the rates at which the mean and the variance decay."""
        if fk.discrete_time:
            fit = linearise(partial(dynamics.local_moments, t=step.start), law, rule, fk.space)
            return fit.value - law.mean, fit.cov[0], 1 - fit.A[0], 1 - fit.A[0] ** 2
        f, A, a = MomentODE(fk, dynamics, rule).linearised(law, step.start)
        return f, a[0], -A[0], -2 * A[0]

    def settle(law: Gaussian, _: None) -> tuple[Gaussian, Array]:
        change, noise, mean_decay, var_decay = rates(law)
        sd = jnp.sqrt(law.P.D)
        stable = var_decay > 0
        # A law that the dynamics do not yet hold is widened until they do.
        growth = jnp.where(stable, jnp.clip(noise / jnp.where(stable, var_decay * law.P.D, 1), 1e-3, 1e3), 2)
        move = jnp.clip(change / jnp.where(stable, mean_decay, 1), -3 * sd, 3 * sd) * stable
        law = Gaussian(jnp.clip(law.mean + move / 3, low, high), law.P._replace(D=law.P.D * growth**0.25))
        return law, abs(move / sd) + abs(growth - 1)

    margin = min(1.0, (high - low) / 2)
    first = Gaussian(jnp.clip(jnp.zeros(1), low + margin, high - margin), parts(jnp.eye(1), jnp.full(1, margin**2 / 9)))
    law, changes = lax.scan(settle, first, length=SETTLING_STEPS)
    return law._replace(mean=jnp.where(changes[-1] < SETTLED, law.mean, jnp.nan))
