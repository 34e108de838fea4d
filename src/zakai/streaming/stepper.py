"""A plan made ready to take one row after another, by its solver's rules and the same scan as a whole table."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from zakai.core.checkpoint import Checkpoint
from zakai.core.kernel import Resumable
from zakai.core.lost_modes import particles_needed
from zakai.core.plan import Plan
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.running_error import LOGLIK, MOMENTS, Combination, Found
from zakai.core.solver import Solver
from zakai.core.split_plan import SplitPlan
from zakai.core.split_table import SplitTable
from zakai.core.splitting import is_symmetric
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

if TYPE_CHECKING:
    from zakai.solvers.audit.online import OnlineAudit

States = Sequence[bytes]
"""Each program's, packed."""


class Route(NamedTuple):
    """The steps to one row."""

    lines: Sequence[Sequence[Line] | np.ndarray]  # for each program, a line for each step
    offsets: list[float] | None = None  # to take from each run's log-likelihood
    error_floor: float = 0.0


class Stepper:
    """The runs of a plan, with the programs that take their steps.

    Given two checkpoints, the last run starts from the second, so that the checks go on showing the error of the first.
    In an extrapolation the last run counts for too little, so the first run is repeated to do that.
    """

    def __init__(
        self, solver: Solver, problem: Problem, plan: Plan, checkpoints: Sequence[Checkpoint], restarts: bool
    ) -> None:
        self.solver, self.problem, self.plan = solver, problem, plan
        self.levels = [level.plan for level in plan.levels] if isinstance(plan, SplitPlan) else [plan]
        last_counts_little = any(plan.value[1:]) or len(plan.runs) == 1
        self.repeats_first = len(checkpoints) > 1 and last_counts_little and not solver.monte_carlo
        trust = self.levels[0].trust(problem.params)
        self.combination = Combination.of(plan, problem.fk.space, self.repeats_first, trust)
        self.steppings = [list(map(Stepping, level.runs)) for level in self.levels]

        runs = solver.for_stream(plan.runs + plan.runs[:1] if self.repeats_first else plan.runs)
        starts: list[Checkpoint | None] = [checkpoints[0] if checkpoints else None] * len(runs)
        if checkpoints and len(runs) > 1:
            starts[-1] = checkpoints[-1]
        begun = (_begun(run, problem.params, start) for run, start in zip(runs, starts, strict=True))
        self.runs, self.kernels, states = zip(*begun, strict=True)

        one_step = not isinstance(plan, SplitPlan) and all(len(stepping.steps) == 1 for stepping in self.steppings[0])
        # What ends the line of a row that is one step for every run, if rows can be.
        usual = one_step and not problem.fk.structure.time_dependent
        self._usual_end = (*self.steppings[0][0].steps[0][2:], 0.0) if usual else None
        # Some steps are so quick that a call for each run would double their cost.
        together = len(runs) if one_step and self.kernels[0].quick_steps else 1
        self.first_runs = range(0, len(runs), together)  # of each program
        self.programs = [
            Program(self.kernels[k : k + together], states[k : k + together], self.runs[k].rows, restarts)
            for k in self.first_runs
        ]
        self.first = [program.first for program in self.programs]

    @cached_property
    def watch(self) -> "OnlineAudit | None":
        """What the plan may come to overlook, if it was audited."""
        if not self.levels[0].auditor:
            return None
        from zakai.solvers.audit.online import OnlineAudit  # it imports every kernel that it can audit

        return OnlineAudit.of(self.levels[0].auditor, self.runs[0].kernel, self.readings)

    @cached_property
    def signature(self) -> str:
        """Equal for two steppers only if the states of one can serve the other."""
        found = hashlib.sha256(repr([(each.shapes.states, each.shapes.row) for each in self.programs]).encode())
        for leaf in jax.tree.leaves(
            [self.combination.value, self.combination.checks, *(run.kernel for run in self.plan.runs)]
        ):
            found.update(np.asarray(leaf).tobytes())
        return found.hexdigest()

    def planned(self) -> Iterator[Route]:
        """The solver's own steps to each row of its table."""
        lasts: list[Any] = (
            [level.last for level in self.plan.levels] if isinstance(self.plan, SplitPlan) else [slice(None)]
        )
        ends = [
            np.append(0, 1 + steps[last])
            for level, last in zip(self.levels, lasts, strict=True)
            for steps in level.row_steps
        ]
        lines = [(pack_steps(self.runs[k].rows), ends[k % len(ends)]) for k in self.first_runs]
        for row in range(len(self.problem.table)):
            noise = [level.noise[row] for level in self.plan.levels] if isinstance(self.plan, SplitPlan) else None
            own = [steps[end[row] : end[row + 1]] for steps, end in lines]
            yield Route(own, self._each_run(noise) if noise else None)

    def steps(self, line: Line, table: Callable[[], Table]) -> Route:
        """To a new row: `line` has its fields, and `table` gives it after the row before, if there is one."""
        if self._usual_end and (found := self.steppings[0][0].parts(line[1]))[0] == 1:
            return Route([[line[:-1] + self._usual_end]] * len(self.first_runs), None, found[1])
        finer: Any = [[line]]
        noise = None
        if isinstance(self.plan, SplitPlan):
            readings, noise = zip(*self._readings(table()), strict=True)
            finer = map(self._resolved, self.levels, readings)
        elif self.problem.fk.structure.time_dependent:
            finer = [self._resolved(self.plan, take(table().rows, slice(-1, None)))]
        lines, worst = [], 0.0
        for rows, steppings in zip(finer, self.steppings, strict=True):
            for stepping in steppings[:: self.first_runs.step]:
                steps, left_out = stepping.through(rows)
                lines.append(steps)
                worst = max(worst, left_out)
        if self.repeats_first and len(self.first_runs) > 1:
            lines.append(lines[0])
        return Route(lines, self._each_run(noise) if noise else None, worst)

    def readings(self, table: Table) -> tuple[Steps, float]:
        """The kernels' own rows that lead to the table's last, and their log-likelihood as pure noise."""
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
        return [self.kernels[k].export(each[k]) for k in dict.fromkeys([0, self.combination.furthest(found)])]

    def law(self, states: States, t: float) -> Law:
        """The first run's, read off a step that does nothing."""
        kernel, shape = self.kernels[0], self.programs[0].shapes.row
        idle = shape.unpack(np.zeros(shape.size))
        idle = idle._replace(t=np.float64(t), y=idle.y + np.nan, solver_data=self.steppings[0][0].solver_data)
        idle = idle._replace(is_row=np.True_, is_lead_in=np.True_, inserted=np.True_)
        return kernel.law(jax.device_get(_snapshot(kernel, self._unpacked(states)[0], idle)))

    def leaves_room_for_a_mode(self, steps: Route, found: Found, alarm: float) -> bool:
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
        split = SplitTable(replace(self.problem, table=table), is_symmetric(self.solver, self.problem))
        if split.weighted[-1] and not self.plan.levels[0].noise.any():
            raise Unfit
        for level in self.plan.levels:
            rows, owner, noise = split.split(level.pieces)
            yield take(rows, owner == owner[-1]), noise[-1]

    def _each_run(self, values: Sequence[float]) -> list[float]:
        own = [value for value, level in zip(values, self.levels, strict=True) for _ in level.runs]
        return own + own[:1] if self.repeats_first else own


def _begun(run: Run, params: Values, checkpoint: Checkpoint | None) -> tuple[Run, Resumable, PyTree]:
    """The run, its prepared kernel and its first state."""
    if not isinstance(run.kernel, Resumable):
        raise InputError("This method cannot store its law, so it cannot serve a stream.")
    run, kernel, state = replace(run, checkpoint=checkpoint).begin(params)
    assert isinstance(kernel, Resumable)
    kernel, state = kernel.for_stream(state)
    return run, kernel, state


@compiled()
def _snapshot(kernel: Resumable, state: Any, row: Steps) -> Any:
    return advance(kernel, state, row)[2]
