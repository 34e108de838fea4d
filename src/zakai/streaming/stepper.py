"""A plan made ready to take one row after another."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from zakai.core.checkpoint import Checkpoint
from zakai.core.kernel import Resumable
from zakai.core.lost_modes import particles_needed
from zakai.core.plan import Plan
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.running_error import LOGLIK, MOMENTS, Found, Mix
from zakai.core.solver import Solver
from zakai.core.splitting import SplitPlan, SplittingLevels
from zakai.core.substeps import Unfit
from zakai.errors import InputError
from zakai.laws import Law
from zakai.model.cache import compiled
from zakai.model.table import Steps, Table
from zakai.model.terms import Values
from zakai.numerics.trees import PyTree, take
from zakai.streaming.programs import Program, advance, pack_steps
from zakai.streaming.substeps import Line, Stepping
from zakai.transitions.simulate import PathSimulator, Scheme

States = Sequence[bytes]
"""Each program's, packed."""


class Route(NamedTuple):
    """The way to one row."""

    lines: Sequence[Any]  # for each program, a line for each step
    offsets: Any = None  # to take from each run's log-likelihood
    error_floor: float = 0.0


class Stepper:
    """The runs of a plan, with the programs that take their steps.

    Given two anchors, the last run starts from the second, so that the checks go on showing the error of the first.
    In an extrapolation the last run counts for too little, so an echo of the first run is added to do that.
    """

    def __init__(
        self, solver: Solver, problem: Problem, plan: Plan, checkpoints: Sequence[Checkpoint], restarts: bool
    ) -> None:
        echo = len(checkpoints) > 1 and not solver.monte_carlo and (any(plan.value[1:]) or len(plan.runs) == 1)
        self.solver, self.problem, self.plan, self.echo = solver, problem, plan, int(echo)
        self.levels = [level.plan for level in plan.levels] if isinstance(plan, SplitPlan) else [plan]
        self.mix = Mix.of(plan, problem.fk.space, echo, self.levels[0].trust(problem.params))
        runs = solver.for_stream((*plan.runs, *plan.runs[:echo]))
        starts = [checkpoints[-(0 < k == len(runs) - 1)] if checkpoints else None for k in range(len(runs))]
        begun = (_begun(run, problem.params, start) for run, start in zip(runs, starts, strict=True))
        self.runs, self.kernels, states = zip(*begun, strict=True)
        self.steppings = [list(map(Stepping, level.runs)) for level in self.levels]
        whole = not isinstance(plan, SplitPlan) and all(len(stepping.steps) == 1 for stepping in self.steppings[0])
        # What ends the line of a row that is one step for every run.
        self.tail = (
            (*self.steppings[0][0].steps[0][2:], 0.0) if whole and not problem.fk.structure.time_dependent else None
        )
        # Some steps are so quick that a call for each run would double their cost.
        size, count = len(runs) if whole and self.kernels[0].quick_steps else 1, len(runs)
        self.leads = range(0, count, size)
        self.programs = [
            Program(self.kernels[k : k + size], states[k : k + size], self.runs[k].rows, restarts) for k in self.leads
        ]
        self.first = [program.first for program in self.programs]

        self.watch: Any = None
        if self.levels[0].auditor:
            from zakai.solvers.audit.online import OnlineAudit  # it imports every kernel that it can audit

            self.watch = OnlineAudit.of(self.levels[0].auditor, runs[0].kernel, self.readings)

    @cached_property
    def signature(self) -> str:
        """Equal for two steppers only if the states of one can serve the other."""
        found = hashlib.sha256(repr([(each.shapes.states, each.shapes.row) for each in self.programs]).encode())
        for leaf in jax.tree.leaves([self.mix.weights, *(run.kernel for run in self.plan.runs)]):
            found.update(np.asarray(leaf).tobytes())
        return found.hexdigest()

    def planned(self) -> Iterator[Route]:
        """The planner's own steps to each row of its table."""
        lasts: list[Any] = (
            [level.last for level in self.plan.levels] if isinstance(self.plan, SplitPlan) else [slice(None)]
        )
        ends = [
            np.append(0, 1 + steps[last])
            for level, last in zip(self.levels, lasts, strict=True)
            for steps in level.row_steps
        ]
        lines = [(pack_steps(self.runs[k].rows), ends[k % len(ends)]) for k in self.leads]
        for row in range(len(self.problem.table)):
            noise = [level.noise[row] for level in self.plan.levels] if isinstance(self.plan, SplitPlan) else None
            own = [steps[end[row] : end[row + 1]] for steps, end in lines]
            yield Route(own, noise and self._each_run(noise))

    def steps(self, line: Line, table: Callable[[], Table]) -> Route:
        """To a new row: `line` has its fields, and `table` gives it after the row before, if there is one."""
        if self.tail and (found := self.steppings[0][0].parts(line[1]))[0] == 1:
            return Route([[line[:-1] + self.tail]] * len(self.leads), None, found[1])
        finer: Any = [[line]]
        noise = None
        if isinstance(self.plan, SplitPlan):
            readings, noise = zip(*self._readings(table()), strict=True)
            finer = map(self._resolved, self.levels, readings)
        elif self.problem.fk.structure.time_dependent:
            finer = [self._resolved(self.plan, take(table().rows, slice(-1, None)))]
        lines, worst = [], 0.0
        for rows, steppings in zip(finer, self.steppings, strict=True):
            for stepping in steppings[:: self.leads.step]:
                steps, slip = stepping.through(rows)
                lines.append(steps)
                worst = max(worst, slip)
        return Route(lines + lines[: self.echo * (len(self.leads) > 1)], noise and self._each_run(noise), worst)

    def readings(self, table: Table) -> tuple[Steps, float]:
        """The rows of the problem that the kernels see that lead to the table's last, and their log-likelihood as pure noise."""
        return (
            next(self._readings(table))
            if isinstance(self.plan, SplitPlan)
            else (take(table.rows, slice(-1, None)), 0.0)
        )

    def advance(self, states: States, steps: Route) -> tuple[States, Found]:
        """The states after a row, and what each run found."""
        after, found = [], []
        for program, state, lines in zip(self.programs, states, steps.lines, strict=True):
            state, own = program.through(state, lines)
            after.append(state)
            found += own
        for run, offset in enumerate(steps.offsets or ()):
            found[run][LOGLIK] -= offset
        return after, found

    def checkpoints(self, states: States, found: Found) -> list[Checkpoint]:
        """The first run's law and, if there are others, that of the one which differs from it most."""
        each = self._unpacked(states)
        return [self.kernels[k].export(each[k]) for k in dict.fromkeys([0, self.mix.furthest(found)])]

    def law(self, states: States, t: float) -> Law:
        """The first run's, read off a step that does nothing."""
        kernel, shape = self.kernels[0], self.programs[0].shapes.row
        idle = shape.unpack(np.zeros(shape.size))
        idle = idle._replace(t=np.float64(t), y=idle.y + np.nan, solver_data=self.steppings[0][0].solver_data)
        idle = idle._replace(is_row=np.True_, is_lead_in=np.True_, inserted=np.True_)
        return kernel.law(jax.device_get(_snapshot(kernel, self._unpacked(states)[0], idle)))

    def rivalled(self, steps: Route, found: Found, alarm: float) -> bool:
        """Whether the row leaves a place for a far mode, which rows that fit as badly as `alarm` may have favoured."""
        rows = [self.programs[0].shapes.row.unpack(np.array(line)) for line in steps.lines[0]]
        row = next((row for row in reversed(rows) if not np.isnan(row.y).all()), None)
        if row is None:
            return False
        table = replace(self.problem.table, rows=take(row._replace(solver_data=None, inserted=None), None))
        problem = replace(self.problem, fk=self.kernels[0].fk, table=table)
        mean, sd = np.reshape(found[0][MOMENTS:], (2, 1, -1))
        return bool(particles_needed(problem, mean, sd, np.array([alarm - found[0][LOGLIK]])).max() > 0)

    def _resolved(self, level: Plan, rows: Steps) -> list[Line]:
        """With such steps between them that the dynamics are smooth in time on each."""
        simulator = PathSimulator(level.runs[0].kernel.fk, Scheme(substeps=self.solver.substeps))
        return pack_steps(simulator.with_smooth_steps(rows, min(1e-7, 1e-3 * self.problem.tol))).tolist()

    def _unpacked(self, states: States) -> list[Any]:
        pairs = zip(self.programs, states, strict=True)
        return [state for program, packed in pairs for state in program.shapes.states.unpack(np.frombuffer(packed))]

    def _readings(self, table: Table) -> Iterator[tuple[Steps, float]]:
        """For each level of a continuous record, the rows that lead to the table's last, and their pure noise."""
        assert isinstance(self.plan, SplitPlan)
        ladder = SplittingLevels(self.solver, replace(self.problem, table=table))
        if ladder.weighted[-1] and not self.plan.levels[0].noise.any():
            raise Unfit
        for level in self.plan.levels:
            rows, owner, noise = ladder.finer(level.pieces)
            yield take(rows, owner == owner[-1]), noise[-1]

    def _each_run(self, values: Sequence[float]) -> list[float]:
        own = [value for value, level in zip(values, self.levels, strict=True) for _ in level.runs]
        return own + own[: self.echo]


def _begun(run: Run, params: Values, checkpoint: Checkpoint | None) -> tuple[Run, Resumable, PyTree]:
    """The run, its prepared kernel and its first state."""
    if not isinstance(run.kernel, Resumable):
        raise InputError("This method cannot store its law, so it cannot serve a stream.")
    run, kernel, state = replace(run, checkpoint=checkpoint).begin(params)
    kernel, state = kernel.for_stream(state)
    return run, kernel, state


@compiled()
def _snapshot(kernel: Resumable, state: Any, row: Steps) -> Any:
    return advance(kernel, state, row)[2]
