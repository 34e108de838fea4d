"""A grid's law as a density at any point, for divergences. Importing this module registers the views.

Logs are interpolated, which keeps the tails' relative accuracy. Below the grid's noise, and beyond its ends, the
density is a guess: the Gaussian with the law's moments, joined on at the nearest node that is trusted.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from zakai.laws import Point
from zakai.laws.divergences.closed import square_root
from zakai.laws.divergences.views import Rule, View, view
from zakai.laws.on_grid.law import Atoms, Joint, Marginal, smoothing

ORDER = 6
"""Nodes in each stencil on the line."""


def _floor(values: np.ndarray) -> float:
    """The size of the noise, which shows in negative values."""
    return float(np.clip(-3 * values.min(), 1e-13 * values.max(), 1e-3 * values.max()))


def _guessed(guess: np.ndarray, log_floor: float, known: np.ndarray, log: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    guess = np.minimum(guess, log_floor)
    return np.where(known, log, guess), np.where(known, 0, 1 + (log_floor - guess) / 2)


@view.register(Marginal)
@dataclass(frozen=True, eq=False)
class Line(View):
    law: Marginal
    exact = False

    @property
    def period(self) -> float:
        law = self.law  # a mesh's table has each node and a point after it; if periodic, the first node again
        closes = len(law.x) == 2 * len(law.nodes) + 1 and law.density[0] == law.density[-1]
        return float(law.x[-1] - law.x[0]) if closes else np.inf

    def knots(self) -> np.ndarray:
        x, density = self.law.x, self.law.density
        held = np.flatnonzero(density > _floor(density))
        first, last = max(held[0] - 1, 0), min(held[-1] + 1, len(x) - 1)
        beyond = (x[last] - x[first]) * np.array([0, 0.1, 0.5, 2])
        return np.concatenate([x[first : last : max(6, (last - first) // 64)], x[first] - beyond, x[last] + beyond])

    @cached_property
    def _table(self) -> tuple[Any, ...]:
        """For each cell, Newton's form of a polynomial through the density or its log, whichever is smoother."""
        x, density = self.law.x, self.law.density
        floor, order = _floor(density), min(ORDER, len(x))
        logs = np.log(np.where(density > floor, density, np.nan))
        start = np.clip(np.arange(len(x) - 1) - order // 2 + 1, 0, len(x) - order)
        width, differences = np.diff(x), [np.stack([density, logs])]
        for k in range(1, order):
            differences.append(np.diff(differences[-1]) * (self.law.sd / (x[k:] - x[:-k])))
        terms, stencil = np.stack([part[:, start] for part in differences]), x[start + np.arange(order - 1)[:, None]]
        plain, log = abs(terms[-1] * ((x[:-1] + width / 2 - stencil) / self.law.sd).prod(0))
        plain = plain / np.maximum(density[1:] + density[:-1], floor) * 2
        in_logs = log < plain
        terms = np.where(in_logs, terms[:, 1], terms[:, 0])
        # Beside a jump a polynomial overshoots, so a straight line is drawn.
        if (jumps := np.fmin(plain, log) > 0.1).any():
            terms[:, jumps], stencil[0, jumps], in_logs[jumps] = 0, x[:-1][jumps], False
            terms[:2, jumps] = density[:-1][jumps], differences[1][0, jumps]
        held = density > floor
        return terms, stencil, in_logs, floor, x[held], logs[held] - self._gaussian(x[held])

    @cached_property
    def _moments(self) -> tuple[float, float]:
        return self.law.mean, self.law.sd

    def _gaussian(self, x: np.ndarray) -> np.ndarray:
        return -(((x - self._moments[0]) / self._moments[1]) ** 2) / 2

    def log(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table, (terms, stencil, in_logs, floor, held, residuals) = self.law.x, self._table
        if self.period < np.inf:
            x = table[0] + (x - table[0]) % self.period
        cell = np.searchsorted(table[1:-1], x)
        terms, offsets = terms.take(cell, 1), (x - stencil.take(cell, 1)) * (1 / self._moments[1])
        found = terms[-1]
        for term, offset in zip(terms[-2::-1], offsets[::-1], strict=True):
            found = term + offset * found
        found = np.where(in_logs[cell], found, np.log(abs(found) + found) - np.log(2))
        known = (x >= table[0]) & (x <= table[-1]) & (found > np.log(floor))
        return _guessed(self._gaussian(x) + np.interp(x, held, residuals), np.log(floor), known, found)


@view.register(Atoms)
@dataclass(frozen=True, eq=False)
class Listed(View):
    law: Atoms
    exact = False

    def atoms(self) -> Rule:
        return self.law.nodes.reshape(len(self.law.nodes), -1), self.law.weights


@view.register(Joint)
def _joint(law: Joint) -> View:
    held = law.nodes[law.weights != 0]
    return Lattice(law) if np.ptp(held, axis=0).any() else View(Point(held[0]))


@dataclass(frozen=True, eq=False)
class Lattice(View):
    """A node's place in the lattice is fitted as a polynomial in the state. That gives its volume, too."""

    law: Joint
    exact = False

    @cached_property
    def _axes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, a root of the covariance, and its inverse."""
        mean, weights = self.law.mean, self.law.weights.clip(0)
        centred = self.law.nodes - mean
        return mean, *square_root((weights * centred.T) @ centred)

    @property
    def flat(self) -> bool:
        return len(self._axes[2]) < self.law.size

    def _whiten(self, x: np.ndarray) -> np.ndarray:
        return (x - self._axes[0]) @ self._axes[2].T

    @cached_property
    def _chart(self) -> tuple[np.ndarray, np.ndarray, Any]:
        """A lattice's weights and whitened nodes, and the map from a whitened state to its place among them."""
        law, z = self.law, self._whiten(self.law.nodes)
        held = np.flatnonzero(law.weights > max(_floor(law.weights), 1e-10 * law.weights.max()))
        some = held if len(held) < 600 else np.random.default_rng(0).choice(held, 600, replace=False)
        places, trust = np.transpose(np.unravel_index(some, law.lattice)), law.weights[some, None] ** 0.25
        for degree in (1, 3, 5, 7):
            powers = _powers(z[some], degree)
            if degree > 1 and len(some) < 2 * powers.shape[1]:
                break
            fit = np.linalg.lstsq(powers * trust, places * trust)[0]
            miss = np.average(abs(powers @ fit - places).max(1), weights=law.weights[some])
            if miss < (1e-4 if degree < 5 else 0.02):
                return law.weights.reshape(law.lattice), z, partial(_polynomial, degree, fit)
        return self._respread(z[held], law.weights[held])

    def _respread(self, z: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """For a lattice that is torn or strongly bent: its weights smoothed onto a straight one."""
        lattice, dim = self._whiten(self.law.nodes).reshape(*self.law.lattice, -1), z.shape[1]
        cell, heft = np.zeros((dim, dim)), self.law.weights.clip(0).reshape(self.law.lattice)
        for a in range(dim):
            edges, share = (
                np.diff(lattice, axis=a).reshape(-1, dim),
                np.sqrt(np.delete(heft, 0, a) * np.delete(heft, -1, a)),
            )
            cell += (share.ravel() * edges.T) @ edges / share.sum()
        root = np.linalg.cholesky(cell)
        u = np.linalg.solve(root, z.T)
        low, step = u.min(1) - 3, np.maximum(0.7, (np.ptp(u, axis=1) + 6) / (128 if dim == 2 else 40))
        lines = [np.arange(a, b + 3, h) for a, b, h in zip(low, u.max(1), step, strict=True)]
        factors = [0.7 * smoothing((line[:, None] - v) * 0.7 / h) for line, v, h in zip(lines, u, step, strict=True)]
        table = np.stack([(weights * row * factors[-2]) @ factors[-1].T for row in (factors[0] if dim > 2 else [1])])
        nodes = np.stack(np.meshgrid(*lines, indexing="ij"), -1)
        return (
            table.reshape(nodes.shape[:-1]),
            nodes.reshape(-1, dim) @ root.T,
            (lambda z: (np.linalg.solve(root, z.T).T - low) / step),
        )

    @cached_property
    def _table(self) -> tuple[Any, ...]:
        """A spline of the log density less the Gaussian's, where that is trusted, its floor, and a cell's inverse."""
        from scipy.ndimage import distance_transform_edt, spline_filter

        weights, z, place = self._chart
        held = weights > max(_floor(weights), 1e-10 * weights.max())
        at, steps = z[held.ravel()], 1e-6 * np.eye(self.law.size)
        slopes = (np.stack([place(at + step) for step in steps], -1) - place(at)[..., None]) * 1e6
        logs = np.log(weights[held] * abs(np.linalg.det(slopes) / np.linalg.det(self._axes[1])))
        residuals = np.zeros(weights.shape)
        residuals[held] = logs + (at**2).sum(1) / 2
        residuals = residuals[tuple(distance_transform_edt(~held, return_distances=False, return_indices=True))]
        return spline_filter(residuals, mode="nearest"), held, logs.min(), np.average(slopes, 0, weights[held])

    def log(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from scipy.ndimage import map_coordinates

        (_, nodes, place), (spline, held, log_floor, slope), z = self._chart, self._table, self._whiten(x)
        u = np.clip(place(z), 0, np.array(held.shape) - 1)
        nearest = np.ravel_multi_index(tuple(np.rint(u).astype(int).T), held.shape)
        # Far from the nodes, the polynomial may fold back among them.
        known = held.ravel()[nearest] & (abs((nodes[nearest] - z) @ slope.T).max(1) < 2)
        found = map_coordinates(spline, u.T, mode="nearest", prefilter=False) - (z**2).sum(1) / 2
        outside = ((x < self.law.space.low) | (x > self.law.space.high)).any(1)
        found, slack = _guessed(found, log_floor, known, found)
        return np.where(outside, -np.inf, found), np.where(outside, 0, slack)

    def rule(self, level: int) -> Rule:
        (weights, nodes, _), (_, held, _, slope) = self._chart, self._table
        u, step = nodes[(held & (weights > 1e-8 * weights.max())).ravel()] @ slope.T, 1.2 * 0.75**level
        lines = [np.arange(low, high + step, step) for low, high in zip(u.min(0), u.max(0), strict=True)]
        axes = self._axes[1] @ np.linalg.inv(slope)
        x = self._axes[0] + np.stack(np.meshgrid(*lines), -1).reshape(-1, len(lines)) @ axes.T
        found = np.exp(self.log(x)[0]) * abs(np.linalg.det(step * axes))
        return x[found > 1e-12 * found.max()], found[found > 1e-12 * found.max()]


def _polynomial(degree: int, fit: np.ndarray, z: np.ndarray) -> np.ndarray:
    return _powers(z, degree) @ fit


def _powers(z: np.ndarray, degree: int) -> np.ndarray:
    """Every monomial up to this degree, at points (n, dim)."""
    found: dict[tuple[int, ...], np.ndarray] = {(): np.ones(len(z))}
    columns = np.ascontiguousarray(z.T) / 4
    for total in range(1, degree + 1):
        for factors in combinations_with_replacement(range(len(columns)), total):
            found[factors] = found[factors[:-1]] * columns[factors[-1]]
    return np.array(list(found.values())).T
