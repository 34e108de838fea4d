"""The fitness σ(x, t, μ), from the ways in which a user can give it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from zakai.errors import ModelError, ZakaiError
from zakai.model.signatures import required
from zakai.numerics.jaxprs import CONSTANT, degree, switches
from zakai.numerics.trees import Numbers

BATCH = 256
"""Points at which a fitness that works on pairs is evaluated at once."""

UNTRACEABLE = jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError


class Population(NamedTuple):
    """The law of the types, as a fitness or a potential sees it.

    Attributes:
        points: Types, of shape (n, dim).
        weights: Their shares, of shape (n,), which sum to one.
    """

    points: Numbers
    weights: Numbers

    @property
    def mean(self) -> Array:
        """The mean type, of shape (dim,)."""
        return self.weights @ self.points

    @property
    def cov(self) -> Array:
        """The covariance of the types, of shape (dim, dim)."""
        centred = self.points - self.mean
        return (self.weights * centred.T) @ centred

    def expect(self, f: Callable[[Array], Any]) -> Array:
        """The mean of f(x), for a JAX function of one type (dim,). It has the shape of f(x)."""
        weighted = jnp.moveaxis(jax.vmap(f)(self.points), 0, -1) * self.weights
        return jnp.moveaxis(weighted, -1, 0).sum(0)


def fitness_moments(values: Numbers, weights: Numbers, xp: ModuleType = jnp) -> tuple[Numbers, Numbers]:
    """The mean and variance of the fitness, from its values (n,). A type with no mass counts for nothing."""
    base = values[xp.argmax(weights)]
    values = xp.where(weights == 0, 0, values - xp.where(xp.isfinite(base), base, 0))
    lethal = xp.isneginf(values).any()
    values = xp.where(xp.isfinite(values), values, 0)
    mean = weights @ values
    return xp.where(lethal, -np.inf, base + mean), xp.where(lethal, np.nan, weights @ (values - mean) ** 2)


@dataclass(frozen=True)
class Traced:
    """A function of arrays as it was when traced. Compiled code is shared only while all that it reads is the same."""

    source: Callable[..., Any]
    stamp: bytes
    program: ClosedJaxpr = field(compare=False)
    calls_back: bool  # into Python, which `jax.vmap` may refuse

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any) -> "Traced":
        """For a function that gives one number."""
        program = jax.make_jaxpr(lambda *args: number(function(*args)))(*args)
        text = str(program)
        return cls(hashable(function), _digest(text, program.consts), program, "callback" in text)

    def __call__(self, *args: Any) -> Array:
        return jaxpr_as_fun(self.program)(*jax.tree.leaves(args))[0]


def stamp(function: Callable[..., Any], *args: Any) -> bytes:
    """It changes with any variable that the function reads. The lambda gets past JAX's cache of traces."""
    program = jax.make_jaxpr(lambda *args: function(*args))(*args)
    return _digest(str(program), program.consts)


def _digest(text: str, consts: Sequence[Numbers]) -> bytes:
    constants = (jax.random.key_data(c) if jnp.issubdtype(c.dtype, jax.dtypes.prng_key) else c for c in consts)
    return hashlib.sha256(b"".join([text.encode(), *(np.asarray(c).tobytes() for c in constants)])).digest()


