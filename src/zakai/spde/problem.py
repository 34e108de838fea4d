"""An equation with its initial values and times, checked; and whether the two make sense together."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from zakai.arguments import whole
from zakai.errors import InputError, ModelError
from zakai.model.model import blaming_the_function, located
from zakai.numerics.trees import Numbers
from zakai.spde.dynamics import Dynamics, ramp
from zakai.spde.equations import Equation
from zakai.spde.space import Grid, Space, Usage
from zakai.spde.terms import Term

FEWEST_POINTS = 4
MOST_VALUES = 2**28
"""In a result: paths times times times species times points."""

MOST_AT_ONCE = 2**24
"""Paths times species times the points of one period."""

_spaces = lru_cache(32)(Space)
"""Equal spaces share their wavenumbers and masks."""


@dataclass(frozen=True, eq=False)
class Problem:
    """Made by `of`, which checks what the user gave."""

    equation: Equation
    space: Space
    initial: np.ndarray  # (1 or paths, species, *points)
    times: np.ndarray
    paths: int | None
    truncated: bool

    @classmethod
    def of(cls, equation: Any, initial: Any, times: Any, paths: Any = None, truncated: Any = False) -> "Problem":
        if not isinstance(equation, Equation):
            raise InputError(f"{equation!r:.60} is not an equation. Make one, such as zk.spde.Burgers(viscosity=0.1).")
        if not isinstance(truncated, bool | np.bool_):
            raise InputError(f"truncated is {truncated!r}: it must be True or False.")
        paths = None if paths is None else whole("paths", paths)
        values = _shaped(equation, finite("initial", initial), paths)
        times = ordered(times)
        points = values.shape[2:]
        lengths = equation.lengths * (len(points) // len(equation.lengths))
        padding = 1.5 if equation.quadratic or not (equation.source or equation.flux or equation.multiplier) else 2.0
        space = _spaces(points, lengths, equation.boundary, padding)
        require_room(space, (paths or 1) * len(equation.species), len(times))
        problem = cls(equation, space, values, times, paths, bool(truncated) or equation.truncation)
        problem._require_fitting_values()
        return problem

    @property
    def span(self) -> float:
        return float(self.times[-1] - self.times[0])

    @property
    def terms(self) -> list[Term]:
        equation = self.equation
        return [term for term in (equation.source, *equation.fluxes(self.space.dim), equation.multiplier) if term]

    @cached_property
    def usage(self) -> Usage:
        """What the terms ask of the grid. It traces them, so a mistake in one shows here."""
        each = [_usage(term, self.space) for term in self.terms]
        return Usage(max((one.order for one in each), default=0), any(one.coordinates for one in each))

    @cached_property
    def base(self) -> Numbers:
        """What the coefficients leave out: the straight line between Dirichlet ends, or 0."""
        return ramp(self.space, self.equation.ends) if self.equation.ends.any() else 0.0

    def widened(self) -> Space:
        """The space that holds all modes of the finer grid."""
        space = self.space
        return _spaces(space.points, space.lengths, space.boundary, space.padding, True)

    def dynamics(self, space: Space | None = None) -> Dynamics:
        """On the modes of the user's grid, held in this space."""
        equation, space = self.equation, space or self.space
        _ = self.usage  # a mistake in a term shows here
        squares, writes = space.squares, space.kept
        noise = stream = None
        if equation.alpha is not None:
            writes = writes & (squares > 0)
            stream = 1 / np.where(squares > 0, squares * (1 + equation.alpha**2 * squares), np.inf)
        if equation.noisy:
            noise = np.where(writes, equation.amplitudes(np.sqrt(squares)), 0)
            if not np.isfinite(noise).all():
                k = np.sqrt(squares[~np.isfinite(noise).all(0)].min())
                raise ModelError(f"noise: its amplitude at |k| = {k:g} is not a finite number.")
        return Dynamics(
            space=space,
            source=equation.source,
            fluxes=equation.fluxes(space.dim),
            multiplier=equation.multiplier if equation.noisy else None,
            conservative=equation.conservative,
            decay=self.decay(squares),
            noise=noise,
            stream=stream,
            ends=equation.ends if equation.ends.any() else None,
            viscosity=equation.viscosity,
            damping=equation.damping,
            reads=None,
            writes=writes.astype(float),
        )

    def decay(self, squares: np.ndarray) -> np.ndarray:
        """λ for each species."""
        shape = (-1, *[1] * squares.ndim)
        return self.equation.viscosity.reshape(shape) * squares + self.equation.damping.reshape(shape)

    def require_well_posed(self) -> None:
        """Refuse noise so rough that the solution has no values at points, or lacks a derivative that F reads.

        With q ~ |k|^(−s), the linear equation's solution has s + 1 − d/2 derivatives in space; s − d/2 if ν = 0.
        """
        equation, dim = self.equation, self.space.dim
        if self.truncated or not equation.noisy:
            return
        shortest = np.pi * max(n / length for n, length in zip(self.space.points, self.space.lengths, strict=True))
        k = shortest * 1e4 * np.geomspace(1, 1.5, 16) * np.array([[1], [100]])
        with np.errstate(all="ignore"):
            near, far = equation.amplitudes(k).max(-1).T
            slopes = np.where(far > 0, np.log10(near / far) / 2, np.inf)
        smoothness = np.where(far < np.inf, slopes, -np.inf) + (equation.viscosity > 0) - dim / 2
        order, i = self.usage.order, smoothness.argmin()
        if smoothness[i] > order + 1e-3:
            return
        kind = "white noise" if abs(slopes[i]) < 1e-3 else f"noise of amplitude |k|^{-slopes[i]:.3g}"
        where = "one dimension" if dim == 1 else "two dimensions"
        if equation.viscosity[i] == 0:
            where += " without viscosity"
        if smoothness[i] > 1e-3:
            cause = f"has no derivative of order {order}, which the equation reads. Write transport as a flux, or give"
        else:
            cause = "has infinite variance at each point, so its values have no limit as the grid is refined. Give"
        raise ModelError(
            f"{equation.name} is ill-posed with {kind} in {where}: the solution {cause} noise that falls faster than "
            f"|k|^{smoothness[i] - slopes[i] - order:g}, or ask for this grid's finite truncation with truncated=True."
            if np.isfinite(slopes[i])
            else f"{equation.name} is ill-posed: the noise's amplitude grows without bound. Cut it off at some |k|."
        )

    def with_initial(self, initial: np.ndarray) -> "Problem":
        """With a start for each path, (paths, species, *points)."""
        return replace(self, initial=initial, paths=len(initial))

    def _require_fitting_values(self) -> None:
        equation, space, values = self.equation, self.space, self.initial
        scale = abs(values).max()
        if equation.alpha is not None and (mean := abs(values.mean(space.axes)).max()) > 1e-6 * scale:
            raise InputError(f"initial has mean {mean:.3g}, but a vorticity on a torus has mean 0. Subtract its mean.")
        if space.boundary == "dirichlet":
            if space.dim == 2 and np.ptp(equation.ends, axis=1).any():
                raise ModelError("In two dimensions, ends is one number for the whole boundary.")
            off = max(abs(np.take(values - self.base, [0, -1], axis)).max() for axis in space.axes)
            if off > 1e-6 * scale:
                raise InputError(
                    f"initial differs by {off:.3g} from the values held at the Dirichlet walls, which are its first "
                    "and last points. Make them agree, or give other ends."
                )


