"""Find the narrow bumps of a traced function, by interval branch and bound (Hansen and Walster, 2004).

No sampling sees every bump, but a bound does. On a cell that hides one, the bound of some intermediate result lies far
outside its values at the cell's corners. Such cells are divided until the two agree. Intermediate results are searched,
and not the final ones, since a bump fills the whole range of the step that makes it, however little it counts later.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from zakai.numerics.proofs.intervals import Interval
from zakai.numerics.proofs.ranges import Ranges

SHARE = 0.25
"""An excess counts if it is this share of the largest value that the result has been seen to take."""

REACH = 1e7
"""The first cells grow with their distance from the centre, up to so many scales."""

FINEST, POLES = 1e-13, 1e-3
"""Shares of its first size at which a cell is given up: any, and one where the result is unbounded or undefined."""

CELLS = 4096
"""The most cells that are searched at once."""

SAMPLE = 8
"""Evenly spaced rows that are searched first, with those at which some argument is least, greatest or nearest 0."""

JOINT = 6
"""The most states that one bump may involve."""

NARROW = 0.25
"""A bump is reported if its sd is under this share of the scale plus its distance from the centre."""

_HALF_MAXIMUM = 2.355
"""The full width of a Gaussian at half its height, in sds."""

_DISTANCES = 4 * 2.0 ** (-np.arange(96)[::-1] / 2)
"""The distances from a peak, in first cells, at which its profile is read."""


class Bump(NamedTuple):
    """It has roughly the shape exp(-½ |rootᵀ (x - centre)|²). A ridge has fewer columns in its root than states."""

    row: int  # of the function's other arguments
    result: int  # the intermediate result that shows it
    centre: np.ndarray  # (states,)
    root: np.ndarray  # (states, directions in which it is narrow)

    @property
    def across(self) -> np.ndarray:
        """The step of one sd in the last of those directions."""
        return np.linalg.pinv(self.root)[-1]

    def holds(self, x: np.ndarray) -> bool:
        """Whether the point is on it, as far as the direction of a ridge is known."""
        offset = x - self.centre
        return bool((abs(offset @ self.root) < 3 + 1e-4 * abs(offset) @ abs(self.root)).all())


class Peaks(NamedTuple):
    """Places where an intermediate result is far from its usual value."""

    rows: np.ndarray
    results: np.ndarray
    x: np.ndarray  # (peaks, states)
    usual: np.ndarray
    sizes: np.ndarray  # (peaks, states) of the first cells in which they were found

    def __call__(self, index: Any) -> "Peaks":
        return Peaks(*(field[index] for field in self))


@dataclass(frozen=True)
class Search:
    """Of the function `ranges` within `bounds`, with each row of its arguments `rest` in turn.

    Each first cell gives one point of a ridge. So the boxes `near`, which belong to the rows `owners`, are searched as
    well, and show a curved ridge where it matters.
    """

    ranges: Ranges
    rest: Sequence[np.ndarray]
    shared: Any
    centre: np.ndarray
    scale: np.ndarray
    bounds: Interval
    near: Interval
    owners: np.ndarray

    def bumps(self) -> list[Bump]:
        """If there are many rows, all are searched only if a sample of them has a narrow peak, even an idle one."""
        found, every = list[Bump](), np.arange(len(self.rest[0]))
        columns = np.nan_to_num(np.column_stack(self.rest))
        sample = np.unique(
            [*every[:: -(-len(every) // SAMPLE)], *abs(columns).argmin(0), *columns.argmin(0), *columns.argmax(0)]
        )
        for axes in self._groups():
            batches = list(self._narrow(axes, sample))
            if batches and len(sample) < len(every):
                batches = list(self._narrow(axes, every))
            for peaks in batches:
                found += self._bumps(axes, peaks)
        return found

    def _narrow(self, axes: list[int], rows: np.ndarray) -> Iterator[Peaks]:
        """Batches of the peaks in these rows that are narrow and isolated."""
        for batch in self._first_cells(axes, rows):
            peaks = self._peaks(axes, *batch)
            if len(peaks.x):
                sd = np.ptp(self._halfway(peaks, np.eye(len(self.centre))[axes], 0), axis=-1) / _HALF_MAXIMUM
                narrow = (sd < NARROW * (self.scale + abs(peaks.x - self.centre))[:, axes]).any(1)
                if narrow.any():
                    yield peaks(narrow)

    def _groups(self) -> list[list[int]]:
        """The sets of states to search together: all that any result reads or, if those are many, each result's."""
        dim = len(self.centre)
        if dim == 1:
            return [[0]]
        # A result reads a state if its bounds widen with that state's, or if it is NaN when that state is.
        x, rows = self._inside(self.centre + 0.3 * self.scale), np.zeros(dim + 1, int)
        one = np.eye(dim + 1, dim, -1, dtype=bool)
        wide = self._at(Interval(*(self._inside(x + side * REACH * self.scale * one) for side in (-1, 1))), rows)
        widths, undefined = wide.high - wide.low, np.isnan(self._at(np.where(one, np.nan, x), rows).low)
        reads = (widths[1:] > widths[0]) | undefined[1:] & ~undefined[0]
        if reads.any(1).sum() <= 4:
            reads = reads.any(1, keepdims=True)
        return [np.flatnonzero(states).tolist() for states in np.unique(reads.T, axis=0) if 0 < states.sum() <= JOINT]

    def _first_cells(self, axes: list[int], every: np.ndarray) -> Iterator[tuple[np.ndarray, Interval]]:
        """Batches of cells, with the row of each. The more rows there are, the fewer cells each has."""
        count, searched = len(every), np.isin(np.arange(len(self.centre)), axes)
        along = int(np.clip(min(4 * CELLS / count, CELLS / 4) ** (1 / len(axes)), 2, 64))
        least, most = (
            np.arcsinh(np.clip((end - self.centre) / self.scale, -REACH, REACH))
            for end in (self.bounds.low, self.bounds.high)
        )
        edges = self._inside(self.centre + self.scale * np.sinh(np.linspace(least, most, along + 1)))
        index = self._on(axes, list(product(range(along), repeat=len(axes)))).astype(int)
        batch = max(CELLS // 2 // len(index), 1)
        for start in range(0, count, batch):
            rows = every[start : start + batch]
            own = np.isin(self.owners, rows) & (len(axes) > 1)
            low, high = (
                np.vstack([np.tile(np.take_along_axis(edges, index + k, 0), (len(rows), 1)), self._inside(end[own])])
                for k, end in enumerate((self.near.low, self.near.high))
            )
            cells = Interval(np.where(searched, low, self.centre), np.where(searched, high, self.centre))
            yield np.append(np.repeat(rows, len(index)), self.owners[own]), cells

    def _peaks(self, axes: list[int], rows: np.ndarray, cells: Interval) -> Peaks:
        """For each first cell and each result, the place of its greatest departure from its usual value, if large."""
        parts, results = {1: 16, 2: 4}.get(len(axes), 2), self.ranges.size
        places = self._on(axes, [*product((0.0, 1.0), repeat=len(axes)), (0.47,) * len(axes)])
        children = self._on(axes, list(product(np.arange(parts) / parts, repeat=len(axes))))
        low, sizes, origin, share = cells.low, cells.high - cells.low, np.arange(len(rows)), 1.0
        largest, departure = np.zeros(results), np.zeros((len(rows), results))
        usual, peaks = departure, np.zeros((len(rows), results, len(self.centre)))

        while len(origin):
            widths = share * sizes[origin]
            x = low[:, None] + places * widths[:, None]
            values = self._values(x, rows[origin])
            usual = np.median(values, 1) if share == 1 else usual
            away = np.nan_to_num(abs(values - usual[origin, None]))
            np.maximum.at(departure, origin, away.max(1))
            cell, result = np.nonzero(away.max(1) == departure[origin])
            peaks[origin[cell], result] = x[cell, away.argmax(1)[cell, result]]
            largest = np.fmax(largest, np.fmax.reduce(abs(values), (0, 1)))

            bounds = self._at(Interval(low, low + widths), rows[origin])
            excess = np.maximum(bounds.high - np.fmax.reduce(values, 1), np.fmin.reduce(values, 1) - bounds.low)
            hides = excess > SHARE * largest + 1e-200
            singular = np.isinf(bounds.low) & np.isinf(bounds.high) | np.isnan(values).any(1)
            hopeless = hides & (share < np.where(singular, POLES, FINEST))
            cell, result = np.nonzero(hopeless)
            departure[origin[cell], result] = np.inf

            cell, result = np.nonzero(hides & ~hopeless)
            order = np.argsort(-excess[cell, result])
            cell = np.unique(cell[order[_fairly((origin[cell] * results + result)[order], CELLS // len(children))]])
            low = (low[cell, None] + children * widths[cell, None]).reshape(-1, low.shape[1])
            origin, share = np.repeat(origin[cell], len(children)), share / parts

        cell, result = np.nonzero((departure > SHARE * largest + 1e-200) & (departure < np.inf))
        found = Peaks(rows[cell], result, peaks[cell, result], usual[cell, result], sizes[cell])
        found = found(np.argsort((((found.x - self.centre) / self.scale) ** 2).sum(1)))
        return found(_fairly(found.rows * results + found.results, 256))

    def _bumps(self, axes: list[int], peaks: Peaks) -> list[Bump]:
        """Of those peaks that show in what the function returns, each once."""
        unit, found = np.eye(len(self.centre))[axes], list[Bump]()
        for k, sides in enumerate(self._halfway(peaks, unit, 5)):
            if not any(bump.row == peaks.rows[k] and bump.holds(peaks.x[k]) for bump in found[-64:]):
                held = np.isfinite(sides).all(1)
                bump = self._shaped(peaks([k]), unit[held], sides[held])
                if self._shows(bump):
                    found.append(bump)
        return found

    def _halfway(self, peaks: Peaks, unit: np.ndarray, refinements: int) -> np.ndarray:
        """(peaks, axes, 2) steps to either side at which a result has fallen halfway for good, or else NaN."""
        top, usual = (a[:, None, None, None] for a in (self._read(peaks, peaks.x), peaks.usual))

        def fallen(steps: np.ndarray) -> np.ndarray:
            x = peaks.x[:, None, None, None] + steps[..., None] * unit[:, None, None]
            return (self._read(peaks, x) - usual) / (top - usual) < 0.5

        steps = (peaks.sizes @ unit.T)[..., None, None] * np.array([[-1], [1]]) * _DISTANCES
        below = fallen(steps)
        beyond = np.maximum.accumulate(below, -1)
        isolated = below.any(-1) & ~below[..., 0] & ((beyond & ~below).sum(-1) <= 0.15 * beyond.sum(-1))
        for count in range(refinements + 1):
            inner, outer = (np.take_along_axis(steps, below.argmax(-1)[..., None] - k, -1) for k in (1, 0))
            if count < refinements:
                steps = inner + (outer - inner) * np.linspace(0, 1, 17)
                below = fallen(steps)
        return np.where(isolated, outer[..., 0], np.nan)

    def _shaped(self, peak: Peaks, unit: np.ndarray, halfway: np.ndarray) -> Bump:
        """The difference of the gradients on two opposite flanks is a column of the precision, up to a factor."""
        sd, centre = np.ptp(halfway, axis=1)[:, None] / _HALF_MAXIMUM, peak.x[0] + halfway[0].mean() * unit[0]
        steps = np.array([-1, 1])[:, None, None] * unit * sd
        flanks = centre + steps[:, None, :, None] + 1e-3 * steps[None, :, None]
        slopes = np.diff(np.diff(self._read(peak, flanks[None])[0], axis=0), axis=1)[0, 0]
        shape = np.nan_to_num(slopes / np.diag(slopes)[:, None], posinf=0, neginf=0)
        np.fill_diagonal(shape, 1)
        values, vectors = np.linalg.eigh((shape + shape.T) / 2)
        root = (unit / sd).T @ vectors[:, values > 0.02] * np.sqrt(values[values > 0.02])
        return Bump(int(peak.rows[0]), int(peak.results[0]), centre, root)

    def _shows(self, bump: Bump) -> bool:
        """Whether some result leaves the lines through both of its flanks, to one side. A kink or a step does not."""
        offsets = np.array([-1.0, 0, 1, -4, -8, -12, 4, 8, 12])
        x = self._inside(bump.centre + offsets[:, None] * bump.across)
        values = self.ranges.results(x, [a[[bump.row] * len(x)] for a in self.rest], self.shared).low
        misses = []
        for side, (first, second, third) in ((-1, values[3:6]), (1, values[6:])):
            miss = values[:3] - first - (first - second) * (1 - side * offsets[:3, None] / 4)
            bend = abs(first - 2 * second + third) + 1e-12 * abs(first)
            misses.append(np.sign(miss) * (abs(miss) > 3 * bend))
        return bool((misses[0] * misses[1] > 0).any())

    def _on(self, axes: list[int], points: Any) -> np.ndarray:
        """Points of these axes, with 0 for the others."""
        return np.array(points) @ np.eye(len(self.centre))[axes]

    def _inside(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.bounds.low, self.bounds.high)

    def _read(self, peaks: Peaks, x: np.ndarray) -> np.ndarray:
        """Each peak's own result, at states (peaks, ..., states)."""
        return np.moveaxis(self._values(self._inside(x), peaks.rows), -1, 1)[np.arange(len(x)), peaks.results]

    def _values(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(len(rows), ..., results), at states (len(rows), ..., states). What is not finite is NaN."""
        flat = x.reshape(-1, x.shape[-1])
        values = self._at(flat, np.repeat(rows, len(flat) // len(rows))).low.reshape(*x.shape[:-1], -1)
        return np.where(np.isfinite(values), values, np.nan)

    def _at(self, x: Any, rows: np.ndarray) -> Interval:
        return self.ranges.intermediates(x, [a[rows] for a in self.rest], self.shared)


def _fairly(groups: np.ndarray, most: int) -> np.ndarray:
    """The indices, in order, of the first few members of each group: at least one of each, and about `most` in all."""
    order = np.argsort(groups, kind="stable")
    rank = np.empty(len(groups), int)
    rank[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return np.flatnonzero(rank < max(np.searchsorted(np.cumsum(np.bincount(rank, minlength=1)), most, "right"), 1))