@dataclass(frozen=True)
class Fitness:
    """function(x[, t[, population]]) + ∫ interaction(x, y) μ(dy) + δ potential / δμ. Equal ones share compiled code."""

    dim: int
    function: Callable[..., Any] | None = None
    arity: int = 1
    interaction: Callable[..., Any] | None = None
    potential: Callable[..., Any] | None = None
    stamp: bytes = b""  # needed only if some part is not `Traced`

    @classmethod
    def of(cls, dim: int, function: Any, interaction: Any = None, potential: Any = None) -> "Fitness":
        """From the user's three functions, any two of which may be None. A `ModelError` says what is wrong."""
        for name, given in (("fitness", function), ("interaction", interaction), ("potential", potential)):
            needed = name == "fitness" and interaction is None and potential is None
            if not callable(given) and (given is not None or needed):
                raise ModelError(f"{name} must be a function, not {given!r:.60}.")
        count = arity("fitness", function, 3) if function else 1
        fitness = cls(dim, hashable(function), count, hashable(interaction), hashable(potential))
        some = Population(np.sin(np.arange(1.0, 1 + 2 * dim)).reshape(2, dim), np.array([0.4, 0.6]))
        args = (some.points[0], np.zeros(()), some)[:count]
        with blaming("fitness"):
            traced = Traced.of(function, *args) if function and count < 3 else None
            if traced:
                fitness = replace(fitness, function=traced)
            if not fitness.linear or traced and traced.calls_back:
                fitness = replace(fitness, stamp=stamp(fitness.on, some, np.zeros(())))
            if function:
                require_indices(lambda x: function(x, *args[1:]), some.points[0])
        return fitness

    def __call__(self, x: Array, t: Numbers = 0.0, population: Population | None = None) -> Array:
        """The function alone, at one type."""
        args = jnp.asarray(x, float), jnp.asarray(t, float), population
        return number(self.function(*args[: self.arity])) if self.function else jnp.zeros(())

    def on(self, population: Population, t: Numbers, pull: Numbers = None) -> Array:
        """(n,), at each of the population's own points. `pull` is the interaction's part, if that is known."""
        return self._at(population.points, t, population, pull, slice(None))

    def off(self, points: Array, t: Numbers, population: Population) -> Array:
        """(m,), at other points (m, dim). They go in batches, so that the work is in proportion to m × n."""

        def batch(x: Array) -> Array:
            joined = Population(jnp.concatenate([population.points, x]), jnp.pad(population.weights, (0, len(x))))
            return self._at(x, t, joined if self.potential else population, None, slice(-len(x), None))

        padded = jnp.pad(points, ((0, -len(points) % BATCH), (0, 0)), "edge")
        return lax.map(batch, padded.reshape(-1, BATCH, self.dim)).ravel()[: len(points)]

    def _at(self, points: Array, t: Numbers, population: Population, pull: Numbers, among: slice) -> Array:
        kernel, potential = self.interaction, self.potential
        total = jax.vmap(lambda x: self(x, t, population))(points)
        if kernel and pull is None:
            pull = lax.map(lambda x: population.expect(lambda y: number(kernel(x, y))), points, batch_size=BATCH)
        if potential:
            total += jax.grad(lambda w: number(potential(population._replace(weights=w))))(population.weights)[among]
        return total if pull is None else total + pull

    @property
    def linear(self) -> bool:
        """Whether it is free of the population."""
        return self.arity < 3 and self.interaction is self.potential is None

    @cached_property
    def timed(self) -> bool:
        """Whether it may depend on t."""
        x = np.zeros((1, self.dim))
        return self.arity > 1 and degree(lambda t, x: self(x[0], t, Population(x, np.ones(1))), 0.0, x) > CONSTANT

    @cached_property
    def kinked(self) -> bool:
        """Whether a linear fitness may jump or kink in x."""
        return jax.eval_shape(switches(self.__call__), np.zeros(self.dim), np.zeros(())).size > 0

    @cached_property
    def pairwise(self) -> bool:
        """Whether the function or the potential works on all pairs of the population's points."""
        count = 4099  # a prime, larger than the arrays that a function is likely to hold
        traced = jax.make_jaxpr(lambda some: self.on(some, 0.0, 0.0))
        found = traced(Population(np.zeros((count, self.dim)), np.zeros(count)))
        return any(np.prod(getattr(var.aval, "shape", ())) >= count**2 for eqn in found.eqns for var in eqn.outvars)


def number(value: Any) -> Array:
    """What a user's function gave, as one float."""
    if value is None or jnp.size(value := jnp.asarray(value)) != 1 or jnp.iscomplexobj(value):
        shown = "None" if value is None else f"{value.dtype} of shape {value.shape}"
        raise ModelError(f"it must give one real number, not {shown}")
    return value.astype(float).reshape(())


def arity(name: str, function: Callable[..., Any], most: int) -> int:
    """How many arguments to give the function."""
    if (count := required(function)) > most:
        allowed = ", ".join(f"({', '.join(('x', 't', 'population')[: k + 1])})" for k in range(most))
        raise ModelError(f"{name} takes {count} arguments, and may take only {allowed}.")
    return count


def hashable(function: Any) -> Any:
    """The function, or a wrapper of it that can be a static argument."""
    try:
        hash(function)
    except TypeError:
        return lambda *args: function(*args)
    return function


def require_indices(function: Callable[[np.ndarray], Any], x: np.ndarray) -> None:
    """JAX reads the last entry for an index that is too large, so the function is shown a NumPy array."""
    with suppress(AttributeError, TypeError), np.errstate(all="ignore"):
        try:
            function(x)
        except IndexError:
            raise ModelError(f"it reads beyond the end of x, which has {len(x)} entries") from None


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn whatever a user's function raises into a `ModelError`."""
    try:
        yield
    except ZakaiError as error:
        raise ModelError(f"{name}: {error}.") from None
    except UNTRACEABLE as error:
        advice = "Use jax.numpy for NumPy and math, and jnp.where for `if`."
        raise ModelError(f"{name}: JAX cannot trace it. {advice}") from error
    except Exception as error:
        raise ModelError(f"{name}: calling it raised {type(error).__name__}: {error}") from error


def undefined(x: Numbers) -> ModelError:
    """The error for a fitness that has no value at the type x."""
    at = ", ".join(f"{value:.6g}" for value in np.ravel(x))
    return ModelError(f"The fitness is undefined or +inf at x = ({at}), where the population lives. Give it bounds.")
