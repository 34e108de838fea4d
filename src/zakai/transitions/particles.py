"""Move all the particles, (states, n), across a gap: by the model's own law, or by a proposal from `proposals`.

All particles take the same steps. The gap is cut into pieces of about half the time scale of a typical particle, short
enough to keep the furthest one stable, and each piece into `substeps` steps of `sde`. Runs that differ only in
`substeps` therefore show the error of the steps. A particle that explodes or is undefined is not finite afterwards.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws.state_space import StateSpace
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics import noise
from zakai.numerics.matrices import dense, psd_sqrt
from zakai.numerics.runge_kutta import equal_steps
from zakai.numerics.trees import Numbers
from zakai.numerics.xla import small_matmul
from zakai.transitions import affine, proposals
from zakai.transitions.sde import STRIDE, Dynamics, diffusion_increment
from zakai.transitions.simulate import PathSimulator

TYPICAL, FURTHEST = 0.4, 1.5
"""Rate × the length of a piece: for the median particle's accuracy, and for the stability of the one furthest out."""

SHORTEST_SHARE = 1 / 256
"""Of the typical particle's piece. One particle that explodes must not hold up the others."""

COUPLED = 1.8
"""Beyond three states a piece may be so much longer, since the bound on the rate overstates that of coupled states."""

BOUNDARY_STEPS = 128
"""Steps in a gap for a particle close to a boundary, before they are joined into pieces."""

PROBES = 9
"""The particles at which the time scale is read, which is too costly for all."""

MOST_PIECES = 20_000
"""A gap that needs more cannot be crossed."""

CACHED = 2**15
"""Particles × states whose steps stay within a core's cache."""

DEFENSIVE = 0.1
"""The share of particles that ignore a proposal. It bounds every weight by ten times the bootstrap's."""

Draw = Callable[[Array, Array, Array], Array]
"""One particle's next state, from its state, a key and standard normals."""

Rest = Callable[[Array, Array], Array]
"""From a state and standard normals (states,) to the state at the end of the gap, roughly."""


class Moved(NamedTuple):
    x: Array  # (states, n)
    log_ratio: Array  # (n,), or 0 for all: of the proposal's density of each path to the model's
    steps: Array  # how many were taken; negative if the gap could not be crossed


class _Progress(NamedTuple):
    """Part of the way across a gap."""

    moved: Moved
    left: Array  # time
    allowed: Array  # the length that the last piece might have had


