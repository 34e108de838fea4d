"""Steps towards the next time that is asked for, a bounded number in each call. Only the present state is kept."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.matrices import EPS
from zakai.numerics.noise import fold
from zakai.numerics.runge_kutta import equal_steps, step_factor
from zakai.numerics.trees import Numbers, PyTree
from zakai.spde import steps
from zakai.spde.dynamics import Dynamics

PATIENCE = 200
"""So many of the shortest steps in a row mean that the solution cannot be followed."""

STRIDE = 0.05
"""With noise, the aim for the corrector's size beside the step's: about half the step times the rate of N."""

LOADING_CHANGE = 0.1
"""With multiplicative noise, the aim for the relative change of C in a step, in time and by the blur of space."""

SMALL = 1024
"""Up to so many coefficients an operation costs less than its launch, so independent steps are taken side by side."""

_KINDS = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 0], [0, 1, 1]], np.int32)
"""Whether each part of a controlled step is the reference's, is a half, and is the second half."""

_TINY = np.finfo(float).tiny


class Clock(NamedTuple):
    """All floats, so that it crosses to the host as one array."""

    left: Numbers  # the time still to go
    h: Numbers  # the step to try next
    steps: Numbers = 0.0  # tried so far
    stuck: Numbers = 0.0  # shortest steps in a row; inf once the solution is lost
    peak: Numbers = 0.0  # the largest finite norm of the solution
    worst: Numbers = 0.0  # the largest relative error of a step taken; or with noise, the largest mean square of C


class Course(NamedTuple):
    """What one call is to do. All floats, like `Clock`."""

    end: Numbers  # the time to reach
    shortest: Numbers  # step
    longest: Numbers
    aim: Numbers  # the relative error allowed in a step; or with noise, the seed
    until: Numbers  # stop when the count of steps reaches this


class Outcome(NamedTuple):
    """Of one step."""

    state: PyTree
    taken: Numbers  # False if it was rejected
    factor: Numbers  # for the next step's length
    norm: Array  # of the solution; not finite once that is lost
    worst: Numbers  # an entry for `Clock.worst`


@jax.jit
def controlled(pair: Dynamics, state: PyTree, clock: Array, packed: Array) -> tuple[PyTree, Array]:
    """Without noise. The state is the solution and a reference, which has more modes and steps twice as long.

    `pair` has the masks of both. The reference is the less stable and the less accurate in time, so it sets the step:
    each of its steps is also taken in two halves, for the local error.
    """
    course = Course(*packed)

    def step(state: PyTree, now: Clock, t: Array, h: Array) -> Outcome:
        c, reference = state
        weights = jax.vmap(steps.weights, (None, 0))(pair, h * np.array([1, 0.5]))

        # As a loop, the five steps are compiled once.
        def one(last: Array, kind: Array) -> Array:
            wide, half, second = kind
            masks = jax.tree.map(lambda mask: mask[wide], dict(reads=pair.reads, writes=pair.writes, folds=pair.folds))
            start = jnp.where(second, last, jnp.where(wide, reference, c))
            timing = t + second * h / 2, h / (1 + half), jax.tree.map(lambda w: w[half], weights)
            return steps.smooth_step(replace(pair, **masks), start, *timing)

        if c.size <= SMALL:
            rounds = _KINDS[[[0, 1, 3], [0, 2, 4]]]
            other, halves, new = lax.scan(lambda *a: (jax.vmap(one)(*a), None), jnp.stack([c] * 3), rounds)[0]
        else:
            new, ends = lax.scan(lambda *a: (end := one(*a), end), c, jnp.asarray(_KINDS))
            other, halves = ends[0], ends[2]
        norm = steps.size(new)
        error = steps.size(other - halves) / (jnp.maximum(norm, steps.size(c)) + _TINY) + 0 * norm
        forced = now.h <= course.shortest
        taken = (error <= course.aim) | forced
        factor = step_factor(error / course.aim, 5, 0.2, 5)
        state = jnp.where(taken, new, c), jnp.where(taken, other, reference)
        norm = jnp.where(taken, norm + steps.size(other), 0)
        return Outcome(state, taken, factor, norm, jnp.where(taken & ~forced, error, 0))

    return _march(step, state, clock, course)


@jax.jit
def fixed(dynamics: Dynamics, state: PyTree, clock: Array, packed: Array) -> tuple[PyTree, Array]:
    """Without noise, in steps of a given length."""

    def step(state: PyTree, now: Clock, t: Array, h: Array) -> Outcome:
        c = steps.smooth_step(dynamics, state[0], t, h, steps.weights(dynamics, h))
        return Outcome((c, None), True, 1.0, steps.size(c), 0.0)

    return _march(step, state, clock, Course(*packed))


