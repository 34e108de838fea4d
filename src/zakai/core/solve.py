"""Follow a solver until the tolerance is met, or say why it cannot be."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from zakai.core.adapt import best_of
from zakai.core.error import Estimate
from zakai.core.failures import ToleranceNotMet, Undefined
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.core.solver import Solver
from zakai.errors import ModelError
from zakai.model import continuous_observation
from zakai.model.model import Model, located
from zakai.model.table import Table
from zakai.model.validation import explain


def solutions(solver: Solver, problem: Problem) -> Iterator[Solution]:
    """The solver's. A record that is observed continuously is first split into ordinary rows."""
    if not continuous_observation.columns(problem.fk.system, problem.params).any():
        return solver.solutions(problem)
    from zakai.core.splitting import split_solutions

    return split_solutions(solver, problem)


def solve(
    model: Model, solver: Solver, problem: Problem, watch: Callable[[Solution], Solution] | None = None
) -> Solution:
    """The first solution that meets the tolerance or, if the user set none, the best that can be trusted.

    Each is passed through `watch`. Raises `ToleranceNotMet`, or a `ModelError` if a formula is to blame.
    """
    try:
        coming = solutions(solver, problem)
        best = best_of(problem, map(watch, coming) if watch else coming)
        best = best._replace(solver=best.solver or solver)
    except Undefined as found:
        at = ", ".join(f"{name} = {x:.6g}" for name, x in zip(model.system.states, found.x, strict=True))
        cause = _cause(model, problem.table, found.row, found.x)
        cause = cause or f"{problem.table.where(found.row)}: the model is undefined at {at}."
        raise ModelError(cause, rows={found.row: cause}) from None
    if problem.accepts(best.estimate):
        return best
    # A coefficient may be undefined whatever the state, as the Kalman filter's are if at all.
    (broken,), anywhere = np.nonzero(np.isnan(best.estimate.loglik)), np.nan_to_num(best.estimate.mean[0])
    if broken.size and (cause := _cause(model, problem.table, int(broken[0]), anywhere)):
        others = broken[
            np.unique(np.cumsum(problem.table.rows.starts_series)[broken], return_index=True)[1][1:]
        ].tolist()
        rows = {row: f"{problem.table.where(row)}: the filter broke down here." for row in others}
        raise ModelError(cause, rows={int(broken[0]): cause} | rows)
    raise tolerance_not_met(problem, best)


def _cause(model: Model, table: Table, row: int, x: np.ndarray) -> str | None:
    """Which formula is undefined at x: on this row, or on the way to the next."""
    if (plain := observed_at_rows(model)) is not model:
        inputs, held = (
            np.column_stack([part, np.ones(len(table))]) for part in (table.rows.inputs, table.rows.inputs_during)
        )
        table = replace(table, rows=table.rows._replace(inputs=inputs, inputs_during=held))
    return explain(plain, table, row, x) or explain(plain, table, min(row + 1, len(table) - 1), x)


def _impossible(problem: Problem, row: int) -> bool:
    if continuous_observation.columns(problem.fk.system, problem.params).any():
        return False
    from zakai.core.reachable import impossible

    with np.errstate(all="ignore"):
        return impossible(problem, row)


def tolerance_not_met(problem: Problem, best: Solution, rows: slice = slice(0, None)) -> ToleranceNotMet:
    """Say why the attempt fails, or why it does on the `rows` of one series."""
    estimate = Estimate(*(field[rows] if np.ndim(field) else field for field in best.estimate))

    def where(row: int) -> str:
        return problem.table.where(rows.start + row)

    if not np.isfinite(estimate.loglik).all():
        row = int(np.argmin(np.isfinite(estimate.loglik)))
        if _impossible(problem, rows.start + row):
            cause = "this row is impossible: no state that the earlier rows allow can give it. Check it and the model."
        elif estimate.loglik[row] == -np.inf:
            other = f"the method {best.solver.alternative}"
            cause = f"the filter found no state that gives this row, though the model may allow one. Try {other}."
        else:
            cause = f"the filter broke down here. {best.failure_reason}"
        return ToleranceNotMet(f"{where(row)}: {cause}".strip(), best)
    moments = np.nan_to_num(estimate.moment_error, nan=np.inf, posinf=np.inf) * (not problem.likelihood_only)
    local_error = moments if moments.max() > estimate.loglik_error else np.nan_to_num(estimate.local_error, nan=np.inf)
    reached = max(estimate.loglik_error, moments.max())
    advice = f" A tol of {2 * reached:.1g} would be met." if reached < 0.5 else ""
    return ToleranceNotMet(
        f"{where(int(np.argmax(local_error)))}: the error is largest here, and the best result misses tol = {problem.tol:g}. "
        f"It reached {estimate.loglik_error:.2g} in the log-likelihood and {moments.max():.2g} sd in the moments. "
        f"{best.failure_reason}{advice}",
        best,
    )


def observed_at_rows(model: Model) -> Model:
    """The model as its solver will see it, with each continuous column as an ordinary one."""
    if not continuous_observation.columns(model.system, model.values).any():
        return model
    with located(model.source):
        return model.with_system(continuous_observation.as_readings(model.system, model.values))
