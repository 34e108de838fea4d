"""Look for mass that a grid or particles never saw, and so could not count in their error.

Two resolutions agree if both step over a narrow feature, or both drop a faint mode. So each attempt is audited for
those, by means that owe nothing to its nodes. What is found goes back to the planner as `Hints`. What the planner
still cannot keep is added to the error.
"""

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
"""The most times that a planner starts again with new hints."""

SAMPLED = 0.05
"""The error that particles aim at."""

NEARBY = 0.2
"""An audit that found no feature and no other mode stands while no parameter moves by more than this share."""


def audited(
    solver: Solver, planner: Callable[[Problem], Iterator[Solution]], problem: Problem, fallback: Solver | None = None
) -> Iterator[Solution]:
    """The solutions of a solver's `planner`, with honest errors. If it cannot keep what was found, the `fallback`'s."""
    auditor, coming, superseded = Auditor(problem), planner(problem), list[Solution]()
    while solution := next(coming, None):
        found = auditor.findings(solution)
        hints = problem.hints.joined(*(finding.hints for finding in found))
        if solver.fixed_size or fallback and fallback.fixed_size:
            hints = replace(hints, particles=0)
        if len(superseded) < RESTARTS and hints.exceed(problem.hints, solver.random):
            superseded.append(auditor.doubted(solution, found))
            problem = replace(problem, hints=hints)
            auditor, coming = Auditor(problem), planner(problem)
            continue
        yield auditor.doubted(solution, found)
        lasting = sum(finding.error_floor.sum() for finding in found if not finding.refinable)
        # One state has two grids, and the other may yet serve.
        if lasting > problem.tol and not (problem.fk.dim == 1 and solution.estimate.loglik_error > lasting):
            if fallback and lasting > SAMPLED and hints.particles:
                for other in fallback.solutions(replace(problem, tol=max(problem.tol, SAMPLED), hints=hints)):
                    yield other._replace(solver=fallback)
            break
    yield from superseded


class Auditor:
    """Of the attempts at one problem. It searches again only when their answer changes."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.features: list[features.Feature] = []
        self._modes = modes.Survey()
        self._loglik = np.nan  # of the answer that those were found beside
        self._cleared = [problem.params]  # the values at which it has found nothing

    def findings(self, solution: Solution) -> list[Finding]:
        audited, loglik = Audited(self.problem, solution), solution.estimate.loglik.sum()
        rough = not solution.estimate.loglik_error < 1
        if not np.isfinite(loglik) or rough and np.isfinite(self._loglik) and not self.features:
            return []
        if not abs(loglik - self._loglik) < 1:
            self._loglik, self.features = loglik, features.features(self.problem, *audited.filtered[:2])
            self._modes = modes.Survey()
        found = list(missed.findings(audited, self.features))
        if not (modes.applies(self.problem, audited.kernel) and (rough or modes.could_gain(audited))):
            return found
        if rough:  # anything gains on such an answer, so only the modes of the first row can be believed
            survey = modes.survey(audited)
            survey = survey._replace(rivals=[rival for rival in survey.rivals if rival.known and rival.start])
            return found + [finding._replace(refinable=True) for finding in modes.findings(audited, survey)]
        if self._modes.floor != modes.floor(audited.kernel, self.problem):
            self._modes = modes.survey(audited)
        return found + list(modes.findings(audited, self._modes))

    def doubted(self, solution: Solution, found: list[Finding]) -> Solution:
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

        if not (self.features or self._modes.contested) and any(map(near, self._cleared[::-1])):
            return True
        other = Auditor(
            replace(
                self.problem,
                fk=self.problem.fk.with_params({name: np.float64(value) for name, value in params.items()}),
            )
        )
        with np.errstate(all="ignore"):
            found = []
            if features.applies(other.problem) or modes.applies(other.problem, plan.runs[0].kernel):
                found = other.findings(
                    Solution(plan, plan.estimate(other.problem.params) if estimate is None else estimate)
                )
        if not (other.features or other._modes.contested):
            self._cleared = [*self._cleared[-255:], params]
        return sum(finding.error_floor.sum() for finding in found) <= max(self.problem.tol, plan.overlooked)
