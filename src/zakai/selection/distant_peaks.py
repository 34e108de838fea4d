"""Far places where a faint tail of the population could take over. No comparison of resolutions reveals them.

A place x can add about exp(∫ (σ(x) - growth rate)⁺ dt - cost) to the population, where exp(-cost) is the share of it
that starts there or that mutation brings.
"""

import numpy as np

from zakai.laws import MultiNormal, Normal, Point
from zakai.laws.named import Named
from zakai.laws.states import log_density
from zakai.selection.dynamics import Diffusing
from zakai.selection.fitness import Population
from zakai.selection.landscape import CHUNK, directions, heights
from zakai.selection.laws import bumps
from zakai.selection.problem import FlowProblem, Summary

HELD = 6
"""A grid that follows the law holds so many of its sds."""

FURTHEST = 36
"""The search reaches so many sds. Little beyond that, a Gaussian tail underflows."""

MARGIN = 3
"""A place matters if the log of what it could add comes within this of the log of tol."""


def promising_places(problem: FlowProblem, summary: Summary) -> np.ndarray:
    """(n, dim): places where growth faster than the population's could make up for how little of it gets there."""
    mutation, times, dim = problem.mutation, problem.times, problem.dim
    rows = np.unique(np.searchsorted(times, np.linspace(times[0], times[-1], 6)))
    if len(rows) == 1:
        return np.zeros((0, dim))
    spans = np.gradient(times[rows])
    spans *= problem.span / spans.sum()
    growth_rate = np.fmin(np.gradient(summary.log_growth[rows], times[rows]), summary.mean_fitness[rows])
    populations = [Population(summary.mean[k] + np.outer([-1, 1], summary.sd[k]), np.full(2, 0.5)) for k in rows]

    centres, widths = bumps(problem.initial, dim)
    reach = _reach(problem, widths)
    far_reaching = mutation.kernel is not None or mutation.diffusing is Diffusing.GENERAL
    if far_reaching:
        reach = reach + np.nanmax(summary.sd, 0)

    def lead(x: np.ndarray) -> np.ndarray:
        """Of the fitness over the population's growth, at each of the rows."""
        values = [heights(problem.fitness, x, times[k], some) for k, some in zip(rows, populations, strict=True)]
        return np.nan_to_num(np.stack(values, -1) - growth_rate, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    with np.errstate(all="ignore"):
        radii = FURTHEST * (np.arange(CHUNK * dim) + 1) / (CHUNK * dim)
        x = centres.mean(0) + directions(radii.shape, dim) * radii[:, None] * reach
        z = np.linalg.norm((x[:, None] - centres) / reach, axis=-1).min(-1)
        excess, cost = lead(x), z**2 / 2
        if far_reaching:
            # Their tails are exponential. A fitness that only rises on the way out shows at the lattice's ends instead.
            rising = lead(x + (x - centres.mean(0)) / 20).max(-1) > excess.max(-1)
            cost = np.where(rising, cost, np.minimum(cost, 2 * z))
        if isinstance(problem.initial, Named) and not isinstance(problem.initial, Normal | MultiNormal | Point):
            log_share = log_density(problem.initial, x) + np.log(reach).sum()
            cost = np.fmin(cost, -np.minimum(log_share, 0))
        gain = np.maximum(excess, 0) @ spans - cost
        return x[(excess.max(-1) > 0) & (gain > np.log(problem.tol) - MARGIN)]


def distant_peaks(problem: FlowProblem) -> np.ndarray:
    """(n, dim), before any run: the promising places beyond `HELD`, where no slope of a linear fitness leads."""
    fitness, times = problem.fitness, problem.times
    centres, widths = bumps(problem.initial, problem.dim)
    level, each = heights(fitness, centres, times[0]).max(), np.ones(len(times))
    with np.errstate(all="ignore"):
        mean, sd = np.outer(each, centres[0]), np.outer(each, widths.max(0))
        x = promising_places(problem, Summary(mean, sd, level * each, None, None, level * times))
        if not len(x):
            return x
        z = np.linalg.norm((x[:, None] - centres) / _reach(problem, widths), axis=-1)
        home, held = centres[z.argmin(1)], HELD / z.min(1)
        lines = np.stack([home, home + held[:, None] * (x - home), x])
        here, edge, there = np.stack([heights(fitness, lines, t) for t in times[[0, -1]]], 1)
        above_slope = there - here - np.fmax(edge - here, 0) / held
        return x[(held < 1) & (above_slope.max(0) * problem.span > 1)]


def _reach(problem: FlowProblem, widths: np.ndarray) -> np.ndarray:
    """The sd of where the initial law and Brownian noise alone would put the population by the end."""
    return np.hypot(widths.max(0), problem.mutation.noise * np.sqrt(problem.span)) + 1e-300
