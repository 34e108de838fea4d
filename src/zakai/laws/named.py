"""What the laws with names share: each is a pytree of its arguments, that answers in NumPy unless it is traced."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, reduce, wraps
from operator import or_
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from zakai.errors import ModelError
from zakai.laws.integrals import integrate, normal_cubature
from zakai.laws.law import Fault, Law
from zakai.numerics.precision import namespace, real, traced


def run(method: Callable[..., Any], compiled: Callable[..., Any], *args: Any) -> Any:
    """Under a trace, call `method`. Otherwise call `compiled` in float64, and return NumPy."""
    # A trace stages even `device_put`, which is how it shows when every argument is a constant.
    if traced(args) or traced(jax.device_put(0)):
        return method(*args)
    with jax.enable_x64(True):
        return jax.tree.map(lambda a: np.array(a)[()], compiled(*args))


def kernel(method: Callable[..., Any]) -> Callable[..., Any]:
    """Let a method of arrays, written in `jax.numpy`, serve the host too: as one program, not one for each step."""
    compiled = jax.jit(method)

    @wraps(method)
    def call(self: Any, *args: Any) -> Any:
        return run(method, compiled, self, *map(real, args))

    return call


class Named(Law):
    """A law whose attributes are its arguments, in order."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, lambda law: (vars(law).values(), tuple(vars(law))), cls._rebuild)

    @classmethod
    def _rebuild(cls, names: Any, values: Any) -> Self:
        law = object.__new__(cls)
        vars(law).update(zip(names, values, strict=True))
        return law

    def replaced(self, **attributes: Any) -> Self:
        """A copy with other values for these of its attributes."""
        return self._rebuild(vars(self), (vars(self) | attributes).values())

    def __repr__(self) -> str:
        shown = (
            value.tolist() if isinstance(value, np.ndarray | np.generic) else value for value in vars(self).values()
        )
        return f"{type(self).__name__}({', '.join(map(repr, shown))})"

    def arguments(self) -> Iterator[tuple[str, Any]]:
        return zip(_argument_names(type(self).__name__, type(self).__init__), vars(self).values(), strict=True)

    def logcdf(self, x: Any) -> Any:
        return self.tails(x)[0]

    def logsf(self, x: Any) -> Any:
        return self.tails(x)[1]

    def tails(self, x: Any) -> tuple[Any, Any]:
        """`logcdf` and `logsf` together."""
        raise self._lacks("distribution function")

    def quantile(self, q: Any) -> Any:
        return self._checked_quantile(q)

    @kernel
    def _checked_quantile(self, q: Any) -> Array:
        low, high = self._ends
        x = jnp.where(q == 0, low, jnp.where(q == 1, high, self._quantile(q)))
        return jnp.where((q >= 0) & (q <= 1) & ~self._invalid(), x, jnp.nan)

    @property
    def _ends(self) -> tuple[Any, Any]:
        """Where the distribution function leaves 0 and reaches 1."""
        return self.support

    def _quantile(self, q: Any) -> Array:
        """Bisect on the bits of a float, which finds a quantile of any scale, or an atom, in 64 steps."""
        q = jnp.broadcast_to(jnp.asarray(q), jnp.broadcast_shapes(jnp.shape(q), self.shape))
        bits = jnp.dtype(f"int{8 * q.dtype.itemsize}")
        slack = 1e-13 * self.discrete  # so that rounding cannot push a level that is met exactly to the next atom

        def number(rank: Array) -> Array:
            return jnp.sign(rank) * lax.bitcast_convert_type(abs(rank), q.dtype)

        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            below, above = self.tails(number(middle))
            reached = jnp.where(q < 0.5, below >= jnp.log(q) - slack, above <= jnp.log1p(-q) + slack)
            return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

        top = lax.bitcast_convert_type(jnp.full_like(q, jnp.inf), bits)
        return number(lax.fori_loop(0, 8 * q.dtype.itemsize, halve, (-top, top))[1]) + 0.0

    def sample(self, shape: int | tuple[int, ...] = (), seed: Any = 0) -> Any:
        full = (*np.atleast_1d(shape).astype(int).tolist(), *self.shape)
        return run(_draw, _compiled_draw, self, seed, full)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Draws whose whole shape is `shape`."""
        return self._quantile(jax.random.uniform(key, shape, minval=jnp.finfo(float).eps))

    def from_normal(self, z: Any) -> Array:
        """The draw that a standard normal z stands for. Traced."""
        return self.quantile(ndtr(jnp.clip(z, -37, 8)))

    def _invalid(self) -> Any:
        """Where some argument is NaN or out of its range."""
        unknown = [value != value for _, value in self.arguments()]
        return reduce(or_, [*unknown, *(fault.found for fault in self.faults())])


def holds(law: Law, kind: type) -> bool:
    """Whether the law, or any part of it, is of this kind."""
    return any(isinstance(part, kind) for part in jax.tree.leaves(law, lambda part: isinstance(part, kind)))


def _draw(law: Named, seed: Any, shape: tuple[int, ...]) -> Array:
    key = jax.random.key(seed) if jnp.shape(seed) == () and jnp.issubdtype(jnp.result_type(seed), jnp.integer) else seed
    return jnp.where(law._invalid(), jnp.nan, law._sample(key, shape))


_compiled_draw = jax.jit(_draw, static_argnums=2)


@cache
def _argument_names(law: str, constructor: Callable[..., None]) -> tuple[str, ...]:
    return tuple(f"the {name} of {law}" for name in inspect.signature(constructor).parameters if name != "self")


class Domain(NamedTuple):
    """The finite values that an argument may not take. Every domain holds the number 1."""

    complaint: str = ""
    excludes: Callable[[Any], Any] | None = None

    def faults(self, name: str, value: Any) -> Iterator[Fault]:
        yield Fault(f"{name} is infinite", abs(value) == np.inf)
        if self.excludes:
            yield Fault(f"{name} {self.complaint}", self.excludes(value))

    def rejects(self, value: Any) -> Any:
        infinite = ~namespace(value).isfinite(value)
        return infinite | self.excludes(value) if self.excludes else infinite


def fractional(x: Any) -> Any:
    return namespace(x).floor(x) < x


REAL = Domain()
POSITIVE = Domain("is not positive", lambda a: a <= 0)
NONNEGATIVE = Domain("is negative", lambda a: a < 0)
PROBABILITY = Domain("is not between 0 and 1", lambda a: (a < 0) | (a > 1))
WHOLE = Domain("is negative or not a whole number", lambda a: (a < 0) | fractional(a))


class Scalar(Named):
    """A law of one number. Vector arguments make it a law of independent components, each with its own density.

    Subclasses give `_logpdf`, `_tails` and `_moments`, and may take their arguments to be valid.
    """

    domains: ClassVar[tuple[Domain, ...]]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [np.shape(value) for value in vars(self).values()]
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise ModelError(f"the arguments of {type(self).__name__} have unequal shapes {shapes}") from None

    @property
    def mean(self) -> Any:
        return self._moment(0)

    @property
    def sd(self) -> Any:
        return self._moment(1)

    def _moment(self, which: int) -> Any:
        with np.errstate(all="ignore"):
            # Under `jit`, a special function of constants is traced too.
            value = self._moments(namespace(self))[which]
            return namespace(self, value).where(self._invalid(), np.nan, value)[()]

    def faults(self) -> Iterator[Fault]:
        for domain, (name, value) in zip(self.domains, self.arguments(), strict=True):
            yield from domain.faults(name, value)

    def _invalid(self) -> Any:
        return reduce(or_, map(Domain.rejects, self.domains, vars(self).values()))

    def _tamed(self) -> Self:
        """The law with 1 for each invalid argument, so that masking its NaN leaves a finite gradient."""
        values = zip(self.domains, vars(self).values(), strict=True)
        return self._rebuild(vars(self), [namespace(a).where(domain.rejects(a), 1.0, a) for domain, a in values])

    def _poison(self) -> Any:
        return namespace(self).where(self._invalid(), np.nan, 0.0)

    @kernel
    def logpdf(self, x: Any) -> Array:
        return self._tamed()._logpdf(x) + self._poison()

    @kernel
    def tails(self, x: Any) -> tuple[Array, Array]:
        law = self._tamed()
        low, high = law._ends
        before, after = (x < low if self.discrete else x <= low), x >= high
        below, above = law._tails(jnp.where(before | after, 0.5, x))
        return (
            jnp.where(before, -jnp.inf, jnp.where(after, 0.0, below)) + self._poison(),
            jnp.where(before, 0.0, jnp.where(after, -jnp.inf, above)) + self._poison(),
        )

    @kernel
    def log_likelihood(self, y: Any) -> Array:
        return sum_present(self, y)

    def marginal(self, i: int) -> Self:
        i = range(self.size)[i]
        return jax.tree.map(lambda a: a.reshape(-1)[i if a.size > 1 else 0] if a.ndim else a, self)

    def expect(self, f: Callable[[Any], Any]) -> Any:
        if self.size > 1:
            levels, weights = normal_cubature(self.size, levels=True)
            return np.average([f(x) for x in self.quantile(levels)], axis=0, weights=weights)
        return integrate(self.marginal(0), lambda x: f(np.reshape(x, self.shape)[()]))

    def _logpdf(self, x: Any) -> Array:
        raise NotImplementedError

    def _tails(self, x: Any) -> tuple[Array, Array]:
        """`tails` between the ends."""
        raise NotImplementedError

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        """The mean and the sd."""
        raise NotImplementedError


def sum_present(law: Law, y: Any) -> Array:
    """The log-likelihood of independent cells. Masking before the density keeps NaN out of the gradient."""
    y = y.reshape(law.shape)
    missing = jnp.isnan(y)
    return jnp.where(missing, 0.0, law.logpdf(jnp.where(missing, 0.5, y))).sum()
