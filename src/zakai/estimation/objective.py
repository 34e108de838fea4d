"""The log-likelihood over the parameters that are fitted, in coordinates without bounds.

An optimiser will exploit a plan that has stopped holding, so every height is checked, and planned anew if it fails.
Planning compiles little after the first time, but it is still the dearest step. So plans aim well below the tolerance,
and a point that is plainly too low is turned down without one.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from zakai.core.error import ROUNDING, Estimate
from zakai.core.failures import ToleranceNotMet
from zakai.core.gradient import score
from zakai.core.plan import Plan
from zakai.core.problem import SMALLEST_TOL, Purpose
from zakai.core.solver import Form, Solver
from zakai.errors import AccuracyError, InputError, ModelError
from zakai.inference.panel.errors import solve_all
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.model.validation import check
from zakai.numerics.coordinates import Coordinates
from zakai.numerics.maximum import Maximum
from zakai.numerics.trust_region import Value
from zakai.solvers import SURROGATE
from zakai.solvers.auto import pose
from zakai.solvers.options import Options

SEARCH_TOL = {1: 1e-3, 2: 1e-2, 3: 0.15}
"""What a search holds if the user set no tol, for each number of states on a grid. The answer aims at the default."""

ROOM = {1: 30, 2: 5, 3: 3}
"""A plan is made for an error so many times smaller than it must hold."""

KINKS = 1e-4
"""The error that a kinked surface's heights are given, so that its curvature is measured over a quarter of an se."""

PATIENCE = 4
"""After so many plans have failed, points that the last good plan does not serve count as out of reach."""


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


class Slow(Exception):
    """A `hasty` search has asked for a gradient on a lattice."""


