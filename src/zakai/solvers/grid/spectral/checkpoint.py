"""A mesh's law as a `Checkpoint`, and back onto any mesh."""

from functools import cache

import numpy as np
from jax import Array
from numpy.polynomial import legendre

from zakai.core.checkpoint import Checkpoint, on_nodes, weighted
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.numerics.elements import Mesh, Operators, lobatto
from zakai.solvers.grid.spectral.operators import ModelOnMesh


def export(mesh: Mesh, masses: np.ndarray) -> Checkpoint:
    """The density on more nodes than the mesh has, so that a finer mesh does not see them as a comb."""
    if mesh.stretch:
        from scipy.interpolate import make_interp_spline

        # One polynomial would spread its ripples into the tails, and the next mesh would have to follow them.
        density = abs(mesh.densities(masses)[0])
        logs = make_interp_spline(lobatto(mesh.degree)[0], np.log(density + 1e-40 * density.max()), k=5)
        u = np.linspace(-1, 1, 8 * mesh.degree + 1)[1::2]
        x, slope = mesh.place(u)
        return on_nodes(x.T, np.exp(logs(u)) * slope[0])
    u, shares = _finer(mesh.degree)
    weights = (mesh.densities(masses) * mesh.geometry[1]) @ shares
    return on_nodes(mesh.place(u)[0].reshape(-1, 1), weights.ravel())


def restore(fk: FeynmanKac, mesh: Operators, checkpoint: Checkpoint) -> Array:
    """The stored law's masses on the mesh's nodes."""
    x, weights = weighted(checkpoint)
    idle = 4 ** int(np.ceil(np.log2(max(len(x), 1024)) / 2)) - len(x)  # points, so that few sizes are compiled
    return _onto_mesh(fk, mesh, np.pad(x[:, 0], (0, idle), "edge"), np.pad(weights, (0, idle)))


@cache
def _finer(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss points, and the matrix from a density at an element's nodes to its masses there."""
    u, rule = legendre.leggauss(4 * degree)
    return u, (legendre.legvander(u, degree) @ lobatto(degree)[3]).T * rule


@compiled()
def _onto_mesh(fk: FeynmanKac, mesh: Operators, x: Array, weights: Array) -> Array:
    return ModelOnMesh(fk, mesh).deposit(x, weights)