@lru_cache(256)
def _usage(term: Term, space: Space) -> Usage:
    grid, shape = Grid(space), (len(term.species), *map(len, space.coordinates(space.fine)))
    with located(term.name), blaming_the_function():
        jax.eval_shape(lambda u, t: term(u, t, grid), jax.ShapeDtypeStruct(shape, float), np.zeros(()))
    return grid.usage


def require_room(space: Space, fields: int, times: int) -> None:
    """Refuse so many fields (paths × species) at so many times, if they would not fit in memory."""
    if (count := fields * math.prod(space.period)) > MOST_AT_ONCE:
        raise InputError(
            f"These paths hold {count:,} values at once, and the limit is {MOST_AT_ONCE:,}. Give fewer paths or points."
        )
    if (count := fields * times * math.prod(space.points)) > MOST_VALUES:
        raise InputError(
            f"The result would hold {count:,} values, and the limit is {MOST_VALUES:,}. Give fewer times or paths."
        )


def finite(name: str, given: Any) -> np.ndarray:
    """Refuse anything but an array of finite real numbers."""
    try:
        values = np.asarray(given)
    except (TypeError, ValueError):
        values = np.asarray(None)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must be an array of real numbers, not {given!r:.60}.")
    if not (sound := np.isfinite(values) & ~np.ma.getmaskarray(given)).all():
        place = np.unravel_index(sound.argmin(), values.shape)
        found = "masked" if np.isfinite(values[place]) else values[place]
        raise InputError(f"{name}{list(map(int, place)) or ''} is {found}: every value must be finite.")
    return values.astype(float)


def ordered(given: Any) -> np.ndarray:
    """Refuse anything but a list of times that never go back."""
    times = finite("times", given)
    if times.ndim != 1 or not times.size:
        raise InputError(f"times has shape {times.shape}: give a list whose first entry is the start, such as [0, 1].")
    if (backwards := np.flatnonzero(times[1:] < times[:-1])).size:
        i = backwards[0] + 1
        raise InputError(f"times are out of order: times[{i}] = {times[i]:g} follows {times[i - 1]:g}.")
    return times


def _shaped(equation: Equation, values: np.ndarray, paths: int | None) -> np.ndarray:
    """As (1 or paths, species, *points)."""
    count, shape = len(equation.species), values.shape
    axes = values.ndim - (count > 1)
    own = paths is not None and axes > 1 and shape[0] == paths  # a start for each path
    if own and equation.dim is None and axes == 2 and (count == 1 or shape[0] == shape[1] == count):
        raise InputError(
            f"initial has shape {shape}: is that a start for each of {paths} paths, or one start in two dimensions? "
            "Give the equation dim=1 or dim=2."
        )
    own = own and axes - 1 == (equation.dim or axes - 1) and (count == 1 or shape[1] == count)
    dim = axes - own
    if dim not in ((equation.dim,) if equation.dim else (1, 2)) or (count > 1 and shape[own] != count):
        lead = f"{count}, " * (count > 1)
        forms = [f"({lead}{sides})" for d, sides in ((1, "points"), (2, "x, y")) if equation.dim in (None, d)]
        raise InputError(
            f"initial has shape {shape}, but {equation.name} needs {' or '.join(forms)}. With paths=N, an axis of "
            "length N may come first."
        )
    if min(shape[-dim:]) < FEWEST_POINTS:
        raise InputError(f"initial has shape {shape}: a grid needs at least {FEWEST_POINTS} points along each axis.")
    return values.reshape(-1, count, *shape[-dim:])
