"""Meshes for the ground state. They grow until the states die away at their ends, and split where those are rough."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter

from zakai.numerics.elements import Mesh, lobatto
from zakai.numerics.matrices import EPS
from zakai.selection.fitness import undefined
from zakai.selection.landscape import Landscape, Peaks, no_ground_state
from zakai.selection.solved import Solved
from zakai.selection.spectrum import Hamiltonian, others

DEGREES = {1: (16, 12), 2: (13, 10), 3: (11, 9)}
"""Of a mesh and of its check."""

ROUNDS = 60

NODES = {False: (1500, 100_000, 700_000), True: (3000, 250_000, 1_500_000)}
"""The most, without and with a tol of the user's."""


class Errors(NamedTuple):
    energy: float
    gap: float
    moments: float  # in sds
    worst: float  # with the energy in units of the spectrum's scale, and the gap in its own


def attempts(landscape: Landscape, peaks: Peaks, tol: float, strict: bool) -> Iterator[tuple[Solved, Errors]]:
    landscape, peaks = landscape.turned(peaks)
    landscape, peaks, group = landscape.centred(peaks)
    dim, mirrored, walls = peaks.x.shape[1], np.min(group, 0) < 0, landscape.walls
    edges = [_first(peaks, axis, pins, walls[axis], mirrored[axis]) for axis, pins in enumerate(landscape.kinks(peaks))]
    (degree, coarse), most = DEGREES[dim], NODES[strict][dim - 1]
    rough, streak, drift, last = 0.5 * np.sqrt(tol), np.zeros((dim, 2)), np.inf, None

    def solve(degree: int, start: Solved | None) -> Solved:
        closed = [tuple(np.isclose(line[[0, -1]], wall, 1e-12, 0)) for line, wall in zip(edges, walls, strict=True)]
        meshes = [Mesh(line, degree, ends) for line, ends in zip(edges, closed, strict=True)]
        hamiltonian, guess = Hamiltonian(landscape, meshes, peaks.energy), start and start.at([m.nodes for m in meshes])
        aim = 0.02 * tol * (min(start.states.gap, peaks.energy) if start else peaks.energy)
        return Solved(hamiltonian, hamiltonian.lowest(guess, max(aim, 1e-11 * peaks.energy), group))

    for count in range(ROUNDS + 1):
        found = solve(degree, last)
        _require_defined(found, tol)
        ends, tails = _ends(found), _tails(found, peaks)
        loose = ends[0] > 0.03 * tol
        # A second state that fills any box belongs to a continuum, whose edge its energy nears.
        drift = 2 * abs(found.states.gap - last.states.gap) if last and streak.any() else drift
        spills = ends[1] > 0.1 * np.sqrt(tol)
        # In several dimensions each widening is dear, and only a tol of the user's pays for many.
        hasty = dim > 1 and not strict and found.states.energy + found.states.gap > landscape.threshold()
        grow, last = loose | spills & (drift > (0.05 if hasty else 0.3 * tol) * found.states.gap), found
        streak, roughest = (streak + 1) * grow, max(map(np.max, tails))
        due, rough = not grow.any() and roughest < 10 * rough, rough if grow.any() or roughest > rough else roughest / 4
        coming = [
            _next(line, tail > rough, np.minimum(streak[axis], 4) * 1.1, walls[axis], mirrored[axis])
            for axis, (line, tail) in enumerate(zip(edges, tails, strict=True))
        ]
        final = _size(coming, degree) > most or streak.max() > 16 or rough < 1e-12 or count == ROUNDS or hasty and due
        if (due or final) and ends[0].max() < 0.01:
            yield found, _errors(found, solve(coarse, found), drift if spills.any() else 0, ends[0].max())
        if final:
            break
        edges = coming
    if ends[0].max() >= 0.01:
        raise no_ground_state("however wide the domain, the lowest state spreads to its ends")


def _size(edges: list[np.ndarray], degree: int) -> int:
    return int(np.prod([(len(line) - 1) * degree + 1 for line in edges]))


def _first(peaks: Peaks, axis: int, pins: np.ndarray, walls: np.ndarray, mirrored: bool) -> np.ndarray:
    """Edges at the kinks, and between them elements that grow with the distance from a peak."""
    centres, widths = peaks.x[:, axis], peaks.widths[:, axis]
    low, high = np.clip([(centres - 7 * widths).min(), (centres + 7 * widths).max()], *walls)
    low = 0.0 if mirrored else low
    pins = np.sort(pins[(pins > low + 1e-7 * widths[0]) & (pins < high - 1e-7 * widths[0])])
    breaks = np.r_[low, pins[np.diff(pins, prepend=low) > 1e-7 * widths[0]], high]
    u = np.unique(np.clip(centres[:, None] + widths[:, None] * np.sinh(np.linspace(-20, 20, 81)), low, high))
    sizes = (2.8 * widths + 0.4 * abs(u[:, None] - centres)).min(1)
    count = np.append(0, np.cumsum(np.diff(u) * (1 / sizes[1:] + 1 / sizes[:-1]) / 2))
    edges = [low]
    for left, right in pairwise(breaks):
        a, b = np.interp([left, right], u, count)
        edges += [*np.interp(np.linspace(a, b, int(b - a + 1.9))[1:-1], count, u), right]
    return np.r_[-np.array(edges[:0:-1]), edges] if mirrored else np.array(edges)


