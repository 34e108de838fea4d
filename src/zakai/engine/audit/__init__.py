"""Look for mass that a grid or particles never saw, and so could not count in their error.

Two resolutions agree if both step over a narrow feature, or both drop a faint mode. So each attempt is audited for
those, by means that owe nothing to its nodes. What is found goes back to the planner as `Hints`. What the planner
still cannot keep is added to the error.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from zakai.engine.audit import features, missed, modes
from zakai.engine.audit.findings import Audited, Finding
from zakai.engine.plan import Attempt, Estimate, Plan, Planner, Problem
from zakai.model.system import Values

RESTARTS = 4
"""The most times that a planner starts again with new hints."""

SAMPLED = 0.05
"""The error that particles aim at."""

NEARBY = 0.2
"""An audit that found no feature and no other mode stands while no parameter moves by more than this share."""


def attempts(planner: Planner, problem: Problem, otherwise: Planner | None = None) -> Iterator[Attempt]:
    """The planner's, with honest errors. If it cannot keep what was found, those of the `otherwise` planner follow."""
    auditor, coming, superseded = Auditor(problem), planner(problem), list[Attempt]()
    while attempt := next(coming, None):
        found = auditor.findings(attempt)
        hints = problem.hints.joined(*(finding.hints for finding in found))
        if len(superseded) < RESTARTS and hints.exceed(problem.hints, attempt.plan.name == "particle"):
            superseded.append(auditor.doubted(attempt, found))
            problem = replace(problem, hints=hints)
            auditor, coming = Auditor(problem), planner(problem)
            continue
        yield auditor.doubted(attempt, found)
        lasting = sum(finding.doubt.sum() for finding in found if not finding.refinable)
        # One state has two grids, and the other may yet serve.
        if lasting > problem.tol and not (problem.system.dim == 1 and attempt.estimate.loglik_error > lasting):
            if otherwise and lasting > SAMPLED and hints.particles:
                yield from attempts(otherwise, replace(problem, tol=max(problem.tol, SAMPLED), hints=hints))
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

    def findings(self, attempt: Attempt) -> list[Finding]:
        audited, loglik = Audited(self.problem, attempt), attempt.estimate.loglik.sum()
        rough = not attempt.estimate.loglik_error < 1
        if not np.isfinite(loglik) or rough and np.isfinite(self._loglik) and not self.features:
            return []
        if not abs(loglik - self._loglik) < 1:
            self._loglik, self.features = loglik, features.features(self.problem, *audited.filtered[:2])
            self._modes = modes.Survey()
        found = list(missed.findings(audited, self.features))
        if not (modes.applies(self.problem, audited.method) and (rough or modes.could_gain(audited))):
            return found
        if rough:  # anything gains on such an answer, so only the modes of the first row can be believed
            survey = modes.survey(audited)
            survey = survey._replace(rivals=[rival for rival in survey.rivals if rival.known and rival.start])
            return found + [finding._replace(refinable=True) for finding in modes.findings(audited, survey)]
        if self._modes.floor != modes.floor(audited.method, self.problem):
            self._modes = modes.survey(audited)
        return found + list(modes.findings(audited, self._modes))

    def doubted(self, attempt: Attempt, found: list[Finding]) -> Attempt:
        """With what was found in its errors, and with this auditor in its plan."""
        plan, estimate, trouble = attempt
        if not found:
            return Attempt(replace(plan, auditor=self), estimate, trouble)
        doubt = np.sum([finding.doubt for finding in found], 0)
        if len(estimate.loglik) < len(doubt):
            doubt = np.add.reduceat(doubt, np.append(0, self.problem.wanted[:-1] + 1))
        if doubt.sum() > min(estimate.loglik_error, 1):
            trouble = max(found, key=lambda finding: finding.doubt.sum()).trouble
        estimate = estimate._replace(
            loglik_error=estimate.loglik_error + doubt.sum(),
            moment_error=estimate.moment_error + np.cumsum(doubt),
            blame=estimate.blame + doubt,
        )
        return Attempt(replace(plan, auditor=self, overlooked=float(doubt.sum())), estimate, trouble)

    def passes(self, plan: Plan, params: Values, estimate: Estimate | None) -> bool:
        """Whether the plan overlooks no more at these parameter values than it may."""

        def near(values: Values) -> bool:
            return all(abs(params[name] - value) <= NEARBY * abs(value) for name, value in values.items())

        if not (self.features or self._modes.contested) and any(map(near, self._cleared[::-1])):
            return True
        other = Auditor(replace(self.problem, params={name: np.float64(value) for name, value in params.items()}))
        with np.errstate(all="ignore"):
            found = []
            if features.applies(other.problem) or modes.applies(other.problem, plan.runs[0].method):
                found = other.findings(
                    Attempt(plan, plan.estimate(other.problem.params) if estimate is None else estimate)
                )
        if not (other.features or other._modes.contested):
            self._cleared = [*self._cleared[-255:], params]
        return sum(finding.doubt.sum() for finding in found) <= max(self.problem.tol, plan.overlooked)
