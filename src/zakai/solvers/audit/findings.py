"""What the parts of an audit share: the filter under audit, and what is found against it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from zakai.core.hints import Hints
from zakai.core.kernel import Kernel
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps, pad
from zakai.numerics.cusum import cusum
from zakai.numerics.elements import Mesh
from zakai.numerics.trees import join, take
from zakai.solvers.audit.gaussian_sum import Filtered
from zakai.solvers.grid.kernel import GridFilter
from zakai.solvers.grid.spectral.kernel import SpectralElementFilter
from zakai.solvers.particle.trials import ENTRIES

POINTS, BLOCK = 64, 256
"""Likelihoods are read at so many states for each of so many rows at once."""

PARTICLE_STEPS = 2e8
"""The most particles × rows that a hint may ask for."""

SEEN = 3.0
"""Nodes that are at most so many of its sds apart see a bump. Two resolutions then show whether they resolve it."""


class Finding(NamedTuple):
    """Mass that the filter may have missed."""

    error_floor: np.ndarray  # (rows,) its share of each row's law
    hints: Hints  # what would keep it
    failure_reason: str
    refinable: bool = False  # the solver's next few resolutions may see it


@dataclass(frozen=True)
class Audited:
    """A solution under audit, and what it says of the laws."""

    problem: Problem
    solution: Solution

    @property
    def kernel(self) -> Kernel:
        """The finest run's."""
        return self.solution.plan.runs[0].kernel

    @cached_property
    def mesh(self) -> Mesh | None:
        return mesh_of(self.kernel)

    @cached_property
    def filtered(self) -> Filtered:
        """At every row. A moment that does not exist is replaced by the nearest that does."""
        estimate, count = self.solution.estimate, len(self.problem.table)
        known = np.arange(count) if len(estimate.loglik) == count else self.problem.save_at
        finite = np.flatnonzero(np.isfinite(estimate.mean + estimate.sd).all(1))
        numbers = np.arange(count)
        mean, sd = np.ones((2, count, self.problem.fk.dim))
        if finite.size:
            nearest = finite[np.searchsorted(known[finite], numbers).clip(max=len(finite) - 1)]
            mean, sd = estimate.mean[nearest], estimate.sd[nearest]
        return Filtered(mean, sd, np.bincount(known, estimate.loglik, count), np.isin(numbers, known), numbers)

    def nodes(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The filter's nodes (n, states) or particles, and their weights, at each of these increasing rows."""
        plan, done = self.solution.plan, 0
        steps = plan.filter_run.row_steps[slice(None) if plan.rows is None else plan.rows][rows]
        for chunk in plan.filter_run.in_order(self.problem.params, steps[0]):
            kernel = chunk.kernel
            snapshots = chunk.snapshots if chunk.filtered is None else chunk.filtered
            while steps[done] < chunk.steps.stop:
                snapshot = take(snapshots, steps[done] - chunk.steps.start)
                yield kernel.nodes(snapshot) if isinstance(kernel, GridFilter) else kernel.points(snapshot)
                done += 1
                if done == len(steps):
                    return


def mesh_of(kernel: Kernel) -> Mesh | None:
    """The kernel's mesh with its boundaries marked, if it has one."""
    if not isinstance(kernel, SpectralElementFilter):
        return None
    mesh, space = kernel.host_mesh, kernel.fk.space
    return replace(mesh, boundaries=(bool(mesh.edges[0] == space.low[0]), bool(mesh.edges[-1] == space.high[0])))


def spacing(mesh: Mesh, x: np.ndarray) -> np.ndarray:
    """Of the nodes about each of these points; infinite beyond an open end."""
    nodes, beyond = mesh.nodes, np.where(mesh.open, np.inf, 0)
    if mesh.periodic:
        nodes, x = np.append(nodes, mesh.edges[-1]), nodes[0] + (x - nodes[0]) % np.ptp(mesh.edges)
    return np.concatenate([beyond[:1], np.diff(nodes), beyond[1:]])[np.searchsorted(nodes, x)]


def affordable(problem: Problem, count: float) -> float:
    """So many particles, or 0 if they are too many."""
    most = min(PARTICLE_STEPS / len(problem.table), ENTRIES / 4 / problem.fk.dim)
    return count if count <= most else 0


def log_likelihoods(problem: Problem, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
    """For these rows, each at its own states (rows, up to POINTS, states). What is undefined is -inf."""
    found, points = [], np.minimum(np.arange(POINTS), x.shape[1] - 1)
    for start in range(0, len(rows), BLOCK):
        own = np.minimum(start + np.arange(BLOCK), len(rows) - 1)
        steps = pad(take(problem.table.rows, rows[own])._replace(solver_data=None, inserted=None), BLOCK)
        found.append(_log_likelihoods(problem.fk, steps, x[own][:, points]))
    values = join(found)[: len(rows), : x.shape[1]]
    return np.where(values < np.inf, values, -np.inf)


@compiled()
def _log_likelihoods(fk: FeynmanKac, rows: Steps, x: Array) -> Array:
    return jax.vmap(lambda row, x: jax.vmap(partial(fk.log_potential, row))(fk.space.clamp(x)))(rows, x)


def best_stretch(gains: np.ndarray, starts_series: np.ndarray) -> np.ndarray:
    """The `cusum` of each series' log-likelihood gains (rows, ...), which may be infinite."""
    return cusum(np.clip(gains, -1e3, 1e3), starts_series)
