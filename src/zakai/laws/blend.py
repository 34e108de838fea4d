"""A mixture of very many laws of one kind, such as an observation's law at each node of a grid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from zakai.laws.combined import Censored
from zakai.laws.named import Named, holds, kernel


class Blend(Named):
    """`parts` is a law of one number, each of whose arguments has a first axis as long as `weights`.

    A part that is invalid has no weight: the filter has checked that there is next to no mass where that is so.
    """

    def __init__(self, weights: Any, parts: Any) -> None:
        self.parts = parts
        weights = jnp.where(jax.vmap(lambda part: part._invalid())(parts), 0, weights)
        self.weights = weights / weights.sum()

    @property
    def discrete(self) -> bool:
        return self.parts.discrete

    @property
    def support(self) -> tuple[Any, Any]:
        low, high = jax.vmap(lambda part: part.support)(self.parts)
        return low.min(where=self.weights > 0, initial=np.inf), high.max(where=self.weights > 0, initial=-np.inf)

    @property
    def mean(self) -> Any:
        return self._average(lambda part: part.mean)

    @property
    def sd(self) -> Any:
        mean = self.mean
        return jnp.sqrt(self._average(lambda part: part.sd**2 + (part.mean - mean) ** 2))

    def _average(self, f: Any) -> Array:
        """NaN if the parts are censored, as their moments cannot be traced."""
        if holds(self.parts, Censored):
            return jnp.array(np.nan)
        return jnp.where(self.weights > 0, self.weights * jax.vmap(f)(self.parts), 0).sum()

    @kernel
    def tails(self, x: Any) -> tuple[Array, Array]:
        logs = jax.vmap(lambda part: part.tails(x), out_axes=-1)(self.parts)
        below, above = (jax.nn.logsumexp(log + jnp.log(self.weights), -1, where=self.weights > 0) for log in logs)
        return below, above

    def _quantile(self, q: Any) -> Array:
        """A count's distribution function is dear, so the search widens from a normal guess and then halves."""
        if not self.discrete:
            return super()._quantile(q)
        guess = jnp.round(jnp.maximum(jnp.nan_to_num(self.mean + self.sd * ndtri(q), posinf=0), 0))

        def narrow(bracket: tuple[Array, ...]) -> tuple[Array, ...]:
            low, high, reach = bracket
            middle = jnp.clip(jnp.floor((low + high) / 2), guess - reach, guess + reach)
            short = self.tails(middle)[0] < jnp.log(q) - 1e-13
            return jnp.where(short, middle, low), jnp.where(short, high, middle), 2 * reach + 1

        def wide(bracket: tuple[Array, ...]) -> Array:
            return (bracket[1] - bracket[0] > 1 + 1e-15 * abs(bracket[0])) & (bracket[2] < np.inf)

        start: tuple[Array, ...] = jnp.array(-1.0), jnp.array(np.inf), jnp.array(0.0)
        return lax.while_loop(wide, narrow, start)[1]

    def _invalid(self) -> Any:
        return jnp.isnan(self.weights).any()
