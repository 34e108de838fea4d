"""Populations of n particles, several side by side so that their scatter gives error bars.

In Moran's system each particle mutates on its own, and i overwrites j at rate (σᵢ - σⱼ)⁺ / n. That serves a fitness of
any sign, and exp ∫ (mean fitness) dt is an unbiased estimate of the flow's growth. In plain Feynman–Kac Monte Carlo
nothing is overwritten, and each particle carries the weight exp ∫ σ dt.

Diffusions move by the particle filter's `ParticlePropagator`, and parents are drawn by its resampler. The filter itself
cannot serve: it weights only at rows, by a likelihood that is free of the law, and replaces all particles at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.kernel import StepInfo
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.laws.state_space import moments
from zakai.model.table import Steps
from zakai.numerics import noise
from zakai.numerics.resampling import normalise, systematic
from zakai.numerics.runge_kutta import equal_steps, step_factor
from zakai.numerics.trees import Numbers, static
from zakai.selection.dynamics import Diffusing, FlowKernel
from zakai.selection.fitness import BATCH, Population, fitness_moments
from zakai.transitions.jumps import jump_once, simulate_jumps
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator

SPREAD = 0.25
"""The aim for step × the sd of the fitness. A longer step would overwrite many particles at once."""

KILLED = 0.05
"""The share of the particles that a step may take into a lethal place, over `roughness`."""

LEAST_FACTOR, MOST_FACTOR = 0.3, 4
"""From one step's length to the next."""

FIRST_STEP = 1e-5
"""As a share of the longest. No step is taken back, so the first must be short enough for any fitness."""

MOST_STEPS = 1_000_000
"""In one gap."""


class Particles(NamedTuple):
    """One population. The kernel's state has several, along a first axis."""

    x: Array  # (dim, n)
    log_weights: Array  # (n,); their exponentials sum to one
    log_growth: Array  # since the last row; NaN after trouble
    error_floor: Array  # its bias from paths that touch a lethal place and leave it within a step
    step: Array  # the next one's length
    key: Array
    undefined_at: Array  # (dim,); NaN if the fitness has been defined everywhere


class Diagnostics(NamedTuple):
    """Of one population at one step."""

    mean_fitness: Numbers
    fitness_variance: Numbers
    inverse_ess: Numbers  # the sum of the squared weights
    undefined_at: Numbers


class _Crossing(NamedTuple):
    """A population on its way across a gap."""

    particles: Particles
    values: Array  # (n,) each one's fitness
    left: Array  # the time still to go
    count: Numbers = 0  # of the steps so far


