"""A plan made ready to take one row after another."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from zakai.engine.continuous import Ladder, Split
from zakai.engine.live.programs import VARIANCE, Packing, Shapes, advance, bare, pack, pack_steps, program
from zakai.engine.live.recipes import Recipe, Unfit
from zakai.engine.live.tally import Mix
from zakai.engine.paths import resolved
from zakai.engine.plan import Plan, Problem
from zakai.engine.rivals import rival
from zakai.engine.sampling import Sampled
from zakai.engine.sweep import Run, origin, take
from zakai.laws import Law
from zakai.methods.anchors import Anchor, enter, leave, weighted
from zakai.methods.grid.common import Region
from zakai.methods.grid.fixed import FixedGrid
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.kalman import Kalman
from zakai.methods.method import Method
from zakai.methods.projection.filter import Projection
from zakai.methods.sampler import Sampler
from zakai.model.table import Rows, Table

States = Sequence[np.ndarray]
"""Each run's, packed."""


class Origin(NamedTuple):
    """Where runs start while a stream plans: from a stored law or, if it is None, from the prior."""

    anchor: Anchor | None
    region: Region

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        token = origin.set(self)
        try:
            return function(*args)
        finally:
            origin.reset(token)

    @property
    def span(self) -> np.ndarray | None:
        """Where a first mesh should lie, unless the prior's will do."""
        if self.anchor is None or self.region.circles.any():
            return None
        x, weights = weighted(self.anchor)
        held = x[weights > 1e-10 * weights.max(), 0]
        return np.array([held.min(), held.max()]) if np.ptp(held) else None

    def resume(self, run: Run, method: Method, state: Any) -> tuple[Run, Method, Any]:
        if self.anchor is None:
            return run, method, state
        going = replace(run, rows=run.rows._replace(first=np.zeros_like(run.rows.first)))
        return going, method, enter(method, state, self.anchor)


class Steps(NamedTuple):
    """The way to one row."""

    lines: Sequence[Any]  # for each run, a line for each step
    offsets: Any = None  # to take from each run's log-likelihood
    doubt: float = 0.0


