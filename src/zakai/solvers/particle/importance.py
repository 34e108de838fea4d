"""One step of importance sampling: move the particles by a proposal, and weight them by model over proposal."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.laws import Law
from zakai.laws.state_space import StateSpace
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics import noise
from zakai.numerics.resampling import normalise
from zakai.numerics.trees import Numbers
from zakai.solvers.particle import defensive
from zakai.solvers.particle.state import Particles
from zakai.transitions.particles import ParticlePropagator

FAR = 1e100
"""A particle beyond this has exploded. Its square still fits in a float."""

MISFIT_SAMPLE = 128
"""The particles from which a row's misfit is read, since it only needs to be rough."""

Twisting = Callable[[Array, Array], Array]
"""The log of a twisting function (n,), from the particles (states, n) and their log weights without it."""


class Weighted(NamedTuple):
    """Particles after moving and weighting."""

    x: Array  # (states, n)
    log_weights: Array  # (n,) not normalised
    log_twist: Numbers  # as in `Particles`
    weights: Array  # (n,) of sum one
    log_evidence: Array
    ess: Array
    log_g: Array  # (n,) the potential; NaN for a particle that is lost
    steps: Array  # as in `Moved`


def move_and_weight(
    fk: FeynmanKac, propagator: ParticlePropagator, particles: Particles, key: Array, substeps: Numbers, defended: bool
) -> Weighted:
    """Through the propagator's step, from the prior if a series starts. If `defended`, it has the `defensive` model."""
    step, count = propagator.step, len(particles.log_weights)
    prior_key, move_key = noise.split(key, 2)
    start = lax.cond(
        step.starts_series, lambda: propagator.prior(count, prior_key), lambda: propagator.unmoved(particles.x)
    )
    moved = propagator.move(start.x, move_key, substeps)
    log_ratio = propagator.correction(start.log_ratio + moved.log_ratio)
    if defended:
        log_ratio += _defensive_correction(fk, propagator, start.x, moved.x)

    def twist(x: Array, _: Array) -> Array:
        return jnp.nan_to_num(jax.vmap(partial(log_twist, fk.space, step), 1)(x), posinf=0, neginf=0)

    return weigh(fk, step, particles, moved.x, log_ratio, twist, moved.steps)


def weigh(
    fk: FeynmanKac, step: Steps, particles: Particles, x: Array, log_ratio: Numbers, twisting: Twisting, steps: Array
) -> Weighted:
    """The particles once they have moved to x, where `log_ratio` is that of the model's density to the proposal's."""
    log_g = lax.cond(step.observed, jax.vmap(partial(fk.log_potential, step), 1), lambda x: 0 * x[0], x)
    log_g = jnp.where((abs(x) < FAR).all(0) & (log_g < jnp.inf), log_g, jnp.nan)
    log_weights = particles.log_weights + log_g + log_ratio
    log_weights, twist = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights), None
    if particles.log_twist is not None:
        log_weights -= particles.log_twist
        twist = twisting(x, log_weights)
        log_weights += twist
    weights, log_evidence = normalise(log_weights)
    return Weighted(x, log_weights, twist, weights, log_evidence, 1 / (weights @ weights), log_g, steps)


def log_twist(space: StateSpace, step: Steps, x: Array) -> Array:
    """The log of the step's twisting function at one state."""
    return (step.solver_data.slope * space.wrap(x - step.solver_data.centre)).sum()


def losses(before: Particles, after: Weighted) -> tuple[Array, Array, Array]:
    """The mass that exploded, the mass that is undefined, and a state (states,) at or before which that happened."""

    def some() -> tuple[Array, Array, Array]:
        lost = jnp.where(jnp.isnan(after.log_g), jnp.exp(before.log_weights), 0)
        escaped = (abs(after.x) >= FAR).any(0)
        arrived = (abs(after.x) < FAR).all(0)
        worst = jnp.argmax(lost)
        at = jnp.where(arrived[worst], after.x[:, worst], before.x[:, worst])
        return (lost * escaped).sum(), (lost * ~escaped).sum(), at

    def none() -> tuple[Array, Array, Array]:
        return jnp.zeros(()), jnp.zeros(()), jnp.zeros(len(after.x))

    return lax.cond(jnp.isnan(after.log_g.sum()), some, none)


def misfit(space: StateSpace, predicted: Array, log_weights: Array, after: Weighted, mean: Array) -> Array:
    """Half the square of how far the row moved a mean, in predicted sds, less the mean of log g.

    `predicted` (states, n) and `log_weights` stand for the law before the row, and `mean` is that after it.
    """
    some = slice(None, None, max(len(log_weights) // MISFIT_SAMPLE, 1))
    prior, _ = normalise(log_weights[some])
    posterior, _ = normalise(after.log_weights[some])
    offsets = jnp.where(prior[:, None] > 0, space.wrap(predicted[:, some].T - mean), 0)
    shift = prior @ offsets
    cost = jnp.nan_to_num(shift**2 / (prior @ (offsets - shift) ** 2), posinf=0).max() / 2
    mean_log_g = jnp.where(posterior > 0, posterior * after.log_g[some], 0).sum()
    return cost - jnp.fmax(mean_log_g, after.log_evidence)


def _defensive_correction(fk: FeynmanKac, propagator: ParticlePropagator, start: Array, end: Array) -> Array:
    """The log weights that make up for defensive draws of the prior, and of a chain's step."""
    step = propagator.step

    def log_ratios(used: Array, laws: Callable[[FeynmanKac, Array], tuple[Law, ...]], drawn: Array) -> Array:
        def one(x: Array, y: Array) -> Array:
            return defensive.log_ratio(laws(fk, x), laws(propagator.fk, x), y, fk.space)

        return lax.cond(used, jax.vmap(one, 1), lambda *_: jnp.zeros(start.shape[1]), start, drawn)

    total = log_ratios(step.starts_series, lambda fk, x: fk.initial(step, x), start)
    if fk.discrete_time:
        total += log_ratios(fk.moves(step), lambda fk, x: fk.transition(step).laws(x), end)
    return total
