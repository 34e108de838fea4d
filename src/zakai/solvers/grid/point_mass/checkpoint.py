"""A lattice's law as a `Checkpoint`, and back onto a lattice of any resolution."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.checkpoint import Checkpoint, on_nodes
from zakai.model.cache import compiled
from zakai.numerics.boxes import reach, whiten
from zakai.numerics.lattice import (
    SignedLog,
    SmoothingKernel,
    indices,
    spread,
)
from zakai.solvers.grid.point_mass.masses import PointMasses
from zakai.solvers.grid.point_mass.prediction import MovingLattice


def export(kernel: MovingLattice, state: PointMasses) -> Checkpoint:
    """In the shape of the lattice, without its idle lines."""
    line = slice(int(kernel.count))
    used = (line,) * (kernel.fk.dim - 1) + (slice(None) if kernel.breakpoints else line,)
    return on_nodes(*(np.asarray(a).reshape(*kernel.shape, *a.shape[1:])[used] for a in (state.x, *state.masses)))


def restore(kernel: MovingLattice, checkpoint: Checkpoint) -> PointMasses:
    """The stored masses, spread onto this kernel's lattice as a step with no noise would spread them."""
    return _onto_lattice(kernel, checkpoint["x"], SignedLog(checkpoint["factors"], checkpoint["logs"]))


@compiled()
def _onto_lattice(kernel: MovingLattice, x: Array, masses: SignedLog) -> PointMasses:
    dim, space, splitting = kernel.fk.dim, kernel.fk.space, kernel.splitting
    old = PointMasses.of(x.reshape(-1, dim), SignedLog(masses.factor.ravel(), masses.log.ravel()).tidy(), jnp.zeros(()))
    weights = old.weights
    inner = splitting.inner(space.clamp(old.x), weights)
    frame, inverse, no_noise = whiten(inner, weights, jnp.zeros((dim, dim)))
    z = (inner - frame.centre) @ inverse.T
    low, high = reach(z, old.masses, no_noise, kernel.log_tail_cutoff, kernel.count)
    cell = (high - low) / (kernel.count - 1)
    points = (z - low) / cell

    coarseness = _coarseness(points.T.reshape(dim, *x.shape[:-1]), weights, kernel.count)
    smoothers = [SmoothingKernel.of(jnp.zeros(()), kernel.order, part) for part in coarseness]
    nodes = indices(kernel.size, dim)
    masses = spread(points, old.masses, smoothers, kernel.size, kernel.span)
    masses = masses.where((nodes < kernel.count).all(1)).tidy()
    total, top = masses.sum()
    masses = SignedLog(masses.factor, masses.log - top - jnp.log(total))

    def widened(a: Array, **fill: Any) -> Array:
        """With idle nodes in the room that each line has for breakpoints."""
        lattice = a.reshape(-1, kernel.size, *a.shape[1:])
        room = [(0, 0), (0, kernel.shape[-1] - kernel.size)] + [(0, 0)] * (a.ndim - 1)
        return jnp.pad(lattice, room, **fill).reshape(-1, *a.shape[1:])

    x = space.clamp(splitting.outer(frame(low + nodes * cell)))
    masses = SignedLog(widened(masses.factor), widened(masses.log, constant_values=-jnp.inf))
    return PointMasses.of(widened(x, mode="edge"), masses, masses.log.max())


def _coarseness(points: Array, weights: Array, count: int) -> Array:
    """The old nodes' mean squared spacing along each new axis. They are (states, *old lattice), in new cells."""
    squares = jnp.stack([jnp.asarray(jnp.gradient(points, axis=a)) ** 2 for a in range(1, points.ndim)]).sum(0)
    return jnp.maximum(jnp.minimum(squares.reshape(len(points), -1), count**2 / 100) @ abs(weights), 1)
