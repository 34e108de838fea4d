"""How many equal steps of `splitting` an ensemble needs across a gap, from their error in each mean and sd.

The flow's error is read from an embedded formula. The splitting's is read from how the noise turns the drift, and how
it changes itself. All of it takes time and memory linear in the states. The members X are (members, states).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.autodiff import until
from zakai.numerics.matrices import EPS
from zakai.numerics.runge_kutta import equal_steps, step_factor
from zakai.numerics.trees import Numbers
from zakai.solvers.enkf.analysis import average
from zakai.solvers.enkf.splitting import Parts, Splitting

MOST_STEPS = 2**15
"""A gap that needs more cannot be crossed."""

FEWEST_TIMED = 8
"""Steps in a gap whose coefficients depend on t, where one step could see no error by chance."""

SAFETY = 1 / 1.1
"""The steps aim below the tolerance by this factor. It is slight, since their number is rounded up as well."""

MOST_CHANGE = 4
"""The largest factor between the steps of one attempt and the next."""


class Progress(NamedTuple):
    """Part of the way across a gap, with each state's estimated error so far."""

    done: Array  # steps
    X: Array
    flow_error: Array  # (states,) in the state's units
    spread_error: Array  # (states,) of the sd, times the sd


class Attempt(NamedTuple):
    """One crossing of a gap."""

    X: Array
    error: Numbers  # as in `checked`
    count: Numbers  # of steps
    rate: Numbers  # steps per unit of time for the next crossing to try


def fixed(splitting: Splitting, X: Array, key: Array, count: int) -> Array:
    """The members after so many steps."""
    return lax.fori_loop(0, count + splitting.extra, lambda k, X: splitting.advance(X, key, k, count)[0], X)


def checked(splitting: Splitting, X: Array, key: Array, count: Array, most: int) -> tuple[Array, Array]:
    """The members after `count` ≤ `most` steps, and the largest error of a mean or an sd, in sds.

    The error is NaN if a member was lost on the way.
    """

    def advance(now: Progress) -> Progress:
        X, parts = splitting.advance(now.X, key, now.done, count)
        errors = _errors(splitting, now, parts, splitting.step.dt / count)
        return Progress(now.done + 1, X, *lax.stop_gradient(errors))

    def arrived(now: Progress) -> Array:
        return (now.done >= count + splitting.extra) | ~jnp.isfinite(now.flow_error).all()

    zeros = jnp.zeros(X.shape[1])
    end = until(arrived, advance, Progress(jnp.zeros((), int), X, zeros, zeros), most + 1)
    before, after, flow_error, spread_error = lax.stop_gradient((X, end.X, end.flow_error, end.spread_error))
    # A state on which the members agree has no sd to measure by.
    sd = after.std(0) + 1e-2 * _rms(after - before) + 1e3 * EPS * _rms(after)
    error = jnp.where(sd == 0, 0, (flow_error + spread_error / sd) / sd)
    return end.X, jnp.where(jnp.isfinite(error).all(), error.max(), jnp.nan)


def controlled(splitting: Splitting, X: Array, key: Array, rate: Array, tol: Numbers) -> Attempt:
    """`checked`, with as many steps as tol needs. It first tries `rate` steps per unit of time."""
    gap = splitting.step.dt
    order = 1 if splitting.simulator.euler else 4 if splitting.noiseless else 2
    fewest = FEWEST_TIMED if splitting.simulator.fk.structure.time_dependent else 1

    def attempt(last: Attempt) -> Attempt:
        count = jnp.clip(equal_steps(gap, 1 / last.rate), fewest, MOST_STEPS)
        moved, error = checked(splitting, X, key, count, MOST_STEPS)
        h = gap / count * step_factor(error / tol, order, 1 / MOST_CHANGE, MOST_CHANGE, SAFETY)
        return Attempt(moved, error, count, 1 / h)

    def missed(last: Attempt) -> Array:
        return ~(last.error <= tol) & (last.count < MOST_STEPS)

    end = lax.while_loop(missed, attempt, Attempt(X, jnp.inf, 0.0, rate))
    # A gap that took the fewest steps may just be short, and says nothing of the rate that a long one needs.
    return end._replace(rate=jnp.where(end.count > fewest, end.rate, 0))


def _errors(splitting: Splitting, before: Progress, parts: Parts, h: Array) -> tuple[Array, Array]:
    """The errors of the flow and of the spread after a step of length h."""
    drift = jax.vmap(splitting.dynamics.b, (0, None))
    velocity = drift(parts.flowed, parts.t)
    flow_error = before.flow_error + _rms(velocity * parts.span - parts.last) / (2 if splitting.simulator.euler else 6)
    if splitting.noiseless:
        return flow_error, before.spread_error
    added = _rms(parts.increment) ** 2
    turned = _rms(drift(parts.flowed + parts.increment, parts.t) - velocity) ** 2
    kept = 1 - added / (2 * (parts.flowed.var(0) + added) + 1e-300)  # fresh noise dilutes the earlier errors
    return kept * flow_error, kept**2 * before.spread_error + h**2 * turned / 12 + added * parts.noise_change**2


def _rms(X: Array) -> Array:
    return jnp.sqrt(average(X**2))
