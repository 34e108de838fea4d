"""The log-likelihood over the parameters that are fitted, in coordinates without bounds.

An optimiser will exploit a plan that has stopped holding, so every value is checked, and planned anew if it fails.
Planning compiles little after the first time, but it is still the slowest step. So plans aim well below the tolerance,
and a point that is plainly too low is turned down without one.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zakai.core.error import ROUNDING, Estimate
from zakai.core.failures import ToleranceNotMet
from zakai.core.gradient import score
from zakai.core.plan import Plan, Solution
from zakai.core.problem import SMALLEST_TOL, Problem, Purpose
from zakai.core.solver import Form, Solver
from zakai.errors import AccuracyError, InputError, ModelError
from zakai.inference.panel.errors import solve_all
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.model.validation import check
from zakai.numerics.coordinates import Coordinates
from zakai.numerics.maximum import Maximum
from zakai.numerics.trust_region import UNDEFINED, Evaluation
from zakai.solvers import SURROGATE
from zakai.solvers.auto import pose
from zakai.solvers.options import Options

SEARCH_TOL = {1: 1e-3, 2: 1e-2, 3: 0.15}
"""What a search holds if the user set no tol, for each number of states on a grid. The answer aims at the default."""

SAFETY_FACTOR = {1: 30, 2: 5, 3: 3}
"""A plan is made for an error so many times smaller than it must hold, so that it lasts as the parameters move."""

KINK_ERROR = 1e-4
"""The error that a kinked likelihood's values are given, so that its curvature is measured over a quarter of an se."""

MAX_FAILURES = 4
"""After so many plans have failed, points that the last good plan does not serve count as out of reach."""

Ranges = Mapping[str, tuple[float, float]]
"""The parameters that are fitted, each with its least and greatest value."""


def fitted_names(model: Model) -> list[str]:
    """The parameters that a fit may move. A state's range is built into every plan, so what it reads is held."""
    names = [
        name
        for name, parameter in model.parameters.items()
        if not (parameter.fixed or parameter.min == parameter.max or name in model.structural)
    ]
    if not names:
        raise ModelError(f"{model.source}: there is nothing to fit: no parameter is free to move.")
    return names


def tol_to_hold(aim: float, error: float, strict: bool) -> float:
    """What to ask of a plan at other parameter values. Without a tol of the user's, it may have missed its `aim`."""
    return aim if strict else max(aim, min(3 * error, 1))


def solve_or_raise(model: Model, solver: Solver, problem: Problem, most_failed: float = np.inf) -> Solution:
    """`solve_all`, with a missed tolerance as the user's `AccuracyError`."""
    try:
        return solve_all(model, solver, problem, most_failed)
    except ToleranceNotMet as missed:
        raise AccuracyError(str(missed)) from None


class Planned(NamedTuple):
    """A plan, with the solver that made it and the model at the values that it was made for."""

    model: Model
    solver: Solver
    plan: Plan
    tol: float  # that it must hold wherever it is used

    def accepts(self, found: Evaluation) -> bool:
        """Whether a log-likelihood from this plan may be used."""
        return _within(found, self.tol)


class CostlyGradient(Exception):
    """A gradient on a moving lattice was asked for, within `LogLikelihood.cheap_gradients_only`."""


