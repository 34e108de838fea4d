"""A plan made ready to take one row after another."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from zakai.engine.audit import features, modes
from zakai.engine.audit.findings import mesh_of
from zakai.engine.continuous import Ladder, Split
from zakai.engine.live.programs import LOGLIK, MOMENTS, Found, Program, advance, bare, pack_steps
from zakai.engine.live.recipes import Line, Recipe, Unfit
from zakai.engine.live.tally import Mix
from zakai.engine.paths import resolved
from zakai.engine.plan import Plan, Problem
from zakai.engine.rivals import rival
from zakai.engine.sweep import Run, take
from zakai.engine.trials import Sampled
from zakai.engine.trust import Trust
from zakai.laws import Law
from zakai.methods.anchors import Anchor, enter, leave, weighted
from zakai.methods.grid.common import Region
from zakai.methods.grid.fixed import FixedGrid
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.grid.patches import Window
from zakai.methods.kalman import Kalman
from zakai.methods.method import Method
from zakai.methods.projection.filter import Projection
from zakai.methods.sampler import Sampler
from zakai.model.cache import compiled
from zakai.model.table import Rows, Table

States = Sequence[bytes]
"""Each program's, packed."""


class Origin(NamedTuple):
    """Where runs start while a stream plans: from a stored law or, if it is None, from the prior."""

    anchor: Anchor | None
    region: Region

    @property
    def span(self) -> np.ndarray | None:
        """Where a first mesh should lie, unless the prior's will do."""
        if self.anchor is None or self.region.circles.any():
            return None
        x, weights = weighted(self.anchor)
        held = x[weights > 1e-10 * weights.max(), 0]
        return np.array([held.min(), held.max()]) if np.ptp(held) else None

    @property
    def windows(self) -> tuple[Window, ...]:
        """One for each patch of the stored law. They divide nothing, since it is divided already."""
        dim = len(self.region.low)
        return (Window(0.0, np.zeros(dim), np.zeros((dim, dim))),) * int((self.anchor or {}).get("patches", 0))

    def resume(self, run: Run, method: Method, state: Any) -> tuple[Run, Method, Any]:
        if self.anchor is None:
            return run, method, state
        going = replace(run, rows=run.rows._replace(first=np.zeros_like(run.rows.first)))
        return going, method, enter(method, state, self.anchor)


class Steps(NamedTuple):
    """The way to one row."""

    lines: Sequence[Any]  # for each program, a line for each step
    offsets: Any = None  # to take from each run's log-likelihood
    doubt: float = 0.0


