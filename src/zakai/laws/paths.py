"""What weights a path all along a gap: a column with dY = h dt + R^½ dV, or any potential.

These have no density of their own. `core.splitting` turns them into readings at points within the gaps.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.errors import ModelError
from zakai.laws.continuous import Normal
from zakai.laws.law import Fault, Law
from zakai.laws.multivariate import MultiNormal
from zakai.laws.named import POSITIVE, Named
from zakai.numerics.precision import namespace, real


class Continuous(Named):
    """Its column's value on a row holds all through the gap before it."""

    def over(self, duration: Any) -> Law:
        """A reading that weights the state as this much time does, if the state stands still."""
        raise NotImplementedError

    def log_likelihood(self, y: Any) -> Array:
        return jnp.where(jnp.isnan(y).all(), 0.0, jnp.nan)


class Signal(Continuous):
    """`h` is a number or a vector of channels. `sd` is a number, one for each channel, or the matrix R itself."""

    scale: Any
    matrix: Any

    def __init__(self, h: Any, sd: Any) -> None:
        try:
            h, sd = real(h), real(sd)
        except (ValueError, TypeError):
            raise ModelError(f"{type(self).__name__} needs numbers, and any matrix has rows of one length") from None
        if h.ndim > 1 or sd.shape not in ((), h.shape, 2 * h.shape):
            raise ModelError(
                f"{type(self).__name__} needs n rates, and one sd, n sds or an n by n covariance, not shapes "
                f"{h.shape} and {sd.shape}"
            )
        if h.shape == (1,):
            h, sd = h[0], sd.reshape(()) ** (0.5 if sd.ndim == 2 else 1)
        self.h, self.scale, self.matrix = (h, None, sd) if sd.ndim == 2 else (h, sd, None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(repr(np.asarray(a).tolist()) for _, a in self.arguments())})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.h.shape

    @property
    def rate(self) -> Any:
        """h, of shape (channels,)."""
        return self.h.reshape(-1)

    @property
    def cov(self) -> Any:
        """R, of shape (channels, channels)."""
        return self.matrix if self.scale is None else np.eye(self.size) * self.scale**2

    def over(self, duration: Any) -> Normal | MultiNormal:
        """The law of Y's mean slope."""
        if self.scale is None:
            return MultiNormal(self.h, self.matrix / duration)
        return Normal(self.h, self.scale / namespace(duration).sqrt(duration))

    def arguments(self) -> Iterator[tuple[str, Any]]:
        yield f"the rate of {type(self).__name__}", self.h
        yield f"the sd of {type(self).__name__}", self.matrix if self.scale is None else self.scale

    def faults(self) -> Iterator[Fault]:
        name = type(self).__name__
        if self.scale is not None:
            return POSITIVE.faults(f"the sd of {name}", self.scale)
        law = MultiNormal._rebuild(("loc", "cov"), (self.h, self.matrix))
        return (Fault(text.replace("MultiNormal", name), found) for text, found in law.faults())


class Integrated(Signal):
    """The column samples Y, which is taken as straight between samples."""


class Increments(Signal):
    """The column holds the change in Y since the row before."""


class Potential(Continuous):
    """Paths are weighted by exp ∫ rate dt across each gap whose row holds any number in this column."""

    def __init__(self, rate: Any) -> None:
        self.rate = real(rate).reshape(())

    def over(self, duration: Any) -> Law:
        return Weight(self.rate * duration)


class Weight(Named):
    """A reading whose log-likelihood is given outright, whatever number its cell holds."""

    def __init__(self, log: Any) -> None:
        self.log = real(log).reshape(())

    def log_likelihood(self, y: Any) -> Array:
        return jnp.where(jnp.isnan(y).all(), 0.0, self.log)

    def landmarks(self) -> tuple[Any, Any]:
        return np.zeros(1), np.ones(1)
