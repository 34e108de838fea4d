"""An even lattice in one to three dimensions, and laws and operators on it.

Every operator is local, so rounding in the bulk of a law never reaches its far tails, which selection may magnify.
The smoothing kernel, the quadrature of a law and the laws that come out are the filter's. Its lattice is placed anew at
each step, and spreads scattered points. This one stays put, so each operator is a stencil, jumps and interactions too.
"""

from dataclasses import dataclass
from functools import cache, partial, reduce
from math import comb
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.errors import ModelError
from zakai.laws import Law, Normal
from zakai.laws.named import Named
from zakai.laws.on_grid.law import Joint, Marginal, line_marginal
from zakai.laws.on_grid.measure import law_nodes
from zakai.laws.state_space import StateSpace
from zakai.laws.states import log_density
from zakai.numerics.lattice import SmoothingKernel
from zakai.numerics.trees import Numbers
from zakai.selection.laws import independent

ORDER, REACH = 14, 24
"""Of the smoothing kernel, and the cells that it spans on either side."""

BLOCK = 16
"""Nodes in each block of a convolution along a line."""

SIZES = {1: (512, 1280, 3072), 2: (64, 96, 144, 216, 324, 486, 730), 3: (40, 56, 80, 112, 160, 224)}
"""Axes are padded with idle nodes to one of these, so that lattices share compiled code."""


