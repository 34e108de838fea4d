"""How finely the projection filter works: one run on nodes that resolve the law or, given a tol, ever shorter steps.

A run's error is a series in the length of its steps, from the first power. So runs whose steps are cut into 1, 2, 4, …
parts are combined by Richardson's extrapolation. The nodes' error is taken apart, at the longest steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from zakai.core.adapt import Refinement
from zakai.core.failures import Undefined
from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.model.table import Steps
from zakai.numerics.extrapolation import to_zero
from zakai.numerics.trees import Numbers, join, take
from zakai.solvers.projection.families import Family, Polynomials
from zakai.solvers.projection.kernel import MOST_ROUGHNESS, MOST_STEPS, Diagnostics, ProjectionFilter
from zakai.solvers.projection.window import Quadrature

NODES = {1: (64, 128, 256, 512), 2: (32, 48, 72, 108)}
"""Along a free axis, by level; one that is bounded or periodic has half as many again. The last level only checks."""

RATE_STEP = {1: 0.4, 2: 0.8}
"""Rate × step × degree, by the number of states. A family of a higher degree errs less, and so must its steps."""

USER_BRANCHING = 5
"""Points for each noise under a user's family. They are exact for statistics up to the ninth degree."""

STEP_LIMITS = (31, 255, 4095, 2**20)
"""Steps and pieces in a gap. A gradient costs less under a lower limit."""

HEADROOM = 3
"""A likelihood's limit allows so many times the steps that it took, since its parameters will move."""

KINKS = 2e-3
"""The likelihood has slight kinks where steps or windows change. A fit that is told of this error measures its
curvature across many of them, rather than at one."""

NEGLIGIBLE = 1e-4
"""Without a tol, so much mass may explode in a gap, or lie where a formula is undefined: a density's tails overhang."""

ORDERS = 3
"""Powers of the step's length that are extrapolated away. So one more halving gains about 2^(ORDERS + 1)."""

MOST_HALVINGS = 6
"""Of the steps. Refinement stops as soon as those that are left could not meet the tolerance."""


class Resolution(NamedTuple):
    level: int  # of `NODES`
    halvings: int  # of the steps in the finest run


class Pass(NamedTuple):
    """A run, and what each of its steps found."""

    run: Run
    info: StepInfo
    diagnostics: Diagnostics

    @property
    def failed(self) -> np.ndarray:
        return ~np.isfinite(self.info.loglik)

    @property
    def needs_nodes(self) -> bool:
        """Whether some law up to the first failure was rough on its nodes, other than by exploding."""
        end = self.failed.argmax() + 1 if self.failed.any() else None
        rough = (self.diagnostics.roughness[:end] > MOST_ROUGHNESS).any()
        return bool(rough and self.diagnostics.steps.max() < MOST_STEPS)


