"""The moving lattice's refinement: shorter steps, longer tails, more nodes or more pieces, as its runs call for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zakai.core.adapt import Refinement, adapt
from zakai.core.kernel import StepInfo
from zakai.core.lost_modes import far_modes, needed_tail_cutoff
from zakai.core.plan import Plan, Solution
from zakai.errors import AccuracyError, ModelError
from zakai.solvers.grid.diagnostics import explodes, require_defined
from zakai.solvers.grid.point_mass.levels import ExtrapolationScheme, RefinementState, Resolution
from zakai.solvers.grid.point_mass.padding import USES
from zakai.solvers.grid.point_mass.runs import MEMORY, LatticeRuns
from zakai.solvers.grid.traits import lattice_refusal

WORK, STRICT_WORK = 1e12, 6e12
"""The most floating-point operations of one round, without and with a tol of the user's."""

WORK_ROWS = 2000
"""A longer table may take more work, in proportion."""

SMOOTHING = 4
"""A smoother's run costs about as much as so many of the filter's."""

RATE_STEP = 1.5
"""The drift's typical rate times the longest step. Past about this, the error of splitting has no expansion."""

STALLED = 0.01
"""If the drift's integrator gives up on so much mass, the steps are far too long."""

NEARLY = 3
"""Without a tol of the user's, an error within this factor of the aim is not worth a costly level more."""

SUSPECT = 8
"""Rows that favour unlikely states by so many nats may have raised the mass that a lattice left out."""

_TOO_FAST = "The dynamics are too fast for the gaps between rows: check the units of time, or remove a fast state."
_FAR_OUT = (
    "The grid could not follow the law as far into its tails as the rows need. The law may be too thin or curved for "
    "it, so try the method particle; or a row may be an outlier."
)


class Round(NamedTuple):
    """What the runs at one resolution showed. If the first of them show it to be unfit, the rest are not made."""

    solution: Solution | None
    ratios: Sequence[float] = ()  # the error ratio by each check alone, if all runs were made
    shorter_step: float | None = None  # that the drift needs
    instead: RefinementState | None = None  # the resolution that the first runs call for


