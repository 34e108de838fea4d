"""Meshes for the ground state. They grow until the states die away at their ends, and split where those are rough."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter

from zakai.core.adapt import Refinement
from zakai.numerics.elements import Mesh, lobatto
from zakai.numerics.matrices import EPS
from zakai.selection.fitness import undefined
from zakai.selection.landscape import Landscape, Peaks, no_ground_state
from zakai.selection.mesh_solution import MeshSolution
from zakai.selection.spectrum import Hamiltonian, others

DEGREES = {1: (16, 12), 2: (13, 10), 3: (11, 9)}
"""Of a mesh and of its check."""

ROUNDS = 60

NODES = {False: (1500, 100_000, 700_000), True: (3000, 250_000, 1_500_000)}
"""The most in one to three dimensions, without and with a tol of the user's."""

UNCONFINED = 0.01
"""A ground state that is this large at an open end, beside its peak, is held only by the mesh."""

MOST_WIDENINGS = 16
"""Of one end in a row. By then the mesh has grown a millionfold or more."""

HASTY_GAP = 0.05
"""Without a tol of the user's, the relative error of a gap that ends at a continuum, in several dimensions."""


class Errors(NamedTuple):
    energy: float
    gap: float
    moments: float  # in sds
    worst: float  # with the energy in units of the spectrum's scale, and the gap in its own


Edges = list[np.ndarray]
"""Of the elements along each axis."""


class Round(NamedTuple):
    """What one mesh gave."""

    solution: MeshSolution
    errors: Errors | None  # None if the mesh was plainly too poor to be worth a check
    next_edges: Edges | None


class MeshRefinement(Refinement[Edges, Round]):
    """Raises `AccuracyError` if no mesh holds the lowest state."""

    def __init__(self, landscape: Landscape, peaks: Peaks, tol: float, strict: bool) -> None:
        landscape, peaks = landscape.turned(peaks)
        self.landscape, self.peaks, self.symmetries = landscape.centred(peaks)
        self.tol, self.strict, self.dim = tol, strict, landscape.fitness.dim
        self.mirrored = np.min(self.symmetries, 0) < 0
        self.previous: MeshSolution | None = None
        self.count = 0
        self.largest_tail = 0.5 * np.sqrt(tol)  # an element with more is split. Energies err by its square
        self.widenings = np.zeros((self.dim, 2))  # of each end in a row
        self.gap_change = np.inf  # twice that in the last widening

    def first(self) -> Edges:
        kinks, boundaries = self.landscape.kinks(self.peaks), self.landscape.boundaries
        return [_first(self.peaks, i, kinks[i], boundaries[i], self.mirrored[i]) for i in range(self.dim)]

    def solve(self, edges: Edges) -> Round:
        degree, check_degree = DEGREES[self.dim]
        solution = self._lowest(edges, degree, self.previous)
        _require_defined(solution, self.tol)
        states, tails = solution.states, _tails(solution, self.peaks)
        ground_at_ends, second_at_ends = _ends(solution)

        # A second state that fills any box belongs to a continuum, whose edge its energy nears.
        if self.previous and self.widenings.any():
            self.gap_change = 2 * abs(states.gap - self.previous.states.gap)
        spills = second_at_ends > 0.1 * np.sqrt(self.tol)
        # In several dimensions each widening is costly, and only a tol of the user's pays for many.
        hasty = self.dim > 1 and not self.strict and states.energy + states.gap > self.landscape.threshold()
        gap_moves = self.gap_change > (HASTY_GAP if hasty else 0.3 * self.tol) * states.gap
        widens = (ground_at_ends > 0.03 * self.tol) | spills & gap_moves
        self.widenings = np.where(widens, self.widenings + 1, 0)

        roughest = max(map(np.max, tails))
        worth_checking = not widens.any() and roughest < 10 * self.largest_tail
        if not widens.any() and not roughest > self.largest_tail:
            self.largest_tail = roughest / 4
        next_edges = self._next(edges, tails)
        self.previous, self.count = solution, self.count + 1
        last = self._exhausted(next_edges) or hasty and worth_checking

        errors, at_end = None, ground_at_ends.max()
        if (worth_checking or last) and at_end < UNCONFINED:
            check = self._lowest(edges, check_degree, solution)
            errors = _errors(solution, check, self.gap_change if spills.any() else 0, at_end)
        elif last and at_end >= UNCONFINED:
            raise no_ground_state("however wide the domain, the lowest state spreads to its ends")
        return Round(solution, errors, None if last else next_edges)

    def refine(self, edges: Edges, result: Round) -> Edges | None:
        return result.next_edges

    def _lowest(self, edges: Edges, degree: int, start: MeshSolution | None) -> MeshSolution:
        scale, meshes = self.peaks.energy, []
        for line, boundaries in zip(edges, self.landscape.boundaries, strict=True):
            meshes.append(Mesh(line, degree, tuple(np.isclose(line[[0, -1]], boundaries, 1e-12, 0))))
        hamiltonian = Hamiltonian(self.landscape, meshes, scale)
        guess = start.at([mesh.nodes for mesh in meshes]) if start else None
        residual = 0.02 * self.tol * (min(start.states.gap, scale) if start else scale)
        return MeshSolution(hamiltonian, hamiltonian.lowest(guess, max(residual, 1e-11 * scale), self.symmetries))

    def _next(self, edges: Edges, tails: list[np.ndarray]) -> Edges:
        growth, boundaries = 1.1 * np.minimum(self.widenings, 4), self.landscape.boundaries
        return [
            _changed(edges[i], tails[i] > self.largest_tail, growth[i], boundaries[i], self.mirrored[i])
            for i in range(self.dim)
        ]

    def _exhausted(self, edges: Edges) -> bool:
        too_large = _size(edges, DEGREES[self.dim][0]) > NODES[self.strict][self.dim - 1]
        return too_large or self.widenings.max() > MOST_WIDENINGS or self.largest_tail < 1e-12 or self.count > ROUNDS


