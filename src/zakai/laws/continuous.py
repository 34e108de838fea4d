"""Laws of one number that have a density.

A filter evaluates these for every pair of a state and a row, so logs and reciprocals of the arguments are taken before
they meet x.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc, i0e, i1e, ndtri

from zakai.laws import sampling
from zakai.laws.law import Fault
from zakai.laws.named import NONNEGATIVE, POSITIVE, REAL, Domain, Scalar, kernel
from zakai.numerics.precision import namespace, real
from zakai.numerics.special import (
    LOG_2PI,
    beta_tails,
    both_tails,
    gamma_tails,
    log_binomial,
    log_poisson,
    log_student,
)


@jax.custom_jvp
def _log_scale(scale: Any) -> Array:
    """Only the derivative is tamed, so that the compiler sees through log(exp(x)), as in a volatility model."""
    return jnp.log(scale)


_log_scale.defjvps(lambda change, _, scale: change / jnp.where(POSITIVE.rejects(scale), 1.0, scale))


class Symmetric(Scalar):
    """loc + scale Z, for Z symmetric about 0."""

    domains: ClassVar[tuple[Domain, ...]] = (REAL, POSITIVE)

    def __init__(self, loc: Any, scale: Any) -> None:
        self.loc, self.scale = real(loc), real(scale)

    @kernel
    def logpdf(self, x: Any) -> Array:
        law = self._tamed()
        return law._standard((x - law.loc) * (1 / law.scale)) - _log_scale(self.scale) + self._poison()

    def _logpdf(self, x: Any) -> Array:
        return self.logpdf(x)

    def _tails(self, x: Any) -> tuple[Array, Array]:
        z = (x - self.loc) / self.scale
        return both_tails(self._beyond(jnp.where(z < 0, -z, z)), z < 0)

    def landmarks(self) -> tuple[Any, Any]:
        return _spread(self, self.loc, self.scale)

    def _standard(self, z: Any) -> Array:
        """The log-density of Z."""
        raise NotImplementedError

    def _beyond(self, z: Any) -> Array:
        """log P(Z > z), for z >= 0."""
        raise NotImplementedError


class Normal(Symmetric):
    """The Gaussian law. Its arguments are kept as `loc` and `scale`."""

    def __init__(self, mean: Any, sd: Any) -> None:
        super().__init__(mean, sd)

    def _standard(self, z: Any) -> Array:
        return -0.5 * z * z - LOG_2PI / 2

    def _beyond(self, z: Any) -> Array:
        # erfc underflows near z = 38; from 30 on, the asymptotic series is exact to rounding.
        near, far = jnp.where(z < 30, z, 30.0), jnp.where(z < 30, 30.0, z)
        r = far**-2
        series = jnp.log((1 - r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r * (1 - 9 * r))))) / far)
        return jnp.where(z < 30, jnp.log(erfc(near * 0.5**0.5) / 2), self._standard(far) + series)

    def _quantile(self, q: Any) -> Array:
        return self.loc + self.scale * ndtri(q)

    def from_normal(self, z: Any) -> Array:
        return self.loc + self.scale * z + self._poison()

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + self.scale * jax.random.normal(key, shape)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return self.loc, self.scale


class StudentT(Symmetric):
    """Student's law with `df` degrees of freedom."""

    domains = (POSITIVE, REAL, POSITIVE)
    heavy = True

    def __init__(self, df: Any, loc: Any, scale: Any) -> None:
        self.df = real(df)
        super().__init__(loc, scale)

    def _standard(self, z: Any) -> Array:
        return log_student(self.df, 1, z * z)

    def _beyond(self, z: Any) -> Array:
        # (1 - Z / sqrt(df + Z^2)) / 2 has a symmetric beta law. Unlike the usual form, this one is smooth at z = 0.
        z = jnp.minimum(z, jnp.finfo(float).max ** 0.45)
        root = jnp.sqrt(self.df + z * z)
        x = self.df / (2 * root * (root + z))
        return beta_tails(self.df / 2, self.df / 2, x, 1 - x)[0]

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + self.scale * jax.random.t(key, self._tamed().df, shape)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        excess = xp.where(self.df > 2, self.df - 2, np.nan)
        return xp.where(self.df > 1, self.loc, np.nan), self.scale * xp.sqrt(self.df / excess)


class Cauchy(Symmetric):
    """Density proportional to 1 / (1 + ((x - loc) / scale)^2). It has no mean."""

    heavy = True

    def _standard(self, z: Any) -> Array:
        return -jnp.log1p(z * z) - np.log(np.pi)

    def _beyond(self, z: Any) -> Array:
        return jnp.log(jnp.arctan2(1.0, z) / np.pi)

    def _quantile(self, q: Any) -> Array:
        return self.loc + self.scale * jnp.sin(np.pi * (q - 0.5)) / jnp.sin(np.pi * jnp.minimum(q, 1 - q))

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return np.nan, np.nan


