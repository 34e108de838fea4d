"""The Gaussian with the prior's mean and covariance."""

from functools import partial
from typing import Any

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
from zakai.numerics.matrices import add, dense, factorise, modified_cholesky, parts, root
from zakai.numerics.peaks import line
from zakai.numerics.precision import traced
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.linearise import Normal, regress
from zakai.solvers.gaussian.moment_ode import MomentODE
from zakai.transitions import affine

SETTLING = 400


def start(motion: MomentODE, params: Values, row: Steps) -> Normal:
    system, space, d = motion.system, motion.space, motion.system.dim
    t, values = row.start, system.values(params, row.inputs_during)
    blocks = system.prior(jnp.zeros(d), t, values)
    settles = any(isinstance(block, Stationary) for block in blocks)
    if settles and (space.bounded.any() or not motion.structure.affine_transition):
        return _equilibrium(motion, t, values)
    linked = degree(system.prior, np.zeros(d), t, dict(values)) > CONSTANT
    linked |= any(isinstance(law, Custom) for law in blocks[1:])
    if motion.structure.gaussian_prior and not space.bounded.any():
        if not (linked or settles):
            mean, cov = mean_and_cov(blocks)
            return Normal(mean, modified_cholesky(cov))
        B, mean, cov = affine.prior(FeynmanKac(params, system, motion.space, motion.structure), row)
        return Normal(small_matmul(B, mean), add(factorise(cov).map(B), parts(jnp.eye(d), jnp.zeros(d))))
    ends = np.cumsum([0, *(block.size for block in blocks)])
    asked = np.repeat([isinstance(block, Stationary) for block in blocks], np.diff(ends))

    def given(x: Array, which: Any) -> tuple[Array, Array]:
        """The states with these blocks replaced by their means given x, and the blocks' covariance."""
        cov = jnp.zeros((d, d))
        for index, law in enumerate(system.prior(x, t, values)):
            if index in which and not isinstance(law, Stationary):
                states = slice(*ends[index : index + 2])
                mean, own = _cut(law, StateSpace(*(limit[states] for limit in space)))
                x, cov = x.at[states].set(mean), cov.at[states, states].set(own)
        return x, cov

    mean, cov = jnp.zeros(d), jnp.zeros((d, d))
    if settles:
        mean, cov = affine.stationary(FeynmanKac(params, system, motion.space, motion.structure), row)
        cov = jnp.where(asked[:, None] & asked, cov, 0)
    if not linked:
        mean, more = given(mean, range(len(blocks)))
        return Normal(mean, modified_cholesky(cov + more))
    law = Normal(mean, modified_cholesky(cov))
    for index in range(len(blocks)):
        fit = regress(partial(given, which=[index]), law, ladder(d)[1], space)
        law = Normal(fit.value, add(law.P._replace(T=fit.slopes), modified_cholesky(fit.cov)))
    return law


def _cut(law: Law, space: StateSpace) -> tuple[Array, Array]:
    """The moments of a law that is cut to the region. One that has none lends its centre and its width."""
    low, high = np.array(space.low), np.array(space.high)
    inside = not space.bounded.any() or (
        not traced(law.support) and ((law.support[0] >= low) & (law.support[1] <= high)).all()
    )
    centres, widths = (jnp.reshape(a, (-1, law.size))[0] for a in law.landmarks())
    if isinstance(law, Custom):
        mean, cov = _integrated(law, low[0], high[0])
    else:
        mean, cov = mean_and_cov([law])
        cov = dense(cov)
    if not (inside or law.discrete or isinstance(law, Custom | Point)):
        # Each state of a joint law is cut by itself, and the correlations are kept.
        each = [_integrated(law.marginal(i), low[i], high[i]) for i in range(law.size)]
        cut = jnp.concatenate([var[0] for _, var in each])
        shrink = jnp.sqrt(cut / jnp.diag(cov)) if law.size > 1 else 0
        mean = jnp.concatenate([mean for mean, _ in each])
        cov = jnp.where(np.eye(law.size, dtype=bool), cut, shrink * cov * jnp.atleast_1d(shrink)[:, None])
    if law.heavy and not np.isfinite(high - low).all():
        exists = jnp.isfinite(cov).all() & (isinstance(law, Custom) or jnp.isfinite(law.sd).all())
        mean, cov = jnp.where(exists, mean, centres), jnp.where(exists, cov, jnp.diag((1.48 * widths) ** 2))
    if space.periodic.any():
        # A wrapped normal law whose sd is a period is flat to 1e-8.
        sd, period = root(jnp.diag(cov)), np.where(space.periodic, space.period, 1)
        flat = space.periodic & ~(sd < period * (0.2886 if isinstance(law, Uniform) else 1))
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

    s, w, _ = line(log_density, lambda s: centre + width * s - jnp.clip(limits, -1e300, 1e300), 12, flat=True)
    logs = jnp.where(w > 0, jax.vmap(log_density)(s), -jnp.inf)
    w = w * jnp.exp(logs - lax.stop_gradient(logs.max()))
    shift = w @ s / w.sum()
    return (centre + width * shift)[None], (width**2 * (w @ (s - shift) ** 2) / w.sum())[None, None]


def _equilibrium(motion: MomentODE, t: Array, values: Values) -> Normal:
    """Where the projected moments of one state stand still, by a damped iteration; NaN if they do not."""
    system, space, rule = motion.system, motion.space, ladder(1)[2]
    (low,), (high,), (period,) = space
    if np.isfinite(period):
        return Normal(jnp.zeros(1), parts(jnp.eye(1), jnp.full(1, period**2)))
    projected = MomentODE(system, motion.structure, space, rule)

    def settle(law: Normal, _: None) -> tuple[Normal, Array]:
        if (chain := system.next) is None:
            f, A, a = projected.linear(law, t, values)
            loss, decay = -A[0], -2 * A[0]
        else:
            fit = regress(lambda x: mean_and_cov(chain(x, t, values)), law, rule, space)
            f, a, loss, decay = fit.value - law.mean, fit.cov, 1 - fit.A[0], 1 - fit.A[0] ** 2
        sd, holds = jnp.sqrt(law.P.D), decay > 0
        growth = jnp.where(holds, jnp.clip(a[0] / jnp.where(holds, decay * law.P.D, 1), 1e-3, 1e3), 2)
        move = jnp.clip(f / jnp.where(holds, loss, 1), -3 * sd, 3 * sd) * holds
        law = Normal(jnp.clip(law.mean + move / 3, low, high), law.P._replace(D=law.P.D * growth**0.25))
        return law, abs(move / sd) + abs(growth - 1)

    margin = min(1.0, (high - low) / 2)
    first = Normal(jnp.clip(jnp.zeros(1), low + margin, high - margin), parts(jnp.eye(1), jnp.full(1, margin**2 / 9)))
    law, changes = lax.scan(settle, first, length=SETTLING)
    return law._replace(mean=jnp.where(changes[-1] < 1e-6, law.mean, jnp.nan))
