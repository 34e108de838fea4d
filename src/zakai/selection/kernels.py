"""Mutation as methods use it: a diffusion, jumps by a Markov kernel at a constant rate, or both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.errors import InputError
from zakai.laws import Law
from zakai.laws.state_space import StateSpace
from zakai.model.system import System
from zakai.numerics.trees import static
from zakai.selection.laws import draw, log_density

MOST_TYPES = 2**20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """Add a draw from the law."""

    law: Any

    def draw(self, x: Array, key: Array) -> Array:
        return x + draw(self.law, key, len(x))

    def log_density(self, x: Array, y: Array) -> Array:
        return log_density(self.law, y - x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Leap:
    """Draw from a law that depends on x."""

    function: Callable[[Array], Law] = static()
    stamp: bytes = static(default=b"")

    def draw(self, x: Array, key: Array) -> Array:
        return draw(self.function(x), key, len(x))

    def log_density(self, x: Array, y: Array) -> Array:
        return log_density(self.function(x), y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Go from one of the types to another with these chances."""

    chances: Any
    types: Any = None

    def draw(self, x: Array, key: Array) -> Array:
        return jax.random.choice(key, self.types, p=self.chances[index(self.types, x)])

    def __call__(self, masses: Array) -> Array:
        return masses @ self.chances


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flip:
    """Change one letter."""

    length: int = static()
    letters: int = static()

    def draw(self, x: Array, key: Array) -> Array:
        shift, site = divmod(jax.random.randint(key, (), 0, self.length * (self.letters - 1)), self.length)
        return (x + (jnp.arange(self.length) == site) * (1 + shift)) % self.letters

    def __call__(self, masses: Array) -> Array:
        views = (masses.reshape(self.letters**site, self.letters, -1) for site in range(self.length))
        others = sum(jnp.roll(view, shift, 1).ravel() for view in views for shift in range(1, self.letters))
        return jnp.asarray(others) / (self.length * (self.letters - 1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Mutation:
    """Every kind of mutation, in one form."""

    system: System = static()  # the diffusion, unless that is `noise`
    diffuses: bool = static(default=False)  # by the system
    generations: bool = static(default=False)  # the kernel acts once in each unit of time, after selection
    noise: Any = None  # (dim,): c in the generator (c²/2)Δ
    rate: Any = 0.0
    kernel: Any = None

    @property
    def space(self) -> StateSpace:
        return self.system.space({})

    @property
    def finite(self) -> bool:
        return isinstance(self.kernel, Matrix | Flip)

    def types(self) -> np.ndarray:
        """Every type of a finite set, (n, dim)."""
        if isinstance(self.kernel, Matrix):
            return self.kernel.types
        length, letters = self.kernel.length, self.kernel.letters
        if letters**length > MOST_TYPES:
            raise InputError(f"There are {letters}^{length} sequences, too many to list. Use method='moran'.")
        return np.indices((letters,) * length, float).reshape(length, -1).T


def index(types: Any, x: Array) -> Array:
    return jnp.argmin(abs(types - x).sum(1))