@dataclass
class ProjectionRefinement(Refinement[Resolution, Solution]):
    """For a family other than the Gaussian. Without a tol, or if the first run fails, there is just that run."""

    problem: Problem
    steps: Steps
    family: Family
    degree: int
    substeps: int | None
    tol: float | None  # the user's
    _passes: dict[tuple[int, int], Pass] = field(default_factory=dict, init=False)

    def first(self) -> Resolution:
        level = 0
        while level < self._top_level and self._pass(level).needs_nodes:
            level += 1
        return Resolution(level, 1 if self._controls_steps else 0)

    def solve(self, resolution: Resolution) -> Solution:
        if self._single_run(resolution):
            return self._solution([self._pass(resolution.level)], [1.0], [])
        passes, value, checks = self._extrapolation(resolution)
        # The nodes' error is a correction as well as a check.
        return self._solution(passes, value + checks[0], checks)

    def refine(self, resolution: Resolution, solution: Solution) -> Resolution | None:
        if self._single_run(resolution):
            return None
        level, halvings = resolution
        passes, value, checks = self._extrapolation(resolution)
        ratios = [self.problem.error_ratio(self._solution(passes, value, [check]).estimate) for check in checks]
        nodes_ratio, steps_ratio = ratios[0], ratios[-1]
        if 0.5 < nodes_ratio < np.inf and level < self._top_level:
            return Resolution(level + 1, halvings)
        within_reach = steps_ratio < 2.0 ** ((ORDERS + 1) * (MOST_HALVINGS - halvings))
        return Resolution(level, halvings + 1) if self._controls_steps and nodes_ratio < 1 and within_reach else None

    @property
    def _top_level(self) -> int:
        return len(NODES[self.problem.fk.dim]) - 2

    @property
    def _controls_steps(self) -> bool:
        return not (self.problem.fk.discrete_time or self.substeps)

    def _single_run(self, resolution: Resolution) -> bool:
        return self.tol is None or (resolution == self.first() and bool(self._pass(resolution.level).failed.any()))

    def _extrapolation(self, resolution: Resolution) -> tuple[list[Pass], np.ndarray, list[np.ndarray]]:
        """The passes, their weights for steps of no length, and the checks of the nodes and then of any steps."""
        level, halvings = resolution
        parts = 2 ** np.arange(halvings, -1, -1)[: ORDERS + 2]
        passes = [*(self._pass(level, int(count)) for count in parts), self._pass(level + 1), self._pass(level)]
        value = np.append(_weights(parts), [0, 0])
        checks = [np.append(np.zeros_like(parts), [1, -1])]
        if self._controls_steps:
            # The steps' error is what the shortest of them changed.
            checks.append(value - np.concatenate([[0], _weights(parts[1:]), [0, 0]]))
        return passes, value, checks

    def _pass(self, level: int, parts: int = 1) -> Pass:
        if (level, parts) not in self._passes:
            run = self.problem.run(self._kernel(level, parts), self.steps, 512)
            chunks = run.chunks(self.problem.params, snapshots=True)
            info, diagnostics = join([(chunk.info, chunk.snapshots.diagnostics) for chunk in chunks])
            self._passes[level, parts] = Pass(run, info, diagnostics)
        return self._passes[level, parts]

    def _kernel(self, level: int, parts: int) -> ProjectionFilter:
        problem, fk = self.problem, self.problem.fk
        nodes = NODES[fk.dim][level]
        counts = tuple(3 * nodes // 2 if confined else nodes for confined in fk.space.bounded | fk.space.periodic)
        return ProjectionFilter(
            fk=fk,
            substeps=self.substeps,
            family=self.family,
            quadrature=Quadrature(fk.space, counts),
            branching=self.degree // 2 + 1 if isinstance(self.family, Polynomials) else USER_BRANCHING,
            most_passes=max(STEP_LIMITS[-1], 2 * (self.substeps or 0)),
            likelihood_only=problem.likelihood_only,
            rate_step=np.float64(RATE_STEP[fk.dim] / self.degree),
            parts=None if self.tol is None else np.float64(parts),
            error_floor=np.float64(KINKS / len(self.steps.t) if problem.optimised and self.tol is None else 0),
            negligible=np.float64(self.tol or NEGLIGIBLE),
        )

    def _solution(self, passes: list[Pass], value: Numbers, checks: Sequence[Numbers]) -> Solution:
        """The combination of the passes or, if one failed, that one by itself."""
        reason = (
            "The time steps and the quadrature were refined as far as they go: a looser tol, or none, gives a result."
        )
        broken = next((each for each in passes if each.failed.any()), None)
        if broken is not None:
            passes, value, checks = [broken], [1.0], []
            reason = _failure_reason(broken)
        runs = tuple(_with_step_limit(each) if self.problem.likelihood_only else each.run for each in passes)
        plan = Plan(runs, value, checks, self.problem.fk.space.wrap)
        return Solution(plan, plan.combine([each.info for each in passes]), reason)


def _weights(parts: np.ndarray) -> np.ndarray:
    """Those that remove the first powers of the step's length, from as many of the finest runs as that takes."""
    used = parts[: ORDERS + 1]
    return np.pad(to_zero(used, 1), (0, len(parts) - len(used)))


def _with_step_limit(found: Pass) -> Run:
    """The run under the lowest limit on steps that leaves the parameters room to move."""
    kernel = found.run.kernel
    assert isinstance(kernel, ProjectionFilter)
    needed = HEADROOM * found.diagnostics.steps.max()
    most = next((limit for limit in STEP_LIMITS if limit >= needed), kernel.most_passes)
    return replace(found.run, kernel=replace(kernel, most_passes=most))


def _failure_reason(found: Pass) -> str:
    """Why a run failed. Raises `Undefined` if a formula is to blame."""
    step = int(found.failed.argmax())
    diagnostics = take(found.diagnostics, step)
    kernel = found.run.kernel
    assert isinstance(kernel, ProjectionFilter)
    if diagnostics.steps >= MOST_STEPS and not kernel.substeps:
        return f"The SDE explodes, or is too fast to cross this gap in {MOST_STEPS:,} steps. Check the units of time."
    if diagnostics.lost > kernel.negligible:
        if abs(diagnostics.lost_at).max() > 1e10 * (1 + abs(found.info.mean[: max(step, 1)]).min()):
            return "The SDE explodes."
        raise Undefined(found.run.row_of(step), diagnostics.lost_at)
    if isinstance(kernel.family, Polynomials):
        return "The law does not exist, or no density of the family fits it. Use the grid."
    return "No density of the family fits the law. It must be finite on the states' whole range, and able to follow it."
