"""Move a whole cloud of particles, (states, n), across a gap: by the model's own law, or steered by `guides`.

All particles take the same steps. The gap is cut into pieces of about half the time scale of a typical particle, short
enough to keep the furthest one stable, and each piece into `substeps` steps of `schemes`. Runs that differ only in
`substeps` therefore show the error of the steps. A particle that explodes or is undefined is not finite afterwards.

An ensemble has thousands of states, chaotic flows and a likelihood to differentiate. It takes the steps of `split`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws.moments import mean_and_cov
from zakai.laws.state_space import StateSpace
from zakai.model.table import Steps
from zakai.numerics import noise
from zakai.numerics.matrices import psd_sqrt
from zakai.numerics.runge_kutta import RK4_TIMES, equal_steps
from zakai.numerics.xla import small_matmul
from zakai.transitions import affine, proposals
from zakai.transitions.sde import STRIDE, Dynamics, diffusion_increment
from zakai.transitions.simulate import PathSimulator

TYPICAL, FURTHEST = 0.4, 1.5
"""Rate × the length of a piece, for the median particle and for the one furthest out."""

PROBES = 9
MOST_PIECES = 20_000

CACHED = 2**15
"""Particles × states whose steps stay within a core's cache."""

DEFENSIVE = 0.1
"""The share of particles that ignore a guide. It bounds every weight by ten times the unguided one."""


class Moved(NamedTuple):
    x: Array
    steered: Any  # (n,) or 0: the log of the guide's density of each path over the model's
    steps: Array  # how many were taken; negative if the gap could not be crossed


class Split(NamedTuple):
    """The parts of a split step, from which its error can be read."""

    span: Array  # the time that it flowed
    t: Array  # and until when
    flowed: Array
    last: Array  # the span times the last velocity read
    push: Array  # by the noise
    bend: Array  # (states,) the square of the noise's relative change on the way


