"""The ways in which a solver can fail, and the messages for them."""

from dataclasses import replace

import numpy as np

from zakai.core.error import Estimate
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.errors import ModelError
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.model.validation import explain


class Undefined(Exception):
    """A solver found mass that matters at a state x (states,) where a formula is undefined, on the way to a row."""

    def __init__(self, row: int, x: np.ndarray) -> None:
        self.row, self.x = row, x


class Heterogeneous(Exception):
    """A solver leaves a `heterogeneous` problem to be divided."""


class ToleranceNotMet(Exception):
    """A solver ran out of resolutions. `best` is its nearest `solution`, if that gave numbers."""

    def __init__(self, message: str, solution: Solution) -> None:
        super().__init__(message)
        self.solution = solution
        self.best = solution if np.isfinite(solution.estimate.loglik).all() else None


def undefined_at(model: Model, table: Table, found: Undefined) -> ModelError:
    """The error that names the formula, or else the state."""
    at = ", ".join(f"{name} = {x:.6g}" for name, x in zip(model.system.states, found.x, strict=True))
    cause = _formula(model, table, found.row, found.x) or f"{table.where(found.row)}: the model is undefined at {at}."
    return ModelError(cause, rows={found.row: cause})


def undefined_anywhere(model: Model, table: Table, estimate: Estimate) -> ModelError | None:
    """The error, if a filter broke down because a formula is undefined whatever the state, as a linear one may be."""
    broken = np.flatnonzero(np.isnan(estimate.loglik))
    if not broken.size:
        return None
    cause = _formula(model, table, int(broken[0]), np.nan_to_num(estimate.mean[0]))
    if not cause:
        return None
    series = np.cumsum(table.rows.starts_series)[broken]
    first, *others = broken[np.unique(series, return_index=True)[1]].tolist()
    rows = {first: cause} | {row: f"{table.where(row)}: the filter broke down here." for row in others}
    return ModelError(cause, rows=rows)


def tolerance_not_met(problem: Problem, best: Solution, rows: slice = slice(0, None)) -> ToleranceNotMet:
    """Say why the solution fails, or why it does on the `rows` of one series."""
    estimate = best.estimate.of_rows(rows)
    if np.isfinite(estimate.loglik).all():
        row, cause = _too_large(problem, estimate, best.failure_reason)
    else:
        row = int(np.argmin(np.isfinite(estimate.loglik)))
        cause = _not_finite(problem, best, rows.start + row)
    return ToleranceNotMet(f"{problem.table.where(rows.start + row)}: {cause}", best)


def _too_large(problem: Problem, estimate: Estimate, failure_reason: str) -> tuple[int, str]:
    """The row at which the error is largest, and the message."""
    moments = np.nan_to_num(estimate.moment_error, nan=np.inf, posinf=np.inf)
    if problem.likelihood_only:
        moments = np.zeros_like(moments)
    by_row = moments if moments.max() > estimate.loglik_error else np.nan_to_num(estimate.local_error, nan=np.inf)
    reached = max(estimate.loglik_error, moments.max())
    advice = f" A tol of {2 * reached:.1g} would be met." if reached < 0.5 else ""
    return int(np.argmax(by_row)), (
        f"the error is largest here, and the best result misses tol = {problem.tol:g}. "
        f"It reached {estimate.loglik_error:.2g} in the log-likelihood and {moments.max():.2g} sd in the moments. "
        f"{failure_reason}{advice}"
    )


def _not_finite(problem: Problem, best: Solution, row: int) -> str:
    """The data are blamed only with a proof."""
    from zakai.core.reachable import impossible  # seldom needed, and slow to import

    with np.errstate(all="ignore"):
        proven = not problem.continuous and impossible(problem, row)
    if proven:
        return "this row is impossible: no state that the earlier rows allow can give it. Check it and the model."
    if best.estimate.loglik[row] == -np.inf:
        other = best.solver.alternative if best.solver else "auto"
        return f"the filter found no state that gives this row, though the model may allow one. Try the method {other}."
    return f"the filter broke down here. {best.failure_reason}".strip()


def _formula(model: Model, table: Table, row: int, x: np.ndarray) -> str | None:
    """Which formula is undefined at x: on this row, or on the way to the next."""
    plain = model.observed_at_rows()
    if plain is not model:  # it has one more input, the time that an observation stands for
        rows, durations = table.rows, np.ones(len(table))
        inputs, during = (np.column_stack([part, durations]) for part in (rows.inputs, rows.inputs_during))
        table = replace(table, rows=rows._replace(inputs=inputs, inputs_during=during))
    return explain(plain, table, row, x) or explain(plain, table, min(row + 1, len(table) - 1), x)