class Stepper:
    """The runs of a plan, with the programs that take their steps.

    Given two anchors, the last run starts from the second, so that the checks go on showing the error of the first.
    """

    def __init__(self, problem: Problem, plan: Plan, anchors: Sequence[Anchor], restarts: bool) -> None:
        self.problem, self.plan, self.name, self.mix = problem, plan, plan.name, Mix.of(plan, problem.region)
        starts = [anchors[-(0 < k == len(plan.runs) - 1)] if anchors else None for k in range(len(plan.runs))]
        begun = (Origin(a, problem.region)(run.begin, problem.params) for a, run in zip(starts, plan.runs, strict=True))
        self.runs, self.methods, states = zip(*(_lasting(*found) for found in begun), strict=True)
        self.first = [pack(state) for state in states]
        self.shapes = [
            Shapes(
                jax.tree.structure(method),
                Packing.of(state),
                Packing.of(take(run.rows._replace(inserted=run.rows.real), 0)),
            )
            for run, method, state in zip(self.runs, self.methods, states, strict=True)
        ]
        self.levels = [level.plan for level in plan.levels] if isinstance(plan, Split) else [plan]
        self.recipes = [Recipe.each(level.runs, problem.tol) for level in self.levels]

        # A mesh's runs are so quick that a call for each would double their cost.
        count, tails = len(plan.runs), {recipe.tail for recipe in self.recipes[0]}
        whole = not isinstance(plan, Split) and None not in tails
        self.tail = tails.pop() if whole and not problem.structure.timed else None
        self.together = whole and (count == 1 or isinstance(self.methods[0], FixedGrid))
        self.programs = [
            (program(tuple(self.shapes[group]), restarts), jax.tree.leaves(self.methods[group]))
            for group in ([slice(None)] if self.together else [slice(k, k + 1) for k in range(count)])
        ]
        ends = np.cumsum([0, *(shapes.state.size for shapes in self.shapes)]).tolist()
        self.places, self.size = [slice(*pair) for pair in zip(ends, ends[1:], strict=False)], ends[-1]

    @cached_property
    def signature(self) -> str:
        """Equal for two steppers only if the states of one can serve the other."""
        found = hashlib.sha256(repr([(shapes.state, shapes.row) for shapes in self.shapes]).encode())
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
        lasts = [level.last for level in self.plan.levels] if isinstance(self.plan, Split) else [slice(None)]
        ends = [
            np.append(0, 1 + steps[last])
            for level, last in zip(self.levels, lasts, strict=True)
            for steps in (level.steps if isinstance(level, Sampled) else [run.real for run in level.runs])
        ]
        lines = [pack_steps(run.rows) for run in self.runs]
        for row in range(len(self.problem.table)):
            noise = [level.noise[row] for level in self.plan.levels] if isinstance(self.plan, Split) else None
            own = [steps[end[row] : end[row + 1]] for steps, end in zip(lines, ends, strict=True)]
            yield Steps(own, noise and self._each_run(noise))

    def steps(self, line: tuple[float, ...], table: Callable[[], Table]) -> Steps:
        """To a new row: `line` has its fields, and `table` gives it after the row before, if there is one."""
        if self.tail is not None:
            parts, slip = self.recipes[0][0].parts(line[1])
            if parts == 1:
                return Steps([[line + self.tail]] * len(self.runs), None, slip)
        finer, noise = [take(table().rows, slice(-1, None))], None
        if isinstance(self.plan, Split):
            finer, noise = zip(*self._readings(table()), strict=True)  # type: ignore[assignment]
        problem, lines, slips = self.problem, [], []
        for rows, level, recipes in zip(finer, self.levels, self.recipes, strict=True):
            fixed = None if self.name in ("kalman", "grid") else problem.options.substeps
            sampler = Sampler(level.runs[0].method.system, problem.structure, problem.region, substeps=fixed)
            rows = resolved(sampler, problem.params, rows, min(1e-7, 1e-3 * problem.tol))
            for recipe in recipes[:1] * len(recipes) if self.together else recipes:
                steps, slip = recipe.steps(rows)
                lines.append(steps)
                slips.append(slip)
        return Steps(lines, noise and self._each_run(noise), max(slips))

    def advance(self, states: States, steps: Steps) -> tuple[States, np.ndarray]:
        """The states after a row, and what each run found: runs × the fields of `programs`."""
        if self.together:
            vector, found = _through(*self.programs[0], states, zip(*steps.lines, strict=True), self.size)
            return [vector[place] for place in self.places], found
        each = [
            _through(*compiled, [state], zip(lines), len(state))
            for compiled, state, lines in zip(self.programs, states, steps.lines, strict=True)
        ]
        found = np.concatenate([part for _, part in each])
        if steps.offsets:
            found[:, 0] -= steps.offsets
        return [state for state, _ in each], found

    def anchors(self, states: States, found: np.ndarray) -> list[Anchor]:
        """The first run's law and, if there are others, that of the one which differs from it most."""
        picked = dict.fromkeys([0, self.mix.furthest(found)])
        return [leave(self.methods[k], self.shapes[k].state.unpack(states[k])) for k in picked]

    def law(self, states: States, t: float) -> Law:
        """The first run's, read off a step that does nothing."""
        method, (_, state, shape) = self.methods[0], self.shapes[0]
        idle = shape.unpack(np.zeros(shape.size))
        idle = idle._replace(t=np.float64(t), y=idle.y + np.nan, pivot=self.recipes[0][0].pivot)
        idle = idle._replace(real=np.True_, opening=np.True_, inserted=np.True_)
        return method.law(jax.device_get(_note(method, state.unpack(states[0]), idle)))

    def rivalled(self, steps: Steps, found: np.ndarray, alarm: float) -> bool:
        """Whether the row leaves a place for a far mode, which rows that fit as badly as `alarm` may have favoured."""
        rows = [self.shapes[0].row.unpack(np.array(line)) for line in steps.lines[0]]
        row = next((row for row in reversed(rows) if not np.isnan(row.y).all()), None)
        if row is None:
            return False
        table = replace(self.problem.table, rows=take(row._replace(pivot=None, inserted=None), None))
        problem = replace(self.problem, system=self.methods[0].system, table=table)
        mean, sd = self.mix.moments(found[:1])
        return bool(rival(problem, mean, sd, alarm - found[:1, 0]).max() > 0)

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
        return [value for value, level in zip(values, self.levels, strict=True) for _ in level.runs]


def _lasting(run: Run, method: Method, state: Any) -> tuple[Run, Method, Any]:
    """Without the short cuts that hold only for the rows that were planned for."""
    if isinstance(method, Kalman):
        return run, replace(method, gaps=None, moves=None, settles=False), state._replace(memory=None)
    return run, replace(method, watchful=True) if isinstance(method, FixedGrid) else method, bare(state)


def _through(
    step: Callable[..., Any], arrays: list[Any], states: States, steps: Any, size: int
) -> tuple[np.ndarray, np.ndarray]:
    total, count = None, len(states)
    for lines in steps:
        vector = np.asarray(step(np.concatenate((*states, *lines)), *arrays))
        states, found = [vector[:size]], vector[size:].reshape(count, -1)
        if total is not None:
            found = np.concatenate([found[:, :VARIANCE] + total[:, :VARIANCE], found[:, VARIANCE:]], 1)
        total = found
    return states[0], found


@jax.jit
def _note(method: Method, state: Any, row: Rows) -> Any:
    return advance(method, state, row)[2]