@dataclass(frozen=True)
class ParticlePropagator:
    """One step of a sweep. With `log_g`, a function of the state at its end, the particles are steered by that."""

    simulator: PathSimulator
    row: Steps
    log_g: Callable[[Array], Array] | None = None
    obeys: Any = True  # (n,) which particles follow the guide

    def guided(self, log_g: Callable[[Array], Array], key: Array, count: int) -> "ParticlePropagator":
        return replace(self, log_g=log_g, obeys=noise.uniform(key, (count,)) >= DEFENSIVE)

    def correction(self, steered: Any) -> Any:
        """What to add to the log weights."""
        return 0 if self.log_g is None else -jnp.logaddexp(np.log(DEFENSIVE), np.log1p(-DEFENSIVE) + steered)

    @property
    def alike(self) -> bool:
        """Whether one particle's guide, shifted, suits them all."""
        found = self.simulator.fk.structure
        additive = found.gaussian_steps if self.simulator.fk.discrete_time else found.constant_noise
        return found.gaussian_observations and additive and not self.simulator.fk.space.bounded.any()

    def prior(self, count: int, key: Array) -> Moved:
        """Draws at the start of the gap."""
        dim = self.simulator.fk.dim

        def draw(_: Array, key: Array, z: Array) -> Array:
            return self.simulator.prior(self.row, key, z=z)

        rest = self.log_g and self._rest(draw(jnp.zeros(dim), key, jnp.zeros(dim)), self.row.dt)
        alike = self.alike and self.simulator.fk.structure.gaussian_prior
        return Moved(*self._step(draw, draw, jnp.zeros((dim, count)), key, dim, rest, alike), jnp.zeros((), int))

    def move(self, x: Array, key: Array, substeps: Any) -> Moved:
        """Across the gap. Coefficients that depend on t must be smooth on it."""
        simulator, row, steered = self.simulator, self.row, jnp.zeros(() if self.log_g is None else x.shape[1])
        if not simulator.stepless:
            moved = self._diffuse(Moved(x, steered, jnp.zeros((), int)), key, substeps)
            return moved._replace(x=simulator.fk.space.wrap(moved.x.T).T)

        def jump() -> Moved:
            def step(x: Array, key: Array, z: Array) -> Array:
                if simulator.fk.discrete_time:
                    return simulator.chain(row, x, key, z)
                return diffusion_increment(A, x) + shift + diffusion_increment(spread, z)

            if not simulator.fk.discrete_time:
                A, shift, Q = affine.transition(simulator.fk, row)
                spread = psd_sqrt(Q)
            y, steered = self._step(step, step, x, key, len(x), None, self.alike)
            return Moved(simulator.fk.space.wrap(y.T).T, steered, jnp.ones((), int))

        moves = simulator.fk.moves(row)
        return lax.cond(moves, jump, lambda: Moved(x, steered, jnp.zeros((), int)))

    @property
    def dynamics(self) -> Dynamics:
        return self.simulator.dynamics(self.row)

    @property
    def staggered(self) -> bool:
        """Whether half a flow stands at each end of the gap, so that `split` takes one step more."""
        return not (self.simulator.fk.structure.noiseless or self.simulator.euler)

    def split(self, X: Array, key: Array, k: Array, count: Any) -> tuple[Array, Split]:
        """Step k of so many equal ones, which add their noise between two halves of the drift's flow. Walls reflect.

        X is (n, states), since the states may far outnumber the members.
        """
        row, dynamics, euler, space = self.row, self.dynamics, self.simulator.euler, self.simulator.fk.space
        h = row.dt / count
        start, end = (h * jnp.clip(k + i - self.staggered / 2, 0, count) for i in (0, 1))
        times = row.inside(row.dt - start - (end - start) * RK4_TIMES)
        flowed, last = jax.vmap(lambda x: dynamics.flow(x, times, end - start, euler))(X)

        def shaken() -> tuple[Array, Array]:
            at, t = (X, times[0]) if euler else (flowed, times[-1])
            keys, z = _draws(noise.fold(key, k), len(X), (len(X), self._noises))
            push, sizes = jax.vmap(lambda x, key, z: dynamics.shake(x, t, h, z, key, euler))(at, keys, z)
            change, size = sizes.sum(0)
            return push, change / jnp.where(size > 0, size, 1)

        still = jnp.zeros_like(X), jnp.zeros(X.shape[1])
        push, bend = still if self.simulator.fk.structure.noiseless else lax.cond(k < count, shaken, lambda: still)
        Y = flowed + push
        Y = space.clamp(2 * space.clamp(Y) - Y) if space.bounded.any() else Y
        return Y, Split(end - start, times[-1], flowed, last, push, bend)

    def linearised(self, x: Array, left: Array) -> tuple[Array, Array, Array]:
        """Over the last `left` of the gap, y near x goes to about y + span · b(y, t) + N(0, Q). Returns span, t, Q."""
        dynamics, t = self.dynamics, self.row.inside(left / 2)
        F, C = jnp.nan_to_num(jax.jacfwd(dynamics.b)(x, t), posinf=0, neginf=0), dynamics.C(x, t)
        spans, Q = jax.vmap(lambda u: affine.flow(F, u, C @ C.T, left)[1:], out_axes=(1, None))(jnp.eye(len(x)))
        return spans, t, Q

    def mean_and_cov(self, x: Array) -> tuple[Array, Array]:
        """Of a chain's next state. A law with no variance gives its width."""
        laws = self.simulator.fk.transition(self.row).laws(x)
        if self.simulator.fk.structure.gaussian_steps:
            return mean_and_cov(laws, full=True)
        mean, sd = (
            jnp.concatenate([jnp.reshape(law.landmarks()[i], (-1, law.size))[0] for law in laws]) for i in (0, 1)
        )
        return mean, jnp.diag(sd**2)

    def _rest(self, centre: Array, left: Array) -> Callable[[Array, Array], Array]:
        """From a state and standard normal noise to the state at the end of the gap, roughly."""
        if self.simulator.fk.discrete_time:
            spread = psd_sqrt(self.mean_and_cov(centre)[1])
            return lambda y, z: jnp.where(left > 0, self.mean_and_cov(y)[0] + small_matmul(spread, z), y)
        (span, t, Q), dynamics = self.linearised(centre, left), self.dynamics
        spread = psd_sqrt(Q)
        return lambda y, z: y + small_matmul(span, dynamics.b(y, t)) + small_matmul(spread, z)

    def _step(self, step: Any, smooth: Any, x: Array, key: Array, size: int, rest: Any, alike: bool) -> tuple[Any, Any]:
        """`step(x, key, z)` for each particle. A guide sees it as `smooth`, followed by `rest` unless that is None."""
        count, log_g, dim = x.shape[1], self.log_g, 0 if rest is None else len(x)
        (keys, z), steered = _draws(key, count, (size, count)), jnp.zeros(())
        if log_g is not None:

            def end(x: Array, key: Array) -> proposals.End:
                return lambda u: rest(smooth(x, key, u[dim:]), u[:dim]) if dim else smooth(x, key, u)

            shared = proposals.mode(end(_centre(x), key), log_g, dim + size) if alike else None

            def steer(x: Array, key: Array, z: Array, obeys: Array) -> tuple[Array, Array]:
                own = end(x, key)
                found = proposals.mode_near(shared, own, log_g) if shared else proposals.mode(own, log_g, dim + size)
                return proposals.steer(found, z, obeys)

            z, steered = jax.vmap(steer, (1, 0, 1, 0), (1, 0))(x, keys, z, self.obeys)
        return jax.vmap(step, (1, 0, 1), 1)(x, keys, z), steered

    @property
    def _noises(self) -> int:
        return jax.eval_shape(self.dynamics.loading, jnp.zeros(self.simulator.fk.dim), self.row.t).shape[-1]

    def _diffuse(self, start: Moved, key: Array, substeps: Any) -> Moved:
        simulator, row, dynamics, dim = self.simulator, self.row, self.dynamics, len(start.x)
        unwalled = StateSpace((-np.inf,) * dim, (np.inf,) * dim, simulator.fk.space.period)
        free = replace(dynamics, drift=dynamics.b, diffusion=dynamics.loading, space=unwalled)

        def advance(moved: Moved, key: Array, left: Array, h: Array) -> Moved:
            times, after = row.inside(jnp.stack([left, left - h])), jnp.maximum(left - h, 0)
            x, steered = self._step(
                lambda x, key, z: dynamics.step(x, times, h, z, key, simulator.euler),
                lambda x, key, z: free.step(x, times, h, z, key, simulator.euler),
                moved.x,
                noise.fold(key, moved.steps),
                self._noises,
                self.log_g and self._rest(_centre(moved.x), after),
                self.alike,
            )
            # What overflows must not pass for undefined.
            x = jnp.where(jnp.isnan(x) & (abs(moved.x) > 1e30), jnp.inf, x)
            return Moved(x, moved.steered + steered, moved.steps + 1)

        def piece(state: tuple[Moved, Array, Array]) -> tuple[Moved, Array, Array]:
            moved, left, before = state
            longest = left if simulator.scheme.substeps else self._longest(moved.x, left, before)
            count = equal_steps(left, longest)
            h = left / count / substeps

            def cross(moved: Moved, key: Array) -> Moved:
                return lax.fori_loop(0, substeps, lambda k, now: advance(now, key, left - k * h, h), moved)

            large = self.log_g is None and moved.x.size > 16 * CACHED
            moved = _in_blocks(cross, moved, key) if large else cross(moved, key)
            return moved, jnp.where(count == 1, 0, left - left / count), longest

        def unfinished(state: tuple[Moved, Array, Array]) -> Array:
            return (state[1] > 0) & (state[0].steps < MOST_PIECES * substeps)

        moved, left, _ = lax.while_loop(unfinished, piece, (start, row.dt, row.dt))
        return moved._replace(steps=jnp.where(left > 0, -1, moved.steps))

    def _longest(self, x: Array, left: Array, before: Array) -> Array:
        """The length of the next piece, from a few particles and the one furthest from them."""
        row, dynamics, probes = self.row, self.dynamics, _probes(x)
        centre, width = _centre(x)[:, None], jnp.nan_to_num(jnp.nanstd(probes, 1, keepdims=True))
        distance = (abs(x - centre) * (1 / jnp.where(width > 0, width, jnp.inf))).sum(0)
        furthest = x[:, jnp.argmax(jnp.where(distance < 1e100, distance, 0))]
        h = jnp.minimum(2 * before, row.dt / (4 if self.simulator.fk.structure.time_dependent else 1))
        scale = jax.vmap(dynamics.longest_step, (1, None, None, None))
        scales = scale(jnp.column_stack([furthest, probes]), row.inside(left), h / 4, row.dt / 128) / STRIDE
        # The rate is a bound, which overstates that of many coupled states.
        scales *= 1.8 if len(x) > 3 else 1
        typical = jnp.fmin(TYPICAL * jnp.nanmedian(scales[1:]), h)
        # One that explodes must not hold up the others.
        return jnp.fmin(typical, jnp.maximum(FURTHEST * scales[0], typical / 256))


