"""A mixture of very many laws of one kind, such as an observation's law at each node of a grid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from zakai.laws.combined import Censored, Mixture
from zakai.laws.continuous import Uniform, VonMises
from zakai.laws.named import Named, holds, kernel


class Blend(Named):
    """`parts` is a law of one number, each of whose arguments has a first axis as long as `weights`.

    A part that is invalid has no weight: the filter has checked that there is next to no mass where that is so.
    """

    @staticmethod
    def of(weights: Any, parts: Any) -> "Blend":
        return (Angles if holds(parts, VonMises) else Blend)(weights, parts)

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


class Angles(Blend):
    """A blend of laws on the circle, as a law on the turn that is centred on its mean. Its moments are circular."""

    @property
    def support(self) -> tuple[Any, Any]:
        return self.mean - np.pi, self.mean + np.pi

    @property
    def mean(self) -> Any:
        return jnp.angle(self._average(_resultant))

    @property
    def sd(self) -> Any:
        return jnp.sqrt(-2 * jnp.log(abs(self._average(_resultant))))

    def turned(self, y: Any) -> Array:
        """The same angle within the support."""
        return y - 2 * np.pi * jnp.round((y - self.mean) / (2 * np.pi))

    @kernel
    def tails(self, x: Any) -> tuple[Array, Array]:
        low, high = self.support
        cuts = jnp.stack([low, jnp.clip(x, low, high), high])

        def arcs(part: Any) -> Array:
            """The logs of its masses between the cuts, on its own turn and on the next to either side."""
            turns = jnp.round((part.mean - self.mean) / (2 * np.pi)) + np.array([[-1], [0], [1]])
            below, above = part.tails(cuts + 2 * np.pi * turns)
            left = below[:, :-1] < above[:, :-1]  # subtract in the tail where the masses are small
            large, small = jnp.where(left, below[:, 1:], above[:, :-1]), jnp.where(left, below[:, :-1], above[:, 1:])
            return jnp.where(large > small, large + jnp.log(-jnp.expm1(small - large)), -jnp.inf)

        weights = self.weights[:, None, None]
        below, above = jax.nn.logsumexp(jax.vmap(arcs)(self.parts) + jnp.log(weights), (0, 1), where=weights > 0)
        return below, above


def _resultant(law: Any) -> Any:
    """E exp(iY): exact for von Mises, normal and uniform laws, and their mixtures."""
    if isinstance(law, Mixture):
        return sum(w * _resultant(part) for w, part in zip(law.weights, law.parts, strict=True)) / sum(law.weights)
    length = jnp.sinc((law.high - law.low) / (2 * np.pi)) if isinstance(law, Uniform) else jnp.exp(-(law.sd**2) / 2)
    return length * jnp.exp(1j * law.mean)