@partial(jax.jit, static_argnames="copies")
def noisy(dynamics: Dynamics, state: PyTree, clock: Array, packed: Array, copies: int = 1) -> tuple[PyTree, Array]:
    """The state is the solution and the last C(u). Its paths are so many `copies` of one set of noises.

    A step's length is settled before its noise is drawn, and no step is taken back: either would bias the law.
    """
    course, space = Course(*packed), dynamics.space

    def power(c: Array, weight: Numbers = 1.0) -> Array:
        return (weight * (c.real**2 + c.imag**2)).sum(space.axes)

    def step(state: PyTree, now: Clock, t: Array, h: Array) -> Outcome:
        c, before = state
        key = fold(jax.random.key(course.aim.astype(int)), now.steps)
        W = jnp.concatenate([dynamics.draw(key, len(c) // copies)] * copies)
        new, correction, C = steps.noisy_step(dynamics, c, t, h, W)
        norm = steps.size(new)
        error_ratio, level = jnp.zeros(()), jnp.ones(())
        if not dynamics.linear:
            # Where the field is renewed in a step, the error is of first order in the correction and not of second.
            waves, moved = (space.squares > 0).astype(float), power(new - c)
            share = jnp.sqrt(power(correction).sum(1) / ((moved + (1e3 * EPS) ** 2 * power(new)).sum(1) + _TINY))
            renewed = power(new - c, waves).sum() / (2 * power(new, waves).sum() + _TINY)
            error_ratio = jnp.sqrt(share.max() * (share.max() + jnp.minimum(renewed, 1))) / STRIDE
        if dynamics.fluxes or dynamics.stream is not None:
            # Heun's method amplifies a wave of frequency ω by (ωh)⁴/8 in a step. Viscosity must undo that.
            fastest, viscous = dynamics.frequency(c, t) + _TINY, dynamics.decay.max(space.axes).min()
            error_ratio = jnp.maximum(error_ratio, h * fastest / jnp.maximum(2 * jnp.cbrt(viscous / fastest), 0.5))
        if C is not None:
            level = (C**2).mean()
            # C couples the noise of different modes, and a step gives each pair only the product of their own sds.
            change = jnp.maximum(jnp.where(now.steps > 0, ((C - before) ** 2).mean(), 0), dynamics.blurring(C, h))
            relative = change / (jnp.maximum(level, 1e-6 * now.worst) + _TINY)
            error_ratio = jnp.maximum(error_ratio, relative / LOADING_CHANGE**2)
        factor = jnp.where(error_ratio < 0.1, 2.0, step_factor(error_ratio, 2, 0.3, 1.2, safety=1))
        return Outcome((new, C), True, factor, norm + 0 * error_ratio, level)

    return _march(step, state, clock, course)


def _march(
    step: Callable[[PyTree, Clock, Array, Array], Outcome], state: PyTree, clock: Array, course: Course
) -> tuple[PyTree, Array]:
    """Call step(state, clock, t, h) until the course's end or its count of steps, or until the solution is lost."""

    def going(carry: tuple[PyTree, Array]) -> Array:
        now = Clock(*carry[1])
        return (now.left > 0) & (now.steps < course.until) & (now.stuck < PATIENCE)

    def advance(carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        state, now = carry[0], Clock(*carry[1])
        count = equal_steps(now.left, now.h)
        h = now.left / count
        state, taken, factor, norm, worst = step(state, now, course.end - now.left, h)
        # A step that was cut short to land on the end is no reason to shorten the next.
        wanted = jnp.where(factor >= 1, jnp.maximum(now.h, factor * h), factor * h)
        sound = jnp.isfinite(norm)
        held_back = (wanted < course.shortest) & (course.shortest < course.longest)
        return state, jnp.stack(
            Clock(
                left=jnp.where(taken & sound, jnp.where(count > 1, now.left - h, 0), now.left),
                h=jnp.clip(wanted, course.shortest, course.longest),
                steps=now.steps + 1,
                stuck=jnp.where(sound, jnp.where(held_back, now.stuck + 1, 0), jnp.inf),
                peak=jnp.where(sound, jnp.maximum(now.peak, norm), now.peak),
                worst=jnp.where(sound, jnp.maximum(now.worst, worst), now.worst),
            )
        )

    return lax.while_loop(going, advance, (state, clock))