def _draws(key: Array, count: int, shape: tuple[int, int]) -> tuple[Array, Array]:
    """A key for each particle, and standard normals."""
    first, second = noise.split(key, 2)
    return noise.each(first, count), noise.normal(second, shape)


def _in_blocks(cross: Callable[[Moved, Array], Moved], start: Moved, key: Array) -> Moved:
    """`cross(start, key)`, which on a CPU is twice as fast if a block of particles takes all its steps in turn."""
    x, size = start.x, -(-CACHED // len(start.x))

    def block(k: Array, done: Moved) -> Moved:
        # The last block overlaps the one before, and replaces its draws there.
        part = cross(start._replace(x=lax.dynamic_slice_in_dim(x, k * size, size, 1)), noise.fold(key, k))
        return part._replace(x=lax.dynamic_update_slice_in_dim(done.x, part.x, k * size, 1))

    blocks = partial(lax.fori_loop, 0, -(-x.shape[1] // size), block, start)
    return lax.platform_dependent(cpu=blocks, default=partial(cross, start, key))


def _probes(x: Array) -> Array:
    probes = x[:, np.linspace(0, x.shape[1] - 1, PROBES).astype(int)]
    return jnp.where(abs(probes) < jnp.inf, probes, jnp.nan)


def _centre(x: Array) -> Array:
    return jnp.nanmedian(_probes(x), 1)
