"""How a `JumpProcess` crosses a gap: the kinds of kernel K, and the action of L = rate (K - I) on states and masses.

Its clock has a constant rate, and a kernel may leave x where it is. For one path that is thinning (Lewis and Shedler,
1979). For a law it is uniformisation (Jensen, 1953): exp(tL) is Poisson's mixture of the powers of K.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.laws.moments import mean_and_cov
from zakai.laws.states import draw_state, log_density
from zakai.model.terms import MarkovKernel
from zakai.numerics import noise
from zakai.numerics.matrices import dense
from zakai.numerics.trees import Numbers, static

TICKS_A_PIECE = 20
"""The most mean ticks in one Poisson sum. Its first term, exp(-mean), must lie above `NEGLIGIBLE`."""

NEGLIGIBLE = 1e-16
"""The Poisson probability at which a sum ends."""

MOST_PIECES = 10_000

Operator = Callable[[Array], Array]
"""A linear map of the masses (n,) on some nodes."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AdditiveJump(MarkovKernel):
    """Add a draw from the law."""

    law: Law

    def draw(self, x: Array, key: Array) -> Array:
        return x + draw_state(self.law, key, len(x))

    def change_moments(self, x: Array) -> tuple[Array, Array]:
        return _moments_about(self.law, jnp.zeros_like(x))

    def log_density(self, x: Array, y: Array) -> Array:
        """Of landing at each of y (n, states)."""
        return log_density(self.law, y - x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class JumpKernel(MarkovKernel):
    """Draw the new state from a law that depends on x."""

    law_from: Callable[[Array], Law] = static()
    stamp: bytes = static(default=b"")  # changes with any variable that the function reads, and so recompiles

    def draw(self, x: Array, key: Array) -> Array:
        return draw_state(self.law_from(x), key, len(x))

    def change_moments(self, x: Array) -> tuple[Array, Array]:
        return _moments_about(self.law_from(x), x)

    def coefficients(self, x: Array) -> list[Array]:
        return jax.tree.leaves(self.law_from(x))

    def log_density(self, x: Array, y: Array) -> Array:
        """Of landing at each of y (n, states)."""
        return log_density(self.law_from(x), y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TransitionMatrix(MarkovKernel):
    """Go from one of finitely many nodes to another."""

    chances: Numbers  # (n, n), from the row's node to the column's
    nodes: Numbers  # (n, states)

    def draw(self, x: Array, key: Array) -> Array:
        return jax.random.choice(key, self.nodes, p=self.chances[nearest(self.nodes, x)])

    def change_moments(self, x: Array) -> tuple[Array, Array]:
        chances, changes = jnp.asarray(self.chances)[nearest(self.nodes, x)], self.nodes - x
        return chances @ changes, (chances * changes.T) @ changes

    def push(self, masses: Array) -> Array:
        """The masses on the nodes after one jump."""
        return masses @ self.chances


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SiteFlip(MarkovKernel):
    """In a sequence of the letters 0, 1, ..., change one site to another letter. All are alike."""

    length: int = static()
    letters: int = static()

    def draw(self, x: Array, key: Array) -> Array:
        shift, site = divmod(jax.random.randint(key, (), 0, self.length * (self.letters - 1)), self.length)
        return (x + (jnp.arange(self.length) == site) * (1 + shift)) % self.letters

    def change_moments(self, x: Array) -> tuple[Array, Array]:
        changes = jnp.arange(self.letters) - x[:, None]
        outcomes = self.length * (self.letters - 1)
        return changes.sum(1) / outcomes, jnp.diag((changes**2).sum(1)) / outcomes

    @property
    def nodes(self) -> np.ndarray:
        """Every sequence in lexical order, (letters ** length, length)."""
        return np.indices((self.letters,) * self.length, float).reshape(self.length, -1).T

    def push(self, masses: Array) -> Array:
        """The masses on the nodes after one jump."""
        views = (masses.reshape(self.letters**site, self.letters, -1) for site in range(self.length))
        others = sum(jnp.roll(view, shift, 1).ravel() for view in views for shift in range(1, self.letters))
        return jnp.asarray(others) / (self.length * (self.letters - 1))


def nearest(nodes: Numbers, x: Array) -> Array:
    """The index of x among the nodes (n, states)."""
    return jnp.argmin(abs(nodes - x).sum(1))


def _moments_about(law: Law, origin: Array) -> tuple[Array, Array]:
    mean, cov = mean_and_cov([law] * (len(origin) // law.size))
    return mean - origin, dense(cov) + jnp.outer(mean - origin, mean - origin)


def jump_once(kernel: MarkovKernel, x: Array, key: Array) -> Array:
    """Each of the particles x (states, n) after one jump."""
    return jax.vmap(kernel.draw, (1, 0), 1)(x, noise.each(key, x.shape[1]))


def simulate_jumps(rate: Array, kernel: MarkovKernel, x: Array, time: Array, key: Array) -> Array:
    """The particles x (states, n) after so long, each on a clock of its own. It is exact."""

    def wait(key: Array) -> Array:
        # In float64, since the time may be a millionth of the mean wait.
        return jax.random.exponential(key, x.shape[1:]) / rate

    def tick(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, clock, key = state
        key, jump_key, wait_key = noise.split(key, 3)
        return jnp.where(clock < time, jump_once(kernel, x, jump_key), x), clock + wait(wait_key), key

    key, wait_key = noise.split(key, 2)
    return lax.while_loop(lambda state: (state[1] < time).any(), tick, (x, wait(wait_key), key))[0]


def uniformised(generator: Operator, rate: Numbers, time: Array, masses: Array) -> Array:
    """exp(time L*) masses, as Poisson's mixture of the powers of I + L* / rate. For jumps, every term is positive.

    `generator` is L*, and `rate` bounds half the size of its eigenvalues. It is NaN beyond `MOST_PIECES`.
    """
    pieces = jnp.minimum(jnp.ceil(rate * time / TICKS_A_PIECE), MOST_PIECES).astype(int)
    mean = rate * time / pieces

    def add_term(state: tuple[Numbers, ...]) -> tuple[Numbers, ...]:
        k, chance, power, total = state
        chance = chance * mean / k
        power = power + generator(power) / rate
        return k + 1, chance, power, total + chance * power

    def piece(_: Array, masses: Array) -> Array:
        start = 1.0, jnp.exp(-mean), masses, jnp.exp(-mean) * masses
        return lax.while_loop(lambda state: state[1] > NEGLIGIBLE, add_term, start)[3]

    return jnp.where(mean > TICKS_A_PIECE + 1, jnp.nan, lax.fori_loop(0, pieces, piece, masses))
