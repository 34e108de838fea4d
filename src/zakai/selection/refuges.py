"""Far places where a faint tail of the population could take over. No comparison of resolutions reveals them."""

import numpy as np

from zakai.laws import MultiNormal, Normal, Point
from zakai.laws.named import Named
from zakai.selection.fitness import Population
from zakai.selection.landscape import CHUNK, directions, heights
from zakai.selection.laws import bumps, log_density
from zakai.selection.task import Figures, Task

HELD = 6
"""A grid that follows the law holds so many of its sds."""


def refuges(task: Task, figures: Figures) -> np.ndarray:
    """Places where growth faster than the population's could make up for how little of it gets there."""
    mutation, dim, (centres, widths) = task.mutation, task.dim, bumps(task.initial, task.dim)
    rows = np.unique(np.searchsorted(task.times, np.linspace(task.times[0], task.times[-1], 6)))
    if len(rows) == 1:
        return np.zeros((0, dim))
    level = np.fmin(np.gradient(figures.log_growth[rows], task.times[rows]), figures.mean_fitness[rows])
    jumps = mutation.kernel is not None or mutation.diffuses
    reach = _reach(task, widths) + jumps * np.nanmax(figures.sd, 0)
    gaussian = isinstance(task.initial, Normal | MultiNormal | Point)
    some = [Population(figures.mean[k] + np.outer([-1, 1], figures.sd[k]), np.full(2, 0.5)) for k in rows]
    spans = np.gradient(task.times[rows])
    spans *= task.span / spans.sum()

    def lead(x: np.ndarray) -> np.ndarray:
        """Over the population's growth, at each of the rows."""
        rates = [heights(task.fitness, x, task.times[k], p) for k, p in zip(rows, some, strict=True)]
        return np.nan_to_num(np.stack(rates, -1) - level, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def promise(x: np.ndarray) -> np.ndarray:
        """The log of the most that a place could add to the population."""
        z = np.linalg.norm((x[..., None, :] - centres) / reach, axis=-1).min(-1)
        cost, excess = z**2 / 2, lead(x)
        if jumps:  # they reach further. A fitness that only rises on the way out shows at the lattice's ends instead
            cost = np.where(
                lead(x + (x - centres.mean(0)) / 20).max(-1) > excess.max(-1), cost, np.minimum(cost, 2 * z)
            )
        if not gaussian and isinstance(task.initial, Named):
            flat = np.resize(x, (-(-x.size // dim // CHUNK) * CHUNK, dim))
            density = log_density(task.initial, flat)[: cost.size].reshape(cost.shape) + np.log(reach).sum()
            cost = np.fmin(cost, -np.minimum(density, 0))
        return np.where(excess.max(-1) > 0, np.maximum(excess, 0) @ spans - cost, -np.inf)

    with np.errstate(all="ignore"):
        radii = 36 * (np.arange(CHUNK * dim) + 1) / (CHUNK * dim)
        cloud = centres.mean(0) + directions(radii.shape, dim) * radii[:, None] * reach
        return cloud[promise(cloud) > np.log(task.tol) - 3]


def far_peaks(task: Task) -> np.ndarray:
    """Before any run: the initial law's refuges that lie beyond `HELD`, where no slope of a linear fitness leads."""
    (centres, widths), each = bumps(task.initial, task.dim), np.ones(len(task.times))
    level = heights(task.fitness, centres, task.times[0]).max()
    with np.errstate(all="ignore"):
        still = np.outer(each, centres[0]), np.outer(each, widths.max(0)), level * each
        x = refuges(task, Figures(*still, None, None, level * task.times))
        if not len(x):
            return x
        z = np.linalg.norm((x[:, None] - centres) / _reach(task, widths), axis=-1)
        home, share = centres[z.argmin(1)], HELD / z.min(1)
        lines = np.stack([home, home + share[:, None] * (x - home), x])
        here, edge, there = np.stack([heights(task.fitness, lines, t) for t in task.times[[0, -1]]], 1)
        return x[(share < 1) & ((there - here - np.fmax(edge - here, 0) / share).max(0) * task.span > 1)]


def _reach(task: Task, widths: np.ndarray) -> np.ndarray:
    """The sd of where the initial law and plain noise alone would put the population by the end."""
    noise = 0 if task.mutation.noise is None else task.mutation.noise * np.sqrt(task.span)
    return np.hypot(widths.max(0), noise) + 1e-300
