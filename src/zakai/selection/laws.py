"""Laws of types: those that a user gives, in any dimension, and those that are put together from several runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from zakai.errors import ModelError
from zakai.laws import Law, Stationary
from zakai.laws.named import Named, Scalar
from zakai.laws.on_grid.law import Joint, Weighted
from zakai.numerics.precision import namespace


class Independent(Named):
    """A law of one number for each dimension."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = tuple(widened(part, 1) for part in parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.parts),)

    @property
    def discrete(self) -> bool:
        return all(part.discrete for part in self.parts)

    @property
    def heavy(self) -> bool:
        return any(part.heavy for part in self.parts)

    @property
    def mean(self) -> Any:
        return np.array([part.mean for part in self.parts])

    @property
    def sd(self) -> Any:
        return np.array([part.sd for part in self.parts])

    def marginal(self, i: int) -> Law:
        return self.parts[i]

    def arguments(self) -> Iterator[tuple[str, Any]]:
        return iter(())

    def logpdf(self, x: Any) -> Any:
        """Of each dimension apart, along the last axis."""
        return namespace(x).stack([part.logpdf(x[..., i]) for i, part in enumerate(self.parts)], -1)

    def landmarks(self) -> tuple[Any, Any]:
        marks = [part.landmarks() for part in self.parts]
        most = max(np.size(centres) for centres, _ in marks)
        return tuple(np.stack([np.resize(mark[k], most) for mark in marks], 1).ravel() for k in (0, 1))  # type: ignore[return-value]

    def sample(self, shape: Any = (), seed: Any = 0) -> Any:
        seeds = np.random.SeedSequence(seed).generate_state(self.size).tolist()
        return np.stack([part.sample(shape, each) for part, each in zip(self.parts, seeds, strict=True)], -1)


def widened(law: Law, dim: int) -> Law:
    """The law, checked. One of a single number stands for independent copies, one in each dimension."""
    if not isinstance(law, Law) or isinstance(law, Stationary) or law.size not in (1, dim) or len(law.shape) > 1:
        raise ModelError(f"{law!r:.60} is not a law of one number or of {dim}, such as zk.laws.Normal(0, 1).")
    for name, value in law.arguments():
        if np.isnan(value).any():
            raise ModelError(f"{name} is not a number.")
    for text, found in law.faults():
        if np.any(found):
            raise ModelError(f"{text}.")
    return law.marginal(0) if law.shape == (1,) else law


def independent(law: Law, dim: int) -> list[Law] | None:
    """Each dimension's own law, if they are independent."""
    if law.size == 1:
        return [law] * dim
    return [law.marginal(i) for i in range(dim)] if isinstance(law, Scalar | Independent) else None


def bumps(law: Law, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """The locations and scales of a law's components, each (components, dim)."""
    centres, widths = (np.reshape(part, (-1, law.size)) * np.ones(dim) for part in jax.device_get(law.landmarks()))
    return centres, widths


@dataclass(frozen=True, eq=False, repr=False)
class Extrapolated(Law):
    """Laws from longer and longer time steps, and the weights that take any statistic of theirs to a step of zero."""

    weights: Sequence[float]
    laws: Sequence[Any]

    def _mix(self, statistic: Callable[[Any], Any]) -> Any:
        return sum(weight * np.asarray(statistic(law)) for weight, law in zip(self.weights, self.laws, strict=True))

    def __repr__(self) -> str:
        return f"<law on a grid: mean {self.mean}, sd {self.sd}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.laws[0].shape

    @property
    def mean(self) -> Any:
        return self._mix(lambda law: law.mean)

    @property
    def sd(self) -> Any:
        return self._mix(lambda law: law.sd)

    def pdf(self, x: Any) -> Any:
        return np.maximum(self._mix(lambda law: law.pdf(x)), 0)

    logpdf = Weighted.logpdf  # type: ignore[assignment]

    def cdf(self, x: Any) -> Any:
        return np.clip(self._mix(lambda law: law.cdf(x)), 0, 1)

    def quantile(self, q: Any) -> Any:
        return self._mix(lambda law: law.quantile(q))

    def expect(self, f: Callable[[Any], Any]) -> Any:
        return self._mix(lambda law: law.expect(f))

    def sample(self, shape: Any = (), seed: Any = 0) -> Any:
        if self.shape:
            return self.laws[0].sample(shape, seed)
        return self.quantile(np.random.default_rng(seed).random(shape))

    def marginal(self, i: int) -> Law:
        return Extrapolated(self.weights, [law.marginal(i) for law in self.laws])


@dataclass(frozen=True, eq=False, repr=False)
class Resampled(Joint):
    """A law on an even lattice, whose density and expectations come from a better rule."""

    exact: Weighted
    density: Callable[[Any], Any]

    @property
    def mean(self) -> Any:
        return self.exact.mean

    @property
    def sd(self) -> Any:
        return self.exact.sd

    def expect(self, f: Callable[[Any], Any]) -> Any:
        return self.exact.expect(f)

    def pdf(self, x: Any) -> Any:
        return np.maximum(self.density(x), 0)
