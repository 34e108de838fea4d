"""What a stream asks of its solver, and the record from which a plan can be made again."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zakai.core.checkpoint import Checkpoint
from zakai.core.failures import ToleranceNotMet
from zakai.core.hints import NO_HINTS, Hints
from zakai.core.plan import Solution
from zakai.core.problem import SMALLEST_TOL, Problem, Purpose
from zakai.core.solve import solve
from zakai.core.solver import Solver
from zakai.errors import AccuracyError, ZakaiError
from zakai.laws import Integrated
from zakai.model import continuous_observation
from zakai.model.fingerprint import identity
from zakai.model.model import Model
from zakai.model.table import Steps, Table
from zakai.solvers.auto import choose, pose
from zakai.solvers.options import Options
from zakai.streaming.stepper import Stepper

Entry = tuple[float, ...]
"""A row: its number in the stream, its line (0 if it has none), t, the gap, the observations and the inputs."""

CELLS = 4
"""Where the observations of an `Entry` begin."""

STRETCH = 1000
"""`tol` bounds the error of any so many rows."""

SETTLED = 64
"""After so many rows, a solver that `gains_by_settling` is asked again."""


@dataclass(frozen=True)
class Setup:
    """What all the series of a stream share."""

    model: Model
    options: Options
    block: int
    source: str

    @cached_property
    def solver(self) -> Solver:
        return choose(self.model, self.options)

    @cached_property
    def tol(self) -> float:
        return float(self.options.tol or self.solver.default_tol(self.model.fk))

    @cached_property
    def identity(self) -> dict[str, Any]:
        return identity(self.model)

    @cached_property
    def paths(self) -> list[int]:
        """The columns that sample a path, so that a row means nothing without the one before."""
        return np.flatnonzero(continuous_observation.columns(self.model.system, self.model.values, Integrated)).tolist()

    @cached_property
    def shares(self) -> bool:
        """Whether series may share a plan. Those that drew the same numbers would not be independent."""
        return self.model.layout.series is not None and not self.solver.random

    @cached_property
    def settled(self) -> int:
        return min(SETTLED, self.block)

    @cached_property
    def settles(self) -> bool:
        """Whether it plans again after `settled` rows, for quicker steps."""
        system = self.model.system
        return (
            self.solver.gains_by_settling(self.model.fk)
            and not continuous_observation.columns(system, self.model.values).any()
        )

    def allowance(self, rows: int, least: float) -> float:
        """For a block's error. Any STRETCH rows meet at most 1 + STRETCH / block blocks."""
        share = min(1, max(rows / self.block, least)) * min(self.block / (STRETCH + self.block), 0.5)
        return self.tol * (math.sqrt(share) if self.solver.monte_carlo else share)

    def aims(self, rows: int, least: float, lasting: bool) -> list[tuple[float, bool]]:
        """The tols to ask of the solver in turn, each with whether its plan should be `lasting`."""
        # With one state, accuracy is so cheap that a plan should last. Otherwise the stream may end before it pays.
        cheap = self.model.system.dim == 1 and not self.solver.monte_carlo
        aim = max(self.allowance(rows, least / (8 if cheap else 2)), SMALLEST_TOL)
        usual = [(aim, False), (max(aim / 4, SMALLEST_TOL), False)]
        return [(aim, True), *usual] if lasting else usual

    def lacks_sample(self, *entries: Entry) -> bool:
        """Whether any of these has an empty cell in the column of a path."""
        return any(math.isnan(entry[CELLS + j]) for entry in entries if entry for j in self.paths)

    def table_of(self, before: Entry, entry: Entry) -> Table:
        """One entry as a table, after the one `before` unless that is empty."""
        return self.table(np.array([before, entry] if before else [entry]), bool(before))

    def table(self, entries: np.ndarray, resumed: bool) -> Table:
        """If `resumed`, the first row has been used already, and only says where the others start from."""
        (numbers, lines, t, gap), system = entries[:, :CELLS].T.copy(), self.model.system
        y, inputs = (part.copy() for part in np.split(entries[:, CELLS:], [len(system.columns)], 1))
        first = np.arange(len(t)) == 0
        if resumed:
            gap[0], y[0, np.setdiff1d(np.arange(y.shape[1]), self.paths)] = 0, np.nan
        rows = Steps(t, gap, first, first.copy(), np.ones(len(t), bool), y, inputs, inputs[np.arange(len(t)) - ~first])
        rows = rows._replace(inserted=first.copy()) if resumed and system.after_row else rows
        return Table(self.source, rows, "time", t, numbers.astype(int), lines.astype(int) if lines[-1] else None)

    def plan(
        self, entries: np.ndarray, resumed: bool, checkpoint: Checkpoint | None, aim: float, lasting: bool, hints: Hints
    ) -> "Planned":
        seed, number = self.solver.seed, int(entries[0, 0]) + resumed
        seed = seed if number == 1 else int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        table, options = self.table(entries, resumed), replace(self.options, method=replace(self.solver, seed=seed))
        solver, problem = pose(self.model, table, options, Purpose.OPTIMISE if lasting else Purpose.FILTER)
        problem = replace(problem, tol=aim, streaming=True, checkpoint=checkpoint, hints=hints)
        if solver.fixed_size:  # it may miss the aim and yet serve, so the solver must not give up
            problem = replace(problem, strict=False)
        try:
            return Planned(problem, solve(self.model, solver, problem))
        except ToleranceNotMet as short:
            if short.best is None:
                raise AccuracyError(str(short)) from None
            return Planned(problem, short.best)


class Planned(NamedTuple):
    """What the solver was asked, and its best answer, which may miss the aim."""

    problem: Problem
    solution: Solution


@dataclass(eq=False)
class Planning:
    """All that a plan was made from, so that the same one can be made again."""

    setup: Setup
    entries: np.ndarray
    checkpoints: list[Checkpoint]
    aim: float  # the tol that the solver was given
    lasting: bool  # it was made for `Purpose.OPTIMISE`, and so for quick steps
    routine: bool  # no row called for it
    stored: str | None = None  # the signature that its stepper had when it was saved
    hints: Hints = NO_HINTS  # from the stream's lookout

    @cached_property
    def planned(self) -> Planned:
        checkpoint = next(iter(self.checkpoints), None)
        return self.setup.plan(self.entries, bool(self.checkpoints), checkpoint, self.aim, self.lasting, self.hints)

    @cached_property
    def stepper(self) -> Stepper:
        return Stepper(
            self.setup.solver, self.planned.problem, self.planned.solution.plan, self.checkpoints, self.setup.shares
        )

    @cached_property
    def signature(self) -> str:
        return self.stored or self.stepper.signature

    @cached_property
    def holds(self) -> bool:
        """Another release or processor may plan otherwise, and then cannot use the states that were saved."""
        with suppress(ZakaiError):
            return self.stored is None or self.stored == self.stepper.signature
        return False
