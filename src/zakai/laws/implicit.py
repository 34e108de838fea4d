"""Laws known only by a density, or by the equation that they solve."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws.law import Fault
from zakai.laws.named import Named, run
from zakai.numerics.precision import namespace, real


class Stationary(Named):
    """As a state's prior: the stationary law of the dynamics, which the method finds."""

    def arguments(self) -> Iterator[tuple[str, Any]]:
        return iter(())


class Custom(Named):
    """Any law, from a JAX function that gives the log-density of one value, normalising constant included.

    The value is a number, or a vector if `size` > 1. `loc` and `scale` say roughly where the mass is and how wide,
    with one entry for each bump. `sample(key)`, if given, makes one draw.
    """

    def __init__(
        self,
        logpdf: Callable[[Array], Any],
        *,
        size: int = 1,
        support: tuple[Any, Any] = (-np.inf, np.inf),
        loc: Any = 0.0,
        scale: Any = 1.0,
        discrete: bool = False,
        heavy: bool = False,
        sample: Callable[[Array], Any] | None = None,
    ) -> None:
        self.low, self.high, self.loc, self.scale = map(real, (*support, loc, scale))
        # A Partial is a pytree with no leaves, so that these stay static under a trace.
        self._static = jax.tree_util.Partial(lambda: (logpdf, sample, size, discrete, heavy))

    def __repr__(self) -> str:
        return f"Custom({self.function!r})"

    @property
    def function(self) -> Callable[[Array], Any]:
        """The user's log-density."""
        return self._static()[0]

    @property
    def sampler(self) -> Callable[[Array], Any] | None:
        """The user's `sample`."""
        return self._static()[1]

    @property
    def shape(self) -> tuple[int, ...]:
        size = self._static()[2]
        return (size,) if size > 1 else ()

    @property
    def discrete(self) -> bool:
        return self._static()[3]

    @property
    def heavy(self) -> bool:
        return self._static()[4]

    @property
    def support(self) -> tuple[Any, Any]:
        return self.low, self.high

    def logpdf(self, x: Any) -> Any:
        return run(self._logpdf, self._logpdf, real(x))

    def _logpdf(self, x: Any) -> Array:
        def one(x: Array) -> Array:
            outside = ((x < self.low) | (x > self.high)).any()
            density = self.function(jnp.where(outside, self._inside(), x).reshape(self.shape))
            return jnp.where(outside, -jnp.inf, jnp.reshape(density, ()))

        return jnp.vectorize(one, signature="(n)->()" if self.shape else "()->()")(x)

    def _inside(self) -> Any:
        """A value at which the user's function is likely to be finite, to stand in where its result is masked."""
        middle = jnp.clip(self.loc.ravel()[0], self.low, self.high)
        step = 0.0 if self.discrete else jnp.minimum(self.scale.ravel()[0], (self.high - self.low) / 2)
        return jnp.where(middle == self.low, middle + step, jnp.where(middle == self.high, middle - step, middle))

    def log_likelihood(self, y: Any) -> Any:
        """NaN if only some cells are missing: a density alone does not give its marginals."""
        return run(self._log_likelihood, self._log_likelihood, real(y))

    def _log_likelihood(self, y: Any) -> Array:
        missing = jnp.isnan(y).all()
        return jnp.where(missing, 0.0, self._logpdf(jnp.where(missing, self._inside(), y).reshape(self.shape)))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        if (sample := self.sampler) is None:
            raise self._lacks("sampler unless it is given `sample`")
        return jax.vmap(sample)(jax.random.split(key, int(np.prod(shape)) // self.size)).reshape(shape)

    def landmarks(self) -> tuple[Any, Any]:
        loc, scale = namespace(self).broadcast_arrays(self.loc, self.scale)
        return loc.ravel(), scale.ravel()

    def arguments(self) -> Iterator[tuple[str, Any]]:
        yield "the lower end of Custom's support", self.low
        yield "the upper end of Custom's support", self.high

    def misfits(self, y: Any) -> Iterator[Fault]:
        yield from super().misfits(y)
        missing = np.isnan(y)
        partly = missing.any(-1, keepdims=True) & ~missing
        yield Fault("has an empty cell beside it, but a joint Custom law needs all of its columns or none", partly)
