"""Laws made of other laws."""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import and_, or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.errors import ModelError
from zakai.laws.implicit import Custom
from zakai.laws.law import Fault, Law
from zakai.laws.multivariate import Elliptical
from zakai.laws.named import NONNEGATIVE, Named, Scalar, kernel, sum_present
from zakai.laws.wrapped import unwrapped
from zakai.numerics.precision import namespace, real, traced
from zakai.numerics.special import safe_log


def independent(law: Law) -> bool:
    """Whether the law's components are independent, so that `logpdf` gives a density for each."""
    return isinstance(unwrapped(law), Scalar | Censored)


class Mixture(Named):
    """Mixture(w1, law1, w2, law2, ...): each law with a probability in proportion to its weight.

    A mixture of laws of vectors draws the whole vector from one part, and its density is joint, on the last axis.
    """

    def __init__(self, *pairs: Any) -> None:
        weights, parts = pairs[::2], pairs[1::2]
        laws = [isinstance(item, Named) for item in pairs]
        if not pairs or laws != [False, True] * len(parts):
            raise ModelError("Mixture takes weights and laws in turn: Mixture(w1, law1, w2, law2, ...)")
        self.weights = tuple(real(w).reshape(()) if np.shape(w) == (1,) else real(w) for w in weights)
        self.parts = tuple(part.marginal(0) if part.shape == (1,) else part for part in parts)
        if any(np.ndim(weight) for weight in self.weights):
            raise ModelError("each weight of Mixture must be one number")
        if len({(part.shape, part.discrete) for part in self.parts}) > 1:
            raise ModelError("the laws in a Mixture must have one size, and be all discrete or all continuous")

    def __repr__(self) -> str:
        return f"Mixture({', '.join(f'{w}, {part}' for w, part in zip(self.weights, self.parts, strict=True))})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    @property
    def discrete(self) -> bool:
        return self.parts[0].discrete

    @property
    def heavy(self) -> bool:
        return any(part.heavy for part in self.parts)

    @property
    def support(self) -> tuple[Any, Any]:
        lows, highs = zip(*(part.support for part in self.parts), strict=True)
        return reduce(namespace(lows).minimum, lows), reduce(namespace(highs).maximum, highs)

    @property
    def mean(self) -> Any:
        return self._average([part.mean for part in self.parts])

    @property
    def sd(self) -> Any:
        mean = self.mean
        return self._average([part.sd**2 + (part.mean - mean) ** 2 for part in self.parts]) ** 0.5

    def _average(self, values: list[Any]) -> Any:
        xp = namespace(self)
        total = sum(w * xp.where(w == 0, 0.0, value) for w, value in zip(self.weights, values, strict=True))
        return total / xp.where(self._misweighted(), np.nan, sum(self.weights))

    def _log_average(self, logs: list[Any]) -> Array:
        """log(sum w exp(logs) / sum w), with finite gradients also where a term is 0 or invalid."""
        invalid = self._misweighted()
        weights = [jnp.where(invalid, 1.0, w) for w in self.weights]
        # A part of weight 0 may not set the scale, but keeps its gradient with respect to that weight.
        top = reduce(jnp.fmax, [jnp.where(w > 0, log, -jnp.inf) for w, log in zip(weights, logs, strict=True)])
        top = jax.lax.stop_gradient(jnp.where(jnp.isfinite(top), top, 0.0))
        total = sum(
            w * jnp.exp(jnp.where(log - top < 80, log - top, 80.0)) for w, log in zip(weights, logs, strict=True)
        ) / sum(weights)
        invalid = reduce(or_, map(jnp.isnan, logs), invalid)
        infinite = reduce(or_, [(log == jnp.inf) & (w > 0) for w, log in zip(weights, logs, strict=True)])
        result = jnp.where(total == 0, -jnp.inf, jnp.where(infinite, jnp.inf, top + safe_log(total)))
        return jnp.where(invalid, jnp.nan, result)

    def _misweighted(self) -> Any:
        return reduce(or_, map(NONNEGATIVE.rejects, self.weights), sum(self.weights) == 0)

    def _invalid(self) -> Any:
        return reduce(or_, [part._invalid() for part in self.parts], self._misweighted())

    @kernel
    def logpdf(self, x: Any) -> Array:
        logs = [part.logpdf(x) for part in self.parts]
        apart = [bool(self.shape) and independent(part) for part in self.parts]
        return self._log_average([log.sum(-1) if each else log for log, each in zip(logs, apart, strict=True)])

    @kernel
    def log_likelihood(self, y: Any) -> Array:
        return jnp.where(jnp.isnan(y).all(), 0.0, self._log_average([part.log_likelihood(y) for part in self.parts]))

    @kernel
    def tails(self, x: Any) -> tuple[Array, Array]:
        below, above = zip(*(part.tails(x) for part in self.parts), strict=True)
        return self._log_average(list(below)), self._log_average(list(above))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        first, *keys = jax.random.split(key, len(self.parts) + 1)
        draws = shape[: len(shape) - len(self.shape)] + (1,) * len(self.shape)
        choice = jax.random.categorical(first, jnp.log(jnp.stack(self.weights)), shape=draws)
        return jnp.choose(choice, [part._sample(keys[i], shape) for i, part in enumerate(self.parts)], mode="clip")

    def expect(self, f: Callable[[Any], Any]) -> Any:
        return self._average([part.expect(f) for part in self.parts])

    def marginal(self, i: int) -> "Mixture":
        return self._rebuild(vars(self), [self.weights, tuple(part.marginal(i) for part in self.parts)])

    def corners(self, y: Any) -> Any:
        return namespace(self, y).concatenate([part.corners(y) for part in self.parts])

    def landmarks(self) -> tuple[Any, Any]:
        centres, widths = zip(*(part.landmarks() for part in self.parts), strict=True)
        return namespace(centres).concatenate(centres), namespace(widths).concatenate(widths)

    def arguments(self) -> Iterator[tuple[str, Any]]:
        for weight, part in zip(self.weights, self.parts, strict=True):
            yield "a weight of Mixture", weight
            yield from part.arguments()

    def faults(self) -> Iterator[Fault]:
        for weight, part in zip(self.weights, self.parts, strict=True):
            yield from NONNEGATIVE.faults("a weight of Mixture", weight)
            yield from part.faults()
        yield Fault("the weights of Mixture are all 0", sum(self.weights) == 0)

    def misfits(self, y: Any) -> Iterator[Fault]:
        each = [reduce(or_, (fault.found for fault in part.misfits(y))) for part in self.parts]
        yield Fault("is possible under none of the laws in the Mixture", reduce(and_, each))


