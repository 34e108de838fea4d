"""The law of the state given the rows so far."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from zakai.core.failures import ToleranceNotMet
from zakai.core.plan import Solution
from zakai.core.problem import Purpose
from zakai.core.solve import solve
from zakai.core.solver import Solver
from zakai.core.workers import sharing
from zakai.errors import AccuracyError
from zakai.inference.panel.errors import SeriesErrors
from zakai.inference.panel.plan import laws_of
from zakai.inference.result import Result
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.precision import float64
from zakai.solvers.auto import pose
from zakai.solvers.options import Options

T = TypeVar("T")

PURPOSES = {"filtered": Purpose.FILTER, "smoothed": Purpose.SMOOTH}


@float64
def filter(
    model: Model,
    data: Any,
    *,
    method: str | Solver = "auto",
    tol: float | None = None,
    executor: Any = None,
    **options: Any,
) -> Result:
    """The law of the state at each row, given that row and those before it.

    Args:
        model: The model, at its parameters' values.
        data: The table of times, observations and inputs: a path, a pandas or polars frame, or a dict of columns.
        method: "kalman", "grid", "particle", "laplace", "projection", "ekf", "ukf" or "enkf". "auto" chooses among the
            first three.
        tol: The bound on the error of the total log-likelihood, and of each row's mean and sd in units of that sd.
            Without it the filter aims at 1e-6, 1e-3 or 0.05 for one, two or three states, and reports what it reached.
        executor: An executor from `concurrent.futures`, or a Dask client, whose workers share out the series.
        **options: Settings of the method, such as `particles=1000` or `seed=1`.

    Returns:
        The `mean` and `sd` (rows, states), each row's whole `law`, and the total `loglik` with its estimated error.

    Raises:
        AccuracyError: If `tol` cannot be met. It says why, and its `result` is the best that was found.
        ZakaiError: If some series fail. It names them in `series`, and its `result` is that of the others.
    """
    asked = Options.of(method=method, tol=tol, **options)
    errors = SeriesErrors()
    return infer_each(Result, "filtered", model, errors.read(model, data), asked, errors, executor)


def infer_each(
    finish: Callable[..., T],
    kind: str,
    model: Model,
    table: Table,
    options: Options,
    errors: SeriesErrors,
    executor: Any,
) -> T:
    """`infer`, with several plans if one does not serve, and without the series that join the `errors`."""
    with sharing(executor, len(table)):
        solver, problem = errors.pose(model, table, options, PURPOSES[kind])
        try:
            table, solution = errors.solve(model, solver, problem)
        except ToleranceNotMet as short:
            best = short.best and finish(**_fields(kind, model, table, short.best))
            raise AccuracyError(str(short), best) from None
    no_total = {"failed": errors.causes, "loglik": np.nan, "loglik_error": None} if errors else {}
    result = finish(**_fields(kind, model, table, solution) | no_total)
    errors.require_none(result)
    return result


def infer(finish: Callable[..., T], kind: str, model: Model, table: Table, options: Options) -> T:
    """Find the "filtered" or the "smoothed" laws, and call `finish` with the fields of a `Result`."""
    try:
        solution = solve(model, *pose(model, table, options, PURPOSES[kind]))
    except ToleranceNotMet as short:
        raise AccuracyError(str(short), short.best and finish(**_fields(kind, model, table, short.best))) from None
    return finish(**_fields(kind, model, table, solution))


def _fields(kind: str, model: Model, table: Table, solution: Solution) -> dict[str, Any]:
    estimate, solver = solution.estimate, solution.solver
    assert solver is not None
    known = not solver.approximate
    return dict(
        model=model,
        table=table,
        solver=solver,
        kind=kind,
        loglik=float(estimate.loglik.sum()),
        loglik_error=float(estimate.loglik_error) if known else None,
        moment_error=float(estimate.moment_error.max()) if known else None,
        row_loglik=estimate.loglik,
        mean=np.where(np.isinf(estimate.mean), np.nan, estimate.mean),
        sd=np.where(np.isinf(estimate.sd), np.nan, estimate.sd),
        laws=laws_of(solution.plan, model.values),
    )
