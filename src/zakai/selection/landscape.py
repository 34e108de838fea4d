"""Where a fitness is high, at a place and on a scale that are not known beforehand. All of it runs on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.errors import AccuracyError
from zakai.numerics.jaxprs import switches
from zakai.numerics.quadrature import crossings
from zakai.selection.fitness import Fitness, Population, undefined

CHUNK = 4096
"""Points in each call of a compiled fitness."""

STARTS = 256

MOST_POLISHED = 50
"""Dimensions. Beyond them a Hessian at each start is too costly."""

FAR = 1e9
"""Peaks are looked for between 1 / FAR and FAR from the origin."""

Height = Callable[[np.ndarray], np.ndarray]


def no_ground_state(reason: str) -> AccuracyError:
    return AccuracyError(
        f"There is no ground state: {reason}. The fitness must fall far out, or bounds must hold it in."
    )


def heights(fitness: Fitness, x: np.ndarray, t: float = 0.0, population: Population | None = None) -> np.ndarray:
    """The fitness at points (..., dim), by one compiled program whatever their number."""
    flat = x.reshape(-1, x.shape[-1])
    chunks = np.resize(flat, (-(-len(flat) // CHUNK), CHUNK, x.shape[-1]))
    values = np.concatenate([_chunk(fitness, chunk, t, population) for chunk in chunks])
    return values[: len(flat)].reshape(x.shape[:-1])


@partial(jax.jit, static_argnums=0)
def _chunk(fitness: Fitness, x: Array, t: Array, population: Population | None) -> Array:
    return jax.vmap(fitness, (0, None))(x, t) if population is None else fitness.off(x, t, population)


@partial(jax.jit, static_argnums=0)
def _slopes(fitness: Fitness, x: Array) -> tuple[Array, Array]:
    return jax.vmap(jax.grad(fitness))(x), jax.vmap(jax.hessian(fitness))(x)


@partial(jax.jit, static_argnums=0)
def _corners(fitness: Fitness, centre: Array, probes: Array) -> Array:
    signs = jax.vmap(jax.vmap(lambda x: switches(fitness.__call__)(x)))
    own = np.eye(fitness.dim, dtype=bool)[:, None]
    return crossings(lambda along: signs(jnp.where(own, along[..., None], centre)), probes, 32)


def climb(height: Height, x: np.ndarray, radius: np.ndarray, rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """From each of x (n, dim), go uphill by the best of some random steps. Returns the ends and their heights."""
    rng = np.random.default_rng(0)
    level, each = height(x), np.arange(len(x))
    shape = len(x), CHUNK // len(x), x.shape[1]
    for _ in range(rounds):
        steps = rng.uniform(-1, 1, shape) * 10 ** rng.uniform(-1, 0.6, (*shape[:2], 1)) * radius[:, None, None]
        found = height(x[:, None] + steps)
        step, top = steps[each, found.argmax(1)], found.max(1)
        better = top > level
        x, level = x + better[:, None] * step, np.maximum(top, level)
        radius = np.where(better, np.sqrt(radius * abs(step).max(1)), radius / 4)
    return x, level


def directions(count: tuple[int, ...], dim: int) -> np.ndarray:
    """Unit vectors (*count, dim), scattered evenly and the same in every call."""
    z = np.random.default_rng(1).normal(size=(*count, dim))
    return z / np.linalg.norm(z, axis=-1, keepdims=True)


class Peaks(NamedTuple):
    x: np.ndarray  # (peaks, dim), the highest first
    widths: np.ndarray  # where the fall in fitness pays for the kinetic energy
    energy: float  # the best one's share of that: the scale of the spectrum


@dataclass(frozen=True)
class Landscape:
    """The fitness in coordinates u, with x = origin + axes @ u, in which the generator of mutation is Δ/2."""

    fitness: Fitness
    bounds: np.ndarray  # of x
    origin: np.ndarray
    axes: np.ndarray

    def place(self, u: np.ndarray) -> np.ndarray:
        """From u (..., dim) to x."""
        return self.origin + u @ self.axes.T

    def inner(self, x: np.ndarray) -> np.ndarray:
        """From x (..., dim) to u."""
        return (x - self.origin) @ np.linalg.inv(self.axes).T

    @property
    def boundaries(self) -> np.ndarray:
        """The bounds of u, (dim, 2). Axes are turned only where there are none."""
        return (self.bounds - self.origin[:, None]) / np.linalg.norm(self.axes, axis=1)[:, None]

    def raw(self, u: np.ndarray) -> np.ndarray:
        """The fitness at u (..., dim), whatever the bounds."""
        return heights(self.fitness, self.place(u))

    def __call__(self, u: np.ndarray) -> np.ndarray:
        """Outside the bounds, and where it is undefined, the fitness counts as lethal."""
        x = self.place(u)
        values = heights(self.fitness, x)
        inside = ((x >= self.bounds[:, 0]) & (x <= self.bounds[:, 1])).all(-1)
        return np.where(inside & ~np.isnan(values), values, -np.inf)

    def peaks(self) -> Peaks:
        """Those near which one of the two lowest states may live. An `AccuracyError` says if there is none."""
        centre = np.clip(0, *self.bounds.T)
        u = self._starts(centre)
        u, level = climb(self, u, 0.03 * abs(u - self.inner(centre)).max(1), 25)
        u, level = climb(self, u, 0.1 * np.nan_to_num(self._widths(u, level).min(1), posinf=0), 30)
        if not (level > -np.inf).any():
            raise undefined(self.place(u[STARTS // 2]))
        if self.fitness.dim <= MOST_POLISHED:
            u, level = self._polished(u, level)
        return self._contenders(u, level, far=abs(self.place(u) - centre).max(1) > FAR / 30)

    def _starts(self, centre: np.ndarray) -> np.ndarray:
        """(STARTS, dim): the best of some random points in each half of each shell about the centre."""
        dim = self.fitness.dim
        low, high = self.bounds.T
        radii = np.geomspace(1 / FAR, FAR, STARTS * 64).reshape(STARTS // 2, 1, -1, 1)
        halves = directions((STARTS // 2, 2, radii.shape[2]), dim)
        halves[..., 0] = abs(halves[..., 0]) * np.array([[1], [-1]])
        x = (centre + halves * radii).reshape(STARTS, -1, dim)
        # What falls beyond a boundary is reflected or, between two, spread evenly.
        even = low + (high - low) * np.random.default_rng(2).random(x.shape)
        mirrored = np.where(x < low, 2 * low - x, 2 * high - x)
        u = self.inner(np.where((x < low) | (x > high), np.where(np.isfinite(even), even, mirrored), x))
        return u[np.arange(STARTS), self(u).argmax(1)]

    def _contenders(self, u: np.ndarray, level: np.ndarray, far: np.ndarray) -> Peaks:
        """The distinct peaks among these points whose zero-point energy is near the least."""
        dim, widths = self.fitness.dim, self._widths(u, level)
        energy = np.where(np.isfinite(widths).all(1) & (level > -np.inf), (0.5 / widths**2).sum(1) - level, np.inf)
        best = np.argmin(energy)
        if level.max() == np.inf:
            raise no_ground_state("the fitness is not bounded above")
        if not np.isfinite(energy[best]) or level[far].max(initial=-np.inf) >= level[best]:
            raise no_ground_state("the fitness is as high far out as anywhere")
        around = self(u[:, None] + 0.1 * np.nan_to_num(widths, posinf=0)[:, None] * np.r_[np.eye(dim), -np.eye(dim)])
        sloping = around.max(1) - level > 1e-3 / widths.min(1) ** 2
        chosen = (energy <= energy[best] + 3 / widths[best].min() ** 2) & ~far & ~(sloping & (level < level[best]))
        kept = np.flatnonzero(chosen)[np.argsort(-level[chosen])]
        repeats = np.tril((abs(u[kept, None] - u[kept]) < 0.3 * widths[kept]).all(-1), -1).any(1)
        return Peaks(u[kept[~repeats]], widths[kept[~repeats]], float((0.5 / widths[best] ** 2).sum()))

    def threshold(self) -> float:
        """Where the continuum begins, if the fitness levels off far out."""
        return float(-self(self.inner(FAR * directions((CHUNK,), self.fitness.dim))).max())

    def _polished(self, u: np.ndarray, level: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By Newton's steps, which place a smooth peak to the last digit, although its height no longer changes.

        A centre of symmetry needs that. `numerics.newton` cannot serve: it chooses each step by the height gained,
        stops once that is 1e-6, and takes the peak's width to be about one.
        """
        for _ in range(6):
            slope, bend = (np.nan_to_num(a, posinf=0, neginf=0) for a in _slopes(self.fitness, self.place(u)))
            bends, turn = np.linalg.eigh(-bend)
            step = (turn @ (turn.mT @ slope[..., None] / np.where(bends > 0, bends, np.inf)[..., None]))[..., 0]
            trial = u + step @ np.linalg.inv(self.axes).T
            found = self(trial)
            better = found >= level - 1e-14 * (abs(level) + abs(bend).max((1, 2)) * abs(self.place(u)).max(1) ** 2)
            u, level = np.where(better[:, None], trial, u), np.where(better, found, level)
        return u, level

    def _widths(self, u: np.ndarray, level: np.ndarray) -> np.ndarray:
        """Along each axis, on the wider side; infinite where the fitness never falls."""
        dim = u.shape[1]
        sides = np.stack([np.eye(dim), -np.eye(dim)])[:, None]
        radii, found = np.geomspace(1e-14, 1e14, 47), np.full((2, len(u), dim), np.inf)
        for radius in radii:
            fall = level[:, None] - self(u[:, None] + radius * sides)
            found = np.where(np.isinf(found) & (fall > 0.5 / radius**2 + 1e-13 * abs(level)[:, None]), radius, found)
            if np.isfinite(found).all():
                break
        ratio = radii[1] / radii[0]
        for _ in range(4):
            ratio = np.sqrt(ratio)
            trial = np.where(np.isfinite(found), found / ratio, 1)
            fall = level[:, None] - self(u[:, None] + trial[..., None] * sides)
            found = np.where(np.isfinite(found) & (fall > 0.5 / trial**2), trial, found)
        return found.max(0)

    def turned(self, peaks: Peaks) -> tuple["Landscape", Peaks]:
        """With the axes along the line of the peaks, or along the principal axes of a single one."""
        if self.fitness.dim == 1 or np.isfinite(self.bounds).any() or self.fitness.kinked or len(peaks.x) > 2:
            return self, peaks
        single = len(peaks.x) == 1
        bend = np.asarray(_slopes(self.fitness, np.resize(self.place(peaks.x[:1]), (STARTS, self.fitness.dim)))[1][0])
        form = -self.axes.T @ bend @ self.axes if single else np.cov(peaks.x.T)
        least = peaks.energy**2 if single else 0
        if not (abs(np.triu(form, 1)).max() > 1e-3 * np.trace(form) and np.trace(form) > least):
            return self, peaks
        other = Landscape(self.fitness, self.bounds, self.origin, self.axes @ np.linalg.eigh(form)[1])
        u = other.inner(self.place(peaks.x))
        widths = other._widths(u, other(u))
        if not np.isfinite(widths).all():
            raise no_ground_state("the fitness is flat along a ridge")
        return other, Peaks(u, widths, peaks.energy)

    def centred(self, peaks: Peaks) -> tuple["Landscape", Peaks, list[np.ndarray]]:
        """About a centre of symmetry, with the changes of sign that leave the fitness as it is, up to rounding."""
        dim, rng = self.fitness.dim, np.random.default_rng(3)
        first, second = rng.integers(len(peaks.x), size=(2, CHUNK // 2))
        share = rng.random((len(first), 1)) * (rng.random((len(first), 1)) < 0.3)
        u = peaks.x[first] + share * (peaks.x[second] - peaks.x[first])
        u = np.clip(u + 2 * peaks.widths[first] * rng.normal(size=u.shape), *self.boundaries.T)
        values = self.raw(u)
        size = np.nan_to_num(abs(values) + abs(values - np.nanmax(values)), posinf=0) + peaks.energy
        slack = 2e-14 * size * (1 + abs(self.inner(np.zeros(dim)) - u).max(1) / peaks.widths.min())

        marks = [
            np.sort(np.r_[pins, boundaries])
            for pins, boundaries in zip(self.kinks(peaks), self.boundaries, strict=True)
        ]

        def mirrors(centre: np.ndarray) -> list[np.ndarray]:
            lines = zip(marks, centre, peaks.widths[0], strict=True)
            even = np.array([np.allclose(line - c, c - line[::-1], 0, 1e-11 * w) for line, c, w in lines])
            flips = (np.array(signs) for signs in product((1, -1), repeat=dim) if even[np.less(signs, 0)].all())
            seen = ((signs, self.raw(centre + (u - centre) * signs)) for signs in flips)
            return [signs for signs, there in seen if np.isclose(there, values, 0, slack, equal_nan=True).all()]

        # Midway between the kinks and boundaries or, along an axis that has none, between the peaks.
        fixed = (line[np.isfinite(line)] for line in marks)
        places = [line if line.size else tops for line, tops in zip(fixed, peaks.x.T, strict=True)]
        middle = np.array([(line.min() + line.max()) / 2 for line in places])
        centre, symmetries = max(((c, mirrors(c)) for c in (0 * middle, middle)), key=lambda pair: len(pair[1]))
        other = Landscape(self.fitness, self.bounds, self.place(centre), self.axes)
        x = np.concatenate([(peaks.x - centre) * signs for signs in symmetries])
        return other, Peaks(x, np.tile(peaks.widths, (len(symmetries), 1)), peaks.energy), symmetries

    def kinks(self, peaks: Peaks) -> list[np.ndarray]:
        """Along each axis through the best peak, where the fitness may jump or kink."""
        if not self.fitness.kinked:
            return [np.zeros(0)] * self.fitness.dim
        reach = peaks.widths[0] + np.ptp(peaks.x, axis=0)
        probes: Any = self.place(peaks.x[0] + reach * np.sinh(np.linspace(-7.01, 7, CHUNK))[:, None] / 4).T
        found = np.asarray(_corners(self.fitness, self.place(peaks.x[0]), probes))
        return [line[kept] for line, kept in zip(self.inner(found.T).T, found > probes[:, :1], strict=True)]