class LogLikelihood:
    """The `Objective` of a fit. Each u holds the `coordinates` of the parameters in `names`."""

    planned: Planned  # the latest plan
    _last: tuple[np.ndarray, Evaluation]

    def __init__(self, model: Model, table: Table, options: Options, ranges: Ranges) -> None:
        self.model = model
        self.table = table
        self.names = list(ranges)
        self.coordinates = Coordinates(*np.array(list(ranges.values())).T)
        self.logarithmic = self.coordinates.bounded
        self.start = self.coordinates.start(np.array([model.values[name] for name in self.names]))
        self.failure_reason = ""  # why the last point that had no value had none
        self.out_of_reach = False  # the last value asked for may exist, although no plan could be made for it
        self.failures = 0  # plans that could not be made
        self._options = options
        self._cheap_only = False
        self.replan(self.start, most_failed=np.inf)
        if thresholds := set(self.names) & set(self.solver.frozen_parameters(model.fk)):
            raise ModelError(
                f"{model.source}: {min(thresholds)} sets where the dynamics jump, and the grid has no derivative in "
                "it. Fix it, or write the jump as a steep logistic()."
            )

    @property
    def solver(self) -> Solver:
        return self.planned.solver

    def model_at(self, u: np.ndarray) -> Model:
        return self.model.with_parameters(**self._values_at(u))

    # What the optimiser sees.

    @property
    def noisy_grad(self) -> bool:
        return self._kinked or self._rough_plan

    def evaluate(self, u: np.ndarray, floor: float = -np.inf) -> Evaluation:
        self.out_of_reach = False
        last_u, found = self._last
        if not np.array_equal(u, last_u):
            try:
                checked = self._checked(u, floor)
            except (InputError, AccuracyError) as error:
                self.failure_reason = str(error)
                self.out_of_reach = isinstance(error, AccuracyError)
                return UNDEFINED
            if checked is None:
                return UNDEFINED
            found = checked
            self._last = u, found
        return found._replace(error=max(found.error, KINK_ERROR)) if self._kinked else found

    def grad(self, u: np.ndarray) -> np.ndarray:
        if self._cheap_only and self._rough_plan:
            raise CostlyGradient
        by_name = score(self.planned.plan, self.model.values | self._values_at(u))
        dx_du = np.exp(self.coordinates.log_jacobian(u))
        return np.where(dx_du > 0, [by_name[name] for name in self.names], 0) * dx_du

    # Plans.

    def evaluate_with(self, plan: Plan, u: np.ndarray) -> Evaluation:
        """What a plan gives, whether or not it holds. Its error is infinite if it overlooks some mass here."""
        with np.errstate(all="ignore"):
            values = self.model_at(u).values
            estimate = plan.estimate(values)
        return _total(estimate if plan.passes(values, estimate) else estimate._replace(loglik_error=np.inf))

    def replan(self, u: np.ndarray, most_failed: float = 1) -> Evaluation:
        """Make the plan for u, and return its value. If that fails, the error names up to `most_failed` series."""
        model = self.model_at(u)
        solver, problem = pose(model, self.table, self._options, Purpose.LIKELIHOOD)
        dim = min(model.system.dim, 3)
        tol = problem.tol if problem.strict else SEARCH_TOL[dim]
        aim = max(tol / SAFETY_FACTOR[dim], SMALLEST_TOL)
        with_margin = replace(problem, tol=aim, strict=False, purpose=Purpose.OPTIMISE)
        self.failures += 1  # unless it gets through
        solution = solve_or_raise(model, solver, with_margin, most_failed)
        if problem.strict and problem.error_ratio(solution.estimate) > 1:
            solution = solve_or_raise(model, solver, problem, most_failed)
        self.failures -= 1
        found = _total(solution.estimate)
        self.planned = Planned(model, solver, solution.plan, tol_to_hold(tol, found.error, problem.strict))
        self._last = u, found
        return found

    # For the searches.

    @property
    def cheap(self) -> bool:
        """Whether a value costs little wherever it is. A grid may take minutes at absurd values."""
        return self.solver.form is Form.GAUSSIAN

    @cached_property
    def cheap_approximation(self) -> "LogLikelihood":
        """The one to search far and wide: the unscented filter's, unless this one is cheap or that one fails."""
        if not self.cheap:
            ranges = dict(zip(self.names, self.coordinates.ranges, strict=True))
            with suppress(InputError, AccuracyError):
                return LogLikelihood(self.model, self.table, Options(SURROGATE), ranges)
        return self

    @contextmanager
    def exploring(self) -> Iterator[None]:
        """What goes wrong inside the block is forgotten after it, and does not count towards `MAX_FAILURES`."""
        reason = self.failure_reason
        self.failures = 0
        with np.errstate(all="ignore"):
            yield
        self.failure_reason = reason
        self.failures = 0

    @contextmanager
    def cheap_gradients_only(self) -> Iterator[None]:
        """Inside the block, raise `CostlyGradient` rather than find one that, far off, can take minutes."""
        self._cheap_only = True
        try:
            yield
        finally:
            self._cheap_only = False

    def revise(self, maximum: Maximum) -> bool:
        """Whether the function has changed in the light of a maximum, which must then be sought again."""
        return False

    # For the result.

    @property
    def method(self) -> str:
        return self.solver.name

    @property
    def notes(self) -> list[str]:
        return []

    def final_value(self, u: np.ndarray) -> Evaluation:
        """The value to the user's tol or the default, by a plan made for this very point if the last one misses."""
        model = self.model_at(u)
        solver, problem = pose(model, self.table, self._options, Purpose.LIKELIHOOD)
        found = self.evaluate(u)
        if _within(found, problem.tol):
            return found
        fresh = solve_or_raise(model, solver, replace(problem, purpose=Purpose.OPTIMISE))
        return min(_total(fresh.estimate), found, key=lambda each: each.error)

    def reported_error(self, error: float) -> float | None:
        """An approximate filter's error covers only its steps, so it has none to report."""
        return None if self.solver.approximate else error

    def _values_at(self, u: np.ndarray) -> dict[str, float]:
        return dict(zip(self.names, self.coordinates.constrain(u), strict=True))

    def _checked(self, u: np.ndarray, floor: float) -> Evaluation | None:
        """The value by a plan that holds at u. None if it is plainly below `floor`, or out of reach."""
        found = self.evaluate_with(self.planned.plan, u)
        if self.planned.accepts(found):
            return found
        if found.value + 3 * found.error < floor and found.error < 1:
            return None
        check(self.model_at(u), self.table)
        if self.failures >= MAX_FAILURES:
            self.out_of_reach = True
            return None
        return self.replan(u)

    @property
    def _rough_plan(self) -> bool:
        """A moving lattice places its nodes anew at every point."""
        return self.solver.rough_likelihood(self.planned.plan)

    @cached_property
    def _kinked(self) -> bool:
        """An approximate filter's formulas kink at a boundary, and its gradient jumps as the steps cross the kinks."""
        fk = self.model.fk
        return self.solver.approximate and not fk.discrete_time and bool(fk.space.bounded.any())


def _within(found: Evaluation, tol: float) -> bool:
    return bool(np.isfinite(found.value) and found.error <= tol + ROUNDING * abs(found.value))


def _total(estimate: Estimate) -> Evaluation:
    return Evaluation(float(estimate.loglik.sum()), float(estimate.loglik_error))
