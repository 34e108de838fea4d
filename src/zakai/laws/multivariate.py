"""Elliptical laws of vectors. A density takes the vector along the last axis; all else is for each component."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.errors import ModelError
from zakai.laws.continuous import Gamma, Normal, StudentT, Symmetric
from zakai.laws.integrals import normal_cubature
from zakai.laws.law import Fault
from zakai.laws.named import POSITIVE, REAL, Named, kernel
from zakai.numerics.precision import namespace, real
from zakai.numerics.special import LOG_2PI, log_student


class Elliptical(Named):
    """loc + R L Z, where L L' = `cov`, Z is standard normal and R is a random radius.

    A singular `cov` has no density, but keeps its moments, marginals and draws.
    """

    def __init__(self, loc: Any, cov: Any) -> None:
        name = type(self).__name__
        try:
            self.loc, self.cov = real(loc), real(cov)
        except (ValueError, TypeError):
            raise ModelError(f"{name} needs a list of numbers, and a matrix whose rows are equally long") from None
        if self.loc.ndim != 1 or self.cov.shape != 2 * self.loc.shape:
            shapes = f"{self.loc.shape} and {self.cov.shape}"
            raise ModelError(f"{name} needs a list of n numbers and an n by n matrix, not shapes {shapes}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.loc.shape[-1:]

    @property
    def mean(self) -> Any:
        return self._components._moments(namespace(self))[0]

    @property
    def sd(self) -> Any:
        return self._components._moments(namespace(self))[1]

    @property
    def _scales(self) -> Any:
        xp = namespace(self.cov)
        with np.errstate(invalid="ignore"):
            return xp.sqrt(xp.diagonal(self.cov, axis1=-2, axis2=-1))

    @property
    def _components(self) -> Symmetric:
        """The marginals, side by side."""
        raise NotImplementedError

    def marginal(self, i: int) -> Symmetric:
        return self._components.marginal(i)

    def tails(self, x: Any) -> tuple[Any, Any]:
        return self._components.tails(x)

    @kernel
    def quantile(self, q: Any) -> Any:
        return jnp.where(self._scales == 0, self.loc, self._components.quantile(q))

    def landmarks(self) -> tuple[Any, Any]:
        return self.loc, self._scales

    def faults(self) -> Iterator[Fault]:
        xp, name = namespace(self), type(self).__name__
        yield from REAL.faults(f"the centre of {name}", self.loc)
        yield from REAL.faults(f"the matrix of {name}", self.cov)
        yield Fault(f"the matrix of {name} is not symmetric", self._asymmetric())
        with np.errstate(all="ignore"):
            yield Fault(f"the matrix of {name} is not positive definite", factor(self.cov, xp)[1] <= 0)

    def _asymmetric(self) -> Any:
        cov = self.cov
        variances = abs(cov.diagonal(axis1=-2, axis2=-1))
        return abs(cov - cov.mT) > 1e-9 * (variances[..., :, None] * variances[..., None, :]) ** 0.5

    def _invalid(self) -> Any:
        return self._asymmetric().any() | ~(self._scales >= 0).all()

    @kernel
    def logpdf(self, x: Any) -> Array:
        return self._log_density(x, np.ones(self.shape, bool))

    @kernel
    def log_likelihood(self, y: Any) -> Array:
        present = ~jnp.isnan(y)
        return jnp.where(present.any(), self._log_density(jnp.where(present, y, 0.0), present), 0.0)

    def _log_density(self, x: Any, present: Any) -> Array:
        """The marginal density of the cells that are present: the others become independent, and are left out."""
        cov = jnp.where(present[:, None] & present, self.cov, np.eye(self.size))
        columns, pivots = factor(cov, jnp)
        residual, squared = jnp.where(present, x - self.loc, 0.0), jnp.zeros(())
        pivots = jnp.where(self._asymmetric().any(), 0.0, pivots)
        safe = jnp.where(pivots > 0, pivots, 1.0)
        for j, column in enumerate(columns):
            squared += residual[..., j] ** 2 * (1 / safe[j])
            residual = residual - residual[..., j, None] * column
        density = self._standard(squared, present.sum()) - jnp.log(safe).sum() / 2
        return density + jnp.where((pivots > 0).all(), 0.0, jnp.nan)

    def _standard(self, squared: Any, dim: Any) -> Array:
        """The log-density of R Z in `dim` dimensions, at a squared distance from 0."""
        raise NotImplementedError

    @kernel
    def _colour(self, z: Any) -> Array:
        """L z, along the last axis."""
        columns, pivots = factor(self.cov, jnp)
        scales = jnp.where(pivots > 0, jnp.sqrt(jnp.where(pivots > 0, pivots, 1.0)), 0.0)
        return (z * scales) @ jnp.stack(columns)


class MultiNormal(Elliptical):
    """The Gaussian law of a vector. Its arguments are kept as `loc` and `cov`."""

    def __init__(self, means: Any, covariance: Any) -> None:
        super().__init__(means, covariance)

    @property
    def _components(self) -> Normal:
        return Normal(self.loc, self._scales)

    def _standard(self, squared: Any, dim: Any) -> Array:
        return -(squared + dim * LOG_2PI) / 2

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.from_normal(jax.random.normal(key, shape))

    def from_normal(self, z: Any) -> Array:
        return jnp.where(self._invalid(), jnp.nan, self.loc + self._colour(z))

    def expect(self, f: Callable[[Any], Any]) -> Any:
        if self.size == 1 and self.sd > 0:
            return self._components.expect(f)
        z, weights = normal_cubature(self.size)
        return np.average([f(x) for x in self.loc + self._colour(z)], axis=0, weights=weights)


class MultiStudentT(Elliptical):
    """Student's law of a vector. The scale matrix is kept as `cov`; the covariance is df / (df - 2) times it."""

    heavy = True

    def __init__(self, df: Any, locs: Any, scale: Any) -> None:
        self.df = real(df)
        super().__init__(locs, scale)
        if self.df.ndim:
            raise ModelError("the df of MultiStudentT must be one number")

    @property
    def _components(self) -> StudentT:
        return StudentT(self.df, self.loc, self._scales)

    def faults(self) -> Iterator[Fault]:
        yield from POSITIVE.faults("the df of MultiStudentT", self.df)
        yield from super().faults()

    def _invalid(self) -> Any:
        return super()._invalid() | POSITIVE.rejects(self.df)

    def _standard(self, squared: Any, dim: Any) -> Array:
        invalid = POSITIVE.rejects(self.df)
        return log_student(jnp.where(invalid, 1.0, self.df), dim, squared) + jnp.where(invalid, jnp.nan, 0.0)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        first, second = jax.random.split(key)
        precision = Gamma(self.df / 2, self.df / 2)._sample(first, (*shape[:-1], 1))
        return self.loc + self._colour(jax.random.normal(second, shape)) * lax.rsqrt(precision)

    def expect(self, f: Callable[[Any], Any]) -> Any:
        if self.size == 1:
            return self._components.expect(f)
        levels, weights = normal_cubature(self.size + 1, levels=True)
        distinct, index = np.unique(levels[:, :1], return_inverse=True)
        radius = Gamma(self.df / 2, self.df / 2).quantile(distinct)[index].reshape(-1, 1) ** -0.5
        points = self.loc + self._colour(Normal(0, 1).quantile(levels[:, 1:])) * radius
        return np.average([f(x) for x in points], axis=0, weights=weights)


def factor(cov: Any, xp: Any) -> tuple[list[Any], Any]:
    """cov = L D L': the columns of the unit triangular L, and the pivots D. A pivot <= 0 gives a column of zeros.

    It is elementwise, so that it fuses and batches, and needs no positive definiteness to stay finite.
    """
    size = cov.shape[-1]
    columns, pivots = [], []
    for j in range(size):
        pivot = cov[..., j, j, None]
        column = xp.where((pivot <= 0) | (np.arange(size) < j), 0.0, cov[..., j] / xp.where(pivot <= 0, 1.0, pivot))
        cov = cov - column[..., :, None] * cov[..., None, j, :]
        columns.append(column)
        pivots.append(pivot)
    return columns, xp.concatenate(pivots, -1)
