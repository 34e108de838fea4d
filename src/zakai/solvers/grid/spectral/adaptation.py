"""Where a mesh's edges go, given what a run has shown of the laws on the mesh before it."""

from typing import NamedTuple

import numpy as np

from zakai.core.kernel import StepInfo
from zakai.core.run import Run
from zakai.laws.state_space import StateSpace
from zakai.model.terms import Values
from zakai.numerics.elements import Mesh, lobatto
from zakai.numerics.trees import join, take

DEGREE = 16


class ErrorIndicator(NamedTuple):
    """What a run shows of its mesh. `mass` and `roughness` have the worst row's value for each element."""

    mesh: Mesh
    info: StepInfo
    mass: np.ndarray  # probability or, far out, the share of the variance
    roughness: np.ndarray  # the same, of the density's highest Legendre terms
    total: np.ndarray  # each node's mass, summed over the rows

    @classmethod
    def of(cls, mesh: Mesh, run: Run, params: Values) -> "ErrorIndicator":
        widths, modes = np.diff(mesh.edges), lobatto(mesh.degree)[3][[0, -2, -1]].T
        middles = mesh.edges[:-1] + widths / 2
        infos = {}
        mass, roughness, total = np.zeros(len(widths)), np.zeros(len(widths)), np.zeros(mesh.size)
        for steps, _, info, snapshots, _ in run.chunks(params, snapshots=True):
            rows = take(run.rows, steps)
            spread = np.ones(len(rows.t), bool) if snapshots.atom is None else np.isnan(snapshots.atom)
            distance = abs(np.nan_to_num((middles - info.mean[spread]) / info.sd[spread], posinf=0, neginf=0))
            leverage = np.maximum(1, distance / 8 * (not mesh.circle)) ** 2
            for masses, weight in (
                (snapshots.predicted[spread & ~rows.starts_series], 1),
                (snapshots.posterior[spread], leverage),
            ):
                terms = abs(mesh.densities(masses) @ modes) * widths[:, None]
                mass = np.maximum(mass, (terms[..., 0] * weight).max(0, initial=0))
                roughness = np.maximum(roughness, (terms[..., 1:].mean(-1) * weight).max(0, initial=0))
                total += masses[:, : mesh.size].sum(0)
            infos[steps.start] = info
        if not np.isfinite(mass + roughness).all():
            mass, roughness = np.ones((2, len(widths)))
        # A density may be infinite at a wall, and never smooth. It is enough that the element there is narrow.
        info = join([infos[start] for start in sorted(infos)])
        narrow = widths[[0, -1]] < 0.03 * np.min(info.sd, where=info.sd > 0, initial=np.inf)
        roughness[[0, -1]] *= np.where(narrow & mesh.walls, 1e-4, 1)
        return cls(mesh, info, mass, roughness, total)

    def span(self, mass: float) -> np.ndarray:
        """The points beyond which all rows together have this mass, on either side."""
        tails = (np.log(np.maximum.accumulate(abs(np.cumsum(self.total[::way])))) for way in (1, -1))
        return np.array([np.interp(np.log(mass), next(tails), self.mesh.nodes[::way]) for way in (1, -1)])

    def shows(self, rough: float, faint: float) -> bool:
        """Whether the mesh is about as good as `next_edges` would aim for."""
        return self.roughness.max() < 10 * rough and (self.mass[[0, -1]] * self.mesh.open).max() < 30 * faint

    def next_edges(self, rough: float, faint: float, kept: np.ndarray, least: float) -> np.ndarray:
        """Edges that aim at this roughness everywhere, and end one element beyond `kept` and any mass above `faint`.

        An element with mass gives way to no fewer than `least` new ones.
        """
        mesh, edges = self.mesh, self.mesh.edges
        shares = np.clip((self.roughness / rough) ** (1 / 9), np.where(self.mass > faint, least, 0.7), 4)
        holds = ((edges[1:, None] >= kept) & (edges[:-1, None] <= kept)).any(1)
        (needed,) = np.nonzero((self.mass > faint) | holds | mesh.circle | (self.mass == self.mass.max()))
        first, last = needed[0], needed[-1] + 1
        marks = np.append(0, np.cumsum(shares[first:last]))
        places = np.linspace(0, marks[-1], max(3, int(np.ceil(marks[-1] - 0.1))) + 1)
        placed = np.interp(places, marks, edges[first : last + 1])
        if mesh.circle:
            return placed
        beyond, thin = [], abs(self.total[[0, -1]]) < 1e-3
        for sign, end, reached in ((-1, 0, first == 0), (1, -1, last == len(shares))):
            # Mass in the outermost element means an unknown amount beyond it: the more there is, the further we look.
            mass, width = self.mass[end] * reached, abs(placed[end] - placed[end - sign])
            step = max(width, np.ptp(placed) / 4 * (mass > 1e-3))
            # A tail that is thin and yet still matters so far out is a power law, which needs decades.
            long = width > 30 * np.min(self.info.sd, where=self.info.sd > 0, initial=np.inf) and thin[end]
            count = 1 if mass <= 1e3 * faint else 4 if long else 2
            beyond.append(placed[end] + sign * step * np.array([1.0, 3.0, 12.0, 48.0])[:count])
        return np.sort(np.concatenate([placed, *beyond]))


def fitted_mesh(edges: np.ndarray, space: StateSpace, pins: np.ndarray) -> Mesh:
    """The mesh with about these edges, cut to the region, and with an edge on each of `pins`."""
    (low,), (high,), (period,) = space
    edges = np.unique(np.clip(edges, low, high))
    for end, inner, wall in ((0, 1, low), (-1, -2, high)):
        if abs(edges[end] - wall) < 0.3 * abs(edges[inner] - edges[end]):
            edges[end] = wall
    free = np.ones(len(edges), bool)
    for pin in pins[(pins > edges[0]) & (pins < edges[-1])]:
        nearest = 1 + np.argmin(abs(edges[1:-1] - pin))
        if free[nearest]:
            edges[nearest], free[nearest] = pin, False
        elif abs(edges[nearest] - pin) > 1e-9 * np.ptp(edges):
            place = np.searchsorted(edges, pin)
            edges, free = np.insert(edges, place, pin), np.insert(free, place, False)
    return Mesh(np.unique(edges), DEGREE, (bool(edges[0] == low), bool(edges[-1] == high)), bool(np.isfinite(period)))
