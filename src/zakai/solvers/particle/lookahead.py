"""Where an outlier puts the state in the rows before it, and the steps that take particles there.

The most likely path through a window of rows is found by Gauss and Newton's method on the linearised model. The slope
of the later rows' log-likelihood along that path is the twist that moves each filtered law onto it. A twist only says
where to put particles: their weights are exact whatever it is.
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.model.cache import compiled
from zakai.model.continuous_observation import BRANCH
from zakai.model.table import Steps
from zakai.numerics.matrices import psd_sqrt
from zakai.numerics.trees import take
from zakai.solvers.particle.state import TwistSchedule
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator

WINDOW = 48
"""The most steps that are run again for one row."""

NEAR = 0.7
"""A shift of so many sds needs no twist."""


class Window(NamedTuple):
    """Steps `start` up to the outlier's, with the twist of each and its centre."""

    start: int
    twist: np.ndarray
    centre: np.ndarray


def window_before(simulator: PathSimulator, steps: Steps, step: int, mean: np.ndarray, sd: np.ndarray) -> Window | None:
    """For an outlier at this step, given rough filtered moments at every step. None if no twist is called for."""
    start = max(step - WINDOW + 1, np.flatnonzero(steps.starts_series[: step + 1])[-1])
    if BRANCH in simulator.fk.inputs:  # steps cannot be taken again across the end of one
        branch = steps.inputs_during[start : step + 1, simulator.fk.inputs.index(BRANCH)]
        start += np.flatnonzero(np.diff(branch, prepend=-1))[-1]
    count, dim = step + 1 - start, simulator.fk.dim
    if count == 1 or count * dim > 1000 or not np.isfinite(mean[max(start - 1, 0) : step + 1]).all():
        return None
    part, path = take(steps, np.minimum(start + np.arange(WINDOW), step)), mean[start : step + 1]
    origin, unit = mean[start - 1], np.nan_to_num(sd[max(start - 1, 0) : step + 1], posinf=0)
    scale, damping, before = np.maximum(unit.max(0), 1e-300), 1.0, np.inf
    for _ in range(60):
        ends = np.vstack([origin, path])[np.minimum(np.arange(WINDOW + 1), count)]
        found = take(jax.device_get(_linearised(simulator, part, ends[:-1], ends[1:])), slice(count))
        A, moved, spread, slope, curvature = (np.nan_to_num(part, posinf=0, neginf=0) for part in found)
        # Each state's offset from the path, as centre + B u for standard normal u.
        centre, B = np.zeros((count + 1, dim)), np.zeros((count + 1, dim, (count + 1) * dim))
        B[0, :, :dim] = np.diag(unit[0])
        for k in range(count):
            centre[k + 1], B[k + 1] = simulator.fk.space.wrap(moved[k] - path[k]) + A[k] @ centre[k], A[k] @ B[k]
            B[k + 1, :, (k + 1) * dim : (k + 2) * dim] = spread[k]
        values, vectors = np.linalg.eigh(-curvature * np.outer(scale, scale))
        J = (vectors * np.maximum(values, 0)[:, None]) @ vectors.mT / np.outer(scale, scale)
        lines = B[1:].reshape(count * dim, -1)
        H = np.eye(lines.shape[1]) + lines.T @ (J @ B[1:]).reshape(lines.shape)
        if not np.isfinite(H).all():
            return None
        u = np.linalg.lstsq(H, lines.T @ (slope - (J @ centre[1:, :, None])[..., 0]).ravel())[0]
        change = centre[1:] + B[1:] @ u
        if (size := abs(change / scale).max()) < 0.01:
            break
        damping, before = damping / 2 if size > before else min(1.5 * damping, 1), size
        path = np.clip(path + change * damping, simulator.fk.space.low, simulator.fk.space.high)
    slope, twist = slope - (J @ change[..., None])[..., 0], np.zeros((count, dim))
    for k in range(count - 1, 0, -1):
        twist[k - 1] = A[k].T @ (twist[k] + slope[k])
    far = np.flatnonzero(np.linalg.norm(twist * unit[-count:], axis=1) > NEAR)
    if not far.size or not np.isfinite(twist).all():
        return None
    return Window(start + far[0], twist[far[0] :], path[far[0] :])