class Lattice(NamedTuple):
    """Each field has shape (dim,)."""

    low: Numbers  # the first node
    spacing: Numbers
    count: Numbers  # nodes in use along each axis

    @classmethod
    def between(cls, low: np.ndarray, high: np.ndarray, spacing: np.ndarray) -> "Lattice":
        """The smallest with this spacing that covers the box, and has the same centre."""
        count = np.minimum(np.ceil((high - low) / spacing - 1e-9) + 1, 1e9).astype(int)
        return cls((low + high - (count - 1) * spacing) / 2, spacing, count)

    @property
    def high(self) -> np.ndarray:
        return self.low + (self.count - 1) * self.spacing

    @property
    def rim(self) -> Numbers:
        """The cells at each end that a check goes without."""
        return 2 + self.count // 24

    @property
    def shape(self) -> tuple[int, ...] | None:
        """With its idle nodes, if it is not too large."""
        sizes = SIZES[len(self.count)]
        return None if self.count.max() > sizes[-1] else tuple(min(n for n in sizes if n >= k) for k in self.count)

    def changed(self, outwards: Numbers = 0.0, finer: Numbers = 1.0) -> "Lattice":
        """With each end moved out by so many cells, (2, dim), and the cells divided by `finer`."""
        below, above = np.broadcast_to(outwards, (2, len(self.count))) * self.spacing
        return Lattice.between(self.low - below, self.high + above, self.spacing / finer)

    def nodes(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Their places (n, dim), and which are in use. An idle one lies on the last in use."""
        indices = np.indices(shape).reshape(len(shape), -1).T
        return self.low + self.spacing * np.minimum(indices, self.count - 1), (indices < self.count).all(1)

    def masses(self, law: Law, shape: tuple[int, ...]) -> np.ndarray:
        """A law on the nodes: one that is narrow or rough by its moments, and a joint one by its density."""
        x, used = self.nodes(shape)
        parts = independent(law, len(shape))
        if parts and isinstance(law, Named):
            lines = map(line_masses, parts, self.low, self.spacing, shape)
            return reduce(np.multiply.outer, lines).ravel() * used
        if law.discrete:
            raise ModelError("A grid needs an initial law with a density, or a single point. Use method='moran'.")
        return np.exp(log_density(law, x)) * used * self.spacing.prod()

    def law(self, masses: np.ndarray, shape: tuple[int, ...]) -> Law:
        """The law, with a density, that has these masses (n,) on the nodes."""
        count, dim = tuple(self.count.tolist()), len(shape)
        x, _ = self.nodes(count)
        masses = masses.reshape(shape)[tuple(map(slice, count))].ravel()
        if dim > 1:
            return Joint(x, masses, count, everywhere(dim))
        # The table of its density is interpolated by Fourier's series.
        fine = np.fft.irfft(np.fft.rfft(masses), 16 * len(x))
        table = line_marginal(self.low + self.spacing * np.arange(len(fine)) / 16, fine)
        return Marginal(x[:, 0], masses, table.x, table.below, table.density) if isinstance(table, Marginal) else table


def everywhere(dim: int) -> StateSpace:
    """The space with no bounds and no periods."""
    return StateSpace((-np.inf,) * dim, (np.inf,) * dim, (np.inf,) * dim)


def line_masses(law: Law, low: float, spacing: float, size: int) -> np.ndarray:
    """Masses at evenly spaced nodes, that give a smooth function the mean that the law does."""
    if isinstance(law, Normal) and law.scale > 1.5 * spacing:
        z = (low + spacing * np.arange(size) - law.loc) / law.scale
        return np.exp(-(z**2) / 2) * spacing / (law.scale * np.sqrt(2 * np.pi))
    if law.discrete and np.any(law.sd):
        raise ModelError(f"A grid has no place for the whole numbers of {law!r}. List the types, or use particles.")
    return np.asarray(_deposit(law, low, spacing, size))


@partial(jax.jit, static_argnums=3)
def _deposit(law: Law, low: Array, spacing: Array, size: int) -> Array:
    x, masses = law_nodes(law, everywhere(1), low + spacing * jnp.arange(-REACH, size + REACH, 3), 1.0)
    place = jnp.clip((x - low) / spacing, -2 * REACH, size + 2 * REACH)[:, None]
    nodes = place.round().astype(int) + jnp.arange(-REACH, REACH + 1)
    shares = masses[:, None] * SmoothingKernel.of(jnp.zeros(()), ORDER)(place - nodes)
    return jnp.zeros(size).at[jnp.where(nodes < 0, size, nodes)].add(shares, mode="drop")


def convolved(axis: int, stencil: Numbers, masses: Array) -> Array:
    """Move the share stencil[size - 1 + k] of each mass k cells up the axis."""
    size, count = masses.shape[axis], len(masses) // BLOCK
    if masses.ndim > 1:
        toeplitz = jnp.tile(jnp.roll(jnp.append(stencil, 0), 1 - size), size)[:-size].reshape(size, -1)[:, :size]
        return jnp.moveaxis(jnp.tensordot(masses, toeplitz, (axis, 0)), -1, axis)
    # On a line that matrix would take longer to make than to use, so it goes by blocks.
    shifted = jnp.pad(masses, size - BLOCK).reshape(-1, BLOCK)[np.arange(count)[:, None] + np.arange(2 * count - 1)]
    columns = jnp.asarray(stencil)[jnp.arange(BLOCK)[:, None] + jnp.arange(2 * size - BLOCK)[::-1]]
    return (shifted.reshape(count, -1) @ columns.T).ravel()


def smoothing(variance: Array, size: int) -> Array:
    """The stencil that adds Gaussian noise, of a variance in cells."""
    offsets = jnp.arange(1.0 - size, size)
    return jnp.where(variance > 0, SmoothingKernel.of(variance, ORDER)(offsets), offsets == 0)


@cache
def differences(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The stencils of the first and second derivative: central differences of a high order."""
    k = np.arange(1, ORDER + 1)
    slope = (-1.0) ** k / k * [comb(2 * ORDER, ORDER + j) / comb(2 * ORDER, ORDER) for j in k]
    bend = -2 * slope / k
    first, second = np.r_[-slope[::-1], 0, slope], np.r_[bend[::-1], -2 * bend.sum(), bend]
    return np.pad(first, size - 1 - ORDER), np.pad(second, size - 1 - ORDER)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shifts:
    """A jump whose parts along the axes are independent, and the same from every place."""

    stencils: list[Numbers]

    @classmethod
    def of(cls, laws: list[Law], lattice: Lattice, shape: tuple[int, ...]) -> "Shifts":
        parts = zip(laws, lattice.spacing, shape, strict=True)
        return cls([line_masses(law, (1 - size) * step, step, 2 * size - 1) for law, step, size in parts])

    def push(self, masses: Array) -> Array:
        """The masses on the lattice after one jump."""
        masses = masses.reshape([(len(stencil) + 1) // 2 for stencil in self.stencils])
        for axis, stencil in enumerate(self.stencils):
            masses = convolved(axis, stencil, masses)
        return masses.ravel()
