"""How many of `ParticlePropagator.split`'s equal steps an ensemble needs across a gap, from their error in each mean and sd.

The flow's error is read from an embedded formula. The splitting's is read from how the noise turns the drift, and how
it changes itself. All of it takes time and memory linear in the states.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.autodiff import until
from zakai.numerics.matrices import EPS
from zakai.solvers.enkf.analysis import average
from zakai.transitions.particles import ParticlePropagator, Split

MOST_STEPS = 2**15
FEWEST_TIMED = 8


class Progress(NamedTuple):
    """Part of the way across a gap, with each state's estimated error so far."""

    done: Array
    X: Array  # (members, states)
    slip: Array  # of the flow, in the state's units
    skew: Array  # of the sd, times the sd


def fixed(propagator: ParticlePropagator, X: Array, key: Array, count: int) -> Array:
    """The members after so many steps."""
    return lax.fori_loop(0, count + propagator.staggered, lambda k, X: propagator.split(X, key, k, count)[0], X)


def checked(propagator: ParticlePropagator, X: Array, key: Array, count: Array, most: int) -> tuple[Array, Array]:
    """Also the largest error of a mean or an sd, in sds. It is NaN if a member was lost on the way."""

    def step(now: Progress) -> Progress:
        X, parts = propagator.split(now.X, key, now.done, count)
        return Progress(now.done + 1, X, *lax.stop_gradient(_errors(propagator, now, parts, propagator.row.dt / count)))

    def arrived(now: Progress) -> Array:
        return (now.done >= count + propagator.staggered) | ~jnp.isfinite(now.slip).all()

    end = until(arrived, step, Progress(jnp.zeros((), int), X, *jnp.zeros((2, X.shape[1]))), most + 1)
    before, after, slip, skew = lax.stop_gradient((X, end.X, end.slip, end.skew))
    # A state on which the members agree has no sd to measure by.
    sd = after.std(0) + 1e-2 * _rms(after - before) + 1e3 * EPS * _rms(after)
    error = jnp.where(sd == 0, 0, (slip + skew / sd) / sd)
    return end.X, jnp.where(jnp.isfinite(error).all(), error.max(), jnp.nan)


def controlled(
    propagator: ParticlePropagator, X: Array, key: Array, pace: Array, aim: Array
) -> tuple[Array, Array, Array, Array]:
    """`checked`, with as many steps as the aim needs. Also their number, and the next gap's steps per unit time."""
    simulator, gap = propagator.simulator, propagator.row.dt
    order = 1 if simulator.euler else 4 if simulator.fk.structure.noiseless else 2
    fewest = FEWEST_TIMED if simulator.fk.structure.time_dependent else 1

    def attempt(last: tuple[Array, ...]) -> tuple[Array, ...]:
        count = jnp.clip(jnp.ceil(last[3]), fewest, MOST_STEPS)
        moved, error = checked(propagator, X, key, count, MOST_STEPS)
        factor = jnp.clip(jnp.nan_to_num(1.1 * (error / aim) ** (1 / order), nan=4), 0.25, 4)
        return moved, error, count, count * factor

    def missed(last: tuple[Array, ...]) -> Array:
        return ~(last[1] <= aim) & (last[2] < MOST_STEPS)

    first: tuple[Any, ...] = X, jnp.inf, 0.0, pace * gap
    moved, error, count, wanted = lax.while_loop(missed, attempt, first)
    return moved, error, count, jnp.where(count > fewest, wanted / gap, 0)


def _errors(propagator: ParticlePropagator, before: Progress, parts: Split, h: Array) -> tuple[Array, Array]:
    """The slip and the skew after a step of length h."""
    drift = jax.vmap(propagator.dynamics.b, (0, None))
    velocity = drift(parts.flowed, parts.t)
    slip = before.slip + _rms(velocity * parts.span - parts.last) / (2 if propagator.simulator.euler else 6)
    if propagator.simulator.fk.structure.noiseless:
        return slip, before.skew
    added, turned = _rms(parts.push) ** 2, _rms(drift(parts.flowed + parts.push, parts.t) - velocity) ** 2
    kept = 1 - added / (2 * (parts.flowed.var(0) + added) + 1e-300)  # fresh noise dilutes the earlier errors
    return kept * slip, kept**2 * before.skew + h**2 * turned / 12 + added * parts.bend**2


def _rms(X: Array) -> Array:
    return jnp.sqrt(average(X**2))
