"""Spectral elements on an interval: continuous piecewise polynomials, held by their values at Lobatto nodes.

A measure is held by what it gives to each node's cardinal function. That is accurate whenever the functions that it is
integrated against are smooth, even if the measure has an atom or an infinite density.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from zakai.numerics.trees import Numbers


@cache
def lobatto(degree: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Nodes and weights on [-1, 1], and the matrices from nodal values to derivatives and to Legendre coefficients."""
    k = np.arange(1, degree - 1)
    jacobi = np.diag(np.sqrt(k * (k + 2) / ((2 * k + 1) * (2 * k + 3))), -1)
    nodes = np.concatenate([[-1], np.linalg.eigvalsh(jacobi), [1]])
    vandermonde = legendre.legvander(nodes, degree)
    top = vandermonde[:, -1]
    derivative = top[:, None] / top / (nodes[:, None] - nodes + np.eye(degree + 1))
    derivative -= np.diag(derivative.sum(1))
    return nodes, 2 / (degree * (degree + 1) * top**2), derivative, np.linalg.inv(vandermonde)


@cache
def _halfway(degree: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes and the points between them; and there, each cardinal function and its integral from -1."""
    nodes, _, _, modal = lobatto(degree)
    u = np.interp(np.arange(2 * degree + 1) / 2, np.arange(degree + 1), nodes)
    terms = legendre.legvander(u, degree + 1)
    return u, (terms[:, :-1] @ modal).T, (terms @ legendre.legint(modal, lbnd=-1)).T


class Stretch(NamedTuple):
    """A change of variable that evens out the nodes of one long element, and thins them far from `centre`.

    It is the map of Kosloff and Tal-Ezer (1993), followed by a sinh that is linear within about `core` of the centre.
    """

    centre: float
    core: float
    evenness: float

    def __call__(self, u: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """x and dx/du, for u in [-1, 1] and x between the edges."""
        low, high = np.arcsinh((edges - self.centre) / self.core)
        rate = (high - low) / 2 / np.arcsin(self.evenness)
        v = (low + high) / 2 + rate * np.arcsin(self.evenness * u)
        slope = rate * self.evenness / np.sqrt(1 - (self.evenness * u) ** 2)
        return self.centre + self.core * np.sinh(v), self.core * np.cosh(v) * slope

    def scaled(self, edges: np.ndarray, factor: float) -> np.ndarray:
        """The edges of an element with this multiple of the length, as the nodes measure it."""
        v = np.arcsinh((edges - self.centre) / self.core)
        return self.centre + self.core * np.sinh(v.mean() + factor * (v - v.mean()))

    def inverse(self, x: Array, edges: Array) -> Array:
        """u, for x between the edges."""
        low, high = jnp.arcsinh((edges - self.centre) / self.core)
        v = jnp.arcsinh((x - self.centre) / self.core)
        return jnp.sin((2 * v - low - high) / (high - low) * jnp.arcsin(self.evenness)) / self.evenness


class Operators(NamedTuple):
    """A mesh as traced code needs it, padded with idle nodes and elements so that meshes share compiled code."""

    x: Numbers  # (nodes,) the ends lie a hair inside the interval, where formulas are still defined
    weights: Numbers  # (nodes,) of the quadrature; 0 on idle nodes
    first: Numbers  # (nodes, nodes) d/dx
    second: Numbers  # (nodes, nodes) d²/dx², with zero slope at a boundary and no condition at an open end
    inward: Numbers  # (nodes,) +1 and -1 at the two ends, else 0
    open: Numbers  # (nodes,) an end that is no boundary, but only where the mesh stops
    sides: Numbers  # (2, nodes) points just left and right of each node, for coefficients that jump there
    left_share: Numbers  # (nodes,) the part of a node's weight that lies to its left
    edges: Numbers  # (elements + 1,)
    modal: Numbers  # (elements, terms, nodes) Legendre terms of cardinal functions; if stretched, barycentric weights
    degree: Numbers
    stretch: Stretch | None

    def unpadded(self, periodic: bool) -> "Mesh":
        """The mesh again, on the host."""
        stretch = self.stretch and Stretch(*map(float, self.stretch))
        return Mesh(np.unique(self.edges), int(self.degree), periodic=periodic, stretch=stretch)

    def deposit(self, points: Array, masses: Array) -> Array:
        """The measure with these masses at these points, which must lie within the edges."""
        if self.stretch:
            return jax.checkpoint(_barycentric)(self, points, masses)
        element = (points[:, None] > self.edges[1:-1]).sum(1)
        left, right = self.edges[element], self.edges[element + 1]
        u = (2 * (points - left) - (right - left)) / (right - left)

        def raise_degree(pair: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
            below, here = pair
            return (here, ((2 * k + 1) * u * here - k * below) / (k + 1)), here

        _, terms = lax.scan(raise_degree, (0 * masses, masses), jnp.arange(self.modal.shape[1], dtype=float))
        moments = jnp.zeros(self.modal.shape[:2]).at[element].add(terms.T)
        return jnp.tensordot(moments, self.modal, 2)


def _interpolation(mesh: Operators, points: Array) -> Callable[[Array], Array]:
    """The map from masses at these points to masses at the nodes of a stretched mesh, by the barycentric formula."""
    assert mesh.stretch is not None
    apart = mesh.stretch.inverse(points, mesh.edges)[:, None] - mesh.stretch.inverse(mesh.x, mesh.edges)
    poles = 1 / jnp.where(apart == 0, 1e-50, apart)
    totals = poles @ mesh.modal
    return lambda masses: (masses / totals) @ poles * mesh.modal


@jax.custom_jvp
def _barycentric(mesh: Operators, points: Array, masses: Array) -> Array:
    return _interpolation(mesh, points)(masses)


@_barycentric.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    # The formula's own derivative cancels badly beside a node, which is where a small jump lands.
    mesh, points, masses = primals
    _, moves, changes = tangents
    spread = _interpolation(mesh, points)
    return spread(masses), spread(changes) + spread(masses * moves) @ mesh.first


@dataclass(frozen=True, eq=False)
class Mesh:
    """Elements of one degree between `edges`. Each end is a boundary or open, unless the mesh is periodic."""

    edges: np.ndarray
    degree: int
    boundaries: tuple[bool, bool] = (False, False)
    periodic: bool = False
    stretch: Stretch | None = None  # for a mesh of one element

    @property
    def size(self) -> int:
        """The number of nodes."""
        return (len(self.edges) - 1) * self.degree + (not self.periodic)

    @property
    def open(self) -> np.ndarray:
        """For each of the two ends, whether the mesh merely stops there."""
        return np.logical_not(self.boundaries) & (not self.periodic)

    @cached_property
    def index(self) -> np.ndarray:
        """Elements × (degree + 1): the number of each element's nodes."""
        return (np.arange(len(self.edges) - 1)[:, None] * self.degree + np.arange(self.degree + 1)) % self.size

    def place(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each element, x and dx/du at these points of [-1, 1]."""
        if self.stretch:
            return self.stretch(u[None], self.edges)
        half = np.diff(self.edges)[:, None] / 2
        return self.edges[:-1, None] + half * (u + 1), half + 0 * u

    @cached_property
    def geometry(self) -> tuple[np.ndarray, np.ndarray]:
        """`place` at the nodes: two arrays (elements, degree + 1)."""
        return self.place(lobatto(self.degree)[0])

    def tabulate(self, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Points of the interval, and there the distribution function and density of (..., nodes) masses."""
        u, values, integrals = _halfway(self.degree)
        x, slope = self.place(u)
        per_u = self.densities(masses) * self.geometry[1]
        below = per_u @ integrals
        below += (np.cumsum(below[..., -1], -1) - below[..., -1])[..., None]
        keep = np.append(np.tile(np.arange(len(u)) < len(u) - 1, len(x))[:-1], True)
        x, below, density = (a.reshape(*a.shape[:-2], -1)[..., keep] for a in (x, below, per_u @ values / slope))
        return x, below, density

    @property
    def nodes(self) -> np.ndarray:
        return np.append(self.geometry[0][:, :-1], self.edges[-1])[: self.size]

    @cached_property
    def weights(self) -> np.ndarray:
        """Of the quadrature rule on the nodes."""
        return np.bincount(self.index.ravel(), (lobatto(self.degree)[1] * self.geometry[1]).ravel())

    def densities(self, masses: np.ndarray) -> np.ndarray:
        """From (..., nodes) masses to (..., elements, degree + 1) values of the density."""
        return (masses[..., : self.size] / self.weights)[..., self.index]

    def operators(self, size: int, degree: int) -> Operators:
        """Padded to `size` nodes, and to as many elements of `degree` as those can hold."""
        _, rule, derivative, modal = lobatto(self.degree)
        points, slope = self.geometry
        count, ends = len(points), [0, self.size - 1]
        local, derivatives = rule * slope, derivative / slope[:, :, None]

        x, weights, left = np.full(size, points[0, 1]), np.zeros(size), np.zeros(size)
        x[: self.size], weights[: self.size] = self.nodes, self.weights
        left[self.index[:, -1]] = local[:, -1] / self.weights[self.index[:, -1]]
        first, second = np.zeros((2, size, size))
        pairs = self.index[:, :, None], self.index[:, None]
        weighted = local[:, :, None] * derivatives
        np.add.at(first, pairs, weighted)
        np.add.at(second, pairs, -derivatives.mT @ weighted)

        inward, opened, hair = np.zeros(size), np.zeros(size, bool), np.zeros(size)
        hair[self.index[:, [0, -1]]] = 1e-14 * slope[:, [0, -1]] + np.spacing(abs(points[:, [0, -1]]))
        if not self.periodic:
            inward[ends], opened[ends] = (1, -1), self.open
            second[ends[0], self.index[0]] -= opened[ends[0]] * derivatives[0, 0]
            second[ends[1], self.index[-1]] += opened[ends[1]] * derivatives[-1, -1]
        x += inward * hair
        scale = np.divide(1, weights, out=np.zeros(size), where=weights > 0)[:, None]

        if self.stretch:
            elements, cardinal = 1, np.pad((-1.0) ** np.arange(self.size) * np.sqrt(rule), (0, size - self.size))
        else:
            elements = max(count, size // degree)
            cardinal = np.zeros((elements, degree + 1, size))
            np.add.at(cardinal, (np.arange(count)[:, None, None], np.arange(self.degree + 1)[:, None], pairs[1]), modal)
        edges = np.pad(self.edges, (0, elements - count), mode="edge")
        sides = x + np.outer((-4, 4), hair * (inward == 0))
        first, second = scale * first, scale * second
        return Operators(
            x, weights, first, second, inward, opened, sides, left, edges, cardinal, self.degree, self.stretch
        )
