"""The audit's loop: solve, search for what the solution overlooks, and solve again with what was found.

Two resolutions agree if both step over a narrow feature, or both drop a faint mode. So each solution is audited for
those, by means that owe nothing to its nodes. What is found goes back to the solver as `Hints`. What the solver still
cannot keep is added to the error.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from zakai.core.error import Estimate
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.solver import Solver
from zakai.model.terms import Values
from zakai.solvers.audit import features, missed, modes
from zakai.solvers.audit.findings import Audited, Finding

RESTARTS = 4
"""The most times that a solver starts again with new hints."""

SAMPLED = 0.05
"""The error that particles aim at. They take over from a grid only if it overlooks more."""

NEARBY = 0.2
"""An audit that found nothing at all stands while no parameter moves by more than this share."""

REMEMBERED = 256
"""So many parameter values at which it found nothing are kept."""


def audited(
    solver: Solver, solutions: Callable[[Problem], Iterator[Solution]], problem: Problem, fallback: Solver | None = None
) -> Iterator[Solution]:
    """A solver's `solutions`, with what they overlook in their errors. If that lasts, the `fallback`'s follow.

    Those that a restart superseded come last, in case none did better.
    """
    superseded: list[Solution] = []
    auditor, coming = Auditor(problem), solutions(problem)
    while solution := next(coming, None):
        found = auditor.findings(solution)
        solution_with_errors = auditor.with_errors(solution, found)
        hints = problem.hints.joined(*(finding.hints for finding in found))
        if solver.fixed_size or (fallback and fallback.fixed_size):
            hints = replace(hints, particles=0)
        if len(superseded) < RESTARTS and hints.exceed(problem.hints, solver.random):
            superseded.append(solution_with_errors)
            problem = replace(problem, hints=hints)
            auditor, coming = Auditor(problem), solutions(problem)
            continue
        yield solution_with_errors

        lasting = sum(finding.error_floor.sum() for finding in found if not finding.refinable)
        other_grid_may_serve = problem.fk.dim == 1 and solution.estimate.loglik_error > lasting
        if lasting > problem.tol and not other_grid_may_serve:
            if fallback and lasting > SAMPLED and hints.particles:
                for other in fallback.solutions(replace(problem, tol=max(problem.tol, SAMPLED), hints=hints)):
                    yield other._replace(solver=fallback)
            break
    yield from superseded


class Auditor:
    """Of the solutions of one problem. It searches again only when their answer changes."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.features: list[features.Feature] = []
        self._modes = modes.ModeSearch()
        self._loglik = np.nan  # of the answer that those were found beside
        self._cleared = deque([problem.params], REMEMBERED)  # the values at which it has found nothing

    def findings(self, solution: Solution) -> list[Finding]:
        """The mass that this solution may have missed."""
        audited = Audited(self.problem, solution)
        loglik = solution.estimate.loglik.sum()
        rough = not solution.estimate.loglik_error < 1
        searched_in_vain = np.isfinite(self._loglik) and not self.features
        if not np.isfinite(loglik) or (rough and searched_in_vain):
            return []
        if not abs(loglik - self._loglik) < 1:
            self._loglik = loglik
            self.features = features.features(self.problem, audited.filtered.mean, audited.filtered.sd)
            self._modes = modes.ModeSearch()
        return [*missed.findings(audited, self.features), *self._lost_modes(audited, rough)]

    def _lost_modes(self, audited: Audited, rough: bool) -> list[Finding]:
        if not (modes.applies(self.problem, audited.kernel) and (rough or modes.could_gain(audited))):
            return []
        if rough:  # anything gains on such an answer, so only the modes of the first row can be believed
            search = modes.search(audited)
            search = search._replace(lost_modes=[lost for lost in search.lost_modes if lost.known and lost.start])
            return [finding._replace(refinable=True) for finding in modes.findings(audited, search)]
        if self._modes.floor != modes.floor(audited.kernel, self.problem):
            self._modes = modes.search(audited)
        return list(modes.findings(audited, self._modes))

    def with_errors(self, solution: Solution, found: list[Finding]) -> Solution:
        """With what was found in its errors, and with this auditor in its plan."""
        plan, estimate, failure_reason, _ = solution
        if not found:
            return Solution(replace(plan, auditor=self), estimate, failure_reason)
        error_floor = np.sum([finding.error_floor for finding in found], 0)
        if len(estimate.loglik) < len(error_floor):
            error_floor = np.add.reduceat(error_floor, np.append(0, self.problem.save_at[:-1] + 1))
        if error_floor.sum() > min(estimate.loglik_error, 1):
            failure_reason = max(found, key=lambda finding: finding.error_floor.sum()).failure_reason
        estimate = estimate._replace(
            loglik_error=estimate.loglik_error + error_floor.sum(),
            moment_error=estimate.moment_error + np.cumsum(error_floor),
            local_error=estimate.local_error + error_floor,
        )
        return Solution(replace(plan, auditor=self, overlooked=float(error_floor.sum())), estimate, failure_reason)

    def passes(self, plan: Plan, params: Values, estimate: Estimate | None) -> bool:
        """Whether the plan overlooks no more at these parameter values than it may."""

        def near(values: Values) -> bool:
            return all(abs(params[name] - value) <= NEARBY * abs(value) for name, value in values.items())

        if not (self._has_suspects or plan.overlooked) and any(map(near, list(self._cleared)[::-1])):
            return True
        fk = self.problem.fk.with_params({name: np.float64(value) for name, value in params.items()})
        other, found = Auditor(replace(self.problem, fk=fk)), []
        with np.errstate(all="ignore"):
            if features.applies(fk) or modes.applies(other.problem, plan.runs[0].kernel):
                found = other.findings(Solution(plan, plan.estimate(fk.params) if estimate is None else estimate))
        if not (found or other._has_suspects):
            self._cleared.append(fk.params)
        return sum(finding.error_floor.sum() for finding in found) <= max(self.problem.tol, plan.overlooked)

    @property
    def _has_suspects(self) -> bool:
        """Whether some feature or mode could come to matter after a small change in the parameters."""
        return bool(self.features or self._modes.contested)
