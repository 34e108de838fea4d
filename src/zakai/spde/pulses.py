"""Times at which steps must end, so that none passes over a pulse or a switch in a term of the equation."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.knots import resolve_time
from zakai.model.cache import CacheLink
from zakai.model.table import Rows
from zakai.numerics.jaxprs import landmarks
from zakai.spde.problem import Problem
from zakai.spde.space import Grid, Space
from zakai.spde.terms import Term


def stops(problem: Problem) -> np.ndarray:
    """The times that were asked for, and those between them that make the terms smooth in t."""
    times, terms = problem.times, tuple(term for term in problem.terms if term.timed)
    if not terms:
        return times
    first, none = np.arange(len(times)) == 0, np.zeros((len(times), 0))
    rows = Rows(times, np.diff(times, prepend=times[0]), first, first, np.ones(len(times), bool), none, none, none)
    system: Any = _signals(terms, problem.space)
    return resolve_time(system, {}, rows, np.zeros((1, 1)), 1e-3).t


@dataclass(frozen=True)
class _Signals:
    """A system whose drift is all that the terms compute from t alone."""

    terms: tuple[Term, ...]
    space: Space
    cache: CacheLink = field(default_factory=CacheLink)

    def drift(self, x: Array, t: Array, values: None) -> Array:
        space, species = self.space, self.terms[0].species
        u = jnp.zeros((len(species), *map(len, space.coordinates(space.fine))))
        traced = jax.make_jaxpr(lambda t, u: [term(u, t, Grid(space)) for term in self.terms])(t, u)

        def terms(t: Array, x: Array) -> Any:
            # Arrays over the grid count as state. Otherwise a travelling wave would make a stop for each point.
            constants = [c + x.astype(c.dtype) if c.size >= min(u.shape[1:]) else c for c in traced.consts]
            return jax.core.eval_jaxpr(traced.jaxpr, constants, t, u + x)

        return landmarks(terms)(t, x[0])

    def diffusion(self, x: Array, t: Array, values: None) -> Array:
        return t

    def values(self, *_: Any) -> None:
        return None


_signals = lru_cache(32)(_Signals)
"""Equal terms share their compiled programs."""
