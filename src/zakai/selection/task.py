"""What `evolve` asks of a planner, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.error import ROUNDING
from zakai.laws import Law
from zakai.model.feynman_kac import bind
from zakai.model.structure import structure
from zakai.model.table import Steps
from zakai.numerics.extrapolation import WINDOW, richardson
from zakai.selection.fitness import Fitness, Population
from zakai.selection.kernels import Mutation
from zakai.selection.laws import bumps
from zakai.transitions.time_grid import resolve_time, subdivide


class Figures(NamedTuple):
    """Each has the times along its first axis. NaN is a figure that is undefined, or that the method does not give."""

    mean: Any  # (dim,)
    sd: Any  # (dim,)
    mean_fitness: Any
    fitness_variance: Any
    energy: Any
    log_growth: Any


class Found(NamedTuple):
    figures: Figures
    errors: Figures
    error: float  # the largest of those, in the units in which `tol` bounds it
    law: Callable[[int], Law]
    failure_reason: str = ""
    extra: Any = None


def fitness_moments(values: Any, weights: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The mean and variance of the fitness. A place with no mass counts for nothing, even if it is lethal."""
    base = values[xp.argmax(weights)]
    values = xp.where(weights == 0, 0, values - xp.where(xp.isfinite(base), base, 0))
    lethal = xp.isneginf(values).any()
    values = xp.where(xp.isfinite(values), values, 0)
    mean = weights @ values
    return xp.where(lethal, -np.inf, base + mean), xp.where(lethal, np.nan, weights @ (values - mean) ** 2)


@dataclass(frozen=True)
class Task:
    fitness: Fitness
    mutation: Mutation
    initial: Law
    times: np.ndarray
    tol: float
    strict: bool

    @property
    def dim(self) -> int:
        return self.fitness.dim

    @property
    def span(self) -> float:
        return float(self.times[-1] - self.times[0]) or 1.0

    @cached_property
    def rows(self) -> Steps:
        """The times as `real` steps, with others between them: each generation, or wherever a coefficient is rough."""
        first, none = np.arange(len(self.times)) == 0, np.zeros((len(self.times), 0))
        gap = np.diff(self.times, prepend=self.times[0])
        rows = Steps(self.times, gap, first, first.copy(), np.ones(len(gap), bool), none, none, none)
        if self.mutation.generations:
            return subdivide(rows, np.round(gap))
        system = self.mutation.system
        if not (self.fitness.timed or self.mutation.diffuses and structure(system, {}).time_dependent):
            return rows
        centres, widths = bumps(self.initial, self.dim)
        points = centres[0] + np.outer([0.1, -1.3, 2.2], np.nan_to_num(widths[0]))

        def drift(x: Array, t: Array, values: Any) -> Array:
            return system.drift(x, t, values) + self.fitness(x, t, Population(points, np.ones(3) / 3))

        return resolve_time(bind(replace(system, drift=drift), {}), rows, points, max(self.tol, 1e-4))

    def relative(self, errors: Figures, figures: Figures, floor: Any = 0.0) -> Figures:
        """Errors in the units of `tol`. An sd below `floor` counts as that."""
        with np.errstate(all="ignore"):
            width = np.maximum(figures.sd, floor)
            rate = np.sqrt(abs(np.nan_to_num(figures.fitness_variance))) + 1 / self.span
            kinetic = rate + abs(figures.energy + figures.mean_fitness)
            units = Figures(width, width * np.where(figures.sd > 0, width / figures.sd, 1), rate, rate**2, kinetic, 1)

            def scaled(error: Any, figure: Any, unit: Any) -> np.ndarray:
                excess = error - ROUNDING * abs(figure)
                return np.where(
                    np.isfinite(figure) & ~(excess <= 0), np.nan_to_num(excess / unit, nan=np.inf, posinf=np.inf), 0
                )

            return jax.tree.map(scaled, errors, figures, units)


def worst(relative: Figures) -> float:
    return float(max(np.max(part, initial=0) for part in relative))


def mixed(weights: Any, figures: list[Figures]) -> Figures:
    """Σ weight × figure, from differences, so that a large common part adds no rounding."""

    def mix(base: np.ndarray, *others: np.ndarray) -> np.ndarray:
        change = sum(weight * (other - base) for weight, other in zip(weights[1:], others, strict=True))
        return np.where(np.isfinite(base), round(sum(weights)) * base + change, base)

    with np.errstate(invalid="ignore"):
        return jax.tree.map(mix, *figures)


def limit(pieces: list[int], levels: list[Figures], power: float = 2) -> tuple[np.ndarray, Figures, Figures]:
    """From ever longer steps to a step of zero: the weights of the first `WINDOW` levels, the figures and their errors.

    At a kink, a jump or a cliff in the fitness the error is no series in this power, and may fall as slowly as the
    root of the step. So the last change of the limit counts as one term of a sum that converges that slowly.
    """
    value, check = richardson(pieces[:WINDOW], power)
    figures = mixed(value, levels[:WINDOW])
    if len(levels) == 1:
        return value, figures, jax.tree.map(lambda figure: np.full_like(figure, np.inf), figures)
    before = mixed(richardson(pieces[1 : WINDOW + 1], power)[0], levels[1 : WINDOW + 1])
    terms = 1.25 / (np.sqrt(pieces[0] / pieces[1]) - 1)
    changes = mixed(check, levels[:WINDOW]), mixed([terms, -terms], [figures, before])
    return value, figures, largest(*changes)


def largest(*changes: Figures) -> Figures:
    return jax.tree.map(lambda *parts: np.abs(parts).max(0), *changes)