class Laplace(Symmetric):
    """Density proportional to exp(-|x - loc| / scale)."""

    def _standard(self, z: Any) -> Array:
        return -abs(z) - np.log(2)

    def _beyond(self, z: Any) -> Array:
        return -z - np.log(2)

    def _quantile(self, q: Any) -> Array:
        return self.loc + self.scale * jnp.where(q < 0.5, jnp.log(2 * q), -jnp.log(2 - 2 * q))

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return self.loc, self.scale * 2**0.5

    def corners(self, y: Any) -> Any:
        return _switches(y, real(y) - self.loc)


class Uniform(Scalar):
    """Constant density from `low` to `high`, both included."""

    domains = (REAL, REAL)

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = real(low), real(high)

    @property
    def support(self) -> tuple[Any, Any]:
        return self.low, self.high

    def faults(self) -> Iterator[Fault]:
        yield from super().faults()
        yield Fault("the low of Uniform is not below its high", self.low >= self.high)

    def _invalid(self) -> Any:
        return super()._invalid() | (self.low >= self.high)

    def _tamed(self) -> Self:
        where, invalid = namespace(self).where, self._invalid()
        return type(self)(where(invalid, 0.0, self.low), where(invalid, 1.0, self.high))

    def _logpdf(self, x: Any) -> Array:
        return jnp.where((x >= self.low) & (x <= self.high), -jnp.log(self.high - self.low), -jnp.inf)

    def _tails(self, x: Any) -> tuple[Array, Array]:
        inside, width = (x > self.low) & (x < self.high), self.high - self.low
        below, above = jnp.where(inside, x - self.low, width), jnp.where(inside, self.high - x, width)
        return jnp.log(below / width), jnp.log(above / width)

    def _quantile(self, q: Any) -> Array:
        return self.low + q * (self.high - self.low)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return (self.low + self.high) / 2, (self.high - self.low) / 12**0.5

    def corners(self, y: Any) -> Any:
        return _switches(y, real(y) - self.low, self.high - real(y))


class LogNormal(Scalar):
    """exp(Normal(log_mean, log_sd))."""

    domains = (REAL, POSITIVE)
    support = (0.0, np.inf)

    def __init__(self, log_mean: Any, log_sd: Any) -> None:
        self.log_mean, self.log_sd = real(log_mean), real(log_sd)

    @property
    def _log(self) -> Normal:
        return Normal(self.log_mean, self.log_sd)

    def _logpdf(self, x: Any) -> Array:
        log_x = jnp.log(jnp.where(x <= 0, 1.0, x))
        return self._log._logpdf(log_x) - jnp.where(x <= 0, jnp.inf, log_x)

    def _tails(self, x: Any) -> tuple[Array, Array]:
        return self._log._tails(jnp.log(x))

    def _quantile(self, q: Any) -> Array:
        return jnp.exp(self._log._quantile(q))

    def from_normal(self, z: Any) -> Array:
        return jnp.exp(self._log.from_normal(z))

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        mean = xp.exp(self.log_mean + self.log_sd**2 / 2)
        return mean, mean * xp.sqrt(xp.expm1(self.log_sd**2))

    def landmarks(self) -> tuple[Any, Any]:
        median = namespace(self).exp(self.log_mean)
        return _spread(self, median, median * self.log_sd)

    def misfits(self, y: Any) -> Iterator[Fault]:
        yield Fault("is not positive, which LogNormal requires", y <= 0)


class Gamma(Scalar):
    """Density proportional to x^(shape - 1) exp(-rate x). The shape is kept as `concentration`."""

    domains = (POSITIVE, POSITIVE)
    support = (0.0, np.inf)

    def __init__(self, shape: Any, rate: Any) -> None:
        self.concentration, self.rate = real(shape), real(rate)

    def _logpdf(self, x: Any) -> Array:
        a, outside = self.concentration, (x <= 0) | (x == jnp.inf)
        inner = jnp.where(outside, 1.0, x)
        density = log_poisson(a, self.rate * inner) + jnp.log(a) - jnp.log(inner)
        return jnp.where(x == 0, _at_end(a, self.rate), jnp.where(outside, -jnp.inf, density))

    def _tails(self, x: Any) -> tuple[Array, Array]:
        limits = jnp.finfo(float)
        return gamma_tails(self.concentration, jnp.clip(self.rate * x, limits.tiny, limits.max**0.9))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.gamma(key, self._tamed().concentration, shape) / self.rate

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return self.concentration / self.rate, xp.sqrt(self.concentration) / self.rate