def _size(edges: list[np.ndarray], degree: int) -> int:
    return int(np.prod([(len(line) - 1) * degree + 1 for line in edges]))


def _first(peaks: Peaks, axis: int, kinks: np.ndarray, boundaries: np.ndarray, mirrored: bool) -> np.ndarray:
    """Edges at the kinks, and between them elements that grow with the distance from a peak."""
    centres, widths = peaks.x[:, axis], peaks.widths[:, axis]
    low, high = np.clip([(centres - 7 * widths).min(), (centres + 7 * widths).max()], *boundaries)
    low = 0.0 if mirrored else low
    kinks = np.sort(kinks[(kinks > low + 1e-7 * widths[0]) & (kinks < high - 1e-7 * widths[0])])
    breaks = np.r_[low, kinks[np.diff(kinks, prepend=low) > 1e-7 * widths[0]], high]
    u = np.unique(np.clip(centres[:, None] + widths[:, None] * np.sinh(np.linspace(-20, 20, 81)), low, high))
    sizes = (2.8 * widths + 0.4 * abs(u[:, None] - centres)).min(1)
    count = np.append(0, np.cumsum(np.diff(u) * (1 / sizes[1:] + 1 / sizes[:-1]) / 2))
    edges = [low]
    for left, right in pairwise(breaks):
        a, b = np.interp([left, right], u, count)
        edges += [*np.interp(np.linspace(a, b, int(b - a + 1.9))[1:-1], count, u), right]
    return np.r_[-np.array(edges[:0:-1]), edges] if mirrored else np.array(edges)


