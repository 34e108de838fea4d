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
"""Of each element's polynomials."""

ORDER = 9
"""An element's roughness is taken to fall as this power of its width: less than in theory, so as not to overshoot."""

FEWEST, MOST = 0.7, 4
"""The bounds on how many new elements take the place of an old one. The power does not hold over a wider range."""

FAR = 8
"""Beyond so many sds, mass counts by its share of the variance."""


class ErrorIndicator(NamedTuple):
    """What a run shows of its mesh. `mass` and `roughness` have the worst row's value for each element."""

    mesh: Mesh
    info: StepInfo
    mass: np.ndarray  # probability or, far out, the share of the variance
    roughness: np.ndarray  # the same, of the density's highest Legendre terms
    total: np.ndarray  # each node's mass, summed over the rows

    @classmethod
    def of(cls, mesh: Mesh, run: Run, params: Values) -> "ErrorIndicator":
        """From all the laws of a run on this mesh."""
        widths = np.diff(mesh.edges)
        modes = lobatto(mesh.degree)[3][[0, -2, -1]].T  # from nodal values to the mean and the two highest terms
        middles = mesh.edges[:-1] + widths / 2
        infos = {}
        mass, roughness, total = np.zeros(len(widths)), np.zeros(len(widths)), np.zeros(mesh.size)
        for steps, _, info, snapshots, _ in run.chunks(params, snapshots=True):
            rows = take(run.rows, steps)
            spread = np.ones(len(rows.t), bool) if snapshots.atom is None else np.isnan(snapshots.atom)
            distance = abs(np.nan_to_num((middles - info.mean[spread]) / info.sd[spread], posinf=0, neginf=0))
            leverage = 1 if mesh.periodic else np.maximum(1, distance / FAR) ** 2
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
        # A density may be infinite at a boundary, and never smooth. It is enough that the element there is narrow.
        info = join([infos[start] for start in sorted(infos)])
        narrow = widths[[0, -1]] < 0.03 * _least_sd(info)
        roughness[[0, -1]] *= np.where(narrow & mesh.boundaries, 1e-4, 1)
        return cls(mesh, info, mass, roughness, total)

    def span(self, mass: float) -> np.ndarray:
        """The points beyond which all rows together have this mass, on either side."""

        def inwards(way: int) -> float:
            beyond = np.maximum.accumulate(abs(np.cumsum(self.total[::way])))
            return np.interp(np.log(mass), np.log(beyond), self.mesh.nodes[::way])

        return np.array([inwards(1), inwards(-1)])

    def meets(self, roughness: float, tail_mass: float) -> bool:
        """Whether the mesh is about as good as `next_edges` would aim for."""
        return self.roughness.max() < 10 * roughness and (self.mass[[0, -1]] * self.mesh.open).max() < 30 * tail_mass

    def next_edges(self, roughness: float, tail_mass: float, kept: np.ndarray, least: float) -> np.ndarray:
        """Edges that aim at this roughness, and end one element beyond `kept` and any mass above `tail_mass`.

        An element with mass gives way to no fewer than `least` new ones.
        """
        mesh, edges = self.mesh, self.mesh.edges
        shares = np.clip(
            (self.roughness / roughness) ** (1 / ORDER), np.where(self.mass > tail_mass, least, FEWEST), MOST
        )
        holds = ((edges[1:, None] >= kept) & (edges[:-1, None] <= kept)).any(1)
        (needed,) = np.nonzero((self.mass > tail_mass) | holds | mesh.periodic | (self.mass == self.mass.max()))
        first, last = needed[0], needed[-1] + 1
        marks = np.append(0, np.cumsum(shares[first:last]))
        places = np.linspace(0, marks[-1], max(3, int(np.ceil(marks[-1] - 0.1))) + 1)
        placed = np.interp(places, marks, edges[first : last + 1])
        if mesh.periodic:
            return placed
        left = self._extension(placed, 0, self.mass[0] if first == 0 else 0, tail_mass)
        right = self._extension(placed, -1, self.mass[-1] if last == len(shares) else 0, tail_mass)
        return np.sort(np.concatenate([placed, left, right]))

    def _extension(self, edges: np.ndarray, end: int, mass: float, tail_mass: float) -> np.ndarray:
        """Edges beyond this end (0 or -1), given the mass of the old mesh's outermost element if the new one has it.

        Mass there means an unknown amount beyond it: the more there is, the further the mesh reaches.
        """
        outwards = 1 if end else -1
        width = abs(edges[end] - edges[end - outwards])
        step = max(width, np.ptp(edges) / 4) if mass > 1e-3 else width
        # A tail that is thin and yet still matters so far out is a power law, which needs decades.
        power_law = width > 30 * _least_sd(self.info) and abs(self.total[end]) < 1e-3
        count = 1 if mass <= 1e3 * tail_mass else 4 if power_law else 2
        return edges[end] + outwards * step * np.array([1.0, 3.0, 12.0, 48.0])[:count]


def _least_sd(info: StepInfo) -> float:
    return np.min(info.sd, where=info.sd > 0, initial=np.inf)


def fitted_mesh(edges: np.ndarray, space: StateSpace, pins: np.ndarray) -> Mesh:
    """The mesh with about these edges, cut to the state's bounds, and with an edge on each of `pins`."""
    low, high = space.low[0], space.high[0]
    edges = np.unique(np.clip(edges, low, high))
    for end, inner, boundary in ((0, 1, low), (-1, -2, high)):
        if abs(edges[end] - boundary) < 0.3 * abs(edges[inner] - edges[end]):
            edges[end] = boundary
    free = np.ones(len(edges), bool)
    for pin in pins[(pins > edges[0]) & (pins < edges[-1])]:
        nearest = 1 + np.argmin(abs(edges[1:-1] - pin))
        if free[nearest]:
            edges[nearest], free[nearest] = pin, False
        elif abs(edges[nearest] - pin) > 1e-9 * np.ptp(edges):
            place = np.searchsorted(edges, pin)
            edges, free = np.insert(edges, place, pin), np.insert(free, place, False)
    boundaries = bool(edges[0] == low), bool(edges[-1] == high)
    return Mesh(np.unique(edges), DEGREE, boundaries, bool(space.periodic[0]))
