"""A model's equations in one form, without values for its parameters. Everything here can be traced."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws import Law
from zakai.laws.state_space import StateSpace
from zakai.model.cache import CacheLink
from zakai.model.terms import Blocks, Diffusion, Field, JumpProcess, MarkovChain, Term, Values


class Observation(NamedTuple):
    """The law of one column, or the joint law of several."""

    columns: tuple[str, ...]
    law: Callable[[Array, Array, Values], Law]


@dataclass(frozen=True, eq=False)
class System:
    """Itô: dx = drift dt + diffusion dW. Every function takes (x, t, values), with x of shape (states,).

    It holds no parameter values and hashes by identity, so programs compiled for it serve every value.
    """

    states: tuple[str, ...]
    inputs: tuple[str, ...]
    drift: Field  # (states,)
    diffusion: Field  # (states, noises)
    prior: Blocks  # laws that cover the states in order; each may read the states before its own
    next: Blocks | None  # a Markov chain, in place of drift and diffusion: independent blocks given x
    after_row: Field | None  # (states,)
    observations: tuple[Observation, ...]
    limits: Callable[[Values], tuple[Array, Array, Array]]  # min, max, period (inf if none), each (states,)
    jumps: JumpProcess | None = field(default=None, kw_only=True)  # beside drift and diffusion
    cache: CacheLink = field(default_factory=CacheLink, repr=False)
    document: dict[str, Any] = field(default_factory=dict, init=False, repr=False)  # its file's; `replace` drops it

    @property
    def dim(self) -> int:
        return len(self.states)

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The parts of the generator."""
        main = Diffusion(self.drift, self.diffusion) if self.next is None else MarkovChain(self.next)
        return (main,) if self.jumps is None else (main, self.jumps)

    @cached_property
    def between_jumps(self) -> "System":
        """Without the jumps. It is made once, so that its compiled programs are shared."""
        return self if self.jumps is None else replace(self, jumps=None)

    @property
    def discrete_time(self) -> bool:
        """Whether the state moves once a row, and has no value between rows."""
        return any(term.discrete_time for term in self.terms)

    def space(self, params: Values) -> StateSpace:
        """The states' bounds and periods at these parameter values."""
        return StateSpace(*(tuple(np.asarray(limit, float).tolist()) for limit in self.limits(params)))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(column for observation in self.observations for column in observation.columns)

    def values(self, params: Values, inputs: Any) -> Values:
        return {**params, **{name: inputs[i] for i, name in enumerate(self.inputs)}}

    def log_likelihood(self, x: Array, t: Array, values: Values, y: Array) -> Array:
        """log p(y | x), leaving out missing cells. NaN where a formula or a law is undefined at x."""
        total, start = jnp.zeros(()), 0
        for columns, law in self.observations:
            total += law(x, t, values).log_likelihood(y[start : start + len(columns)])
            start += len(columns)
        return total
