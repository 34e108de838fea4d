"""The ground state on a mesh, as a function and as a law."""

from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from zakai.errors import InputError
from zakai.laws import Law
from zakai.laws.on_grid.law import Marginal, Weighted
from zakai.laws.state_space import StateSpace
from zakai.laws.states import log_density
from zakai.numerics.elements import Mesh
from zakai.numerics.quadrature import panels
from zakai.numerics.trees import Numbers
from zakai.selection.laws import Resampled, bumps
from zakai.selection.spectrum import Hamiltonian, States, along, interpolation, product_of

LAW_NODES = {2: 160, 3: 56}
"""By dimension, along each axis of the even lattice from which quantiles and draws come."""

PANELS = {1: 256, 2: 32, 3: 6}
"""By dimension, along each axis of the quadrature of an overlap."""


class MeshSolution(NamedTuple):
    """The lowest states on one mesh."""

    hamiltonian: Hamiltonian
    states: States

    @property
    def population(self) -> tuple[np.ndarray, np.ndarray]:
        """The stationary law h / ∫h, as types (n, dim) and their masses."""
        u = product_of([mesh.nodes for mesh in self.hamiltonian.meshes])
        ground = self.states.values[..., 0]  # on a very wide mesh, its rounding would add up
        masses = np.where(abs(ground) > 1e-14 * ground.max(), self.hamiltonian.weights * ground, 0).ravel()
        return self.hamiltonian.landscape.place(u).reshape(len(masses), -1), masses / masses.sum()

    def moments(self) -> np.ndarray:
        """(2, dim): the stationary law's mean, from the landscape's origin, and its sd."""
        x, masses = self.population
        origin = self.hamiltonian.landscape.origin
        shift = masses @ (x - origin)
        return np.stack([shift, np.sqrt(abs(masses @ (x - origin - shift) ** 2))])

    def at(self, lines: list[np.ndarray]) -> np.ndarray:
        """The states on a product of points."""
        return along(list(map(interpolation, self.hamiltonian.meshes, lines)), self.states.values)

    def minimiser(self, x: Numbers) -> Numbers:
        """h* at types (..., dim), or at numbers in one dimension."""
        landscape, meshes = self.hamiltonian.landscape, self.hamiltonian.meshes
        x = np.asarray(x, float)
        shape = x.shape[:-1] if len(meshes) > 1 else x.shape
        if len(meshes) > 1 and x.shape[-1:] != (len(meshes),):
            raise InputError(f"x has shape {x.shape}, and its last axis must have {len(meshes)} entries.")
        found, points = [], landscape.inner(x.reshape(-1, len(meshes)))
        for u in np.array_split(points, 1 + len(points) // 1024):
            first, *rest = map(interpolation, meshes, u.T)
            values = np.tensordot(first, self.states.values[..., 0], 1)
            for matrix in rest:
                values = np.einsum("pi...,pi->p...", values, matrix)
            found.append(values)
        return (np.maximum(np.concatenate(found), 0) / np.sqrt(abs(np.linalg.det(landscape.axes)))).reshape(shape)[()]

    def law(self) -> Law:
        """The stationary law h* / ∫h*."""
        landscape, meshes = self.hamiltonian.landscape, self.hamiltonian.meshes
        x, masses = self.population
        if len(meshes) == 1:
            edges = np.interp(np.arange(8 * len(meshes[0].edges) - 7) / 8, range(len(meshes[0].edges)), meshes[0].edges)
            fine = Mesh(landscape.place(edges[:, None])[:, 0], meshes[0].degree)
            table = self.at([Mesh(edges, fine.degree).nodes])[:, 0] * fine.weights
            return Marginal(x[:, 0], masses, *fine.tabulate(table / table.sum()))
        ground, size = self.states.values[..., 0], LAW_NODES[len(meshes)]
        held = [
            mesh.nodes[indices] for mesh, indices in zip(meshes, np.nonzero(ground > 1e-8 * ground.max()), strict=True)
        ]
        lines = [u.min() + np.ptp(u) * (np.arange(size) + 0.5) / size for u in held]
        table, u = self.at(lines)[..., 0], product_of(lines)
        total = (self.hamiltonian.weights * ground).sum() * np.sqrt(abs(np.linalg.det(landscape.axes)))
        low, high = map(tuple, landscape.bounds.T.tolist())
        space = StateSpace(low, high, (np.inf,) * len(meshes))
        nodes, exact = landscape.place(u).reshape(table.size, -1), Weighted(x, masses)
        return Resampled(
            nodes, table.ravel() / table.sum(), table.shape, space, exact, lambda x: self.minimiser(x) / total
        )

    def overlap(self, law: Law) -> float:
        """The cosine of the angle between a law's density and h*."""
        landscape, meshes = self.hamiltonian.landscape, self.hamiltonian.meshes
        centres, widths = bumps(law, len(meshes))
        box = np.clip([(centres - 14 * widths).min(0), (centres + 14 * widths).max(0)], *law.support)
        corners = landscape.inner(np.array(list(product(*np.clip(box, *landscape.bounds.T).T))))
        ends = np.transpose([mesh.edges[[0, -1]] for mesh in meshes])

        def sampled(low: np.ndarray, high: np.ndarray) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
            cuts: Any = np.linspace(low, high, PANELS[len(meshes)] + 1).T
            lines, weights = (np.reshape(part, (len(cuts), -1)) for part in panels(cuts[:, :-1], cuts[:, 1:], 16))
            x = landscape.place(product_of(lines)).reshape(-1, len(cuts))
            return list(lines), reduce(np.multiply.outer, weights).ravel(), np.exp(log_density(law, x))

        _, weights, density = sampled(corners.min(0), corners.max(0))
        norm = np.sqrt(weights @ density**2)
        lines, weights, density = sampled(*np.clip([corners.min(0), corners.max(0)], *ends))
        return float(weights * density @ self.at(lines)[..., 0].ravel() / norm)