@dataclass(frozen=True)
class ParticlePropagator:
    """For one step. With `log_g`, a function of the state at its end, the particles are guided towards that."""

    simulator: PathSimulator
    step: Steps
    log_g: Callable[[Array], Array] | None = None
    follows: Numbers = True  # (n,) which particles follow the proposal

    @property
    def fk(self) -> FeynmanKac:
        return self.simulator.fk

    @property
    def dynamics(self) -> Dynamics:
        return self.simulator.dynamics(self.step)

    @property
    def shares_proposal(self) -> bool:
        """Whether one particle's proposal, shifted, suits them all."""
        structure = self.fk.structure
        additive = structure.gaussian_steps if self.fk.discrete_time else structure.constant_noise
        return structure.gaussian_observations and additive and not self.fk.space.bounded.any()

    def guided(self, log_g: Callable[[Array], Array], key: Array, count: int) -> "ParticlePropagator":
        """One that guides all but the `DEFENSIVE` share of so many particles."""
        return replace(self, log_g=log_g, follows=noise.uniform(key, (count,)) >= DEFENSIVE)

    def correction(self, log_ratio: Array) -> Numbers:
        """What to add to the log weights, from the sum of a step's `Moved.log_ratio`."""
        return 0 if self.log_g is None else -jnp.logaddexp(np.log(DEFENSIVE), np.log1p(-DEFENSIVE) + log_ratio)

    def unmoved(self, x: Array) -> Moved:
        """Particles that stay at x."""
        return Moved(x, jnp.zeros(() if self.log_g is None else x.shape[1]), jnp.zeros((), int))

    def prior(self, count: int, key: Array) -> Moved:
        """So many draws at the start of the gap."""
        dim = self.fk.dim

        def draw(_: Array, key: Array, z: Array) -> Array:
            return self.simulator.prior(self.step, key, z=z)

        rest = None if self.log_g is None else self._rest(draw(jnp.zeros(dim), key, jnp.zeros(dim)), self.step.dt)
        shared = self.shares_proposal and self.fk.structure.gaussian_prior
        x, log_ratio = self._draw_all(draw, draw, jnp.zeros((dim, count)), key, dim, rest, shared)
        return Moved(x, log_ratio, jnp.zeros((), int))

    def move(self, x: Array, key: Array, substeps: Numbers) -> Moved:
        """Across the gap, with so many steps in each piece. Coefficients that depend on t must be smooth on it."""
        if self.simulator.stepless:
            return lax.cond(self.fk.moves(self.step), lambda: self._exact(x, key), lambda: self.unmoved(x))
        moved = self._diffuse(x, key, substeps)
        return moved._replace(x=self.fk.space.wrap(moved.x.T).T)

    def linearised(self, x: Array, left: Array) -> tuple[Array, Array, Array]:
        """Over the last `left` of the gap, y near x goes to about y + span · b(y, t) + N(0, Q). Returns span, t, Q."""
        dynamics = self.dynamics
        t = self.step.inside(left / 2)
        F = jnp.nan_to_num(jax.jacfwd(dynamics.b)(x, t), posinf=0, neginf=0)
        C = dynamics.C(x, t)
        span, Q = jax.vmap(lambda u: affine.flow(F, u, C @ C.T, left)[1:], out_axes=(1, None))(jnp.eye(len(x)))
        return span, t, Q

    def mean_and_cov(self, x: Array) -> tuple[Array, Array]:
        """A Gaussian for a chain's next state, (states,) and (states, states).

        Unless the step is Gaussian it is each law's location and scale, which exist where the moments may not.
        """
        transition = self.fk.transition(self.step)
        if self.fk.structure.gaussian_steps:
            mean, cov = transition.local_moments(x, self.step.start)
            return mean, dense(cov)
        laws = transition.laws(x)
        location, scale = (
            jnp.concatenate([jnp.reshape(law.landmarks()[i], (-1, law.size))[0] for law in laws]) for i in (0, 1)
        )
        return location, jnp.diag(scale**2)

    def _exact(self, x: Array, key: Array) -> Moved:
        draw: Draw
        if self.fk.discrete_time:
            draw = partial(self.simulator.chain, self.step)
        else:
            A, shift, Q = affine.transition(self.fk, self.step)
            root = psd_sqrt(Q)

            def draw(x: Array, key: Array, z: Array) -> Array:
                return diffusion_increment(A, x) + shift + diffusion_increment(root, z)

        y, log_ratio = self._draw_all(draw, draw, x, key, len(x), None, self.shares_proposal)
        return Moved(self.fk.space.wrap(y.T).T, log_ratio, jnp.ones((), int))

    def _diffuse(self, x: Array, key: Array, substeps: Numbers) -> Moved:
        large = self.log_g is None and x.size > 16 * CACHED

        def piece(now: _Progress) -> _Progress:
            allowed = now.left if self.simulator.scheme.substeps else self._longest_piece(now)
            count = equal_steps(now.left, allowed)
            h = now.left / count / substeps

            def cross(moved: Moved, key: Array) -> Moved:
                return lax.fori_loop(
                    0, substeps, lambda k, moved: self._substep(moved, key, now.left - k * h, h), moved
                )

            moved = _in_blocks(cross, now.moved, key) if large else cross(now.moved, key)
            return _Progress(moved, jnp.where(count == 1, 0, now.left - now.left / count), allowed)

        def unfinished(now: _Progress) -> Array:
            return (now.left > 0) & (now.moved.steps < MOST_PIECES * substeps)

        end = lax.while_loop(unfinished, piece, _Progress(self.unmoved(x), self.step.dt, self.step.dt))
        return end.moved._replace(steps=jnp.where(end.left > 0, -1, end.moved.steps))

    def _substep(self, moved: Moved, key: Array, left: Array, h: Array) -> Moved:
        """One step of length h, which begins so long before the end of the gap."""
        dynamics, dim, euler = self.dynamics, self.fk.dim, self.simulator.euler
        unbounded = StateSpace((-np.inf,) * dim, (np.inf,) * dim, self.fk.space.period)
        free = replace(dynamics, drift=dynamics.b, diffusion=dynamics.loading, space=unbounded)
        times = self.step.inside(jnp.stack([left, left - h]))
        x, log_ratio = self._draw_all(
            lambda x, key, z: dynamics.step(x, times, h, z, key, euler),
            lambda x, key, z: free.step(x, times, h, z, key, euler),
            moved.x,
            noise.fold(key, moved.steps),
            dynamics.noises,
            None if self.log_g is None else self._rest(_centre(moved.x), jnp.maximum(left - h, 0)),
            self.shares_proposal,
        )
        # What overflows must not pass for undefined.
        x = jnp.where(jnp.isnan(x) & (abs(moved.x) > 1e30), jnp.inf, x)
        return Moved(x, moved.log_ratio + log_ratio, moved.steps + 1)

    def _longest_piece(self, now: _Progress) -> Array:
        """From the time scales of a few particles, and of the one furthest from them."""
        x, gap = now.moved.x, self.step.dt
        trial = jnp.minimum(2 * now.allowed, gap / (4 if self.fk.structure.time_dependent else 1))
        longest_steps = jax.vmap(self.dynamics.longest_step, (1, None, None, None))
        points = jnp.column_stack([_furthest(x), _probes(x)])
        scales = longest_steps(points, self.step.inside(now.left), trial / 4, gap / BOUNDARY_STEPS) / STRIDE
        scales *= COUPLED if len(x) > 3 else 1
        typical = jnp.fmin(TYPICAL * jnp.nanmedian(scales[1:]), trial)
        return jnp.fmin(typical, jnp.maximum(FURTHEST * scales[0], typical * SHORTEST_SHARE))

    def _draw_all(
        self, draw: Draw, smooth: Draw, x: Array, key: Array, noises: int, rest: Rest | None, shared: bool
    ) -> tuple[Array, Array]:
        """`draw` for each particle, and its `Moved.log_ratio`.

        A proposal sees the draw as `smooth`, followed by `rest` unless that is None. If `shared`, all particles use
        the matrices of one.
        """
        log_g, count = self.log_g, x.shape[1]
        keys, z = keys_and_normals(key, count, (noises, count))
        log_ratio = jnp.zeros(())
        if log_g is not None:
            later = 0 if rest is None else len(x)

            def end(x: Array, key: Array) -> proposals.End:
                if rest is None:
                    return partial(smooth, x, key)
                return lambda u: rest(smooth(x, key, u[later:]), u[:later])

            common = proposals.mode(end(_centre(x), key), log_g, later + noises) if shared else None

            def propose(x: Array, key: Array, z: Array, follows: Array) -> tuple[Array, Array]:
                own = end(x, key)
                mode = proposals.mode_near(common, own, log_g) if common else proposals.mode(own, log_g, later + noises)
                return proposals.propose(mode, z, follows)

            z, log_ratio = jax.vmap(propose, (1, 0, 1, 0), (1, 0))(x, keys, z, self.follows)
        return jax.vmap(draw, (1, 0, 1), 1)(x, keys, z), log_ratio

    def _rest(self, centre: Array, left: Array) -> Rest:
        """For the last `left` of the gap, and states near this one."""
        if self.fk.discrete_time:
            root = psd_sqrt(self.mean_and_cov(centre)[1])
            return lambda y, z: jnp.where(left > 0, self.mean_and_cov(y)[0] + small_matmul(root, z), y)
        span, t, Q = self.linearised(centre, left)
        root = psd_sqrt(Q)
        return lambda y, z: y + small_matmul(span, self.dynamics.b(y, t)) + small_matmul(root, z)