def _next(edges: np.ndarray, split: np.ndarray, growth: np.ndarray, walls: np.ndarray, mirrored: bool) -> np.ndarray:
    """With some elements halved, and at each end a new one, `growth` times as long as the last."""
    if mirrored:
        split, growth, walls = split | split[::-1], np.full(2, growth.max()), np.array([-walls[1], walls[1]])
    lengths = np.diff(edges)
    added = np.maximum(lengths[[0, -1]], 0.15 * np.ptp(edges)) * growth
    ends = edges[[0, -1]] + added * [-1, 1]
    ends = np.where(abs(ends - walls) < 0.3 * added, walls, np.clip(ends, *walls))
    split &= lengths > 1e-9 * np.ptp(edges)
    return np.union1d(edges, np.append(ends[growth > 0], (edges[1:] + edges[:-1])[split] / 2))


def _ends(found: Solved) -> np.ndarray:
    """For each of the two states, (dim, 2): how large it is just inside each open end, beside its peak."""
    values = abs(found.states.values[..., :2])
    sizes = []
    for axis, mesh in enumerate(found.hamiltonian.meshes):
        profile, inner = values.max(others(axis, values.ndim - 1)), mesh.degree // 3
        sizes.append(np.stack([profile[: inner + 1].max(0), profile[-inner - 1 :].max(0)]) / profile.max(0))
        sizes[-1] *= mesh.open[:, None]
    return np.moveaxis(np.array(sizes), 2, 0)


def _tails(found: Solved, peaks: Peaks) -> list[np.ndarray]:
    """For each element of each axis, the states' last Legendre coefficients beside their size.

    In a barrier that is their size there, down to the size that sets the gap.
    """
    values = found.states.values[..., :2] / abs(found.states.values[..., :2]).max(others(-1, peaks.x.shape[1]))
    floor, tails = np.clip(np.sqrt(found.states.gap / peaks.energy), 1e-7 if found.states.noise else 1e-150, 1), []
    for axis, mesh in enumerate(found.hamiltonian.meshes):
        parts = np.moveaxis(values, axis, 0).reshape(mesh.size, -1, 2)[mesh.index]
        tail = abs(np.einsum("kp,epqs->ekqs", lobatto(mesh.degree)[3][-2:], parts)).max((1, 2))
        within = (mesh.edges[1:] > peaks.x[:, axis].min()) & (mesh.edges[:-1] < peaks.x[:, axis].max())
        size = np.where(within, np.maximum(abs(parts[..., 0]).max((1, 2)), floor), 1)
        tails.append(np.maximum(tail[:, 0] / size, tail[:, 1] / 2))
    return tails


def _errors(found: Solved, check: Solved, drift: float, edge: float) -> Errors:
    ours, theirs, scale, moments = found.states, check.states, found.hamiltonian.scale, found.moments()
    # An eigenvalue is off by its squared residual over the distance to the next, and by no more than the residual.
    first, second = (residual * min(1, 1e3 * residual / scale) for residual in ours.residuals)
    energy = 2 * abs(ours.energy - theirs.energy) + first + edge**2 * scale
    gap = 2 * abs(ours.gap - theirs.gap) + first + second + drift + ours.noise
    with np.errstate(all="ignore"):
        moved = (2 * abs(moments - check.moments()) / moments[1]).max() + 3 * edge
        moved += np.float64(ours.residuals[0]) / ours.gap if found.hamiltonian.V.ndim > 1 and ours.residuals[0] else 0
        # A large constant in the fitness leaves it only so many digits.
        rounding = 8 * EPS * abs(ours.energy)
        excess = np.maximum(np.array([energy, gap]) - rounding * (ours.gap > 1e-4 * scale), 0) / [scale, ours.gap]
    return Errors(energy, gap, moved, float(np.nan_to_num(np.max([*excess, moved]), nan=np.inf, posinf=np.inf)))


def _require_defined(found: Solved, tol: float) -> None:
    if (broken := found.hamiltonian.undefined).any():
        ground = abs(found.states.values[..., 0])
        beside = np.where(broken, maximum_filter(ground, 3), 0)
        if beside.max() > tol * ground.max():
            raise undefined(found.population[0][beside.argmax()])