def replayed(steps: Steps, windows: dict[int, Window], dim: int) -> Steps:
    """Steps that go back before each outlier and approach it again. Each step is reported when it is first taken."""
    ends, order = sorted(windows), np.arange(len(steps.t))
    starts = {step: windows[step].start for step in ends}
    # Windows that overlap go back to the same saved particles.
    for pairs in (reversed(list(pairwise(ends))), pairwise(ends)):
        for step, later in pairs:
            if starts[later] <= step:
                starts[step] = starts[later] = min(starts[step], starts[later])
    for step in ends[::-1]:
        order = np.insert(order, step, np.arange(starts[step], step))
    reported = np.zeros(len(order), bool)
    reported[np.unique(order, return_index=True)[1]] = True
    places = np.flatnonzero(reported)
    schedule = _no_twist(len(order), dim)._replace(reported=reported)
    for step in ends:
        _set_twist(schedule, places[step], windows[step])
        schedule.restore[places[step] - (step - starts[step])] = True
        schedule.save[places[starts[step]]] = True
    return take(steps, order)._replace(solver_data=schedule)


def twisted(steps: Steps, windows: dict[int, Window], dim: int) -> Steps:
    """One pass in which every step looks ahead to the last outlier that moves it, as a smoother's particles must."""
    schedule = _no_twist(len(steps.t), dim)
    for step in sorted(windows):
        _set_twist(schedule, step, windows[step])
    return steps._replace(solver_data=schedule)


def _no_twist(count: int, dim: int) -> TwistSchedule:
    return TwistSchedule(np.ones(count, bool), *np.zeros((2, count), bool), *np.zeros((2, count, dim)))


def _set_twist(schedule: TwistSchedule, end: int, found: Window) -> None:
    steps = slice(end + 1 - len(found.twist), end + 1)
    schedule.slope[steps], schedule.centre[steps] = found.twist, found.centre


@compiled()
def _linearised(simulator: PathSimulator, steps: Steps, before: Array, after: Array) -> tuple[Array, ...]:
    """For each step along a path: the slope, mean and noise of the move, and the slope and curvature of log g."""
    dim, rest = simulator.fk.dim, (jnp.eye(simulator.fk.dim), jnp.zeros((simulator.fk.dim,) * 2))

    def step(row: Steps, jumped: Steps, x: Array, y: Array) -> tuple[Array, ...]:
        propagator, zero = ParticlePropagator(simulator, row), jnp.zeros(dim)

        def prior(z: Array) -> Array:
            return simulator.prior(row, jax.random.key(0), z=z)

        def begin(x: Array) -> Array:
            return jnp.where(row.starts_series, prior(zero), simulator.after_row(jumped, x))

        start, B = begin(x), jnp.where(row.starts_series, jax.jacfwd(prior)(zero), 0)
        if not simulator.fk.discrete_time:
            middle = (start + simulator.fk.space.wrap(y, start)) / 2
            (span, t, Q), drift = propagator.linearised(middle, row.dt), propagator.dynamics.b
            F = jax.jacfwd(drift)(middle, t)
            A, mean = rest[0] + span @ F, start + span @ (drift(middle, t) + F @ (start - middle))
        else:
            moves = simulator.fk.moves(row)
            found = jax.jacfwd(lambda x: propagator.mean_and_cov(x)[0])(start), *propagator.mean_and_cov(start)
            A, mean, Q = (jnp.where(moves, a, b) for a, b in zip(found, (rest[0], start, rest[1]), strict=True))
        log_g = partial(simulator.fk.log_potential, row)
        slope = jnp.where(row.starts_series, 0, A @ jax.jacfwd(begin)(x))
        return slope, mean, psd_sqrt(Q + A @ B @ B.T @ A.T), jax.grad(log_g)(y), jax.hessian(log_g)(y)

    earlier = jax.tree.map(lambda a: jnp.roll(a, 1, 0), steps)
    return jax.vmap(step)(steps, earlier._replace(is_row=earlier.is_row.at[0].set(False)), before, after)


def untwisted(steps: Steps, dim: int) -> Steps:
    """The steps of a guided filter that looks ahead to no outlier."""
    return steps._replace(solver_data=_no_twist(len(steps.t), dim))