def keys_and_normals(key: Array, count: int, shape: tuple[int, int]) -> tuple[Array, Array]:
    """A key for each of so many particles, and standard normals of this shape."""
    for_keys, for_normals = noise.split(key, 2)
    return noise.each(for_keys, count), noise.normal(for_normals, shape)


def _in_blocks(cross: Callable[[Moved, Array], Moved], start: Moved, key: Array) -> Moved:
    """`cross(start, key)`, which on a CPU is twice as fast if a block of particles takes all its steps in turn."""
    dim, count = start.x.shape
    size = -(-CACHED // dim)

    def block(k: Array, done: Moved) -> Moved:
        # The last block overlaps the one before, and replaces its draws there.
        part = cross(start._replace(x=lax.dynamic_slice_in_dim(start.x, k * size, size, 1)), noise.fold(key, k))
        return part._replace(x=lax.dynamic_update_slice_in_dim(done.x, part.x, k * size, 1))

    blocks = partial(lax.fori_loop, 0, -(-count // size), block, start)
    return lax.platform_dependent(cpu=blocks, default=partial(cross, start, key))


def _probes(x: Array) -> Array:
    probes = x[:, np.linspace(0, x.shape[1] - 1, PROBES).astype(int)]
    return jnp.where(abs(probes) < jnp.inf, probes, jnp.nan)


def _centre(x: Array) -> Array:
    return jnp.nanmedian(_probes(x), 1)


def _furthest(x: Array) -> Array:
    """The particle furthest from the probes, in their sds, among those that have not exploded."""
    sd = jnp.nan_to_num(jnp.nanstd(_probes(x), 1, keepdims=True))
    distance = (abs(x - _centre(x)[:, None]) * (1 / jnp.where(sd > 0, sd, jnp.inf))).sum(0)
    return x[:, jnp.argmax(jnp.where(distance < 1e100, distance, 0))]
