"""What a Gaussian filter cannot take, and why one broke down."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.failures import Undefined
from zakai.core.run import Run
from zakai.errors import ModelError
from zakai.laws import Censored, Custom, Stationary
from zakai.laws.named import holds
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.trees import join, take
from zakai.solvers.gaussian.kernel import GaussianFilter
from zakai.solvers.gaussian.linearise import Gaussian

SEARCH = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4])
"""Sds along each axis of a law, nearest first, at which to look for a formula that is undefined."""


def require_moments(name: str, fk: FeynmanKac) -> None:
    """Raise a `ModelError` if the method of this name cannot find the moments of the prior or of a chain's step."""
    laws = fk.law_shapes

    def refuse(cause: str) -> ModelError:
        other = "the grid" if fk.dim <= 3 else "particle"
        return ModelError(f"{name} needs the mean and covariance of {cause}. Use {other}, or another law.")

    if fk.discrete_time and not fk.structure.gaussian_steps:
        for law in laws.steps:
            if holds(law, Custom) or holds(law, Censored):
                raise refuse("the next state, and cannot find those of a Custom or Censored law")
    if fk.structure.gaussian_prior and not fk.space.bounded.any():
        return
    for law in laws.priors:
        if holds(law, Censored) or (holds(law, Custom) and (law.size > 1 or not isinstance(law, Custom))):
            raise refuse("the prior, and cannot find those of a Censored law, or of a joint or mixed Custom one")
        linear = fk.structure.affine_transition and not fk.space.bounded.any()
        if isinstance(law, Stationary) and fk.dim > 1 and not linear:
            raise ModelError('With several states, prior = "stationary" needs linear dynamics without bounds.')


def why_it_broke_down(run: Run, params: Values) -> str:
    """Why a run's log-likelihood is NaN. Raises `Undefined` if a formula is to blame."""
    assert isinstance(run.kernel, GaussianFilter)
    kernel = run.kernel.prepare(params)
    chunks = list(replace(run, smoothed=False).chunks(params, snapshots=True))
    index = int(np.isnan(join([chunk.info.loglik for chunk in chunks])).argmax())
    snapshots = join([chunk.snapshots for chunk in chunks])
    snapshot, step = take(snapshots, index), take(run.rows, index)
    if snapshot.steps >= kernel.most_steps:
        advice = "Check the units, or use the grid."
        return f"The dynamics are too fast: this gap takes over {snapshot.steps:,} steps. {advice}"
    before = kernel.init(step).law if step.starts_series else take(Gaussian(snapshots.mean, snapshots.P), index - 1)
    if not np.isfinite(before.mean).all():
        return "The prior has no mean and covariance, or the dynamics settle to none."

    arrived = np.isfinite(snapshot.predicted.mean).all() and np.isfinite(snapshot.predicted.P.D).all()
    mean, P = snapshot.predicted if arrived else before
    offsets = SEARCH[:, None, None] * (np.sqrt(P.D)[:, None] * P.T)
    x = np.asarray(kernel.fk.space.clamp(mean + offsets.reshape(-1, kernel.fk.dim)))
    fails = _likelihood_undefined if arrived else _dynamics_undefined
    undefined = np.asarray(jax.jit(jax.vmap(lambda x: fails(kernel, step, x)))(x))
    if undefined.any():
        raise Undefined(run.row_of(index), x[undefined.argmax()])

    if kernel.fk.discrete_time:
        _, cov = kernel.fk.transition(step).local_moments(x[0], step.start)
        if not np.isfinite(cov).all():
            return "The law of the next state has no mean and covariance."
    advice = " Take more substeps, or leave them to step control." if kernel.substeps else ""
    return f"Its mean or covariance grew without bound, or reached states where a formula is undefined.{advice}"


def _likelihood_undefined(kernel: GaussianFilter, step: Steps, x: Array) -> Array:
    return jnp.isnan(kernel.fk.log_potential(step, x))


def _dynamics_undefined(kernel: GaussianFilter, step: Steps, x: Array) -> Array:
    if kernel.fk.discrete_time:
        laws = kernel.fk.transition(step).laws(x)
        return jnp.array([law._invalid().any() for law in laws]).any()  # type: ignore[attr-defined]
    b, a = kernel.ode(step).local_moments(x, step.start)
    return jnp.isnan(b.sum() + a.sum())
