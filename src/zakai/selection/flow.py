"""What `evolve` found, and the forms that it can take."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.display.presented import Presented
from zakai.inference.result import LEVELS, defined, statistics
from zakai.io.export import Export
from zakai.laws import Law, Point
from zakai.numerics.precision import float64
from zakai.results.result import read_levels
from zakai.selection.problem import FlowProblem, FlowSolution, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCALARS = Summary._fields[2:]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Flow(Presented):
    """A population at each of the times. NaN is a statistic that is undefined, or that the method does not give.

    Attributes:
        method: "grid", "moran" or "feynman-kac".
        names: The names of the dimensions.
        times: The times that were asked for, of shape (times,).
        mean: The mean type, of shape (times, dim).
        sd: The sd of the types, of shape (times, dim).
        mean_fitness: ⟨μ, σ⟩, of shape (times,).
        fitness_variance: The variance of σ under μ, of shape (times,).
        energy: -⟨h, (L* + σ) h⟩ for h = μ / ‖μ‖₂, of shape (times,).
        log_growth: The log of the population's size since `times[0]`, were it not normalised, of shape (times,).
        errors: The error of each of those six, under its name and in its shape. It is a cautious estimate on a grid,
            and one standard error with particles.
        error: The largest of those, in the units in which `tol` bounds it.
        run_log_growth: With particles, each independent population's `log_growth`, of shape (times, runs).
        ess: With "feynman-kac", the effective sample size, of shape (times,).
    """

    method: str
    names: tuple[str, ...]
    times: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    mean_fitness: np.ndarray
    fitness_variance: np.ndarray
    energy: np.ndarray
    log_growth: np.ndarray
    errors: Summary
    error: float
    run_log_growth: np.ndarray | None
    ess: np.ndarray | None
    laws: Callable[[int], Law]

    @classmethod
    def of(cls, problem: FlowProblem, method: str, solution: FlowSolution) -> "Flow":
        summary, initial = solution.summary, problem.initial
        # Nodes hold only the moments of a rough initial law, so it stands for itself.
        given = (problem.times == problem.times[0]) & (method == "grid" and not problem.mutation.space.bounded.any())
        if isinstance(initial, Point):
            summary = summary._replace(sd=np.where(given[:, None], 0, summary.sd))

        def laws(row: int) -> Law:
            return initial if given[row] and initial.size == problem.dim else solution.law(row)

        return cls(
            method=method,
            names=("x",) if problem.dim == 1 else tuple(f"x{i + 1}" for i in range(problem.dim)),
            times=problem.times,
            **summary._replace(mean=_finite(summary.mean), sd=_finite(summary.sd))._asdict(),
            errors=solution.errors,
            error=solution.error,
            run_log_growth=solution.run_log_growth,
            ess=solution.ess,
            laws=laws,
        )

    @float64
    def law(self, index: int) -> Law:
        """The whole law at one of the times, counted from 0, or from the end if negative."""
        if not -len(self.times) <= operator.index(index) < len(self.times):
            raise IndexError(f"there is no time {index}: the flow has {len(self.times)}, counted from 0")
        return self.laws(int(index) % len(self.times))

    def quantiles(self, levels: float | Sequence[float] | np.ndarray) -> np.ndarray:
        """The quantiles at levels between 0 and 1: (times, dim, levels), or (times, dim) for one number."""
        asked, laws = read_levels(levels), map(self.law, range(len(self.times)))
        found = [[law.marginal(j).quantile(asked.ravel()) for j in range(len(self.names))] for law in laws]
        return np.reshape(found, self.mean.shape + asked.shape)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints: the statistics at the last time."""
        moments = zip(self.names, self.mean[-1], self.sd[-1], strict=True)
        return {
            "method": self.method,
            "time": float(self.times[-1]),
            "error": defined(self.error),
            **{name: defined(getattr(self, name)[-1]) for name in SCALARS},
            "log_growth_error": defined(self.errors.log_growth[-1]),
            "ess": None if self.ess is None else defined(self.ess[-1]),
            "last": {name: {"mean": defined(mean), "sd": defined(sd)} for name, mean, sd in moments},
        }

    def __repr__(self) -> str:
        lines = {"method": f"{self.method}  (estimated error {self.error:.1e})", "time": f"{self.times[-1]:.10g}"}
        for name in SCALARS:
            value, error = getattr(self, name)[-1], getattr(self.errors, name)[-1]
            if not np.isnan(value):
                lines[name.replace("_", " ")] = measured(value, error)
        if self.ess is not None:
            lines["effective size"] = f"{self.ess[-1]:.0f}"
        for j, name in enumerate(self.names[:12]):
            mean = measured(self.mean[-1, j], self.errors.mean[-1, j])
            sd = measured(self.sd[-1, j], self.errors.sd[-1, j])
            lines[f"{name}: mean, sd"] = f"{mean}, {sd}"
        return listing(lines)

    def _draw(self) -> "Figure":
        from zakai.selection.picture import draw

        return draw(self)

    @cached_property
    def _export(self) -> Export:
        values = statistics(self.names, self.mean, self.sd, self.quantiles(list(LEVELS.values())))
        values |= {name: _finite(getattr(self, name)) for name in SCALARS}
        values |= {} if self.ess is None else {"ess": self.ess}
        return Export({"time": self.times}, values, self.to_dict() | {"zakai_version": version("zakai")})


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def measured(value: float, error: float) -> str:
    """A number down to the size of its error."""
    if np.isnan(value):
        return "undefined"
    places = int(np.clip(-np.floor(np.log10(error)), 0, 330)) if 0 < error < np.inf else 330
    return f"{round(float(value), places) + 0:.10g}"


def listing(lines: dict[str, str]) -> str:
    """Labels and texts in two columns."""
    return "\n".join(f"{label:<18}{text}" for label, text in lines.items())
