"""A mixture of very many laws of one kind, such as an observation's law at each node of a grid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from zakai.laws.combined import Censored, Mixture
from zakai.laws.continuous import Cauchy, Laplace, StudentT, Uniform, VonMises
from zakai.laws.named import Named, holds, kernel
from zakai.laws.wrapped import Wrapped, periods, shortest, unwrapped


class Blend(Named):
    """`parts` is a law of one number, each of whose arguments has a first axis as long as `weights`.

    A part that is invalid has no weight: the filter has checked that there is next to no mass where that is so.
    """

    @staticmethod
    def of(weights: Any, parts: Any) -> "Blend":
        return (Angles if holds(parts, VonMises) or holds(parts, Wrapped) else Blend)(weights, parts)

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
        """A count's distribution function is costly, so the search widens from a normal guess and then halves."""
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
    """A blend of laws on the circle, as a law on the turn that is centred on its mean. Its moments are circular.

    If its `period` is 0 it is a plain blend.
    """

    def __init__(self, weights: Any, parts: Any) -> None:
        super().__init__(weights, unwrapped(parts))
        self.period = 2 * np.pi if holds(parts, VonMises) else jax.vmap(periods)(parts)[0]

    @property
    def support(self) -> tuple[Any, Any]:
        low, high = super().support
        return self._round(self.mean - self.period / 2, low), self._round(self.mean + self.period / 2, high)

    @property
    def mean(self) -> Any:
        return self._round(self._radius * jnp.angle(self._resultant), super().mean)

    @property
    def sd(self) -> Any:
        return self._round(self._radius * jnp.sqrt(-2 * jnp.log(abs(self._resultant))), super().sd)

    def placed(self, y: Any) -> Array:
        """The same angle within the support."""
        return self._round(self.mean + shortest(y - self.mean, self.period), y)

    @property
    def _radius(self) -> Any:
        return self._round(self.period, 1.0) / (2 * np.pi)

    @property
    def _resultant(self) -> Array:
        return self._average(lambda part: _resultant(part, self._radius))

    def _round(self, on_the_circle: Any, on_the_line: Any) -> Array:
        return jnp.where(self.period > 0, on_the_circle, on_the_line)

    @kernel
    def tails(self, x: Any) -> tuple[Array, Array]:
        low, high = self.support
        cuts = jnp.stack([low, jnp.clip(x, low, high), high])
        most = 1 if holds(self.parts, VonMises) else 4

        def arcs(part: Any) -> Array:
            """The logs of its masses between the cuts on each near turn, and of an even share of all the rest."""
            own = jnp.round((part.landmarks()[0][0] - self.mean) / self.period)
            below, above = part.tails(cuts + self.period * (own + np.arange(-most, most + 1)[:, None]))
            left = below[:, :-1] < above[:, :-1]  # subtract in the tail where the masses are small
            large, small = jnp.where(left, below[:, 1:], above[:, :-1]), jnp.where(left, below[:, :-1], above[:, 1:])
            near = jnp.where(large > small, large + jnp.log(-jnp.expm1(small - large)), -jnp.inf)
            return jnp.vstack([near, jnp.logaddexp(below[0, 0], above[-1, -1]) + jnp.log(jnp.diff(cuts) / self.period)])

        weights = self.weights[:, None, None]
        found = jax.nn.logsumexp(jax.vmap(arcs)(self.parts) + jnp.log(weights), (0, 1), where=weights > 0)
        below, above = self._round(found, jnp.stack(super().tails(x)))
        return below, above


def _resultant(law: Any, radius: Any) -> Any:
    """E exp(iY / radius), the characteristic function."""
    match law:
        case Mixture():
            return sum(w * _resultant(p, radius) for w, p in zip(law.weights, law.parts, strict=True)) / sum(
                law.weights
            )
        case Uniform():
            length = jnp.sinc((law.high - law.low) / (2 * np.pi * radius))
        case Cauchy():
            length = jnp.exp(-law.scale / radius)
        case Laplace():
            length = 1 / (1 + (law.scale / radius) ** 2)
        case StudentT():
            # It is normal given its precision, whose log is integrated by the trapezoid rule in asinh.
            z = np.linspace(-4, 4, 161)
            log = np.sinh(z) * jnp.sqrt(2 / law.df)
            weights = jax.nn.softmax(law.df / 2 * (log - jnp.exp(log)) + np.log(np.cosh(z)))
            length = weights @ jnp.exp(-((law.scale / radius) ** 2) / 2 * jnp.exp(-log))
        case _:
            length = jnp.exp(-((law.sd / radius) ** 2) / 2)  # exact for von Mises and normal laws
    return length * jnp.exp(1j * law.landmarks()[0][0] / radius)
