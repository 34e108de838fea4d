"""The Gaussian with the prior's mean and covariance."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Custom, Law, Point, Stationary, Uniform
from zakai.methods import affine
from zakai.methods.gaussian.motion import Motion
from zakai.methods.gaussian.regression import Normal, moments, regress
from zakai.methods.grid.common import Region
from zakai.model.system import Values
from zakai.model.table import Rows
from zakai.numerics.cubature import ladder
from zakai.numerics.jaxprs import CONSTANT, degree
from zakai.numerics.matrices import add, dense, factorise, parts, product, repair, root
from zakai.numerics.peaks import line
from zakai.numerics.precision import traced

SETTLING = 400


def start(motion: Motion, params: Values, row: Rows) -> Normal:
    system, region, d = motion.system, motion.region, motion.system.dim
    t, values = row.t - row.gap, system.values(params, row.held)
    blocks = system.prior(jnp.zeros(d), t, values)
    settles = any(isinstance(block, Stationary) for block in blocks)
    if settles and (region.bounded.any() or not motion.structure.affine_transition):
        return _equilibrium(motion, t, values)
    linked = degree(system.prior, np.zeros(d), t, dict(values)) > CONSTANT
    linked |= any(isinstance(law, Custom) for law in blocks[1:])
    if motion.structure.gaussian_prior and not region.bounded.any():
        if not (linked or settles):
            mean, cov = moments(blocks)
            return Normal(mean, repair(cov))
        B, mean, cov = affine.prior(system, motion.structure, params, row)
        return Normal(product(B, mean), add(factorise(cov).map(B), parts(jnp.eye(d), jnp.zeros(d))))
    ends = np.cumsum([0, *(block.size for block in blocks)])
    asked = np.repeat([isinstance(block, Stationary) for block in blocks], np.diff(ends))

    def given(x: Array, which: Any) -> tuple[Array, Array]:
        """The states with these blocks replaced by their means given x, and the blocks' covariance."""
        cov = jnp.zeros((d, d))
        for index, law in enumerate(system.prior(x, t, values)):
            if index in which and not isinstance(law, Stationary):
                states = slice(*ends[index : index + 2])
                mean, own = _cut(law, Region(*(limit[states] for limit in region)))
                x, cov = x.at[states].set(mean), cov.at[states, states].set(own)
        return x, cov

    mean, cov = jnp.zeros(d), jnp.zeros((d, d))
    if settles:
        mean, cov = affine.stationary(system, motion.structure, params, row)
        cov = jnp.where(asked[:, None] & asked, cov, 0)
    if not linked:
        mean, more = given(mean, range(len(blocks)))
        return Normal(mean, repair(cov + more))
    law = Normal(mean, repair(cov))
    for index in range(len(blocks)):
        fit = regress(partial(given, which=[index]), law, ladder(d)[1], region)
        law = Normal(fit.value, add(law.P._replace(T=fit.slopes), repair(fit.cov)))
    return law


def _cut(law: Law, region: Region) -> tuple[Array, Array]:
    """The moments of a law that is cut to the region. One that has none lends its centre and its width."""
    low, high = np.array(region.low), np.array(region.high)
    inside = not region.bounded.any() or (
        not traced(law.support) and ((law.support[0] >= low) & (law.support[1] <= high)).all()
    )
    centres, widths = (jnp.reshape(a, (-1, law.size))[0] for a in law.landmarks())
    if isinstance(law, Custom):
        mean, cov = _integrated(law, low[0], high[0])
    else:
        mean, cov = moments([law])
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
    if region.circles.any():
        # A wrapped normal law whose sd is a period is flat to 1e-8.
        sd, period = root(jnp.diag(cov)), np.where(region.circles, region.period, 1)
        flat = region.circles & ~(sd < period * (0.2886 if isinstance(law, Uniform) else 1))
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


def _equilibrium(motion: Motion, t: Array, values: Values) -> Normal:
    """Where the projected moments of one state stand still, by a damped iteration; NaN if they do not."""
    system, region, rule = motion.system, motion.region, ladder(1)[2]
    (low,), (high,), (period,) = region
    if np.isfinite(period):
        return Normal(jnp.zeros(1), parts(jnp.eye(1), jnp.full(1, period**2)))
    projected = Motion(system, motion.structure, region, rule)

    def settle(law: Normal, _: None) -> tuple[Normal, Array]:
        if (chain := system.next) is None:
            f, A, a = projected.linear(law, t, values)
            loss, decay = -A[0], -2 * A[0]
        else:
            fit = regress(lambda x: moments(chain(x, t, values)), law, rule, region)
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