class Censored(Named):
    """A value at or past an end is known only to be past it: as a law, X clipped to [low, high].

    `logpdf` at or past an end is the log of that end's probability.
    """

    def __init__(self, law: Law, low: Any, high: Any) -> None:
        joint = isinstance(law, Elliptical | Mixture) and law.size > 1
        if not isinstance(law, Named) or isinstance(law, Custom) or joint:
            raise ModelError("the first argument of Censored must be a named law of one number, or of independent ones")
        self.law: Any = law.marginal(0) if law.shape == (1,) else law
        self.low, self.high = real(low), real(high)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.law.shape, self.low.shape, self.high.shape)

    @property
    def discrete(self) -> bool:
        return self.law.discrete

    @property
    def heavy(self) -> bool:
        return self.law.heavy

    @property
    def support(self) -> tuple[Any, Any]:
        low, high = self.law.support
        return self._clip(low), self._clip(high)

    @property
    def mean(self) -> Any:
        return self._moment(lambda x: x, self.law.mean)

    @property
    def sd(self) -> Any:
        mean = self.mean
        return self._moment(lambda x: (x - mean) ** 2, self.law.sd) ** 0.5

    def _moment(self, f: Callable[[Any], Any], uncensored: Any) -> Any:
        """E f(X), on the host. It exists if the law's own moment does, or if both tails are cut."""
        exists = np.isfinite(self.high - self.low) | ~np.isnan(uncensored)
        return np.where(exists, self.expect(f) if exists.any() else np.nan, np.nan)[()]

    def _clip(self, x: Any) -> Any:
        return namespace(x, self.low, self.high).clip(x, self.low, self.high)

    def _invalid(self) -> Any:
        return self.law._invalid() | ~(self.low < self.high)

    @kernel
    def logpdf(self, x: Any) -> Array:
        density = self.law.logpdf(x)
        # An end that is constant and infinite costs nothing.
        if traced(self.low) or (self.low > -np.inf).any():
            density = jnp.where(x <= self.low, self.law.logcdf(self.low), density)
        if traced(self.high) or (self.high < np.inf).any():
            last_below = jnp.ceil(self.high) - 1 if self.discrete else self.high
            density = jnp.where(x >= self.high, self.law.logsf(last_below), density)
        return density + jnp.where(self.low < self.high, 0.0, jnp.nan)

    @kernel
    def log_likelihood(self, y: Any) -> Array:
        return sum_present(self, y)

    @kernel
    def tails(self, x: Any) -> tuple[Array, Array]:
        below, above = self.law.tails(jnp.where(x < self.low, -jnp.inf, jnp.where(x >= self.high, jnp.inf, x)))
        poison = jnp.where(self.low < self.high, 0.0, jnp.nan)
        return below + poison, above + poison

    def _quantile(self, q: Any) -> Array:
        return self._clip(self.law._quantile(q))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self._clip(self.law._sample(key, shape))

    def expect(self, f: Callable[[Any], Any]) -> Any:
        return self.law.expect(lambda x: f(self._clip(x)))

    def marginal(self, i: int) -> "Censored":
        low, high = (namespace(end).broadcast_to(end, self.shape).reshape(-1)[i] for end in (self.low, self.high))
        return Censored(self.law.marginal(i) if self.law.shape else self.law, low, high)

    def corners(self, y: Any) -> Any:
        return self.law.corners(self._clip(real(y)))

    def landmarks(self) -> tuple[Any, Any]:
        return self.law.landmarks()

    def arguments(self) -> Iterator[tuple[str, Any]]:
        yield from self.law.arguments()
        yield "the low of Censored", self.low
        yield "the high of Censored", self.high

    def faults(self) -> Iterator[Fault]:
        yield from self.law.faults()
        yield Fault("the low of Censored is not below its high", self.low >= self.high)

    def misfits(self, y: Any) -> Iterator[Fault]:
        for text, found in self.law.misfits(y):
            yield Fault(text, found & (y > self.low) & (y < self.high))
