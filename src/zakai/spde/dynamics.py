"""An equation on a grid: dc = (−λ c + N(c, t)) dt + noise, for coefficients c of shape (paths, species, *modes)."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.noise import normal
from zakai.numerics.trees import Numbers, static
from zakai.spde.space import Grid, Space
from zakai.spde.terms import Term


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Dynamics:
    """Numbers are arrays, so that another viscosity or noise compiles nothing."""

    space: Space = static()
    source: Term | None = static()  # the equation's drift, reaction or forcing
    fluxes: tuple[Term, ...] = static()
    multiplier: Term | None = static()
    conservative: bool = static()
    decay: Numbers  # λ, (species, *modes)
    noise: Numbers  # q, likewise; None without noise
    stream: Numbers  # from a vorticity's coefficients to those of ψ; None unless the field is one
    ends: Numbers  # (species, 2): the coefficients are those of the field less the ramp between these. Or None
    viscosity: Numbers  # (species,)
    damping: Numbers  # (species,), which acts on the ramp too
    reads: Numbers  # 1 for the modes that N reads, else 0; None for all that are held
    writes: Numbers  # likewise, for the modes that it moves
    folds: Numbers = None  # likewise, for the modes in which the source's aliasing is exaggerated, to show its effect

    @property
    def linear(self) -> bool:
        """Whether N is zero."""
        return self.source is None and not self.fluxes and self.stream is None and self.ends is None

    def explicit(self, c: Array, t: Array) -> Array:
        """N(c, t), in the shape of c: all of the right-hand side but the decay and the noise."""
        if self.linear:
            return jnp.zeros_like(c)
        c = c if self.reads is None else scaled(self.reads, c)
        space, parts = self.space, []
        if self.source or self.fluxes:
            u = self.field(c)
            slopes = zip(self.fluxes, space.wavenumbers, strict=False)
            parts = [turned(-k, space.from_fine(self._apply(flux, u, t))) for flux, k in slopes]
        if self.source or self.ends is not None:
            source = self._apply(self.source, u, t) if self.source else 0.0
            if self.ends is not None:
                source = source - self.damping.reshape(-1, *[1] * space.dim) * ramp(space, self.ends, space.fine)
            sides = tuple(map(len, space.coordinates(space.fine)))
            modes = space.from_fine(jnp.broadcast_to(source, c.shape[:2] + sides))
            parts.append(modes if self.folds is None else modes + scaled(self.folds, space.aliases(modes)))
        if self.stream is not None:
            parts.append(self._advection(c))
        return scaled(self.writes, sum(parts[1:], parts[0]))

    def field(self, c: Array) -> Array:
        """The values on the fine grid."""
        u = self.space.to_fine(c)
        return u if self.ends is None else u + ramp(self.space, self.ends, self.space.fine)

    def loading(self, c: Array, t: Array) -> Array:
        """C(u) on the fine grid."""
        assert self.multiplier is not None
        return self._apply(self.multiplier, self.field(c), t)

    def blurring(self, C: Array, h: Array) -> Array:
        """The mean square of what the viscosity would change in C(u) within a time h."""
        space = replace(self.space, boundary="neumann" if self.space.bounded else "periodic", wide=True)
        modes, rates = space.transform(C), self.viscosity.reshape(-1, *[1] * space.dim) * space.squares
        power = space.weights / space.volume * (modes.real**2 + modes.imag**2)
        return (power * jnp.expm1(-h * rates) ** 2).sum(space.axes).mean()

    def frequency(self, c: Array, t: Array) -> Array:
        """The highest frequency at which transport carries the shortest waves past a point."""
        if self.stream is not None:
            speeds = list(map(self.space.values, self._velocity(c)))
        else:
            u = self.field(c)
            speeds = [jax.jvp(partial(self._apply, G, t=t), (u,), (jnp.ones_like(u),))[1] for G in self.fluxes]
        found = jnp.asarray(sum(abs(k).max() * abs(v) for k, v in zip(self.space.wavenumbers, speeds, strict=True)))
        return jnp.where(found < jnp.inf, found, 0).max()

    def draw(self, key: Array, paths: int) -> Array:
        """The coefficients of W(1)."""
        space = self.space
        white = normal(key, (paths, len(self.noise), *space.points)) * space.cells() ** -0.5
        return scaled(self.noise, space.transform(white))

    def _apply(self, term: Term, u: Array, t: Array) -> Array:
        return jax.vmap(lambda u: term(u, t, Grid(self.space)))(u)

    def _velocity(self, c: Array) -> tuple[Array, Array]:
        kx, ky = self.space.wavenumbers
        return turned(ky * self.stream, c), turned(-kx * self.stream, c)

    def _advection(self, c: Array) -> Array:
        """−u·∇Q."""
        space, (kx, ky) = self.space, self.space.wavenumbers
        u, v = map(space.to_fine, self._velocity(c))
        if self.conservative:
            Q = space.to_fine(c)
            return turned(-kx, space.from_fine(u * Q)) + turned(-ky, space.from_fine(v * Q))
        # For Q = ω, Basdevant's form needs four transforms instead of five.
        shear, strain = space.from_fine(u * v), space.from_fine(v * v - u * u)
        return scaled(kx**2 - ky**2, shear) + scaled(jnp.multiply(kx, ky), strain)


explicit, loading = jax.jit(Dynamics.explicit), jax.jit(Dynamics.loading)


def ramp(space: Space, ends: Numbers, shape: tuple[int, ...] | None = None) -> Numbers:
    """The straight line between each species' ends, of shape (species, *grid) or one that broadcasts to it."""
    x = np.ix_(*space.coordinates(shape))[0] / space.lengths[0]
    left, right = ends.T.reshape(2, -1, *[1] * space.dim)
    return left + (right - left) * x


def scaled(factor: Numbers, c: Array) -> Array:
    """Real times complex, without the four products that promotion to complex would cost."""
    return lax.complex(factor * c.real, factor * c.imag)


def turned(factor: Numbers, c: Array) -> Array:
    """i times real times complex."""
    return lax.complex(-factor * c.imag, factor * c.real)
