"""Populations that anneal in the unit box: each generation is weighted by exp(Δβ σ), with Δβ set by its own spread.

`Blending` mutates by drawing afresh from a Gaussian fitted to the weighted population, with the learning rates of
Hansen's CMA-ES (arXiv:1604.00772). That averages over ripples, and finds the trend beneath them. `Tempering` keeps its
members, and mutates them by Metropolis steps at the β reached. That keeps many peaks alive where there is no trend.

Each asks for points and is told their fitness, so the same code serves a compiled loop and a plain Python function.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics import noise
from zakai.numerics.resampling import normalise
from zakai.numerics.trees import static
from zakai.selection.moran import overwrite

KEPT = 0.2
"""The effective share of a blending population that selection leaves."""

SPEED = 0.15
"""Δβ × the sd of the fitness, in one generation of tempering."""


def fold(z: Any) -> Any:
    """Reflect into the unit box."""
    return 1 - abs(z % 2 - 1)


def _shortfalls(values: Array) -> tuple[Array, Array]:
    """How far each falls below the best, and the mean of that over the better ones, which no outlier can move far."""
    below = jnp.where(values > -jnp.inf, values.max() - values, jnp.inf)
    finite = below < jnp.inf
    return below, jnp.nan_to_num(below.mean(where=below <= below.mean(where=finite)))


class Gaussian(NamedTuple):
    key: Any
    mean: Any
    root: Any  # Cholesky's, of the covariance over step²
    step: Any
    paths: Any  # (2, dim): recent moves of the mean, whitened and plain
    z: Any  # (dim, n) the draws that were asked for
    level: Any  # the best mean fitness so far
    idle: Any  # generations since then
    done: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Blending:
    size: int = static()
    mean: Any
    root: Any
    narrowest: Any  # the sd at which it stops

    def start(self, key: Array) -> Gaussian:
        dim, one = len(self.mean), jnp.ones(())
        rest = jnp.zeros((2, dim)), jnp.zeros((dim, self.size)), -jnp.inf * one, 0 * one, jnp.array(False)
        return Gaussian(key, jnp.asarray(self.mean), jnp.asarray(self.root), one, *rest)

    def ask(self, state: Gaussian) -> tuple[Gaussian, Array]:
        key, fresh = noise.split(state.key, 2)
        z = noise.normal(fresh, state.z.shape)
        return state._replace(key=key, z=z), fold(state.mean[:, None] + (state.step * state.root) @ z)

    def tell(self, state: Gaussian, points: Array, values: Array) -> Gaussian:
        (below, scale), d, z, root = _shortfalls(values), len(state.mean), state.z, state.root
        # Reflection alone would blur a peak near a wall with its image, so draws from beyond the wall count for less.
        reflected = state.mean[:, None] + state.step * root @ z - points
        beyond = (reflected**2).sum(0) / (state.step**2 * (root**2).mean() * d)
        weights = _boltzmann(below / jnp.where(scale > 0, scale, 1) + beyond / 8, KEPT * self.size)
        mu = 1 / (weights @ weights)
        fast, slow = (mu + 2) / (d + mu + 5), (4 + mu / d) / (d + 4 + 2 * mu / d)
        single = 2 / ((d + 1.3) ** 2 + mu)
        many = jnp.minimum(1 - single, 2 * (mu - 1.75 + 1 / mu) / ((d + 2) ** 2 + mu))
        shift = z @ weights
        white = (1 - fast) * state.paths[0] + jnp.sqrt(fast * (2 - fast) * mu) * shift
        length = jnp.linalg.norm(white) / np.sqrt(d - 0.5)
        steady = length < 1.4 + 2 / (d + 1)
        plain = (1 - slow) * state.paths[1] + steady * jnp.sqrt(slow * (2 - slow) * mu) * root @ shift
        cov = root @ ((1 - single - many) * np.eye(d) + many * (z * weights) @ z.T) @ root.T
        cov += single * jnp.outer(plain, plain) + 1e-14 * jnp.diag(jnp.diag(cov))
        damping = 1 + fast + 2 * jnp.maximum(jnp.sqrt(abs(mu - 1) / (d + 1)) - 1, 0)
        widest = jnp.sqrt(jnp.diag(cov).max())
        step = jnp.minimum(state.step * jnp.exp(jnp.minimum(fast / damping * (length - 1), 1)), 0.5 / widest)

        level = weights @ jnp.where(weights > 0, values, 0)
        idle = jnp.where(level > state.level, 0, state.idle + 1)
        flat = (scale <= 1e-15 * abs(level)) & (level > -jnp.inf)
        done = ~(step * widest > self.narrowest) | flat | (idle > 20 + d + 60 * d / self.size)
        mean, paths = state.mean + state.step * root @ shift, jnp.stack([white, plain])
        return Gaussian(
            state.key, mean, jnp.linalg.cholesky(cov), step, paths, z, jnp.fmax(level, state.level), idle, done
        )


def _boltzmann(below: Array, size: float) -> Array:
    """Weights exp(-β below), for the β that leaves this effective number."""
    single = below.astype(jnp.float32)

    def halve(k: Array, log_beta: Array) -> Array:
        weights = jnp.exp(-jnp.exp(log_beta).astype(jnp.float32) * single)
        return log_beta + jnp.where(weights.sum() ** 2 > size * (weights @ weights), 16.0, -16.0) * 0.5**k

    return normalise(-jnp.exp(lax.fori_loop(1, 10, halve, jnp.float64(12))) * below)[0]


class Members(NamedTuple):
    key: Any
    x: Any  # (dim, n)
    values: Any
    beta: Any
    count: Any  # generations so far
    done: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Tempering:
    size: int = static()
    dim: int = static()
    generations: Any
    slowness: Any = 1  # divides the speed
    schedule: Any = None  # β in each generation, in place of its own choice

    def start(self, key: Array) -> Members:
        nothing = jnp.zeros((self.dim, self.size)), jnp.full(self.size, -jnp.inf)
        return Members(key, *nothing, jnp.zeros(()), jnp.zeros((), int), jnp.array(False))

    def ask(self, state: Members) -> tuple[Members, Array]:
        """Symmetric moves, along all axes or one: by the difference of two members, or by a step of any length."""
        key, first, second = noise.split(state.key, 3)
        x, u = state.x, noise.uniform(first, (7, self.size)).astype(float)
        a, b = (u[:2] * self.size).astype(int)
        axis, single = jnp.arange(self.dim)[:, None] == (u[2] * self.dim).astype(int), u[3] < 0.5
        z = noise.normal(second, x.shape)
        apart = (x[:, a] - x[:, b]) * jnp.where(u[5] < 0.5, 1, 1.5 * u[6] / np.sqrt(self.dim))
        blind = z * jnp.where(u[5] < 0.4 * single, 0.5, jnp.exp(-1 - 7 * u[6]))
        step = jnp.where(u[4] < jnp.where(single, 0.3, 0.7), apart, blind) * (axis | ~single)
        # With no living member yet, a long step folds to anywhere alike.
        return state._replace(key=key), fold(x + jnp.where(state.values.max() > -jnp.inf, step, 2 * z))

    def tell(self, state: Members, points: Array, values: Array) -> Members:
        key, first, second = noise.split(state.key, 3)
        luck = noise.exponential(first, values.shape)
        taken = (values >= state.values) | (state.beta * (state.values - values) < luck)
        x, values = jnp.where(taken, points, state.x), jnp.where(taken, values, state.values)
        below, scale = _shortfalls(values)
        spread = jnp.minimum(below, 8 * scale).std()
        if self.schedule is None:
            varies = spread > 1e-15 * abs(values.max()) + 1e-290
            beta = state.beta + jnp.where(varies, SPEED / self.slowness / spread, 0)
        else:
            beta = self.schedule[state.count]
        parents = overwrite(normalise(jnp.where(below < jnp.inf, (state.beta - beta) * below, -jnp.inf))[0], second)
        return Members(key, x[:, parents], values[parents], beta, state.count + 1, state.count + 1 >= self.generations)
