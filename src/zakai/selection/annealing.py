"""Populations that anneal in the unit box: each generation is weighted by exp(Δβ σ), with Δβ set by its own spread.

`CovarianceAdaptation` mutates by drawing afresh from a Gaussian fitted to the weighted population, with the learning
rates of Hansen's CMA-ES (arXiv:1604.00772). That averages over ripples, and finds the trend beneath them. `Tempering`
keeps its members, and mutates them by Metropolis steps at the β reached. That keeps many peaks alive where there is no
trend.

Each asks for points and is told their fitness, so the same code serves a compiled loop and a plain Python function.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics import noise
from zakai.numerics.resampling import normalise
from zakai.numerics.trees import Numbers, static
from zakai.selection.moran import overwrite

KEPT = 0.2
"""The effective share of a Gaussian generation that selection leaves."""

SPEED = 0.15
"""Δβ × the sd of the fitness, in one generation of tempering."""


def fold(z: Array) -> Array:
    """Reflect into the unit box."""
    return 1 - abs(z % 2 - 1)


def _shortfalls(values: Array) -> tuple[Array, Array]:
    """How far each falls below the best, and the mean of that over the better ones, which no outlier can move far."""
    below = jnp.where(values > -jnp.inf, values.max() - values, jnp.inf)
    finite = below < jnp.inf
    return below, jnp.nan_to_num(below.mean(where=below <= below.mean(where=finite)))


class GaussianState(NamedTuple):
    """The law N(mean, step² root rootᵀ) from which the next generation is drawn."""

    key: Array
    mean: Array  # (dim,)
    root: Array  # (dim, dim), lower triangular
    step: Array
    paths: Array  # (2, dim): the evolution paths, which sum recent moves of the mean, whitened and plain
    z: Array  # (dim, n) the standard normal draws that were asked for
    level: Array  # the best mean fitness so far
    idle: Array  # generations since then
    done: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class CovarianceAdaptation:
    """CMA-ES with Boltzmann's weights in place of weights by rank, from the law N(mean, root rootᵀ)."""

    size: int = static()
    mean: Numbers  # (dim,)
    root: Numbers  # (dim, dim)
    narrowest: Numbers  # the sd at which it stops

    def start(self, key: Array) -> GaussianState:
        dim, one = len(self.mean), jnp.ones(())
        return GaussianState(
            key=key,
            mean=jnp.asarray(self.mean),
            root=jnp.asarray(self.root),
            step=one,
            paths=jnp.zeros((2, dim)),
            z=jnp.zeros((dim, self.size)),
            level=-jnp.inf * one,
            idle=0 * one,
            done=jnp.array(False),
        )

    def ask(self, state: GaussianState) -> tuple[GaussianState, Array]:
        """Also the points (dim, n) whose fitness it needs."""
        key, fresh = noise.split(state.key, 2)
        z = noise.normal(fresh, state.z.shape)
        return state._replace(key=key, z=z), fold(state.mean[:, None] + (state.step * state.root) @ z)

    def tell(self, state: GaussianState, points: Array, values: Array) -> GaussianState:
        """The next law, from the points' fitness (n,). The symbols are Hansen's."""
        d, z, root = len(state.mean), state.z, state.root
        below, scale = _shortfalls(values)
        # Reflection alone would blur a peak near a boundary with its image, so draws from beyond it count for less.
        reflected = state.mean[:, None] + state.step * root @ z - points
        beyond = (reflected**2).sum(0) / (state.step**2 * (root**2).mean() * d)
        weights = _boltzmann(below / jnp.where(scale > 0, scale, 1) + beyond / 8, KEPT * self.size)

        mu_eff = 1 / (weights @ weights)
        c_sigma = (mu_eff + 2) / (d + mu_eff + 5)
        c_c = (4 + mu_eff / d) / (d + 4 + 2 * mu_eff / d)
        c_1 = 2 / ((d + 1.3) ** 2 + mu_eff)
        c_mu = jnp.minimum(1 - c_1, 2 * (mu_eff - 1.75 + 1 / mu_eff) / ((d + 2) ** 2 + mu_eff))

        shift = z @ weights
        p_sigma = (1 - c_sigma) * state.paths[0] + jnp.sqrt(c_sigma * (2 - c_sigma) * mu_eff) * shift
        length = jnp.linalg.norm(p_sigma) / np.sqrt(d - 0.5)
        h_sigma = length < 1.4 + 2 / (d + 1)
        p_c = (1 - c_c) * state.paths[1] + h_sigma * jnp.sqrt(c_c * (2 - c_c) * mu_eff) * root @ shift
        cov = root @ ((1 - c_1 - c_mu) * np.eye(d) + c_mu * (z * weights) @ z.T) @ root.T
        cov += c_1 * jnp.outer(p_c, p_c) + 1e-14 * jnp.diag(jnp.diag(cov))
        d_sigma = 1 + c_sigma + 2 * jnp.maximum(jnp.sqrt(abs(mu_eff - 1) / (d + 1)) - 1, 0)
        widest = jnp.sqrt(jnp.diag(cov).max())
        step = jnp.minimum(state.step * jnp.exp(jnp.minimum(c_sigma / d_sigma * (length - 1), 1)), 0.5 / widest)

        level = weights @ jnp.where(weights > 0, values, 0)
        idle = jnp.where(level > state.level, 0, state.idle + 1)
        flat = (scale <= 1e-15 * abs(level)) & (level > -jnp.inf)
        done = ~(step * widest > self.narrowest) | flat | (idle > 20 + d + 60 * d / self.size)
        return state._replace(
            mean=state.mean + state.step * root @ shift,
            paths=jnp.stack([p_sigma, p_c]),
            root=jnp.linalg.cholesky(cov),
            step=step,
            level=jnp.fmax(level, state.level),
            idle=idle,
            done=done,
        )


