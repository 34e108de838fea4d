"""The two lowest states of H = -Δ/2 + V on a product of spectral elements.

A state is held by its values times the roots of the nodes' weights, which makes H symmetric. A boundary reflects, and
the states vanish at an open end and wherever V is infinite.
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre
from scipy import linalg, sparse
from scipy.sparse.linalg import lobpcg, splu

from zakai.numerics.elements import Mesh, lobatto
from zakai.numerics.matrices import EPS
from zakai.selection.landscape import Landscape

BLOCK = 3
"""States that are found together. The third keeps the second converging where it is close to the next."""

LETHAL = 1e200
"""Stands for an infinite V, so that sums stay finite."""


def along(matrices: Iterable[np.ndarray | None], values: np.ndarray) -> np.ndarray:
    """Apply a matrix, or None, along each of the first axes."""
    for axis, matrix in enumerate(matrices):
        if matrix is not None:
            before = values.shape[:axis]
            values = (matrix @ values.reshape(int(np.prod(before)), matrix.shape[1], -1)).reshape(
                *before, len(matrix), *values.shape[axis + 1 :]
            )
    return values


def product_of(lines: Iterable[np.ndarray]) -> np.ndarray:
    """All points (*sizes, dim) that have a coordinate from each line."""
    return np.stack(np.meshgrid(*lines, indexing="ij"), -1)


def interpolation(mesh: Mesh, u: np.ndarray) -> np.ndarray:
    """The matrix from nodal values to those at u, which are 0 beyond the ends."""
    element = np.searchsorted(mesh.edges[1:-1], u)
    local = 2 * (u - mesh.edges[element]) / np.diff(mesh.edges)[element] - 1
    shares = legendre.legvander(np.clip(local, -1, 1), mesh.degree) @ lobatto(mesh.degree)[3]
    matrix = np.zeros((len(u), mesh.size))
    np.put_along_axis(matrix, mesh.index[element], shares * (abs(local) < 1 + 1e-12)[:, None], 1)
    return matrix


class States(NamedTuple):
    energy: float
    gap: float
    values: np.ndarray  # (*nodes, BLOCK): the ground state, and those above it
    residuals: tuple[float, float]  # of the first two
    roundoff: float  # in the gap


@dataclass(frozen=True)
class Hamiltonian:
    """H in the landscape's coordinates, on the product of a mesh for each axis."""

    landscape: Landscape
    meshes: list[Mesh]
    scale: float  # of the spectrum

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(mesh.size for mesh in self.meshes)

    @cached_property
    def weights(self) -> np.ndarray:
        return reduce(np.multiply.outer, [mesh.weights for mesh in self.meshes])

    @cached_property
    def _potential(self) -> tuple[np.ndarray, np.ndarray, float]:
        """V less its least value, where it is undefined, and that value. It is read from both sides of an edge."""
        lines, shares, offsets = [], [], abs(self.landscape.inner(np.zeros(len(self.meshes))))
        for mesh, offset in zip(self.meshes, offsets, strict=True):
            (u, slope), rule = mesh.geometry, lobatto(mesh.degree)[1]
            hair = 8 * EPS * (abs(u) + offset) + 1e-13 * slope
            lines.append((u + hair * np.r_[1, np.zeros(mesh.degree - 1), -1]).ravel())
            shares.append(np.eye(mesh.size)[:, mesh.index.ravel()] * (rule * slope).ravel() / mesh.weights[:, None])
        values = self.landscape.raw(product_of(lines))
        broken = ~(values < np.inf)
        top = np.max(values, where=~broken, initial=-LETHAL)
        V = along(shares, np.where(broken, LETHAL, np.minimum(top - values, LETHAL)))
        return V, along(shares, broken * 1.0) > 0 if broken.any() else broken[tuple(map(slice, self.shape))], -top

    @property
    def undefined(self) -> np.ndarray:
        return self._potential[1]

    @cached_property
    def live(self) -> np.ndarray:
        """The nodes at which the states need not vanish."""
        live = self._potential[0] < 1e14 * self.scale
        for axis, mesh in enumerate(self.meshes):
            np.moveaxis(live, axis, 0)[np.array([0, -1])[mesh.open]] = False
        return live

    @cached_property
    def V(self) -> np.ndarray:
        return np.where(self.live, self._potential[0], 0)

    @cached_property
    def kinetic(self) -> list[np.ndarray]:
        """-Δ/2 along each axis."""
        found = []
        for mesh in self.meshes:
            _, rule, derivative, _ = lobatto(mesh.degree)
            matrix = np.zeros((mesh.size, mesh.size))
            local = (derivative.T * rule) @ derivative / np.diff(mesh.edges)[:, None, None]
            np.add.at(matrix, (mesh.index[:, :, None], mesh.index[:, None]), local)
            found.append(matrix / np.sqrt(np.outer(mesh.weights, mesh.weights)))
        return found

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """H on states (*nodes, k)."""
        parts = (along([None] * axis + [matrix], states) for axis, matrix in enumerate(self.kinetic))
        return sum(parts, self.V[..., None] * states) * self.live[..., None]

    def _filled(self, vectors: np.ndarray) -> np.ndarray:
        """From (live nodes, k) to (*nodes, k)."""
        states = np.zeros((*self.shape, vectors.shape[1]))
        states[self.live] = vectors
        return states

    def _inverse(self, shift: float) -> Callable[[np.ndarray], np.ndarray]:
        """Of H - shift, on the live nodes. It is positive definite, so it needs no pivots."""
        kinetic = reduce(sparse.kronsum, map(sparse.csr_array, self.kinetic[::-1]))
        matrix = sparse.csc_array(kinetic + sparse.diags_array(self.V.ravel() - shift))
        live = np.flatnonzero(self.live)
        return splu(matrix[live][:, live], "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}).solve

    def _separable(self) -> Callable[[np.ndarray], np.ndarray]:
        """Roughly the inverse of H + scale: exactly that for a V which is a sum over the axes."""
        V, axes = np.where(self.live, self.V, self.V.max()), range(len(self.shape))
        profiles = [V.min(tuple(b for b in axes if b != a)) for a in axes]
        levels, bases = zip(
            *(linalg.eigh(T + np.diag(p)) for T, p in zip(self.kinetic, profiles, strict=True)), strict=True
        )
        factors = 1 / (reduce(np.add.outer, levels) - 0.7 * sum(level[0] for level in levels))[..., None]
        factors = np.minimum(abs(factors), 30 / self.scale)
        damping = np.sqrt((reduce(np.add.outer, profiles) + 4 * self.scale) / (V + 4 * self.scale))[..., None]

        def solve(vectors: np.ndarray) -> np.ndarray:
            modes = along([basis.T for basis in bases], damping * self._filled(vectors))
            return (damping * along(bases, factors * modes))[self.live]

        return solve

    def _eigenvectors(self, guess: np.ndarray | None, residual: float) -> np.ndarray:
        """(live nodes, BLOCK): directly on a line, and otherwise by LOBPCG (Knyazev, 2001)."""
        count = int(self.live.sum())
        if len(self.shape) == 1:
            # Through the inverse, whose largest eigenvalues no fine element can blur.
            inverse = self._inverse(-0.3 * self.scale)(np.eye(count))
            return linalg.eigh(inverse, subset_by_index=(count - BLOCK, count - 1))[1][:, ::-1]
        solve = self._inverse(-0.1 * self.scale) if len(self.shape) == 2 else self._separable()
        noise = solve(solve(np.random.default_rng(0).normal(size=(count, BLOCK)) + np.eye(1, BLOCK)))
        start = noise / np.linalg.norm(noise, axis=0)
        with warnings.catch_warnings(action="ignore"):
            return lobpcg(
                lambda vectors: self(self._filled(vectors))[self.live],
                start if guess is None else guess[self.live] + 1e-4 * start,
                M=solve,
                tol=residual,
                maxiter=25 if guess is None else 120,
                largest=False,
            )[1]

    def lowest(self, guess: np.ndarray | None, residual: float, symmetries: list[np.ndarray]) -> States:
        """The lowest states to this residual, from any guess of their values (*nodes, BLOCK).

        The `symmetries` are the changes of sign, each (dim,), that leave V as it is.
        """
        root = np.sqrt(self.weights)[..., None]
        states = self._filled(self._eigenvectors(None if guess is None else root * guess, residual))
        images = self(states)
        levels = (states * images)[self.live].sum(0)
        residuals = np.linalg.norm((images - levels * states)[self.live], axis=0)
        # States closer than rounding come out mixed. The ground state is their even part.
        even = _projected(states, symmetries)
        sizes = np.linalg.norm(even[self.live], axis=0)
        k = int(np.argmax(sizes > 0.1))
        ground = even[..., k] / sizes[k] * np.sign((even[..., k] * root[..., 0]).sum())
        stiffness = sum(np.diag(T) @ (ground**2).sum(others(a, ground.ndim)) for a, T in enumerate(self.kinetic))
        gap = abs(levels[1] - levels[0])
        roundoff = EPS * (stiffness + abs(self._potential[2]))
        if len(symmetries) > 1 and len(self.shape) < 3 and gap < 1e-4 * self.scale:
            ground, found = self._tunnelling(ground, levels[0], symmetries)
            if abs(found - gap) < 1e3 * roundoff + 10 * residuals[:2].sum():
                gap, roundoff, residuals = found, 0.0, np.zeros(2)
        elif len(symmetries) > 1 and gap < 0.1 * self.scale:
            residuals[0] *= gap / self.scale  # what is left of the nearest state in it is odd, and so is gone
        if k or gap < 1e-4 * self.scale:
            rest = states - ground[..., None] * (ground[..., None] * states)[self.live].sum(0)
            unlike_ground = np.sort(np.argsort(np.linalg.norm(rest[self.live], axis=0))[1:])
            states = np.concatenate([states[..., :1], rest[..., unlike_ground]], -1)
        states[..., 0] = ground
        return States(levels[0] + self._potential[2], gap, states / root, (residuals[0], residuals[1]), 4 * roundoff)

    def _tunnelling(self, ground: np.ndarray, level: float, symmetries: list[np.ndarray]) -> tuple[np.ndarray, float]:
        """A gap far below rounding, from Herring's identity: it is the flux between two wells over their overlap.

        That needs both states to all their digits inside the barrier, which inverse iteration on a sparse matrix gives.
        """
        solve, dim = self._inverse(level - 1e-9 * self.scale), ground.ndim

        def settled(state: np.ndarray, signs: list[int]) -> np.ndarray:
            for _ in range(24):
                state = _projected(self._filled(solve(state[self.live][:, None])), symmetries, signs)[..., 0]
                state /= np.linalg.norm(state)
            return state

        seen, gaps = [[1] * len(symmetries)], [np.inf]
        ground = settled(ground, seen[0])
        planes = [abs(np.take(ground, size // 2, axis)).max() for axis, size in enumerate(self.shape)]
        for axis in np.argsort(planes):
            signs, middle = [flips[axis] for flips in symmetries], self.shape[axis] // 2
            if signs not in seen and planes[axis] < 0.1 * ground.max():
                side = np.sign(np.arange(self.shape[axis]) - middle).reshape([-1] + [1] * (dim - 1 - axis))
                even, odd = (np.moveaxis(state, axis, 0) for state in (ground, settled(ground * side, signs)))
                even_side, odd_side = even[middle + 1 :], odd[middle + 1 :]
                flux = self.kinetic[axis][middle, middle + 1 :] @ (even_side * odd[middle] - odd_side * even[middle])
                gaps.append(abs(flux.sum() / (even_side * odd_side).sum()))
            seen.append(signs)
        return ground, min(gaps)


def others(axis: int, dim: int) -> tuple[int, ...]:
    """The axes but this one."""
    return tuple(other for other in range(dim) if other != axis)


def _projected(states: np.ndarray, symmetries: list[np.ndarray], signs: list[int] | None = None) -> np.ndarray:
    """The part that each of the symmetries multiplies by its sign."""
    pairs = zip(symmetries, signs or [1] * len(symmetries), strict=True)
    return np.mean([sign * np.flip(states, tuple(np.flatnonzero(flips < 0))) for flips, sign in pairs], 0)