class LatticeRefinement(Refinement[RefinementState, Round]):
    """It goes on until the next round would pass the limit of work or of memory, or would not be worth its cost."""

    def __init__(self, runs: LatticeRuns) -> None:
        self.runs = runs
        self.problem = problem = runs.problem
        self.budget = (STRICT_WORK if problem.strict else WORK) * max(1, len(problem.table) / WORK_ROWS)
        self._best_ratio = np.inf  # of the earlier rounds

    def solutions(self) -> Iterator[Solution]:
        """Those of `adapt`'s rounds that have one."""
        return (found.solution for found in adapt(self) if found.solution)

    def first(self) -> RefinementState:
        problem, gaps = self.problem, self.problem.table.rows.dt
        if reason := lattice_refusal(problem.fk):
            raise ModelError(reason)
        self.runs.cut_gaps(1.5 * gaps.sum() / np.count_nonzero(gaps) if gaps.any() else np.inf)
        return RefinementState(
            base_cutoff=np.log(max(len(problem.table), 20) / problem.tol) - 0.3,
            dim=problem.fk.dim,
            splits=self.runs.splits,
            power_law=problem.fk.law_shapes.heavy_observations,
            extra_cutoff=1.1 * problem.hints.depth,
        )

    def solve(self, state: RefinementState) -> Round:
        scheme = state.scheme()
        self.runs.prefetch(scheme.in_space().resolutions)
        finest = scheme.finest
        _, info = self.runs.result(finest)
        if step := self._shorter_step(info):
            return Round(self._unfit(finest, _TOO_FAST), shorter_step=step)
        if extended := state.extend_tails(info, finest.log_tail_cutoff, self._needed_cutoff(finest)):
            return Round(self._unfit(finest, _FAR_OUT), instead=extended)
        if state.time_level:  # the runs that check time are costly, and would be wasted on too few nodes
            (in_space,) = self._checked(scheme.in_space())[1]
            if in_space > 2 and not state.refine_space(in_space).exhausted:
                return Round(None, instead=state.refine_space(in_space))
        return Round(*self._checked(scheme))

    def refine(self, state: RefinementState, found: Round) -> RefinementState | None:
        if found.shorter_step:
            return state if self.runs.cut_gaps(found.shorter_step) else None
        if found.instead:
            return found.instead
        assert found.solution is not None
        scheme = state.scheme()
        ratio = self.problem.error_ratio(found.solution.estimate)
        impossible = np.isneginf(self.runs.result(scheme.finest)[1].loglik).any()
        if impossible or self._leaves_it_to_mesh(ratio) or self._good_enough(ratio):
            return None
        self._best_ratio = min(self._best_ratio, ratio)

        one_check_for_both = state.splits and not state.time_level
        in_space, *others = self._checked(scheme.apart())[1] if one_check_for_both else found.ratios
        in_time = max(others, default=0)
        # An error in space shows in the check of time too, but not the reverse.
        if in_time > 0.5 and (in_space <= 0.5 or in_time > 2 * in_space):
            return state.refine_time(in_time)
        finer = state.refine_space(in_space)
        if self.problem.hints.depth and self._cost(finer) > self.budget:
            return state.refine_space(1.0)  # once the nodes resolve a far mode, one more level shows it
        return finer

    def work(self, state: RefinementState) -> float:
        if state.exhausted or self.runs.memory(state.scheme().finest) > MEMORY:
            return np.inf
        return self._cost(state)

    def _cost(self, state: RefinementState) -> float:
        """The work of its runs that have not been made."""
        if state.exhausted:
            return np.inf
        return sum(self.runs.work(each) for each in state.scheme().resolutions if each not in self.runs.done)

    # When to stop short of the tolerance.

    def _converges_slowly(self, ratio: float) -> bool:
        """Beside a boundary it may: the error is still large, and the last round took off less than two thirds."""
        return self.runs.bounded and max(4, self._best_ratio / 3) < ratio < np.inf

    def _leaves_it_to_mesh(self, ratio: float) -> bool:
        """The lattice was tried on a bounded chain only as it might be quicker than the mesh."""
        return self._converges_slowly(ratio) and self.runs.mesh_is_slow and not self.runs.template.breakpoints

    def _good_enough(self, ratio: float) -> bool:
        """Without a tol of the user's, a usable answer stands once much work has brought it near its aim, or stalls."""
        problem, padding = self.problem, self.runs.padding
        usable = min(ratio, self._best_ratio) * problem.tol < 0.5
        if problem.strict or not usable:
            return False
        once = sum(map(self.runs.work, self.runs.done)) * (SMOOTHING if problem.smoothed else 1)
        in_all = once * (USES if problem.likelihood_only else 1) + padding.compiling * len(padding.wasted)
        near_aim = ratio < NEARLY and once > WORK / 4
        stalls = self._converges_slowly(ratio) and in_all > 0.6 * WORK
        return near_aim or stalls

    # What one run shows.

    def _shorter_step(self, info: StepInfo) -> float | None:
        """A shorter length for the steps, if the drift is too fast for them."""
        diagnostics, longest = info.diagnostics, self.runs.steps.dt.max()
        rates = diagnostics.rate[(diagnostics.rate > 0) & np.isfinite(info.loglik)]
        fitting = RATE_STEP / np.median(rates) if rates.size else np.inf
        if np.nansum(diagnostics.lost - diagnostics.escaped) > STALLED:
            return min(longest / 30, fitting)
        return fitting if longest > 1.7 * fitting else None

    def _needed_cutoff(self, resolution: Resolution) -> float:
        """The extra cutoff that a run asks for. With several states the worst case is costly, and needs a far mode."""
        problem = self.problem
        run, info = self.runs.result(resolution)
        least = max(needed_tail_cutoff(info, problem.fk), problem.hints.depth)
        most = max(needed_tail_cutoff(info, problem.fk, worst_case=True), problem.hints.depth)
        if most == least or problem.fk.dim == 1 or far_modes(problem, info.mean[run.row_steps], info.sd[run.row_steps]):
            return most
        return least

    def _lost_mode_risk(self, info: StepInfo) -> float:
        """What the mass that one state's lattice left out could come to, where later rows fit the rest badly."""
        fk = self.problem.fk
        gain = needed_tail_cutoff(info, fk, worst_case=True) if fk.dim == 1 else 0
        lost = np.nanmax(info.diagnostics.lost - info.diagnostics.escaped)
        return float(lost * np.exp(min(gain, 700))) if gain > SUSPECT and lost > 0 else 0.0

    # Solutions.

    def _unfit(self, resolution: Resolution, reason: str) -> Solution:
        """Of a run that is known to be wrong, whatever checks would say."""
        solution, _ = self._checked(ExtrapolationScheme([resolution], [1.0], []))
        loglik = solution.estimate.loglik
        if reason == _TOO_FAST:  # a row that such steps did not reach need not be impossible
            loglik = np.where(np.isinf(loglik), np.nan, loglik)
        return Solution(solution.plan, solution.estimate._replace(loglik=loglik, loglik_error=np.inf), reason)

    def _checked(self, scheme: ExtrapolationScheme) -> tuple[Solution, list[float]]:
        """The scheme's solution, and the error ratio by each check alone."""
        problem, finest = self.problem, scheme.finest
        self.runs.prefetch(scheme.resolutions)
        runs, infos = zip(*map(self.runs.result, scheme.resolutions), strict=True)
        if len(runs) > 1:
            require_defined(runs, infos, problem.tol)
            if (row := explodes(runs, infos, problem.tol)) is not None:
                cause = self._explosion(row, finest)
                raise AccuracyError(cause, rows={row: cause})
        if problem.likelihood_only:
            size_for = self.runs.padding.size_for_reuse
            runs = tuple(self.runs.run(each, size_for(each, finest)) for each in scheme.resolutions)

        # Beside a boundary the error may fall only as the root of the step.
        checks = (np.array(scheme.checks) * (2 if self.runs.bounded else 1)).tolist()
        plan = Plan(runs, list(scheme.value), checks, problem.fk.space.wrap)
        ratios = [problem.error_ratio(replace(plan, checks=[check]).combine(infos)) for check in checks]
        estimate = plan.combine(infos)
        if checks and (risk := self._lost_mode_risk(infos[0])) > problem.tol:
            # Both levels may have lost the same mode, so their agreement says nothing. More nodes would keep it.
            estimate = estimate._replace(loglik_error=estimate.loglik_error + risk)
            ratios[0] = np.inf
        return Solution(plan, estimate, _failure_reason(finest, ratios)), ratios

    def _explosion(self, row: int, resolution: Resolution) -> str:
        """The message. Its share of paths comes from a finer run, if that is cheap."""
        finer = resolution._replace(nodes=8 * resolution.nodes, pieces=6)
        cheap = self.problem.fk.dim == 1 and self.runs.work(finer) < WORK / 10
        run, info = self.runs.result(finer if cheap else resolution)
        escaped = info.diagnostics.lost[run.steps_of(row)]
        return (
            f"{self.problem.table.where(row)}: the SDE explodes. Given the earlier rows, about "
            f"{100 * (1 - (1 - escaped).prod()):.2g}% of its paths reach infinity before this one. Check the drift's "
            "sign, or bound the state with min or max."
        )


def _failure_reason(resolution: Resolution, ratios: list[float]) -> str:
    if len(ratios) > 1 and ratios[1] > 10 * ratios[0]:
        return _TOO_FAST
    if resolution.log_tail_cutoff > 100:
        return _FAR_OUT
    return f"The law has features too fine for {resolution.nodes} nodes a state: try other coordinates, or particles."