def _boltzmann(below: Array, size: float) -> Array:
    """Weights exp(-β below), for the β that leaves this effective number."""
    single = below.astype(jnp.float32)

    def halve(k: Array, log_beta: Array) -> Array:
        weights = jnp.exp(-jnp.exp(log_beta).astype(jnp.float32) * single)
        return log_beta + jnp.where(weights.sum() ** 2 > size * (weights @ weights), 16.0, -16.0) * 0.5**k

    return normalise(-jnp.exp(lax.fori_loop(1, 10, halve, jnp.float64(12))) * below)[0]


class TemperingState(NamedTuple):
    key: Array
    x: Array  # (dim, n)
    values: Array  # (n,) their fitness
    beta: Array
    count: Numbers  # generations so far
    done: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Tempering:
    """A population whose law follows exp(βσ) as β rises, by selection and Metropolis steps."""

    size: int = static()
    dim: int = static()
    generations: Numbers
    slowness: Numbers = 1  # divides the speed
    schedule: Numbers = None  # β in each generation, in place of its own choice

    def start(self, key: Array) -> TemperingState:
        nothing = jnp.zeros((self.dim, self.size)), jnp.full(self.size, -jnp.inf)
        return TemperingState(key, *nothing, jnp.zeros(()), jnp.zeros((), int), jnp.array(False))

    def ask(self, state: TemperingState) -> tuple[TemperingState, Array]:
        """Symmetric moves, along all axes or one: by the difference of two members, or by a step of any length."""
        key, first, second = noise.split(state.key, 3)
        x = state.x
        u = noise.uniform(first, (7, self.size)).astype(float)
        a, b = (u[:2] * self.size).astype(int)
        axis = jnp.arange(self.dim)[:, None] == (u[2] * self.dim).astype(int)
        single = u[3] < 0.5
        z = noise.normal(second, x.shape)
        apart = (x[:, a] - x[:, b]) * jnp.where(u[5] < 0.5, 1, 1.5 * u[6] / np.sqrt(self.dim))
        gaussian = z * jnp.where(u[5] < 0.4 * single, 0.5, jnp.exp(-1 - 7 * u[6]))
        step = jnp.where(u[4] < jnp.where(single, 0.3, 0.7), apart, gaussian) * (axis | ~single)
        # With no living member yet, a long step folds to anywhere alike.
        return state._replace(key=key), fold(x + jnp.where(state.values.max() > -jnp.inf, step, 2 * z))

    def tell(self, state: TemperingState, points: Array, values: Array) -> TemperingState:
        """Accept or reject each move, raise β, and select."""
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
        weights, _ = normalise(jnp.where(below < jnp.inf, (state.beta - beta) * below, -jnp.inf))
        ancestors = overwrite(weights, second)
        count = state.count + 1
        return TemperingState(key, x[:, ancestors], values[ancestors], beta, count, count >= self.generations)