class Stepper:
    """The runs of a plan, with the programs that take their steps.

    Given two anchors, the last run starts from the second, so that the checks go on showing the error of the first.
    In an extrapolation the last run counts for too little, so an echo of the first run is added to do that.
    """

    def __init__(self, problem: Problem, plan: Plan, anchors: Sequence[Anchor], restarts: bool) -> None:
        echo = len(anchors) > 1 and plan.name != "particle" and (any(plan.value[1:]) or len(plan.runs) == 1)
        self.problem, self.plan, self.name, self.echo = problem, plan, plan.name, int(echo)
        self.levels = [level.plan for level in plan.levels] if isinstance(plan, Split) else [plan]
        trust = Trust.of(self.levels[0], problem.params) if plan.name == "particle" else None
        self.mix, runs = Mix.of(plan, problem.region, echo, trust), (*plan.runs, *plan.runs[:echo])
        runs = _unpadded(runs) if isinstance(runs[0].method, MovingGrid) else runs
        starts = [anchors[-(0 < k == len(runs) - 1)] if anchors else None for k in range(len(runs))]
        begun = (
            replace(run, origin=Origin(anchor, problem.region)).begin(problem.params)
            for anchor, run in zip(starts, runs, strict=True)
        )
        self.runs, self.methods, states = zip(*(_lasting(*found) for found in begun), strict=True)
        self.recipes = [Recipe.each(level.runs, problem.tol) for level in self.levels]
        whole = not isinstance(plan, Split) and all(len(recipe.steps) == 1 for recipe in self.recipes[0])
        # What ends the line of a row that is one step for every run.
        self.tail = (*self.recipes[0][0].steps[0][2:], 0.0) if whole and not problem.structure.timed else None
        # A mesh's runs are so quick that a call for each would double their cost.
        size, count = len(runs) if whole and isinstance(self.methods[0], FixedGrid) else 1, len(runs)
        self.leads = range(0, count, size)
        self.programs = [
            Program(self.methods[k : k + size], states[k : k + size], self.runs[k].rows, restarts) for k in self.leads
        ]
        self.first = [program.first for program in self.programs]

        auditor = self.levels[0].auditor
        self.inner: Problem = auditor.problem if auditor else problem  # as the methods see it
        self.mesh = mesh_of(runs[0].method)
        with np.errstate(all="ignore"):
            self.multimodal = bool(auditor) and modes.applies(self.inner, runs[0].method)
        self.bumps = [feature.bump for feature in auditor.features] if auditor else []
        self.bumps_move = bool(auditor) and features.applies(self.inner, moving=True)
        self.watched = self.multimodal or self.bumps_move or bool(self.bumps)  # by a `Lookout`

    @cached_property
    def signature(self) -> str:
        """Equal for two steppers only if the states of one can serve the other."""
        found = hashlib.sha256(repr([(each.shapes.states, each.shapes.row) for each in self.programs]).encode())
        for leaf in jax.tree.leaves([self.mix.weights, *(run.method for run in self.plan.runs)]):
            found.update(np.asarray(leaf).tobytes())
        return found.hexdigest()

    @property
    def spare(self) -> float:
        """The alarm that the plan can bear: on a lattice, the depth that it keeps beyond the tolerance's."""
        if isinstance(self.methods[0], MovingGrid):
            return float(self.methods[0].depth) + np.log(self.problem.tol)
        return 0.0 if isinstance(self.methods[0], Projection) else np.inf

    def planned(self) -> Iterator[Steps]:
        """The planner's own steps to each row of its table."""
        lasts: list[Any] = [level.last for level in self.plan.levels] if isinstance(self.plan, Split) else [slice(None)]
        ends = [
            np.append(0, 1 + steps[last])
            for level, last in zip(self.levels, lasts, strict=True)
            for steps in (level.steps if isinstance(level, Sampled) else [run.real for run in level.runs])
        ]
        lines = [(pack_steps(self.runs[k].rows), ends[k % len(ends)]) for k in self.leads]
        for row in range(len(self.problem.table)):
            noise = [level.noise[row] for level in self.plan.levels] if isinstance(self.plan, Split) else None
            own = [steps[end[row] : end[row + 1]] for steps, end in lines]
            yield Steps(own, noise and self._each_run(noise))

    def steps(self, line: Line, table: Callable[[], Table]) -> Steps:
        """To a new row: `line` has its fields, and `table` gives it after the row before, if there is one."""
        if self.tail and (found := self.recipes[0][0].parts(line[1]))[0] == 1:
            return Steps([[line[:-1] + self.tail]] * len(self.leads), None, found[1])
        finer: Any = [[line]]
        noise = None
        if isinstance(self.plan, Split):
            readings, noise = zip(*self._readings(table()), strict=True)
            finer = map(self._resolved, self.levels, readings)
        elif self.problem.structure.timed:
            finer = [self._resolved(self.plan, take(table().rows, slice(-1, None)))]
        lines, worst = [], 0.0
        for rows, recipes in zip(finer, self.recipes, strict=True):
            for recipe in recipes[:: self.leads.step]:
                steps, slip = recipe.through(rows)
                lines.append(steps)
                worst = max(worst, slip)
        return Steps(lines + lines[: self.echo * (len(self.leads) > 1)], noise and self._each_run(noise), worst)

    def readings(self, table: Table) -> tuple[Rows, float]:
        """The rows of the `inner` problem that lead to the table's last, and their log-likelihood as pure noise."""
        return next(self._readings(table)) if isinstance(self.plan, Split) else (take(table.rows, slice(-1, None)), 0.0)

    def advance(self, states: States, steps: Steps) -> tuple[States, Found]:
        """The states after a row, and what each run found."""
        after, found = [], []
        for program, state, lines in zip(self.programs, states, steps.lines, strict=True):
            state, own = program.through(state, lines)
            after.append(state)
            found += own
        for run, offset in enumerate(steps.offsets or ()):
            found[run][LOGLIK] -= offset
        return after, found

    def anchors(self, states: States, found: Found) -> list[Anchor]:
        """The first run's law and, if there are others, that of the one which differs from it most."""
        each = self._unpacked(states)
        return [leave(self.methods[k], each[k]) for k in dict.fromkeys([0, self.mix.furthest(found)])]

    def law(self, states: States, t: float) -> Law:
        """The first run's, read off a step that does nothing."""
        method, shape = self.methods[0], self.programs[0].shapes.row
        idle = shape.unpack(np.zeros(shape.size))
        idle = idle._replace(t=np.float64(t), y=idle.y + np.nan, pivot=self.recipes[0][0].pivot)
        idle = idle._replace(real=np.True_, opening=np.True_, inserted=np.True_)
        return method.law(jax.device_get(_note(method, self._unpacked(states)[0], idle)))

    def rivalled(self, steps: Steps, found: Found, alarm: float) -> bool:
        """Whether the row leaves a place for a far mode, which rows that fit as badly as `alarm` may have favoured."""
        rows = [self.programs[0].shapes.row.unpack(np.array(line)) for line in steps.lines[0]]
        row = next((row for row in reversed(rows) if not np.isnan(row.y).all()), None)
        if row is None:
            return False
        table = replace(self.problem.table, rows=take(row._replace(pivot=None, inserted=None), None))
        problem = replace(self.problem, system=self.methods[0].system, table=table)
        mean, sd = np.reshape(found[0][MOMENTS:], (2, 1, -1))
        return bool(rival(problem, mean, sd, np.array([alarm - found[0][LOGLIK]])).max() > 0)

    def _resolved(self, level: Plan, rows: Rows) -> list[Line]:
        """With such steps between them that the dynamics are smooth in time on each."""
        problem = self.problem
        fixed = None if self.name in ("kalman", "grid") else problem.options.substeps
        sampler = Sampler(level.runs[0].method.system, problem.structure, problem.region, substeps=fixed)
        return pack_steps(resolved(sampler, problem.params, rows, min(1e-7, 1e-3 * problem.tol))).tolist()

    def _unpacked(self, states: States) -> list[Any]:
        pairs = zip(self.programs, states, strict=True)
        return [state for program, packed in pairs for state in program.shapes.states.unpack(np.frombuffer(packed))]

    def _readings(self, table: Table) -> Iterator[tuple[Rows, float]]:
        """For each level of a continuous record, the rows that lead to the table's last, and their pure noise."""
        assert isinstance(self.plan, Split)
        ladder = Ladder(self.name, iter, replace(self.problem, table=table))  # type: ignore[arg-type]
        if ladder.weighted[-1] and not self.plan.levels[0].noise.any():
            raise Unfit
        for level in self.plan.levels:
            rows, owner, noise = ladder.finer(level.pieces)
            yield take(rows, owner == owner[-1]), noise[-1]

    def _each_run(self, values: Sequence[float]) -> list[float]:
        own = [value for value, level in zip(values, self.levels, strict=True) for _ in level.runs]
        return own + own[: self.echo]


def _unpadded(runs: tuple[Any, ...]) -> tuple[Run, ...]:
    """A planner pads a lattice as far as a few rows can bear. A stream has many, and its runs share just one size."""
    size = max(run.method.count for run in runs)
    size = max(2 ** (size - 1).bit_length(), 64) if runs[0].method.system.dim == 1 else size
    fitted = ((run, min(size, run.method.size)) for run in runs)
    return tuple(
        replace(run, method=replace(run.method, size=n, rule=take(run.method.rule, slice(n)))) for run, n in fitted
    )


def _lasting(run: Run, method: Method, state: Any) -> tuple[Run, Method, Any]:
    """Without the short cuts that hold only for the rows that were planned for."""
    if isinstance(method, Kalman):
        return run, replace(method, gaps=None, moves=None, settles=False), state._replace(memory=None)
    return run, method, bare(state)


@compiled()
def _note(method: Method, state: Any, row: Rows) -> Any:
    return advance(method, state, row)[2]