def overwrite(weights: Array, key: Array) -> Array:
    """Each particle's ancestor, (n,): j meets i in proportion to wᵢ, and becomes its copy with the chance (1 - wⱼ/wᵢ)⁺.

    On average i then has n wᵢ copies, however unequal the weights. For w ∝ exp(hσ) with a small h this is Moran's rule.
    """
    count = len(weights)
    u = noise.uniform(key, (count + 2,))
    met = systematic(weights, u[0])[0][(jnp.arange(count) + (u[1] * count).astype(int)) % count]
    return jnp.where(u[2:] * weights[met] >= weights, met, jnp.arange(count))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Moran(FlowKernel[Particles]):
    """The whole of a gap is crossed in `predict`, in steps that each population chooses from its own past."""

    selects: bool = static()  # False for plain Feynman–Kac
    exact: bool = static()  # in event time
    start: Numbers  # (runs, dim, n)
    seed: Numbers
    roughness: Numbers  # the aim for step × the change in a particle's fitness. The step's error is its square over 24
    longest: Numbers  # step

    def init(self, step: Steps) -> Particles:
        def one(x: Array, key: Array) -> Particles:
            dim, count = x.shape
            zero, first = jnp.zeros(()), FIRST_STEP * jnp.float64(self.longest)
            return Particles(x, jnp.full(count, -np.log(count)), zero, zero, first, key, jnp.full(dim, jnp.nan))

        return jax.vmap(one)(self.start, jax.random.split(jax.random.key(self.seed), len(self.start)))

    def predict(self, state: Particles, step: Steps) -> Particles:
        cross = self._generation if self.generations else self._by_events if self.exact else self._by_steps
        return lax.cond(step.dt > 0, jax.vmap(lambda particles: cross(particles, step)), lambda same: same, state)

    def update(self, state: Particles, step: Steps) -> tuple[Particles, tuple[StepInfo, tuple[Array, Array]]]:
        def one(particles: Particles) -> StepInfo:
            weights = jnp.exp(particles.log_weights)
            particles, values = self._evaluate(particles, step.t, weights)
            diagnostics = Diagnostics(*fitness_moments(values, weights), weights @ weights, particles.undefined_at)
            mean, sd = moments(particles.x.T, weights, self.fk.space)
            return StepInfo(particles.log_growth, mean, sd, particles.error_floor, diagnostics)

        snapshot = jax.vmap(one)(state), (state.x, state.log_weights)
        return state._replace(log_growth=jnp.zeros_like(state.log_growth)), snapshot

    def law(self, snapshot: tuple[StepInfo, tuple[np.ndarray, np.ndarray]]) -> Law:
        """All the populations, run by run. Their shares are the caller's to set."""
        x, log_weights = snapshot[1]
        points = np.moveaxis(x, 1, 2).reshape(-1, self.fk.dim)
        return Atoms(points if self.fk.dim > 1 else points[:, 0], np.exp(log_weights).ravel())

    # Selection.

    def _evaluate(self, particles: Particles, t: Array, weights: Array) -> tuple[Particles, Array]:
        """Each particle's fitness. Among many, those that act on it in pairs are a stratified sample."""
        fitness, x = self.fitness, particles.x.T
        if len(x) > 2 * BATCH and (fitness.interaction or fitness.pairwise):
            order = jnp.argsort(x[:, 0])
            u = noise.uniform(noise.fold(particles.key, 7))
            picks = jnp.searchsorted(jnp.cumsum(weights[order]), (jnp.arange(BATCH) + u) / BATCH)
            values = fitness.off(x, t, Population(x[order[picks]], jnp.full(BATCH, 1 / BATCH)))
        else:
            values = fitness.on(Population(x, weights), t)
        undefined = ~(values < jnp.inf) & (weights > 0)
        first_time = undefined.any() & jnp.isnan(particles.undefined_at).all()
        at = jnp.where(first_time, x[jnp.argmax(undefined)], particles.undefined_at)
        return particles._replace(undefined_at=at), jnp.where(values < jnp.inf, values, -jnp.inf)

    def _select(self, particles: Particles, logs: Array, key: Array) -> tuple[Particles, Array]:
        """Weight by exp(logs). Returns each particle's ancestor too."""
        weights, growth = normalise(particles.log_weights + logs)
        particles = particles._replace(log_growth=particles.log_growth + growth)
        if not self.selects:
            return particles._replace(log_weights=jnp.log(weights)), jnp.arange(len(logs))
        ancestors = overwrite(weights, key)
        return particles._replace(x=particles.x[:, ancestors]), ancestors

    # Mutation, for a time h that begins `left` before the end of the gap.

    def _diffuse(self, x: Array, gap: Steps, left: Array, h: Array, key: Array) -> Array:
        if self.diffusing is Diffusing.GENERAL:
            part = gap._replace(t=gap.t - left + h, dt=h)
            return ParticlePropagator(PathSimulator(self.fk.between_jumps()), part).move(x, key, 4).x
        if self.diffusing is Diffusing.BROWNIAN:
            c = self.fk.transition(gap).C_or_diagonal(x[:, 0], gap.t)
            return x + (c * jnp.sqrt(h))[:, None] * noise.normal(key, x.shape)
        return x

    def _mutate(self, x: Array, gap: Steps, left: Array, h: Array, key: Array) -> Array:
        """The jumps come between two halves of the diffusion, which is Strang's splitting."""
        jumps = self.fk.transition(gap).jumps()
        if jumps is None:
            return self._diffuse(x, gap, left, h, key)
        keys = noise.split(key, 3)
        x = self._diffuse(x, gap, left, h / 2, keys[0])
        x = simulate_jumps(*jumps, x, h, keys[1])
        return self._diffuse(x, gap, left - h / 2, h / 2, keys[2])

    # The three ways across a gap.

    def _generation(self, particles: Particles, gap: Steps) -> Particles:
        jumps = self.fk.transition(gap).jumps()
        assert jumps is not None
        key, select_key, jump_key = noise.split(particles.key, 3)
        particles, values = self._evaluate(particles, gap.t - 1, jnp.exp(particles.log_weights))
        particles, _ = self._select(particles, values, select_key)
        return particles._replace(x=jump_once(jumps[1], particles.x, jump_key), key=key)

    def _by_steps(self, particles: Particles, gap: Steps) -> Particles:
        """Each step mutates, then selects by the trapezoidal rule along each particle's path."""

        def step(crossing: _Crossing) -> _Crossing:
            particles, before, left, count = crossing
            pieces = equal_steps(left, particles.step)
            h = left / pieces
            key, mutate_key, select_key = noise.split(particles.key, 3)
            particles = particles._replace(x=self._mutate(particles.x, gap, left, h, mutate_key), key=key)
            predicted, _ = normalise(particles.log_weights + h * before)
            particles, after = self._evaluate(particles, gap.inside(left - h), predicted)
            rate = (before + after) / 2
            particles = self._with_next_step(particles, h, rate, after - before, before > -jnp.inf)
            particles, ancestors = self._select(particles, h * rate, select_key)
            return _Crossing(particles, after[ancestors], jnp.where(pieces == 1, 0, left - h), count + 1)

        particles, values = self._evaluate(particles, gap.inside(gap.dt), jnp.exp(particles.log_weights))
        return _until_across(step, _Crossing(particles, values, gap.dt))

    def _with_next_step(self, particles: Particles, h: Array, rate: Array, change: Array, lived: Array) -> Particles:
        """From each particle's mean fitness in the last step h, its change across it, and whether it was alive."""
        alive = rate > -jnp.inf
        weights = 1 / len(rate) if self.selects else jnp.exp(particles.log_weights)

        def mean(values: Array) -> Array:
            return jnp.where(alive, weights * values, 0).sum()

        spread = jnp.sqrt(mean(jnp.minimum((h * (rate - mean(rate) / mean(jnp.ones(())))) ** 2, 1)))
        rough = mean(jnp.minimum((h * change) ** 2, 1))
        killed = jnp.where(lived & ~alive, weights, 0).sum()
        # Each of these grows in proportion to the step, and should be at most one.
        ratios = jnp.array([spread / SPREAD, jnp.cbrt(rough / self.roughness**2), killed / (KILLED * self.roughness)])
        wanted = h * step_factor(ratios.max(), 1, LEAST_FACTOR, np.inf, safety=1)
        longest = jnp.minimum(MOST_FACTOR * particles.step, self.longest)
        particles = particles._replace(step=jnp.minimum(wanted, longest))
        if self.diffusing is Diffusing.NO:
            return particles
        # Steps move a lethal boundary out by about 0.6 of their reach, which goes as the root of the share killed.
        return particles._replace(error_floor=particles.error_floor + 2 * killed**1.5)

    def _by_events(self, particles: Particles, gap: Steps) -> Particles:
        """Thin a Poisson clock that is faster than any pair's rate can become before its next tick.

        Between ticks the mean fitness is taken as constant, and Poisson's estimator corrects for that without bias.
        """
        count = particles.x.shape[1]
        equal = jnp.full(count, 1 / count)
        jump_rate, kernel = self.fk.transition(gap).jumps() or (0.0, None)
        steady = self.diffusing is Diffusing.NO and not self.fitness.timed

        def tick(crossing: _Crossing) -> _Crossing:
            particles, before, left, ticks = crossing
            key, clock_key, diffuse_key, jump_key = noise.split(particles.key, 4)
            u = jax.random.uniform(clock_key, (4,))
            bound = jnp.ptp(before) if steady else 2 * jnp.ptp(before) + 1 / particles.step
            total = count * (bound + jump_rate)
            wait = -jnp.log1p(-u[0]) / total
            rings, h = wait < left, jnp.fmin(wait, left)

            t = gap.inside(left - h)
            particles = particles._replace(x=self._diffuse(particles.x, gap, left, h, diffuse_key), key=key)
            particles, now = self._evaluate(particles, t, equal)
            correction = jnp.log1p(jnp.where(rings, (now.mean() - before.mean()) / total, 0))
            growth = particles.log_growth + h * before.mean() + correction

            # Below the bound, i may overwrite j. Above it, j jumps.
            i, j = (u[1:3] * count).astype(int)
            level = u[3] * (bound + jump_rate)
            overwrites = rings & (level < jnp.minimum(now[i] - now[j], bound))
            new = jnp.where(overwrites, particles.x[:, i], particles.x[:, j])
            if kernel is not None:
                new = jnp.where(rings & (level >= bound), kernel.draw(new, jump_key), new)

            # A clock whose ticks are so close that the fitness changes little between them.
            shift = abs(now - before).max() / jnp.sqrt(h * total + 1e-300)
            step = jnp.minimum(jnp.minimum(particles.step * (1 + 1 / count + 0.05), 1 / (4 * shift)), self.longest)
            particles = particles._replace(x=particles.x.at[:, j].set(new), log_growth=growth, step=step)
            particles, after = self._evaluate(particles, t, equal)
            return _Crossing(particles, after, jnp.where(rings, left - h, 0), ticks + 1)

        particles, values = self._evaluate(particles, gap.inside(gap.dt), equal)
        return _until_across(tick, _Crossing(particles, values, gap.dt))


def _until_across(advance: Callable[[_Crossing], _Crossing], start: _Crossing) -> Particles:
    """A population that lives and yet cannot get across has a growth of NaN."""

    def going(crossing: _Crossing) -> Array:
        sound = jnp.isfinite(crossing.particles.log_growth) & jnp.isnan(crossing.particles.undefined_at).all()
        return (crossing.left > 0) & (crossing.count < MOST_STEPS) & sound

    particles, _, left, _ = lax.while_loop(going, advance, start)
    stalled = (left > 0) & (particles.log_growth > -jnp.inf)
    return particles._replace(log_growth=jnp.where(stalled, jnp.nan, particles.log_growth))
