"""The terms of a hidden process's generator: the kinds of dynamics that a model can have.

A new kind of dynamics is a new `Term`. Every solver refuses it until that solver lists it in `Solver.terms`, and
`structure` claims nothing of a model that has it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws import Law
from zakai.laws.moments import mean_and_cov
from zakai.numerics.xla import small_matmul

Values = Mapping[str, Any]
"""Parameters and inputs, by name."""


Field = Callable[[Array, Array, Values], Array]


Blocks = Callable[[Array, Array, Values], tuple[Law, ...]]


class Term(ABC):
    """One part of the generator. Its methods take a state x (states,), a time t, and parameters and inputs by name."""

    title: ClassVar[str]  # for messages, such as "a diffusion"
    discrete_time: ClassVar[bool] = False  # it moves the state once a row, however long the gap

    @abstractmethod
    def coefficients(self, x: Array, t: Array, values: Values) -> list[Array]:
        """Every number that the term works out at x, to be searched for jumps, narrow features and NaNs."""

    @abstractmethod
    def local_moments(self, x: Array, t: Array, values: Values) -> tuple[Array, Array]:
        """The mean (states,) and the covariance (states, states) of the change in x, per unit of time.

        In discrete time they are those of the next state, and the covariance may be given as its diagonal.
        """


@dataclass(frozen=True)
class Diffusion(Term):
    """Itô's dx = drift dt + diffusion dW."""

    title = "a diffusion"

    drift: Field  # (states,)
    diffusion: Field  # (states, noises)

    def coefficients(self, x: Array, t: Array, values: Values) -> list[Array]:
        return [self.drift(x, t, values), compact(self.diffusion)(x, t, values)]

    def local_moments(self, x: Array, t: Array, values: Values) -> tuple[Array, Array]:
        C = self.diffusion(x, t, values)
        return self.drift(x, t, values), small_matmul(C, C.T)


@dataclass(frozen=True)
class MarkovChain(Term):
    """The next state is drawn from laws that depend on the present one."""

    title = "a Markov chain"
    discrete_time = True

    next: Blocks  # independent laws that cover the states in order

    def coefficients(self, x: Array, t: Array, values: Values) -> list[Array]:
        return jax.tree.leaves(self.next(x, t, values))

    def local_moments(self, x: Array, t: Array, values: Values) -> tuple[Array, Array]:
        return mean_and_cov(self.next(x, t, values))


class MarkovKernel(ABC):
    """Where a jump from a state x (states,) lands. Its kinds are in `transitions.jumps`, and are trees of arrays."""

    @abstractmethod
    def draw(self, x: Array, key: Array) -> Array:
        """The state after one jump."""

    @abstractmethod
    def change_moments(self, x: Array) -> tuple[Array, Array]:
        """E[Δ] (states,) and E[ΔΔᵀ] (states, states), for the change Δ in one jump."""

    def coefficients(self, x: Array) -> list[Array]:
        """As `Term.coefficients`."""
        return jax.tree.leaves(self)


@dataclass(frozen=True)
class JumpProcess(Term):
    """At the ticks of a Poisson clock, x is drawn afresh from a kernel K: Lf(x) = rate ∫ (f(y) - f(x)) K(x, dy).

    The clock is free of x. For a rate that is not, `rate` is its bound, and K stays at x with the chance that is left.
    """

    title = "jumps"

    rate: Callable[[Values], Array]
    kernel: Callable[[Values], MarkovKernel]

    def coefficients(self, x: Array, t: Array, values: Values) -> list[Array]:
        return [self.rate(values), *self.kernel(values).coefficients(x)]

    def local_moments(self, x: Array, t: Array, values: Values) -> tuple[Array, Array]:
        first, second = self.kernel(values).change_moments(x)
        return self.rate(values) * first, self.rate(values) * second


@dataclass(frozen=True, eq=False)
class DiffusionMatrix:
    """The matrix (states, noises). `compact` gives only the diagonal, (states,), if the model wrote no more."""

    compact: Field

    def __call__(self, x: Array, t: Array, values: Values) -> Array:
        value = self.compact(x, t, values)
        if value.ndim == 2 or len(value) == 1:
            return jnp.reshape(value, (len(value), -1))
        # A constant shows its zeros to `degrees`, but a large one would take memory even where it is only traced.
        return jnp.where((np if len(value) <= 256 else jnp).eye(len(value), dtype=bool), value, 0.0)


def compact(diffusion: Field) -> Field:
    """A system's diffusion as a matrix or, where that is known to be diagonal, as its diagonal."""
    return diffusion.compact if isinstance(diffusion, DiffusionMatrix) else diffusion
