"""Populations of n particles, several side by side so that their scatter gives error bars.

In Moran's system each particle mutates on its own, and i overwrites j at rate (σᵢ - σⱼ)⁺ / n. That serves a fitness of
any sign, and exp ∫ (mean fitness) dt is an unbiased estimate of the flow's growth. In plain Feynman–Kac Monte Carlo
nothing is overwritten, and each particle carries the weight exp ∫ σ dt.

Diffusions move by the particle filter's `ParticlePropagator`, and rivals are drawn by its resampler. The filter itself cannot serve:
it weights only at rows, by a likelihood that is free of the law, and replaces the whole cloud at once.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.kernel import Kernel, StepInfo
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.laws.state_space import moments
from zakai.model.table import Steps
from zakai.numerics import noise
from zakai.numerics.resampling import normalise, systematic
from zakai.numerics.trees import static
from zakai.selection.fitness import BATCH, Fitness, Population
from zakai.selection.kernels import Mutation
from zakai.selection.task import fitness_moments
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator

SPREAD = 0.25
"""Step × the sd of the fitness."""

KILLED = 0.05
"""The share of the particles that a step may take into a lethal place, over `roughness`."""

MOST_STEPS = 1_000_000


class Cloud(NamedTuple):
    """One population."""

    x: Any  # (dim, n)
    log_weights: Any  # (n,); their exponentials sum to one
    growth: Any  # its log, since the last report; NaN after trouble
    error_floor: Any  # its bias from paths that touch a lethal place and leave it within a step
    step: Any  # the next one's length
    key: Any
    undefined_at: Any  # (dim,); NaN if the fitness has been defined everywhere


def overwrite(weights: Array, key: Array) -> Array:
    """Whose copy each particle becomes: j meets i in proportion to wᵢ, and yields with the chance (1 - wⱼ / wᵢ)⁺.

    On average i then has n wᵢ copies, however unequal the weights. For w ∝ exp(hσ) with a small h this is Moran's rule.
    """
    count = len(weights)
    u = noise.uniform(key, (count + 2,))
    rivals = systematic(weights, u[0])[0][(jnp.arange(count) + (u[1] * count).astype(int)) % count]
    return jnp.where(u[2:] * weights[rivals] >= weights, rivals, jnp.arange(count))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Moran(Kernel):
    """The whole of a gap is crossed in `predict`, in steps that each population chooses from its own past."""

    fitness: Fitness = static()
    selects: bool = static()  # False for plain Feynman–Kac
    exact: bool = static()  # in event time
    mutation: Mutation
    start: Any  # (runs, dim, n)
    seed: Any
    roughness: Any  # step × the change in a particle's fitness across it. The step's error is its square over 24
    longest: Any

    def init(self, row: Steps) -> Cloud:
        def one(x: Array, key: Array) -> Cloud:
            equal, none = jnp.full(x.shape[1], -np.log(x.shape[1])), jnp.full(len(x), jnp.nan)
            return Cloud(x, equal, jnp.zeros(()), jnp.zeros(()), 1e-5 * jnp.float64(self.longest), key, none)

        return jax.vmap(one)(self.start, jax.random.split(jax.random.key(self.seed), len(self.start)))

    def predict(self, state: Cloud, row: Steps) -> Cloud:
        cross = self._generation if self.mutation.generations else self._events if self.exact else self._steps
        return lax.cond(row.dt > 0, jax.vmap(lambda cloud: cross(cloud, row)), lambda same: same, state)

    def update(self, state: Cloud, row: Steps) -> tuple[Cloud, Any]:
        def one(cloud: Cloud) -> StepInfo:
            weights = jnp.exp(cloud.log_weights)
            cloud, values = self._rates(cloud, row.t, weights)
            extra = *fitness_moments(values, weights), weights @ weights, cloud.undefined_at
            return StepInfo(cloud.growth, *moments(cloud.x.T, weights, self.mutation.space), cloud.error_floor, extra)

        info = jax.vmap(one)(state)
        return state._replace(growth=jnp.zeros_like(state.growth)), (info, state.x, state.log_weights)

    def info(self, snapshot: Any, row: Steps) -> StepInfo:
        return snapshot[0]

    def law(self, snapshot: Any) -> Law:
        """All the populations, run by run. Their shares are the caller's to set."""
        x = np.moveaxis(snapshot[1], 1, 2).reshape(-1, self.fk.dim)
        return Atoms(x if self.fk.dim > 1 else x[:, 0], np.exp(snapshot[2]).ravel())

    def _rates(self, cloud: Cloud, t: Array, weights: Array) -> tuple[Cloud, Array]:
        """Each particle's fitness. Among many, those that act on it in pairs are a stratified sample."""
        fitness, x = self.fitness, cloud.x.T
        if len(x) > 2 * BATCH and (fitness.interaction or fitness.pairwise):
            order, u = jnp.argsort(x[:, 0]), noise.uniform(noise.fold(cloud.key, 7))
            picks = jnp.searchsorted(jnp.cumsum(weights[order]), (jnp.arange(BATCH) + u) / BATCH)
            values = fitness.off(x, t, Population(x[order[picks]], jnp.full(BATCH, 1 / BATCH)))
        else:
            values = fitness.on(Population(x, weights), t)
        bad = ~(values < jnp.inf) & (weights > 0)
        at = jnp.where(bad.any() & jnp.isnan(cloud.undefined_at).all(), x[jnp.argmax(bad)], cloud.undefined_at)
        return cloud._replace(undefined_at=at), jnp.where(values < jnp.inf, values, -jnp.inf)

    def _selected(self, cloud: Cloud, logs: Array, key: Array) -> tuple[Cloud, Array]:
        """Weight by exp(logs). Returns each particle's parent too."""
        weights, growth = normalise(cloud.log_weights + logs)
        cloud = cloud._replace(growth=cloud.growth + growth)
        if not self.selects:
            return cloud._replace(log_weights=jnp.log(weights)), jnp.arange(len(logs))
        parents = overwrite(weights, key)
        return cloud._replace(x=cloud.x[:, parents]), parents

    def _diffused(self, x: Array, row: Steps, left: Array, h: Array, key: Array) -> Array:
        """For a time h, from `left` before the row."""
        mutation = self.mutation
        if mutation.diffuses:
            simulator = PathSimulator(self.fk)
            return ParticlePropagator(simulator, row._replace(t=row.t - left + h, dt=h)).move(x, key, 4).x
        return x if mutation.noise is None else x + (mutation.noise * jnp.sqrt(h))[:, None] * noise.normal(key, x.shape)

    def _jumped(self, x: Array, key: Array) -> Array:
        return jax.vmap(self.mutation.kernel.draw, (1, 0), 1)(x, noise.each(key, x.shape[1]))

    def _mutated(self, x: Array, row: Steps, left: Array, h: Array, key: Array) -> Array:
        if self.mutation.kernel is None:
            return self._diffused(x, row, left, h, key)

        def wait(key: Array) -> Array:
            # In float64, since a step may be a millionth of the mean wait.
            return jax.random.exponential(key, x.shape[1:]) / self.mutation.rate

        def jump(state: tuple[Array, ...]) -> tuple[Array, ...]:
            x, clock, (key, first, second) = *state[:2], noise.split(state[2], 3)
            return jnp.where(clock < h, self._jumped(x, first), x), clock + wait(second), key

        keys = noise.split(key, 4)
        start: tuple[Array, ...] = self._diffused(x, row, left, h / 2, keys[0]), wait(keys[1]), keys[2]
        x = lax.while_loop(lambda state: (state[1] < h).any(), jump, start)[0]
        return self._diffused(x, row, left - h / 2, h / 2, keys[3])

    def _generation(self, cloud: Cloud, row: Steps) -> Cloud:
        key, first, second = noise.split(cloud.key, 3)
        cloud, _ = self._selected(*self._rates(cloud, row.t - 1, jnp.exp(cloud.log_weights)), first)
        return cloud._replace(x=self._jumped(cloud.x, second), key=key)

    def _steps(self, cloud: Cloud, row: Steps) -> Cloud:
        """Each step mutates, then selects by the trapezoidal rule along each particle's path."""

        def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
            cloud, before, left, count = state
            pieces = jnp.maximum(jnp.ceil(left / cloud.step - 1e-9), 1)
            h, (key, first, second) = left / pieces, noise.split(cloud.key, 3)
            cloud = cloud._replace(x=self._mutated(cloud.x, row, left, h, first), key=key)
            cloud, after = self._rates(cloud, row.inside(left - h), normalise(cloud.log_weights + h * before)[0])
            rate = (before + after) / 2
            cloud = self._paced(cloud, h, rate, after - before, before > -jnp.inf)
            cloud, parents = self._selected(cloud, h * rate, second)
            return cloud, after[parents], jnp.where(pieces == 1, 0, left - h), count + 1

        start = *self._rates(cloud, row.inside(row.dt), jnp.exp(cloud.log_weights)), row.dt, 0
        return self._until_done(step, start)

    def _paced(self, cloud: Cloud, h: Array, rate: Array, change: Array, lived: Array) -> Cloud:
        """With the length of the next step."""
        alive, weights = rate > -jnp.inf, jnp.exp(cloud.log_weights) if not self.selects else 1 / len(rate)

        def mean(values: Array) -> Array:
            return jnp.where(alive, weights * values, 0).sum()

        spread = jnp.sqrt(mean(jnp.minimum((h * (rate - mean(rate) / mean(jnp.ones(())))) ** 2, 1)))
        rough, killed = mean(jnp.minimum((h * change) ** 2, 1)), jnp.where(lived & ~alive, weights, 0).sum()
        factors = jnp.array([SPREAD / spread, jnp.cbrt(self.roughness**2 / rough), KILLED * self.roughness / killed])
        step = jnp.minimum(jnp.minimum(h * jnp.maximum(factors.min(), 0.3), 4 * cloud.step), self.longest)
        # Steps move a lethal wall out by about 0.6 of their length, which goes as the root of the share that they kill.
        diffuses = self.mutation.diffuses or self.mutation.noise is not None
        return cloud._replace(step=step, error_floor=cloud.error_floor + 2 * killed**1.5 * diffuses)

    def _events(self, cloud: Cloud, row: Steps) -> Cloud:
        """Thin a Poisson clock that is faster than any pair's rate can become before its next tick.

        Between ticks the mean fitness is taken as constant, and Poisson's estimator corrects for that without bias.
        """
        count, mutation = cloud.x.shape[1], self.mutation
        equal, still = jnp.full(count, 1 / count), mutation.noise is None and not mutation.diffuses

        def tick(state: tuple[Any, ...]) -> tuple[Any, ...]:
            cloud, before, left, ticks = state
            key, *keys = noise.split(cloud.key, 4)
            u, spread = jax.random.uniform(keys[0], (4,)), jnp.ptp(before)
            bound = spread if still and not self.fitness.timed else 2 * spread + 1 / cloud.step
            total = count * (bound + mutation.rate)
            wait = -jnp.log1p(-u[0]) / total
            rings, h = wait < left, jnp.fmin(wait, left)
            t = row.inside(left - h)
            cloud, now = self._rates(
                cloud._replace(x=self._diffused(cloud.x, row, left, h, keys[1]), key=key), t, equal
            )
            correction = jnp.log1p(jnp.where(rings, (now.mean() - before.mean()) / total, 0))
            (i, j), level = (u[1:3] * count).astype(int), u[3] * (bound + mutation.rate)
            new = jnp.where(rings & (level < jnp.minimum(now[i] - now[j], bound)), cloud.x[:, i], cloud.x[:, j])
            if mutation.kernel is not None:
                new = jnp.where(rings & (level >= bound), mutation.kernel.draw(new, keys[2]), new)
            # A clock whose ticks are so close that the fitness changes little between them.
            shift = abs(now - before).max() / jnp.sqrt(h * total + 1e-300)
            step = jnp.minimum(jnp.minimum(cloud.step * (1 + 1 / count + 0.05), 1 / (4 * shift)), self.longest)
            growth = cloud.growth + h * before.mean() + correction
            cloud, after = self._rates(cloud._replace(x=cloud.x.at[:, j].set(new), growth=growth, step=step), t, equal)
            return cloud, after, jnp.where(rings, left - h, 0), ticks + 1

        return self._until_done(tick, (*self._rates(cloud, row.inside(row.dt), equal), row.dt, 0))

    def _until_done(self, step: Any, start: tuple[Any, ...]) -> Cloud:
        def going(state: tuple[Any, ...]) -> Array:
            cloud, _, left, count = state
            return (left > 0) & (count < MOST_STEPS) & jnp.isfinite(cloud.growth) & jnp.isnan(cloud.undefined_at).all()

        cloud, _, left, _ = lax.while_loop(going, step, start)
        return cloud._replace(growth=jnp.where((left > 0) & (cloud.growth > -jnp.inf), jnp.nan, cloud.growth))
