"""Laws of counts, and the law of a known value."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws import sampling
from zakai.laws.law import Fault
from zakai.laws.named import NONNEGATIVE, POSITIVE, PROBABILITY, REAL, WHOLE, Scalar, fractional
from zakai.numerics.precision import real
from zakai.numerics.special import beta_tails, gamma_tails, log_binomial, log_poisson, safe_log


class Point(Scalar):
    """A known number or vector."""

    domains = (REAL,)
    discrete = True

    def __init__(self, value: Any) -> None:
        self.value = real(value)

    @property
    def support(self) -> tuple[Any, Any]:
        return self.value, self.value

    def _logpdf(self, x: Any) -> Array:
        return jnp.where(x == self.value, 0.0, -jnp.inf)

    def _tails(self, x: Any) -> tuple[Array, Array]:
        return x * jnp.nan, x * jnp.nan  # no number lies between the ends

    def _quantile(self, q: Any) -> Array:
        return self.value + jnp.zeros_like(q)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return self.value, 0.0

    def expect(self, f: Callable[[Any], Any]) -> Any:
        return f(self.value)


class Count(Scalar):
    """A law on 0, 1, 2, ... Subclasses give `_logpmf` and `_count_tails`, and may take k to be a possible count."""

    discrete = True

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, np.inf

    def _logpdf(self, x: Any) -> Array:
        outside = (x < 0) | (x > self.support[1]) | (x == jnp.inf) | fractional(x)
        return self._logpmf(jnp.where(outside, 0.0, x)) + jnp.where(outside, -jnp.inf, 0.0)

    def _tails(self, x: Any) -> tuple[Array, Array]:
        return self._count_tails(jnp.floor(jnp.minimum(x, jnp.finfo(float).max ** 0.4)))

    def misfits(self, y: Any) -> Iterator[Fault]:
        name = type(self).__name__
        yield Fault(f"is negative, but {name} is a law of counts", y < 0)
        yield Fault(f"is not a whole number, but {name} is a law of counts", fractional(y))
        yield Fault(f"is more than the number of trials of {name}", y > self.support[1])

    def _logpmf(self, k: Any) -> Array:
        raise NotImplementedError

    def _count_tails(self, k: Any) -> tuple[Array, Array]:
        raise NotImplementedError


class Poisson(Count):
    """Counts with variance equal to their mean, which is kept as `rate`."""

    domains = (NONNEGATIVE,)

    def __init__(self, mean: Any) -> None:
        self.rate = real(mean)

    def _logpmf(self, k: Any) -> Array:
        return log_poisson(k, self.rate)

    def _count_tails(self, k: Any) -> tuple[Array, Array]:
        zero = self.rate == 0
        above, below = gamma_tails(k + 1, jnp.where(zero, 1.0, self.rate))
        return jnp.where(zero, 0.0, below), jnp.where(zero, -jnp.inf, above)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return sampling.poisson(key, self.rate, shape)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return self.rate, xp.sqrt(self.rate)


class Binomial(Count):
    """Successes in n trials, each with probability p."""

    domains = (WHOLE, PROBABILITY)

    def __init__(self, n: Any, p: Any) -> None:
        self.n, self.p = real(n), real(p)

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, self.n

    def _logpmf(self, k: Any) -> Array:
        return log_binomial(k, self.n - k, self.p, 1 - self.p)

    def _count_tails(self, k: Any) -> tuple[Array, Array]:
        return _beta_tails(jnp.maximum(self.n - k, 1), k + 1, 1 - self.p, self.p)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.binomial(key, self.n, self.p, shape)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return self.n * self.p, xp.sqrt(self.n * self.p * (1 - self.p))


class Bernoulli(Count):
    """1 with probability p, else 0."""

    domains = (PROBABILITY,)
    support = (0.0, 1.0)

    def __init__(self, p: Any) -> None:
        self.p = real(p)

    def _logpmf(self, k: Any) -> Array:
        failure, success = self._count_tails(0)
        return jnp.where(k == 1, success, failure)

    def _count_tails(self, k: Any) -> tuple[Array, Array]:
        failure = jnp.log1p(-jnp.where(self.p == 1, 0.0, self.p))
        return jnp.where(self.p == 1, -jnp.inf, failure), jnp.where(self.p == 0, -jnp.inf, safe_log(self.p))

    def _quantile(self, q: Any) -> Array:
        return jnp.where(q > 1 - self.p, 1.0, 0.0)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return self.p, xp.sqrt(self.p * (1 - self.p))


class NegativeBinomial(Count):
    """Counts with variance mean + mean^2 / size. The arguments are kept as `rate` and `concentration`."""

    domains = (NONNEGATIVE, POSITIVE)

    def __init__(self, mean: Any, size: Any) -> None:
        self.rate, self.concentration = real(mean), real(size)

    @property
    def _odds(self) -> tuple[Any, Any]:
        total = self.concentration + self.rate
        return self.concentration / total, self.rate / total

    def _logpmf(self, k: Any) -> Array:
        return log_binomial(self.concentration, k, *self._odds) - jnp.log1p(k / self.concentration)

    def _count_tails(self, k: Any) -> tuple[Array, Array]:
        return _beta_tails(self.concentration, k + 1, *self._odds)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        first, second = jax.random.split(key)
        size = self._tamed().concentration
        return sampling.poisson(first, self.rate * jax.random.gamma(second, size, shape) / size, shape)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return self.rate, xp.sqrt(self.rate + self.rate**2 / self.concentration)


def _beta_tails(a: Any, b: Any, x: Any, y: Any) -> tuple[Array, Array]:
    """`beta_tails`, with x or y allowed to be 0."""
    sure = (x == 0) | (y == 0)
    below, above = beta_tails(a, b, jnp.where(sure, 0.5, x), jnp.where(sure, 0.5, y))
    return (
        jnp.where(sure, jnp.where(x == 0, -jnp.inf, 0.0), below),
        jnp.where(sure, jnp.where(x == 0, 0.0, -jnp.inf), above),
    )