class LogLikelihood:
    """A `Terrain`.

    `obstacle` says why the last point without a height had none. `unreached` is whether the last height asked for may
    exist although no plan could be made for it.
    """

    solver: Solver
    plan: Plan
    tol: float
    _last: tuple[np.ndarray, Value]
    _hasty = False

    def __init__(self, model: Model, table: Table, options: Options, ranges: Mapping[str, tuple[float, float]]) -> None:
        self.model, self.table, self.names = model, table, list(ranges)
        self.coordinates = Coordinates(*np.array(list(ranges.values())).T)
        self.logarithmic = self.coordinates.bounded
        self.start = self.coordinates.start(np.array([model.values[name] for name in self.names]))
        self.obstacle, self.unreached, self.failures = "", False, 0
        self._asked = options
        self.replan(self.start, np.inf)
        if steps := set(self.names) & set(self.solver.frozen_parameters(model.fk)):
            raise ModelError(
                f"{model.source}: {min(steps)} sets where the dynamics jump, and the grid has no derivative in it. "
                "Fix it, or write the jump as a steep logistic()."
            )

    @property
    def rough(self) -> bool:
        """The lattice places its nodes anew at every point."""
        return self._kinked or self._on_lattice

    @property
    def _on_lattice(self) -> bool:
        return self.solver.rough_likelihood(self.plan)

    @cached_property
    def _kinked(self) -> bool:
        """An approximate filter's formulas kink at a wall, and its gradient jumps as the steps cross those kinks."""
        system = self.model.system
        walled = not system.discrete_time and system.space(self.model.values).bounded.any()
        return bool(walled) and self.solver.approximate

    @property
    def name(self) -> str:
        return self.solver.name

    @property
    def notes(self) -> list[str]:
        return []

    def revise(self, summit: Maximum) -> bool:
        """Whether the surface has changed in the light of a maximum, which must then be sought again."""
        return False

    @property
    def quick(self) -> bool:
        """Whether a height costs little wherever it is. A grid may take minutes at absurd values."""
        return self.solver.form is Form.GAUSSIAN

    @cached_property
    def scout(self) -> "LogLikelihood":
        """A surface to climb far and wide: the unscented filter's, unless this one is quick or that one fails."""
        ranges = dict(zip(self.names, zip(self.coordinates.low, self.coordinates.high, strict=True), strict=True))
        with suppress(InputError, AccuracyError):
            return self if self.quick else LogLikelihood(self.model, self.table, Options(SURROGATE), ranges)
        return self

    @contextmanager
    def exploring(self) -> Iterator[None]:
        """What goes wrong inside the block is no obstacle to the search, and does not try its patience."""
        obstacle, self.failures = self.obstacle, 0
        with np.errstate(all="ignore"):
            yield
        self.obstacle, self.failures = obstacle, 0

    @contextmanager
    def hasty(self) -> Iterator[None]:
        """Inside the block, raise `Slow` rather than find a gradient on a lattice, which far off can take minutes."""
        self._hasty = True
        try:
            yield
        finally:
            self._hasty = False

    def at(self, u: np.ndarray) -> Model:
        return self.model.with_parameters(**dict(zip(self.names, self.coordinates.numbers(u), strict=True)))

    def height(self, u: np.ndarray, floor: float = -np.inf) -> Value:
        self.unreached = False
        if not np.array_equal(u, self._last[0]):
            try:
                found = self.glance(u, self.plan)
                if not self.holds(found, self.tol):
                    if found.value + 3 * found.error < floor and found.error < 1:
                        return Value(-np.inf, 0)
                    check(self.at(u), self.table)
                    if self.failures >= PATIENCE:
                        self.unreached = True
                        return Value(-np.inf, 0)
                    found = self.replan(u)
            except (InputError, AccuracyError) as error:
                self.obstacle, self.unreached = str(error), isinstance(error, AccuracyError)
                return Value(-np.inf, 0)
            self._last = u, found
        return self._last[1]._replace(error=max(self._last[1].error, KINKS * self._kinked))

    def slope(self, u: np.ndarray) -> np.ndarray:
        if self._hasty and self._on_lattice:
            raise Slow
        x = self.coordinates.numbers(u)
        slopes = score(self.plan, self.model.values | dict(zip(self.names, x, strict=True)))
        stretch = np.exp(self.coordinates.log_slopes(u))
        return np.where(stretch > 0, [slopes[name] for name in self.names], 0) * stretch

    def glance(self, u: np.ndarray, plan: Plan) -> Value:
        """What a plan gives, whether or not it holds. Its error is unknown if it overlooks some mass here."""
        with np.errstate(all="ignore"):
            estimate = plan.estimate(values := self.at(u).values)
        return _height(estimate if plan.passes(values, estimate) else estimate._replace(loglik_error=np.inf))

    @staticmethod
    def holds(height: Value, tol: float) -> bool:
        return bool(np.isfinite(height.value) and height.error <= tol + ROUNDING * abs(height.value))

    def replan(self, u: np.ndarray, named: float = 1) -> Value:
        """If that fails, so many of the series at fault are `named`."""
        model = self.at(u)
        solver, problem = pose(model, self.table, self._asked, Purpose.LIKELIHOOD)
        dim = min(model.system.dim, 3)
        tol = problem.tol if problem.strict else SEARCH_TOL[dim]
        roomy = replace(problem, tol=max(tol / ROOM[dim], SMALLEST_TOL), strict=False, purpose=Purpose.OPTIMISE)
        self.failures += 1
        try:
            solution = solve_all(model, solver, roomy, named)
            if problem.strict and problem.error_ratio(solution.estimate) > 1:
                solution = solve_all(model, solver, problem, named)
        except ToleranceNotMet as short:
            raise AccuracyError(str(short)) from None
        self.failures -= 1
        self.solver, self.plan, found = solver, solution.plan, _height(solution.estimate)
        # Without a tol of the user's, the plan may have settled for less than the default.
        self.tol = tol if problem.strict else max(tol, min(3 * found.error, 1))
        self._last = u, found
        return found

    def stated(self, error: float) -> float | None:
        """The error to report. An approximate filter's covers only its steps, so it has none to state."""
        return None if self.solver.approximate else error

    def answer(self, u: np.ndarray) -> Value:
        """The height to the user's tol or the default, by a plan made for this very point if the last one misses."""
        model = self.at(u)
        solver, problem = pose(model, self.table, self._asked, Purpose.LIKELIHOOD)
        if self.holds(found := self.height(u), problem.tol):
            return found
        try:
            solution = solve_all(model, solver, replace(problem, purpose=Purpose.OPTIMISE))
        except ToleranceNotMet as short:
            raise AccuracyError(str(short)) from None
        return min(_height(solution.estimate), found, key=lambda height: height.error)


def _height(estimate: Estimate) -> Value:
    return Value(float(estimate.loglik.sum()), float(estimate.loglik_error))
