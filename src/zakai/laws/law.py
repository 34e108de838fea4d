"""What every law offers."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.errors import ModelError
from zakai.numerics.precision import namespace


class Fault(NamedTuple):
    """One way in which a law's arguments, or a value under it, can be wrong."""

    text: str
    found: Any  # where it is so. False wherever it depends on an argument that is NaN, which stands for unknown


class Law:
    """A probability law of one number or of a vector. A subclass supplies what it can."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw."""
        return ()

    @property
    def size(self) -> int:
        """The number of states or columns that the law covers."""
        return math.prod(self.shape)

    @property
    def discrete(self) -> bool:
        """Whether `pdf` is a probability rather than a density."""
        return False

    @property
    def heavy(self) -> bool:
        """Whether the tails fall as a power."""
        return False

    @property
    def support(self) -> tuple[Any, Any]:
        """The least and greatest possible values."""
        return -np.inf, np.inf

    @property
    def mean(self) -> Any:
        """The mean of each component; NaN where there is none."""
        raise self._lacks("mean")

    @property
    def sd(self) -> Any:
        """The standard deviation of each component; NaN where there is none."""
        raise self._lacks("sd")

    def logpdf(self, x: Any) -> Any:
        """The log of the density or probability: -inf outside the support, NaN where an argument is invalid."""
        raise self._lacks("density")

    def pdf(self, x: Any) -> Any:
        return _exp(self.logpdf(x))

    def logcdf(self, x: Any) -> Any:
        """log P(X <= x), for each component."""
        raise self._lacks("distribution function")

    def logsf(self, x: Any) -> Any:
        """log P(X > x), for each component."""
        raise self._lacks("distribution function")

    def cdf(self, x: Any) -> Any:
        return _exp(self.logcdf(x))

    def quantile(self, q: Any) -> Any:
        """The least x with P(X <= x) >= q, for each component."""
        raise self._lacks("quantiles")

    def sample(self, shape: int | tuple[int, ...] = (), seed: Any = 0) -> Any:
        """Draws, of shape `shape + self.shape`. The seed is an integer or a JAX key."""
        raise self._lacks("sampler")

    def expect(self, f: Callable[[Any], Any]) -> Any:
        """E f(X), on the host."""
        raise self._lacks("expectations")

    def marginal(self, i: int) -> "Law":
        """The law of component i."""
        if self.shape:
            raise self._lacks("marginals")
        return (self,)[i]

    def log_likelihood(self, y: Any) -> Any:
        """The log-density of those cells of y, of shape (size,), that are not NaN; 0 if all are."""
        raise self._lacks("likelihood")

    def corners(self, y: Any) -> Any:
        """A 1-D array of values that cross zero exactly where `log_likelihood(y)` is not smooth in the arguments."""
        return np.zeros(0)

    def landmarks(self) -> tuple[Any, Any]:
        """The rough centre and width of each bump, as two 1-D arrays."""
        xp = namespace(self.mean, self.sd)
        return xp.ravel(self.mean), xp.ravel(self.sd)

    def arguments(self) -> Iterator[tuple[str, Any]]:
        """Each numerical argument, with a name for messages, such as "the sd of Normal"."""
        return iter(())

    def faults(self) -> Iterator[Fault]:
        """What may be wrong with the arguments."""
        return iter(())

    def misfits(self, y: Any) -> Iterator[Fault]:
        """What may be wrong with observed values, cell by cell, on the host."""
        low, high = self.support
        yield Fault(f"is below the least value that {type(self).__name__} allows", y < low)
        yield Fault(f"is above the greatest value that {type(self).__name__} allows", y > high)

    def placed(self, y: Array) -> Array:
        """The value within the support that an observed one stands for: one past a censored end stands for that end."""
        return jnp.clip(y, *self.support)

    def _lacks(self, what: str) -> ModelError:
        return ModelError(f"a {type(self).__name__} law has no {what}")


def _exp(x: Any) -> Any:
    return namespace(x).exp(x)
