"""Fields as Fourier coefficients, on an interval or a rectangle.

A bounded field is continued by reflection to twice the length: evenly for Neumann ends, oddly for Dirichlet
ones. So one transform serves all three. A period of n points holds the modes |k| < n/2. Products are formed on a finer
grid, where none of degree two (3n/2 points) or three (2n points) aliases onto those modes (Orszag's rule).

Coefficients are laid out as `rfftn` gives them, scaled so that u(x) = sum c_k exp(ikx). Any axes may come first.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from zakai.errors import ModelError
from zakai.numerics.precision import namespace
from zakai.numerics.trees import Numbers

BOUNDARIES = ("periodic", "dirichlet", "neumann")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Space:
    """The user's grid, and the finer one for products. If `wide`, coefficients are held for all of the finer one."""

    points: Shape
    lengths: tuple[float, ...]
    boundary: str = "periodic"
    padding: float = 1.5
    wide: bool = False

    @property
    def dim(self) -> int:
        return len(self.points)

    @property
    def axes(self) -> Shape:
        """Of space in an array, which are its last."""
        return tuple(range(-self.dim, 0))

    @property
    def bounded(self) -> bool:
        return self.boundary != "periodic"

    @property
    def volume(self) -> float:
        return math.prod(self.lengths)

    @cached_property
    def period(self) -> Shape:
        """Points in one period of the continued field."""
        return tuple(2 * n - 2 if self.bounded else n for n in self.points)

    @cached_property
    def fine(self) -> Shape:
        """The same for the finer grid."""
        return tuple(_fast_size(self.padding * n) for n in self.period)

    @property
    def held(self) -> Shape:
        """The period whose coefficients are held."""
        return self.fine if self.wide else self.period

    @cached_property
    def indices(self) -> list[np.ndarray]:
        """Along each axis, the number of waves in a period; shaped to broadcast."""
        *full, half = self.held
        counts = [(np.arange(n) + n // 2) % n - n // 2 for n in full] + [np.arange(half // 2 + 1)]
        return list(np.ix_(*counts))

    @cached_property
    def wavenumbers(self) -> list[np.ndarray]:
        turn = np.pi if self.bounded else 2 * np.pi
        return [index * (turn / length) for index, length in zip(self.indices, self.lengths, strict=True)]

    @cached_property
    def squares(self) -> np.ndarray:
        """|k|² of each mode."""
        return np.asarray(sum(k**2 for k in self.wavenumbers))

    @cached_property
    def weights(self) -> np.ndarray:
        """The integral of u² is the sum of these times |c_k|²: most coefficients stand for their conjugates too."""
        return self.volume * np.where(2 * self.indices[-1] % self.held[-1] == 0, 1.0, 2.0)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many real eigenfunctions each coefficient stands for."""
        return self.kept * (1.0 * (self.indices[0] >= 0) if self.bounded else self.weights / self.volume)

    def below(self, fraction: float, shape: Shape | None = None) -> np.ndarray:
        """The modes with fewer waves along each axis than this fraction of the points in a period, or in `shape`."""
        inside = [abs(index) < fraction * n for index, n in zip(self.indices, shape or self.period, strict=True)]
        return inside[0] if self.dim == 1 else inside[0] & inside[1]

    @cached_property
    def kept(self) -> np.ndarray:
        """The modes that the user's grid holds."""
        constant = [index == 0 for index in self.indices]
        return self.below(0.5) & ~((self.boundary == "dirichlet") & (constant[0] | constant[-1]))

    def coordinates(self, shape: Shape | None = None) -> list[np.ndarray]:
        """Along each axis, of the user's grid or of that with `shape` points in a period. Any ends are points of it."""
        counts = [n // 2 + 1 if self.bounded else n for n in shape or self.period]
        return [np.linspace(0, length, n, self.bounded) for n, length in zip(counts, self.lengths, strict=True)]

    def cells(self, shape: Shape | None = None) -> np.ndarray:
        """The volume that each point stands for."""
        sides = [np.full(len(x), x[1]) for x in self.coordinates(shape)]
        for side in sides if self.bounded else ():
            side[[0, -1]] /= 2
        return sides[0] if self.dim == 1 else np.outer(*sides)

    def transform(self, values: Numbers) -> Numbers:
        """The coefficients of values on either grid."""
        return namespace(values).fft.rfftn(self._continued(values), axes=self.axes, norm="forward")

    def values(self, modes: Numbers, shape: Shape | None = None) -> Numbers:
        """The inverse, for coefficients in the layout of `shape`; by default the one that is held."""
        shape = shape or self.held
        return self._cut(namespace(modes).fft.irfftn(modes, shape, self.axes, norm="forward"))

    def to_fine(self, modes: Numbers) -> Numbers:
        """Values on the finer grid, from the held coefficients."""
        return self.values(modes if self.wide else self._resized(modes, self.fine), self.fine)

    def from_fine(self, values: Numbers) -> Numbers:
        """The held coefficients of values on the finer grid."""
        return self.transform(values) if self.wide else self._resized(self.transform(values), self.period)

    def aliases(self, modes: Numbers) -> Numbers:
        """What a grid half as fine along one axis, then along the other, would add to each coefficient."""
        xp = namespace(modes)
        if self.dim == 1:
            return xp.flip(modes, -1).conj()
        return xp.roll(xp.flip(modes, self.axes), 1, -2).conj() + xp.roll(modes, modes.shape[-2] // 2, -2)

    def analyse(self, values: np.ndarray) -> np.ndarray:
        """The held coefficients of values on the user's grid."""
        return self.transform(self._resampled(values, self.fine)) if self.wide else self.transform(values) * self.kept

    def sample(self, modes: np.ndarray) -> np.ndarray:
        """Values on the user's grid, less any waves too short for it."""
        return self._resampled(self.values(modes), self.period) if self.wide else self.values(modes)

    def _continued(self, values: Numbers) -> Numbers:
        xp = namespace(values)
        for axis in self.axes if self.bounded else ():
            inner = _part(values, slice(1, -1), axis)
            if self.boundary == "neumann":
                values = xp.concatenate([values, xp.flip(inner, axis)], axis)
            else:
                boundary = xp.zeros_like(_part(values, slice(1), axis))
                values = xp.concatenate([boundary, inner, boundary, -xp.flip(inner, axis)], axis)
        return values

    def _cut(self, values: Numbers) -> Numbers:
        for axis in self.axes if self.bounded else ():
            values = _part(values, slice(values.shape[axis] // 2 + 1), axis)
        return values

    def _resized(self, modes: Numbers, shape: Shape) -> Numbers:
        """The modes of the user's grid, in another layout."""
        xp, most = namespace(modes), [(n - 1) // 2 for n in self.period]
        modes = modes[..., : most[-1] + 1]
        if self.dim == 2:
            gap = xp.zeros((*modes.shape[:-2], shape[0] - 2 * most[0] - 1, modes.shape[-1]), modes.dtype)
            modes = xp.concatenate([modes[..., : most[0] + 1, :], gap, modes[..., -most[0] :, :]], -2)
        return xp.pad(modes, [(0, 0)] * (modes.ndim - 1) + [(0, shape[-1] // 2 - most[-1])])

    def _resampled(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Trigonometric interpolation. On the coarser grid, the two shortest waves are one."""
        values = self._continued(values)
        for axis, n in zip(self.axes, shape, strict=True):
            modes, fewer = np.fft.rfft(values, axis=axis, norm="forward"), min(n, values.shape[axis])
            if fewer % 2 == 0:
                _part(modes, slice(fewer // 2, fewer // 2 + 1), axis)[...] *= 2 if fewer == n else 0.5
            values = np.fft.irfft(modes, n, axis, norm="forward")
        return self._cut(values)


@dataclass
class Usage:
    """What terms have asked of a `Grid`."""

    order: int = 0  # of the highest derivative
    coordinates: bool = False  # so a term may vary in space faster than the field does


@dataclass(frozen=True)
class Grid:
    """Where a term of an equation is evaluated: finer than the grid of the initial values."""

    space: Space
    usage: Usage = field(default_factory=Usage)

    @property
    def x(self) -> np.ndarray:
        """The first coordinate, shaped to broadcast against a field."""
        return self._coordinate(0)

    @property
    def y(self) -> np.ndarray:
        """The second coordinate, likewise."""
        if self.space.dim == 1:
            raise ModelError("there is no y in one dimension")
        return self._coordinate(1)

    def _coordinate(self, axis: int) -> np.ndarray:
        self.usage.coordinates = True
        return np.ix_(*self.space.coordinates(self.space.fine))[axis]

    def integral(self, values: Numbers) -> Numbers:
        """Over the domain, of values (..., *grid)."""
        return (values * self.space.cells(self.space.fine)).sum(self.space.axes)

    def derivative(self, values: Numbers, axis: int = 0, order: int = 1) -> Numbers:
        """Along x (axis 0) or y (axis 1) of a periodic domain."""
        space = self.space
        if space.bounded:
            raise ModelError("derivatives need a periodic domain")
        self.usage.order = max(self.usage.order, order)
        k = Space(space.fine, space.lengths).wavenumbers[axis]
        return space.values((1j * k) ** order * space.transform(values), space.fine)


def _part(values: Numbers, part: slice, axis: int) -> Numbers:
    return values[(..., part) + (slice(None),) * (-1 - axis)]


def _fast_size(least: float) -> int:
    """The first even number from here with no prime factor above 5."""
    return next(n for n in range(2 * math.ceil(least / 2), 4 * math.ceil(least), 2) if 30**32 % n == 0)
