"""Why an ensemble's members were lost."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.failures import Undefined
from zakai.core.kernel import StepInfo
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.trees import take
from zakai.solvers.enkf.kernel import EnsembleFilter, Snapshot
from zakai.solvers.enkf.step_size import MOST_STEPS

WIDENINGS = 1, 2, 8
"""Members that were lost within a gap are sought at these multiples of their spread before it."""


def failure_reason(problem: Problem, run: Run, info: StepInfo) -> str:
    """For a run whose log-likelihood has a NaN. Raises `Undefined` if a formula is so at a member, or on its way."""
    assert isinstance(run.kernel, EnsembleFilter)
    fk = problem.fk
    index = int(np.isnan(info.loglik).argmax())
    step = take(run.rows, index)

    def snapshot(index: int) -> Snapshot:
        chunk = next(replace(run, smoothed=False).in_order(problem.params, index))
        return take(chunk.snapshots, index - chunk.steps.start)

    def require_defined(places: np.ndarray, in_update: bool) -> None:
        places = np.clip(places, fk.space.low, fk.space.high)
        undefined = np.asarray(_undefined(fk, in_update, step, places))
        if undefined.any():
            raise Undefined(run.row_of(index), places[undefined.argmax()])

    forecast = np.asarray(snapshot(index).forecast)
    if np.isfinite(forecast).all():
        require_defined(forecast, in_update=True)
        return "The update overflowed. Check the scale of this row, or use method particle."

    X = np.asarray(run.kernel.prepare(problem.params).init(step).X) if step.starts_series else snapshot(index - 1).X
    if step.starts_series and np.isnan(X).any():
        return "The prior cannot be drawn: it does not exist, or has no mass in the states' range."
    require_defined(np.concatenate([X.mean(0) + factor * (X - X.mean(0)) for factor in WIDENINGS]), in_update=False)
    steps = "these substeps" if run.kernel.scheme.substeps else f"{MOST_STEPS:,} steps"
    return f"A member explodes, or the dynamics are too fast to cross this gap accurately in {steps}."


@compiled(static_argnums=1)
def _undefined(fk: FeynmanKac, in_update: bool, step: Steps, places: Array) -> Array:
    """Whether the potential, or else the transition, is undefined at each of some states (places, states)."""

    def at(x: Array) -> Array:
        if in_update:
            return jnp.isnan(fk.log_potential(step, x))
        transition = fk.transition(step)
        if fk.discrete_time:
            numbers = [law.quantile(0.5) for law in transition.laws(x)]
        else:
            numbers = transition.coefficients(x, step.start)
        return jnp.stack([jnp.isnan(number).any() for number in numbers]).any()

    return jax.vmap(at)(places)
