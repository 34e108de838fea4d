"""A flow to follow, and a solution of it with its errors. They are to `evolve` what `core.problem` is to a filter."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.error import ROUNDING
from zakai.laws import Law
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.extrapolation import WINDOW, richardson, slow_check, weighted_sum
from zakai.numerics.trees import Numbers
from zakai.selection.dynamics import Diffusing, Mutation
from zakai.selection.fitness import Fitness, Population
from zakai.selection.laws import bumps
from zakai.transitions.time_grid import cut_where_rough, landmark_signs, subdivide

SMOOTH_IN_TIME = 1e-4
"""Steps are cut until the coefficients are polynomials in t to this accuracy. Extrapolation does the rest."""


class Summary(NamedTuple):
    """A population's statistics, each (times,) unless marked. NaN is undefined, or not given by the method."""

    mean: Numbers  # (times, dim)
    sd: Numbers  # (times, dim)
    mean_fitness: Numbers
    fitness_variance: Numbers
    energy: Numbers
    log_growth: Numbers


class FlowSolution(NamedTuple):
    """What a method found at one resolution."""

    summary: Summary
    errors: Summary
    error: float  # the largest of those, in the units in which `tol` bounds it
    law: Callable[[int], Law]  # at the time that has this index
    failure_reason: str = ""  # what limits it, for the message if nothing better follows
    run_log_growth: np.ndarray | None = None  # (times, runs), with particles
    ess: np.ndarray | None = None  # (times,) of all the runs together, if the particles have weights


@dataclass(frozen=True)
class FlowProblem:
    """The law is `initial` at times[0], and is wanted at each of the times."""

    fitness: Fitness
    mutation: Mutation
    initial: Law
    times: np.ndarray
    tol: float  # for the errors in the units of `relative`
    strict: bool  # the user set tol, so methods may go past their default amount of work

    @property
    def dim(self) -> int:
        return self.fitness.dim

    @property
    def span(self) -> float:
        """The length of time, or 1 if there is none."""
        return float(self.times[-1] - self.times[0]) or 1.0

    @cached_property
    def steps(self) -> Steps:
        """The times as rows, with steps between them: each generation, or wherever a coefficient is rough in time."""
        first, none = np.arange(len(self.times)) == 0, np.zeros((len(self.times), 0))
        gaps = np.diff(self.times, prepend=self.times[0])
        rows = Steps(self.times, gaps, first, first.copy(), np.ones(len(gaps), bool), none, none, none)
        if self.mutation.generations:
            return subdivide(rows, np.round(gaps))
        fk = self.mutation.fk.between_jumps()
        if not (self.fitness.timed or self.mutation.diffusing is Diffusing.GENERAL and fk.structure.time_dependent):
            return rows
        centres, widths = bumps(self.initial, self.dim)
        # Off the centre, where a coefficient such as rate(t) * x might be zero at every time.
        probes = Population(centres[0] + np.outer([0.1, -1.3, 2.2], np.nan_to_num(widths[0])), np.ones(3) / 3)
        signs, values = (partial(f, fk, self.fitness, probes) for f in (_signs_over_time, _values_over_time))
        return cut_where_rough(signs, values, rows, max(self.tol, SMOOTH_IN_TIME))

    def relative(self, errors: Summary, summary: Summary, least_sd: Numbers = 0.0) -> Summary:
        """Errors in the units of `tol`: the type's moments in sds, and the fitness's in its sd plus 1 / span."""

        def scaled(error: Numbers, value: Numbers, unit: Numbers) -> np.ndarray:
            excess = error - ROUNDING * abs(value)
            counts = np.isfinite(value) & ~(excess <= 0)
            return np.where(counts, np.nan_to_num(excess / unit, nan=np.inf, posinf=np.inf), 0)

        with np.errstate(all="ignore"):
            width = np.maximum(summary.sd, least_sd)
            rate = np.sqrt(abs(np.nan_to_num(summary.fitness_variance))) + 1 / self.span
            units = Summary(
                mean=width,
                sd=width * np.where(summary.sd > 0, width / summary.sd, 1),
                mean_fitness=rate,
                fitness_variance=rate**2,
                energy=rate + abs(summary.energy + summary.mean_fitness),
                log_growth=1,
            )
            return jax.tree.map(scaled, errors, summary, units)

    def error(self, errors: Summary, summary: Summary) -> float:
        """The largest of the `relative` errors."""
        return worst(self.relative(errors, summary))


def most_accurate(solutions: Iterable[FlowSolution], tol: float) -> FlowSolution:
    """The first solution that meets the tolerance, or else the nearest."""
    best = None
    for solution in solutions:
        if solution.error <= tol:
            return solution
        if best is None or solution.error <= best.error:
            best = solution
    assert best is not None
    return best


def extrapolate(pieces: list[int], levels: list[Summary], power: float = 2) -> tuple[np.ndarray, Summary, Summary]:
    """To a step of zero, from levels with so many pieces in each step, the finest first.

    Returns the weights of the first `WINDOW` levels, the limit, and its errors. One level alone has infinite errors.
    """
    weights, check = richardson(pieces[:WINDOW], power)
    limit = weighted_sum(weights, levels[:WINDOW])
    if len(levels) == 1:
        return weights, limit, jax.tree.map(lambda value: np.full_like(value, np.inf), limit)
    changes = weighted_sum(check, levels[:WINDOW]), weighted_sum(slow_check(pieces, power), levels)
    return weights, limit, largest(*changes)


def largest(*changes: Summary) -> Summary:
    """The largest size of each entry."""
    return jax.tree.map(lambda *parts: np.abs(parts).max(0), *changes)


def worst(errors: Summary) -> float:
    """The largest entry."""
    return float(max(np.max(part, initial=0) for part in errors))


def _coefficients(fk: FeynmanKac, fitness: Fitness, t: Array, x: Array, population: Population) -> Array:
    parts = fk.transition(fk.blank_step).coefficients(x, t)
    return jnp.concatenate([jnp.ravel(part) for part in (*parts, fitness(x, t, population))])


@compiled(static_argnums=1)
def _values_over_time(fk: FeynmanKac, fitness: Fitness, probes: Population, times: Array, _: Array) -> Array:
    def at(t: Array) -> Array:
        return jax.vmap(lambda x: _coefficients(fk, fitness, t, x, probes))(probes.points).ravel()

    return jax.vmap(at)(times)


@compiled(static_argnums=1)
def _signs_over_time(fk: FeynmanKac, fitness: Fitness, probes: Population, times: Array, _: Array) -> Array:
    return jax.vmap(lambda t: landmark_signs(partial(_coefficients, fk, fitness), t, probes.points[0], probes))(times)