class Exponential(Scalar):
    """Density rate exp(-rate x)."""

    domains = (POSITIVE,)
    support = (0.0, np.inf)

    def __init__(self, rate: Any) -> None:
        self.rate = real(rate)

    def _logpdf(self, x: Any) -> Array:
        return jnp.where(x < 0, -jnp.inf, jnp.log(self.rate) - self.rate * x)

    def _tails(self, x: Any) -> tuple[Array, Array]:
        return jnp.log(-jnp.expm1(-self.rate * x)), -self.rate * x

    def _quantile(self, q: Any) -> Array:
        return -jnp.log1p(-q) / self.rate

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return 1 / self.rate, 1 / self.rate


class Beta(Scalar):
    """Density proportional to x^(a - 1) (1 - x)^(b - 1)."""

    domains = (POSITIVE, POSITIVE)
    support = (0.0, 1.0)

    def __init__(self, a: Any, b: Any) -> None:
        self.a, self.b = real(a), real(b)

    def _logpdf(self, x: Any) -> Array:
        a, b, outside = self.a, self.b, (x <= 0) | (x >= 1)
        p = jnp.where(outside, 0.5, x)
        density = log_binomial(a, b, p, 1 - p) + jnp.log(a * b / (a + b)) - jnp.log(p * (1 - p))
        return jnp.where(x == 0, _at_end(a, b), jnp.where(x == 1, _at_end(b, a), jnp.where(outside, -jnp.inf, density)))

    def _tails(self, x: Any) -> tuple[Array, Array]:
        return beta_tails(self.a, self.b, x, 1 - x)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        law = self._tamed()
        return jax.random.beta(key, law.a, law.b, shape)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        n = self.a + self.b
        return self.a / n, xp.sqrt(self.a * self.b / (n + 1)) / n


class VonMises(Scalar):
    """An angle, with density proportional to exp(concentration cos(x - loc)).

    The density is periodic, so any real x is allowed. The distribution function and draws cover loc - pi to loc + pi.
    The sd is circular: sqrt(-2 log R), where R is the mean resultant length.
    """

    domains = (REAL, NONNEGATIVE)

    def __init__(self, loc: Any, concentration: Any) -> None:
        self.loc, self.concentration = real(loc), real(concentration)

    @property
    def _ends(self) -> tuple[Any, Any]:
        return self.loc - np.pi, self.loc + np.pi

    def _logpdf(self, x: Any) -> Array:
        half = jnp.sin((x - self.loc) / 2)
        return -2 * self.concentration * half**2 - (LOG_2PI + jnp.log(i0e(self.concentration)))

    def _tails(self, x: Any) -> tuple[Array, Array]:
        kappa, d = self.concentration, x - self.loc
        start = jnp.where(abs(d) < np.pi, jnp.where(d < 0, -d, d), 0.0)
        level = jnp.sin(start / 2) ** 2
        # Gauss-Legendre, as far as the density takes to fall by e^-40.
        end = lax.stop_gradient(2 * jnp.arcsin(jnp.sqrt(jnp.minimum(level + jnp.divide(20, kappa), 1))))
        nodes, weights = np.polynomial.legendre.leggauss(48)
        angles = start[..., None] + (end - start)[..., None] * (nodes + 1) / 2
        fall = jnp.exp(2 * jnp.asarray(kappa)[..., None] * (level[..., None] - jnp.sin(angles / 2) ** 2))
        return both_tails(self._logpdf(self.loc + start) + jnp.log(fall @ weights * (end - start) / 2), d < 0)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + sampling.von_mises(key, self._tamed().concentration, shape)

    def _moments(self, xp: Any) -> tuple[Any, Any]:
        return self.loc, self._circular_sd()

    @kernel
    def _circular_sd(self) -> Array:
        return jnp.sqrt(-2 * jnp.log(i1e(self.concentration) / i0e(self.concentration)))

    def landmarks(self) -> tuple[Any, Any]:
        return _spread(self, self.loc, (self.concentration + 3 / np.pi**2) ** -0.5)


def _at_end(power: Any, limit: Any) -> Array:
    """The log-density at 0 of a law that goes as x^(power - 1) there, and tends to `limit` if the power is 1."""
    return jnp.where(power == 1, jnp.log(limit), jnp.where(power < 1, jnp.inf, -jnp.inf))


def _spread(law: Scalar, centre: Any, width: Any) -> tuple[Any, Any]:
    xp = namespace(law)
    return xp.broadcast_to(centre, law.shape).ravel(), xp.broadcast_to(width, law.shape).ravel()


def _switches(y: Any, *values: Any) -> Any:
    """The values in one array, with a constant for each missing cell."""
    xp = namespace(values)
    return xp.concatenate([xp.where(xp.isnan(real(y)), 1.0, value).ravel() for value in values])