def _changed(
    edges: np.ndarray, split: np.ndarray, growth: np.ndarray, boundaries: np.ndarray, mirrored: bool
) -> np.ndarray:
    """With some elements halved, and at each end a new one, `growth` times as long as the last."""
    if mirrored:
        split = split | split[::-1]
        growth = np.full(2, growth.max())
        boundaries = np.array([-boundaries[1], boundaries[1]])
    lengths = np.diff(edges)
    added = np.maximum(lengths[[0, -1]], 0.15 * np.ptp(edges)) * growth
    ends = edges[[0, -1]] + added * [-1, 1]
    ends = np.where(abs(ends - boundaries) < 0.3 * added, boundaries, np.clip(ends, *boundaries))
    split &= lengths > 1e-9 * np.ptp(edges)
    return np.union1d(edges, np.append(ends[growth > 0], (edges[1:] + edges[:-1])[split] / 2))


def _ends(solution: MeshSolution) -> np.ndarray:
    """For each of the two states, (dim, 2): how large it is just inside each open end, beside its peak."""
    values = abs(solution.states.values[..., :2])
    sizes = []
    for axis, mesh in enumerate(solution.hamiltonian.meshes):
        profile, inner = values.max(others(axis, values.ndim - 1)), mesh.degree // 3
        sizes.append(np.stack([profile[: inner + 1].max(0), profile[-inner - 1 :].max(0)]) / profile.max(0))
        sizes[-1] *= mesh.open[:, None]
    return np.moveaxis(np.array(sizes), 2, 0)


def _tails(solution: MeshSolution, peaks: Peaks) -> list[np.ndarray]:
    """For each element of each axis, the states' last Legendre coefficients beside their size.

    In a barrier that is their size there, down to the size that sets the gap.
    """
    values = solution.states.values[..., :2] / abs(solution.states.values[..., :2]).max(others(-1, peaks.x.shape[1]))
    floor = np.clip(np.sqrt(solution.states.gap / peaks.energy), 1e-7 if solution.states.roundoff else 1e-150, 1)
    tails = []
    for axis, mesh in enumerate(solution.hamiltonian.meshes):
        parts = np.moveaxis(values, axis, 0).reshape(mesh.size, -1, 2)[mesh.index]
        tail = abs(np.einsum("kp,epqs->ekqs", lobatto(mesh.degree)[3][-2:], parts)).max((1, 2))
        within = (mesh.edges[1:] > peaks.x[:, axis].min()) & (mesh.edges[:-1] < peaks.x[:, axis].max())
        size = np.where(within, np.maximum(abs(parts[..., 0]).max((1, 2)), floor), 1)
        tails.append(np.maximum(tail[:, 0] / size, tail[:, 1] / 2))
    return tails


def _errors(solution: MeshSolution, check: MeshSolution, gap_change: float, edge: float) -> Errors:
    """From a check of lower degree, and the ground state's size at an open `edge`."""
    ours, theirs = solution.states, check.states
    scale, moments = solution.hamiltonian.scale, solution.moments()
    # An eigenvalue is off by its squared residual over the distance to the next, and by no more than the residual.
    first, second = (residual * min(1, 1e3 * residual / scale) for residual in ours.residuals)
    energy = 2 * abs(ours.energy - theirs.energy) + first + edge**2 * scale
    gap = 2 * abs(ours.gap - theirs.gap) + first + second + gap_change + ours.roundoff
    with np.errstate(all="ignore"):
        moved = (2 * abs(moments - check.moments()) / moments[1]).max() + 3 * edge
        if solution.hamiltonian.V.ndim > 1 and ours.residuals[0]:
            moved += np.float64(ours.residuals[0]) / ours.gap
        # A large constant in the fitness leaves it only so many digits.
        rounding = 8 * EPS * abs(ours.energy) if ours.gap > 1e-4 * scale else 0
        excess = np.maximum(np.array([energy, gap]) - rounding, 0) / [scale, ours.gap]
    return Errors(energy, gap, moved, float(np.nan_to_num(np.max([*excess, moved]), nan=np.inf, posinf=np.inf)))


def _require_defined(solution: MeshSolution, tol: float) -> None:
    if (broken := solution.hamiltonian.undefined).any():
        ground = abs(solution.states.values[..., 0])
        beside = np.where(broken, maximum_filter(ground, 3), 0)
        if beside.max() > tol * ground.max():
            raise undefined(solution.population[0][beside.argmax()])
