"""Continuous observation: a column that records a path with dY = h dt + R^½ dV.

These stand in a model for the whole path, and have no density of their own. `engine.continuous` turns them into
readings.
"""

from typing import Any

import numpy as np

from zakai.errors import ModelError
from zakai.laws.continuous import Normal
from zakai.laws.multivariate import MultiNormal
from zakai.laws.named import Named
from zakai.numerics.precision import namespace, real


class Signal(Named):
    """`h` is a number or a vector of channels. `sd` is a number, one for each channel, or the matrix R itself."""

    def __init__(self, h: Any, sd: Any) -> None:
        try:
            self.h, self.spread = real(h), real(sd)
        except (ValueError, TypeError):
            raise ModelError(f"{type(self).__name__} needs numbers, and any matrix has rows of one length") from None
        if self.h.ndim > 1 or self.spread.shape not in ((), self.h.shape, 2 * self.h.shape):
            raise ModelError(
                f"{type(self).__name__} needs n rates, and one sd, n sds or an n by n covariance, not shapes "
                f"{self.h.shape} and {self.spread.shape}"
            )
        if self.h.shape == (1,):
            self.h, self.spread = self.h[0], self.spread.reshape(()) ** (0.5 if self.spread.ndim == 2 else 1)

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
        return self.spread if self.spread.ndim == 2 else np.eye(self.size) * self.spread**2

    def slope(self, duration: Any) -> Normal | MultiNormal:
        """The law of Y's mean slope over this long, if h stood still."""
        if self.spread.ndim == 2:
            return MultiNormal(self.h, self.spread / duration)
        return Normal(self.h, self.spread / namespace(duration).sqrt(duration))


class Integrated(Signal):
    """The column samples Y, which is taken as straight between samples."""


class Increments(Signal):
    """The column holds the change in Y since the row before."""
