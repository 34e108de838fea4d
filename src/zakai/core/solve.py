"""Follow a solver until the tolerance is met, or say why it cannot be."""

from collections.abc import Callable, Iterator

from zakai.core.adapt import best_of
from zakai.core.failures import Undefined, tolerance_not_met, undefined_anywhere, undefined_at
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.core.solver import Solver
from zakai.model.model import Model


def solve(
    model: Model, solver: Solver, problem: Problem, watch: Callable[[Solution], Solution] | None = None
) -> Solution:
    """The first solution that meets the tolerance or, if the user set none, the best that can be trusted.

    Each of the solver's solutions is passed through `watch`, which may stop it by raising. The model serves only to
    name a formula that is undefined, in a `ModelError`. Any other failure is `ToleranceNotMet`.
    """
    try:
        coming = _solutions(solver, problem)
        best = best_of(problem, map(watch, coming) if watch else coming)
    except Undefined as found:
        raise undefined_at(model, problem.table, found) from None
    best = best._replace(solver=best.solver or solver)
    if problem.accepts(best.estimate):
        return best
    raise undefined_anywhere(model, problem.table, best.estimate) or tolerance_not_met(problem, best)


def _solutions(solver: Solver, problem: Problem) -> Iterator[Solution]:
    if not problem.continuous:
        return solver.solutions(problem)
    from zakai.core.splitting import split_solutions  # most models do not need it

    return split_solutions(solver, problem)
